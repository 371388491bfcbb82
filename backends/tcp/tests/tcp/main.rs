//! The TCP transport and its sockets, over loopback.

#[path = "../../../api/tests/contract/mod.rs"]
mod contract;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};

use oxccl_tcp::TcpEndpoint;

const V4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const V6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);

fn has_ipv6() -> bool {
    TcpListener::bind((V6, 0)).is_ok()
}

fn open(ip: IpAddr) -> Box<TcpEndpoint> {
    Box::new(TcpEndpoint::open(ip, None).unwrap())
}

contract::suite!(ipv4, || open(V4));
contract::suite!(ipv6, || open(V6), if has_ipv6());
