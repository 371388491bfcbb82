//! The transport on the real libfabric, over loopback. `tests/run.sh ofi` runs these for each library and
//! provider. `FI_PROVIDER` must be set, and `TEST_OFI_REGISTER=1` turns on `Options::always_register`.

mod opening;
mod process_guard;
mod processes;
mod registration;
mod traffic;

use std::cell::Cell;
use std::env;
use std::net::Ipv4Addr;

use oxccl_backend::transport::Endpoint;
use oxccl_ofi::{OfiEndpoint, Options};
use oxccl_testkit::transport::rank::{KEY, Rank};
use oxccl_tests::Job;

fn provider() -> String {
    env::var("FI_PROVIDER").expect("FI_PROVIDER keeps the tests off real networks")
}

fn options() -> Options {
    assert!(!provider().is_empty());
    let always_register = env::var("TEST_OFI_REGISTER").is_ok_and(|value| value == "1");
    Options { always_register, ..Options::new(Ipv4Addr::LOCALHOST.into()) }
}

fn open() -> Box<dyn Endpoint> {
    Box::new(OfiEndpoint::open(&options()).unwrap())
}

/// Connects the processes of a job.
fn join(process: &oxccl_tests::Rank) -> Rank {
    thread_local!(static JOINS: Cell<usize> = const { Cell::new(0) });
    let (endpoint, join) = (open(), JOINS.replace(JOINS.get() + 1));
    let text: String = endpoint.address().into_iter().map(char::from).collect();
    process.signal_with(&format!("address {join} {}", process.index), &text);
    let address_of =
        |rank| process.wait_for(&format!("address {join} {rank}")).chars().map(|c| c as u8).collect();
    let addresses: Vec<Vec<u8>> = (0..process.size).map(address_of).collect();
    let addresses: Vec<_> = addresses.iter().map(Vec::as_slice).collect();
    Rank::connect(endpoint, process.index, &addresses, KEY)
}

/// Runs `body` on each of `size` processes.
fn run(size: usize, body: impl Fn(&mut Rank)) {
    Job::new(size).run(|process| join(process).play(process.shared_counter(), body));
}

oxccl_testkit::transport_suite!(
    #[ignore = "needs libfabric"]
    processes_keep_the_promises,
    open,
    |_, size, body| run(size, body)
);

// All these tests share one node, as a process's communicators do.
oxccl_testkit::transport_suite!(
    #[ignore = "needs libfabric"]
    threads_keep_the_promises,
    open
);
