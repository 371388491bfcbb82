//! The ABI is what `abi.txt` lists, a fact a line. Programs have it compiled in, so lines are only added.

mod header;

use std::collections::BTreeSet;
use std::{env, fs};

use crate::{PACKAGE, exports};

#[test]
fn the_abi_is_as_pinned() {
    let file = format!("{PACKAGE}/tests/abi.txt");
    let pinned: BTreeSet<_> = fs::read_to_string(&file).unwrap().lines().map(String::from).collect();
    let mut facts = header::facts(&format!("{PACKAGE}/include/oxccl.h"));
    facts.extend(exports().iter().map(|name| format!("export {name}")));

    let (lost, new) = (lines(pinned.difference(&facts)), lines(facts.difference(&pinned)));
    assert!(lost.is_empty(), "the ABI is broken. No longer true:\n{lost}New:\n{new}");
    if env::var_os("PIN_ABI").is_some() {
        return fs::write(file, lines(facts.iter())).unwrap();
    }
    assert!(new.is_empty(), "to promise these for ever, run this test with PIN_ABI=1:\n{new}");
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

fn lines<'a>(facts: impl Iterator<Item = &'a String>) -> String {
    facts.map(|fact| format!("{fact}\n")).collect()
}
