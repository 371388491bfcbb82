//! Listing and choosing interfaces.

use oxccl_backend::{ErrorKind, Result};
use oxccl_os::net::{Interface, InterfaceFilter, interfaces, is_link_local};

use crate::V4;

/// What `filter` chooses on an imaginary host.
fn choose(filter: &str) -> Result<String> {
    let host = [
        ("ib0", "10.1.2.3"),
        ("eth10", "10.2.0.1"),
        ("eth1", "10.2.128.1"),
        ("eth1.7", "fd00:1::5"),
        ("lo", "127.0.0.1"),
    ];
    let host = host.map(|(name, address)| Interface {
        name: name.into(),
        address: address.parse().unwrap(),
        is_loopback: name == "lo",
        is_virtual: false,
    });
    let chosen = filter.parse::<InterfaceFilter>()?.select(&host)?;
    Ok(chosen.into_iter().map(|interface| interface.name).collect::<Vec<_>>().join(" "))
}

#[test]
fn filters_are_read_as_people_type_them() {
    for (filter, chosen) in [
        ("lo", "lo"),
        ("eth", "eth10 eth1 eth1.7"),
        ("eth*", "eth10 eth1 eth1.7"),
        ("eth1", "eth1 eth10 eth1.7"),
        ("eth1.7", "eth1.7"),
        ("=eth1,ib0", "eth1 ib0"),
        (" lo, ib ,lo,", "lo ib0"),
        ("^eth,lo", "ib0"),
        ("^lo,^eth", "ib0"),
        ("^=eth1", "ib0 eth10 eth1.7 lo"),
        ("eth,^eth10", "eth1 eth1.7"),
        ("10.1.2.3", "ib0"),
        ("10.2.0.0/17", "eth10"),
        ("10.2.9.9/16", "eth10 eth1"),
        ("0.0.0.0/0,^127.0.0.0/8", "ib0 eth10 eth1"),
        ("[fd00:1::5]", "eth1.7"),
        ("fd00::/16", "eth1.7"),
    ] {
        assert_eq!(choose(filter).unwrap(), chosen, "{filter}");
    }
}

#[test]
fn a_malformed_filter_is_refused_by_name() {
    for filter in ["", " , ", "^", "10.0.0.0/33", "10.0.0/8", "10.0.0.256", "::/129", "eth0/24"] {
        let error = filter.parse::<InterfaceFilter>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.message().starts_with(&format!("OXCCL_IFACE={filter:?}")), "{error}");
    }
}

#[test]
fn a_filter_that_matches_nothing_lists_the_interfaces() {
    let error = choose("wlan0").unwrap_err().to_string();
    assert!(
        error.starts_with("OXCCL_IFACE=wlan0 ") && error.contains("ib0 (10.1.2.3), eth10 (10.2.0.1)"),
        "{error}"
    );
}

#[test]
fn this_host_lists_loopback_last_and_link_local_ipv6_only_where_there_is_nothing_else() {
    let found = interfaces().unwrap();
    assert!(found.iter().any(|interface| interface.is_loopback && interface.address == V4));
    assert!(found.is_sorted_by_key(|interface| (interface.is_loopback, interface.is_virtual)));
    let (link_local, rest): (Vec<_>, Vec<_>) =
        found.iter().partition(|interface| is_link_local(interface.address));
    assert!(link_local.iter().all(|interface| rest.iter().all(|other| other.name != interface.name)));
}
