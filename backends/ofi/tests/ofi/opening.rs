//! Choosing a provider, and saying why there is none.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::{env, fs};

use oxccl_backend::transport::Endpoint;
use oxccl_ofi::{OfiEndpoint, Options};
use oxccl_testkit::transport::{Subject, cases};
use oxccl_tests::Job;

use crate::{open, options, provider};

fn refusal(options: &Options) -> String {
    let message = OfiEndpoint::open(options).err().expect("a refusal").to_string();
    assert_eq!(message.lines().count(), 1);
    message
}

#[test]
fn a_library_that_does_not_load_is_named() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libfabric.so.1"), "not a library").unwrap();
    Job::new(1).env("LD_LIBRARY_PATH", folder.path()).env("FI_PROVIDER", "tcp").run(|_| {
        // A rank leaves without unwinding, and has made a folder of its own.
        fs::remove_dir_all(folder.path()).unwrap();
        let message = refusal(&options());
        assert!(
            message.starts_with("cannot load libfabric: ") && message.contains("libfabric.so.1"),
            "{message}"
        );
    });
}

/// Also proves that a run tests the library that it was meant to.
#[test]
#[ignore = "needs libfabric"]
fn the_description_names_the_choice() {
    let endpoint = OfiEndpoint::open(&options()).unwrap();
    let description = endpoint.describe();
    assert!(endpoint.provider().starts_with(&provider()), "{description}");
    assert!(description.contains(&format!("provider {} on ", endpoint.provider())), "{description}");
    let expected = env::var("TEST_OFI_EXPECT").unwrap_or("libfabric ".into());
    assert!(description.contains(&expected), "{description}");
}

#[test]
#[ignore = "needs libfabric"]
fn a_software_provider_is_not_fast() {
    let message = refusal(&Options { fast_only: true, ..options() });
    assert!(message.contains("finds no fast fabric, only "), "{message}");
}

#[test]
#[ignore = "needs libfabric"]
fn an_unknown_nic_or_provider_is_named() {
    Job::new(1).env("FI_PROVIDER", "nonesuch").run(|_| {
        let message = refusal(&options());
        assert!(message.contains("has no provider") && message.contains("\"nonesuch\""), "{message}");
    });
    let message = refusal(&Options { nics: Some("nonesuch0".into()), ..options() });
    assert!(message.contains("has no NIC called \"nonesuch0\", only "), "{message}");
}

#[test]
#[ignore = "needs libfabric"]
fn sockets_listen_on_the_given_address() {
    let address = Ipv4Addr::new(127, 0, 0, 42);
    let endpoint = OfiEndpoint::open(&Options { address: address.into(), ..options() }).unwrap();
    let is_named = endpoint.address().windows(4).any(|bytes| bytes == address.octets());
    assert_eq!(is_named, provider() != "shm");
}

#[test]
#[ignore = "needs IPv6, and a provider of libfabric's that uses it"]
fn ipv6_works_but_does_not_mix_with_ipv4() {
    let options = Options { address: Ipv6Addr::LOCALHOST.into(), ..options() };
    let open_ipv6 = || -> Box<dyn Endpoint> { Box::new(OfiEndpoint::open(&options).unwrap()) };
    cases::a_receive_takes_a_shorter_message(Subject::on_threads(&open_ipv6));

    let (own, other) = (open(), open_ipv6());
    let addresses = [own.address(), other.address()];
    let message = own.connect(0, &[&addresses[0], &addresses[1]], [0; 16]).err().unwrap().to_string();
    assert_eq!(message, "rank 1 uses another libfabric provider or address family");
}
