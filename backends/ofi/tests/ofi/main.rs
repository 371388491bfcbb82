//! The transport on the real libfabric, over loopback. `tests/run.sh ofi` runs these for each library and
//! provider. `FI_PROVIDER` must be set, and `TEST_OFI_REGISTER=1` turns on `Options::always_register`.

mod opening;
mod process_guard;
mod processes;
mod traffic;

use std::env;
use std::net::Ipv4Addr;

use oxccl_backend::transport::Endpoint;
use oxccl_ofi::{OfiEndpoint, Options};
use oxccl_testkit::transport::rank::{KEY, Rank};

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
    let endpoint = open();
    let text: String = endpoint.address().into_iter().map(char::from).collect();
    process.signal_with(&format!("address {}", process.index), &text);
    let address_of = |rank| process.wait_for(&format!("address {rank}")).chars().map(|c| c as u8).collect();
    let addresses: Vec<Vec<u8>> = (0..process.size).map(address_of).collect();
    let addresses: Vec<_> = addresses.iter().map(Vec::as_slice).collect();
    Rank::connect(endpoint, process.index, &addresses, KEY)
}

oxccl_testkit::transport_suite!(
    #[ignore = "needs libfabric"]
    promises,
    open
);
