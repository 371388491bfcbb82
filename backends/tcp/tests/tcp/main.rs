//! The TCP transport and its sockets, over loopback.

mod cost;
mod interfaces;
mod links;
mod sockets;
mod strays;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use oxccl_backend::transport::{Endpoint, Key};
use oxccl_os::net::WireAddress;
use oxccl_tcp::TcpEndpoint;
use oxccl_testkit::transport::rank::{KEY, Rank};

const V4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const V6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);

fn open(ip: IpAddr) -> Box<TcpEndpoint> {
    Box::new(TcpEndpoint::open(ip, None).unwrap())
}

/// Makes `endpoint` a rank that believes the ranks to be at `addresses`.
fn join(endpoint: Box<TcpEndpoint>, rank: usize, addresses: &[SocketAddr], key: Key) -> Rank {
    let addresses: Vec<_> = addresses.iter().map(|&address| WireAddress::from(address)).collect();
    let addresses: Vec<_> = addresses.iter().map(bytemuck::bytes_of).collect();
    Rank::connect(endpoint as Box<dyn Endpoint>, rank, &addresses, key)
}

/// Ranks for one thread to drive step by step, and where they listen.
fn ranks<const N: usize>() -> ([Rank; N], [SocketAddr; N]) {
    let endpoints = [V4; N].map(open);
    let addresses = endpoints.each_ref().map(|endpoint| endpoint.local_address());
    let mut numbers = 0..;
    (endpoints.map(|endpoint| join(endpoint, numbers.next().unwrap(), &addresses, KEY)), addresses)
}

oxccl_testkit::transport_suite!(ipv4, || open(V4));
oxccl_testkit::transport_suite!(
    #[ignore = "needs IPv6"]
    ipv6,
    || open(V6)
);
