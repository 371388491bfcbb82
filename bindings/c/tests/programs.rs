//! `libccl.so.2` and its headers, as C programs use them.

use std::collections::BTreeSet;
use std::fs;

use oxccl_testkit::c_library::{Library, exports, header};
use oxccl_testkit::{c_library, c_programs};

static LIBRARY: Library = c_library!("ccl");

c_programs! {
    LIBRARY;
    silent: abi, collectives, extensions, groups, scaling, threads, unloading;
    logging:
        memory: "error: onecclMemFree: ",
        refusals: "error: onecclAllReduce: 99 is not a data type\n",
        failures: "error: onecclAllReduce: rank 1 ",
        tagged: "error: oxcclRecvTagged: ranks disagree: rank 1 sent 9 bytes with tag 2",
        one_sided: "error: oxcclWaitSignal: rank 1 died, but is needed for a wait for a signal",
        limits: "a process is limited to 65536 live requests",
        survival: "error: oxcclCommShrink: no quorum",
        lifetime: "a forked child cannot use its parent's communicator"
}

#[test]
fn the_debug_log_formats_and_obeys_the_level() {
    let log = LIBRARY.program("logging", "include").run(&[]);
    let lines: Vec<_> = log.lines().map(|line| line.split_once("] ").unwrap().1).collect();
    let formatted = "1 two 3 4 5 0.5 1.5 2.5 3.5 4.5 5.5 6.5 7.5 8.5 %n";
    let message = if cfg!(target_arch = "x86_64") { formatted } else { "%d %s" };
    assert!(lines[0].starts_with(&format!("error: here:7: {message}")), "{log}");
    assert_eq!(lines[1..], ["info: here:9: shown"]);
}

#[test]
fn it_exports_what_the_headers_declare_and_nothing_else() {
    // oneCCL exports these two without declaring them.
    let mut declared = BTreeSet::from(["onecclDebugLog", "onecclGetLastErrorString"].map(String::from));
    declared.extend(LIBRARY.declared("oxccl.h"));
    // oneCCL's 44, and init-all and async error.
    assert_eq!(declared.iter().filter(|name| name.starts_with("oneccl")).count(), 46);
    assert_eq!(exports(LIBRARY.path()), declared);
}

#[test]
fn the_abi_is_as_pinned() {
    LIBRARY.assert_pinned("oxccl.h");
}

#[test]
fn each_kind_of_break_changes_a_fact() {
    const HEADER: &str = "#define OXCCL_LIMIT 8
        typedef enum { oxcclFirst, oxcclSecond } oxcclChoice;
        typedef struct { int one, two; char text[OXCCL_LIMIT]; } oxcclPair;
        typedef void *oxcclHandle;
        typedef void (*oxcclCallback)(void *context, int code);
        int oxcclCall(const oxcclPair *pair, long count);";
    let folder = tempfile::tempdir().unwrap();
    let file = format!("{}/oxccl.h", folder.path().display());
    let facts_of = |text: &str| {
        fs::write(&file, text).unwrap();
        header::facts(&file)
    };
    let before = facts_of(HEADER);
    for (old, new, lost) in [
        ("LIMIT 8", "LIMIT 9", "macro OXCCL_LIMIT 8"),
        ("oxcclFirst,", "oxcclFirst, oxcclBetween,", "value oxcclSecond 1"),
        ("one, two", "two, one", "field oxcclPair.two at 4 size 4"),
        ("]; }", "], more; }", "type oxcclPair size 16 align 4"),
        ("void *oxcclHandle", "int oxcclHandle", "typedef void * oxcclHandle"),
        ("int code", "long code", "typedef void (* oxcclCallback) (void *, int)"),
        ("long count", "int count", "function int oxcclCall (const oxcclPair *, long)"),
    ] {
        assert!(before.contains(lost), "{lost} is not in {before:#?}");
        assert!(!facts_of(&HEADER.replace(old, new)).contains(lost), "{new} went unnoticed");
    }
    assert_eq!(facts_of(&HEADER.replace("long count", "long  renamed /* and explained */")), before);
}
