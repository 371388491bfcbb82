//! `libnccl.so.2` and its header, as C programs use them on the host.

use std::collections::BTreeSet;
use std::env;
use std::path::Path;

use oxccl_testkit::c_library::{Library, exports, header};
use oxccl_testkit::{c_library, c_programs};

static LIBRARY: Library = c_library!("nccl");

c_programs! {
    LIBRARY;
    silent: collectives, loading, profiler;
    logging:
        starting: "error: ncclCommInitRankConfig: config.blocking is 2, but must be 0 or 1\n",
        subsets: "now only NCCL_SHRINK_ABORT works\n",
        ending: "error: ncclCommGetAsyncError: rank 2 died\n",
        limits: "a process is limited to 8192 live communicators",
        memory: "error: ncclMemFree: ",
        one_sided: "error: ncclSignal: ctx is 1, but must be 0\n",
        refusals: "error: ncclDevCommCreate: oxccl does not support NCCL's device API\n"
}

#[test]
fn nccl_debug_sets_the_level_unless_ours_does() {
    let program = LIBRARY.program("environment", "include");
    let parts =
        ["info: NCCL version 2.28.9 on oxccl ", "error: ncclCommCount", "has joined", "has no effect"];
    for (variables, expected) in [
        (&[][..], [false, true, false, false]),
        (&[("NCCL_DEBUG", "NONE")], [false; 4]),
        (&[("NCCL_DEBUG", "VERSION")], [true, true, false, false]),
        (&[("NCCL_DEBUG", "warn")], [true, true, false, false]),
        (&[("NCCL_DEBUG", "\"INFO\"")], [true, true, true, false]),
        (&[("NCCL_DEBUG", "TRACE")], [true, true, true, false]),
        (&[("NCCL_DEBUG", "1")], [false, true, false, true]),
        (&[("NCCL_DEBUG", "INFO"), ("OXCCL_LOG", "off")], [false; 4]),
        (&[("NCCL_DEBUG", "NONE"), ("OXCCL_LOG", "info")], [true, true, true, false]),
    ] {
        let log = program.run(variables);
        assert!(!log.contains("ncclCommUserRank"), "the level was not read again: {log}");
        assert_eq!(parts.map(|part| log.contains(part)), expected, "{variables:?}: {log}");
    }
}

#[test]
fn nccl_socket_ifname_chooses_the_interface_unless_ours_does() {
    let program = LIBRARY.program("environment", "include");
    for (theirs, ours, expected) in [
        ("l", "", "OXCCL_IFACE=l,"),
        ("=absent0,lo", "", "OXCCL_IFACE==absent0,lo,"),
        ("absent0", "lo", "OXCCL_IFACE=lo,"),
        ("=l", "", "error: ncclGetUniqueId: NCCL_SOCKET_IFNAME==l matches no interface"),
        ("^=", "", "error: ncclGetUniqueId: NCCL_SOCKET_IFNAME is \"^=\", but must be"),
    ] {
        let log =
            program.run(&[("NCCL_DEBUG", "INFO"), ("NCCL_SOCKET_IFNAME", theirs), ("OXCCL_IFACE", ours)]);
        assert!(log.contains(expected), "{theirs}: {log}");
    }
}

#[test]
fn it_exports_what_the_header_declares_and_only_nccls_names() {
    let exports = exports(LIBRARY.path());
    let declared: Vec<_> = LIBRARY.declared("nccl.h").collect();
    assert!(declared.len() > 30 && declared.iter().all(|name| exports.contains(name)), "{declared:?}");
    assert!(exports.iter().all(|name| name.trim_start_matches('p').starts_with("nccl")), "{exports:?}");
}

#[test]
fn the_abi_is_as_pinned() {
    LIBRARY.assert_pinned("nccl.h");
}

/// `tests/run.sh nccl` unpacks NVIDIA's wheels there.
fn nvidias(file: &str) -> String {
    format!("{}/{file}", env::var("TEST_NVIDIA_NCCL").expect("TEST_NVIDIA_NCCL names a folder"))
}

#[test]
#[ignore = "needs NVIDIA's library"]
fn it_exports_what_nvidias_does() {
    assert_eq!(exports(LIBRARY.path()), exports(Path::new(&nvidias("libnccl.so.2"))));
}

#[test]
#[ignore = "needs NVIDIA's header"]
fn nvidias_header_agrees() {
    // `starting.c` checks the values of the first three. The rest are not for programs.
    const APART: [&str; 6] =
        ["_INITIALIZER", "NCCL_VERSION(", "NCCL_VERSION_CODE", "dummy", "pnccl", "ResetDebug"];
    let facts = |header: &str| -> BTreeSet<_> {
        let facts =
            header::facts(header).into_iter().map(|fact| fact.replace(' ', "").replace("(void)", "()"));
        facts.filter(|fact| !APART.iter().any(|part| fact.contains(part))).collect()
    };
    let (ours, theirs) = (facts(&format!("{}/include/nccl.h", LIBRARY.folder)), facts(&nvidias("nccl.h")));
    assert!(ours.len() > 100);
    // Theirs is a later release, whose configs and list of results have grown.
    let lost: Vec<_> = ours.difference(&theirs).collect();
    assert_eq!(lost, ["typencclConfig_tsize80align8", "valuencclNumResults8"]);
}

#[test]
#[ignore = "needs NVIDIA's header"]
fn programs_built_with_nvidias_header_run() {
    for name in ["collectives", "starting", "subsets", "memory", "one_sided"] {
        LIBRARY.program(name, &nvidias("")).run(&[]);
    }
}
