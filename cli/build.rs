//! Finds the commit that is being built, for `oxccl info`.

use std::fs;
use std::path::Path;
use std::process::Command;

const DIGITS: usize = 12;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let hash = of_archive().or_else(of_package).or_else(of_checkout);
    println!("cargo::rustc-env=BUILD_COMMIT={}", hash.unwrap_or_default());
}

/// `git archive` writes it into this file.
fn of_archive() -> Option<String> {
    println!("cargo::rerun-if-changed=commit.txt");
    hash_at_start(&fs::read_to_string("commit.txt").ok()?)
}

/// `cargo package` writes it into this one.
fn of_package() -> Option<String> {
    hash_at_start(fs::read_to_string(".cargo_vcs_info.json").ok()?.split_once("\"sha1\": \"")?.1)
}

fn of_checkout() -> Option<String> {
    // A copy may lie inside someone else's repository.
    if git(&["rev-parse", "--show-prefix"])? != "cli/" {
        return None;
    }
    for name in ["HEAD", "logs/HEAD"] {
        let file = git(&["rev-parse", "--git-path", name])?;
        if Path::new(&file).exists() {
            println!("cargo::rerun-if-changed={file}");
        }
    }
    hash_at_start(&git(&["rev-parse", "HEAD"])?)
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim_end().into())
}

fn hash_at_start(text: &str) -> Option<String> {
    text.get(..DIGITS).filter(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit())).map(String::from)
}
