//! What the suites share.

use std::path::{Path, PathBuf};

use xshell::{Cmd, Shell, TempDir};

pub const XTASK: &str = env!("CARGO_BIN_EXE_xtask");

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("").components().collect()
}

/// A shell in an empty folder outside the checkout, which lasts as long as the second value.
pub fn scratch() -> (Shell, TempDir) {
    let sh = Shell::new().unwrap();
    let folder = sh.create_temp_dir().unwrap();
    sh.change_dir(folder.path());
    sh.set_var("LC_ALL", "C");
    sh.set_var("XTASK", XTASK);
    (sh, folder)
}

#[track_caller]
pub fn contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

/// The command must fail, and give this reason. Returns its standard output.
#[track_caller]
pub fn refuses(command: Cmd, reason: &str) -> String {
    let command = command.ignore_status();
    let output = command.output().unwrap();
    assert!(!output.status.success(), "this should have failed: {command}");
    contains(&String::from_utf8_lossy(&output.stderr), reason);
    String::from_utf8_lossy(&output.stdout).into()
}
