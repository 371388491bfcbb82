//! The TCP transport and its sockets, over loopback.

mod cost;
mod interfaces;
mod links;
mod sharing;
mod sockets;
mod strays;

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use oxccl_backend::ErrorKind;
use oxccl_backend::transport::{Endpoint, Fault, Key};
use oxccl_tcp::{Member, Options, TcpEndpoint};
use oxccl_testkit::transport::rank::{KEY, MOMENT, Message, Rank, Token};

const V4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const V6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);

/// Options that no other caller has, so that their members have a node to themselves, as in a process of their own.
fn process(ip: IpAddr) -> Options {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    Options {
        ip,
        other_ips: Vec::new(),
        ports: None,
        encrypts: false,
        host_timeout: Duration::from_millis(30_000 + COUNT.fetch_add(1, Ordering::Relaxed)),
    }
}

fn open_in(process: &Options, key: Key) -> Box<TcpEndpoint> {
    Box::new(TcpEndpoint::new(&Member::new(process, key).unwrap()))
}

fn open(ip: IpAddr) -> Box<TcpEndpoint> {
    open_in(&process(ip), KEY)
}

/// Ranks for one thread to drive step by step, and where they listen for data.
fn connect<const N: usize>(endpoints: [Box<TcpEndpoint>; N]) -> ([Rank; N], [SocketAddr; N]) {
    let listeners = endpoints.each_ref().map(|endpoint| endpoint.local_address());
    let addresses = endpoints.each_ref().map(|endpoint| endpoint.address());
    let (addresses, mut numbers) = (addresses.each_ref().map(Vec::as_slice), 0..);
    (endpoints.map(|endpoint| Rank::connect(endpoint, numbers.next().unwrap(), &addresses, KEY)), listeners)
}

fn ranks<const N: usize>() -> ([Rank; N], [SocketAddr; N]) {
    connect([V4; N].map(open))
}

fn small(number: usize) -> Message {
    Message::new(number, 8)
}

/// The established connections to these IPv4 listeners.
fn connections(listeners: &[SocketAddr]) -> usize {
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let mut found: Vec<_> =
        table.lines().map(|line| line.split_whitespace().skip(1).take(3).collect::<Vec<_>>()).collect();
    found.retain(|row| {
        row[2] == "01" && listeners.iter().any(|at| row[0] == format!("0100007F:{:04X}", at.port()))
    });
    found.sort();
    found.dedup();
    found.len()
}

/// Sends until no more is taken. Returns how many sends finished, and the one that did not.
fn clog(me: &mut Rank, peer: usize, bytes: usize) -> (usize, Token) {
    // The first send waits for its channel.
    me.send_now(peer, Message::new(0, bytes));
    let mut sends = (1..).map(|number| {
        let send = me.send(peer, Message::new(number, bytes));
        if me.outcome(send).is_none() {
            me.poll_for(MOMENT);
        }
        me.outcome(send).is_none().then_some((number, send))
    });
    sends.find_map(|stuck| stuck).unwrap()
}

fn loss(outcome: Result<(), Fault>) -> String {
    let Err(Fault::Lost(error)) = outcome else { panic!("{outcome:?} is no loss") };
    assert_eq!(error.kind(), ErrorKind::RankLost);
    error.to_string()
}

fn side_by_side(first: impl FnOnce() + Send, second: impl FnOnce()) {
    thread::scope(|scope| {
        scope.spawn(first);
        second();
    });
}

/// All ranks of all cases that run at a time share a few nodes and their sessions.
fn open_shared(encrypts: bool) -> Box<TcpEndpoint> {
    thread_local!(static CASE: Key = oxccl_os::random().unwrap());
    open_in(
        &Options { host_timeout: Duration::from_secs(29), encrypts, ..process(V4) },
        CASE.with(|key| *key),
    )
}

oxccl_testkit::transport_suite!(shared, || open_shared(false));
#[cfg(feature = "encryption")]
oxccl_testkit::transport_suite!(encrypted, || open_shared(true));
oxccl_testkit::transport_suite!(ipv4, || open(V4));
oxccl_testkit::transport_suite!(
    #[ignore = "needs IPv6"]
    ipv6,
    || open(V6)
);
