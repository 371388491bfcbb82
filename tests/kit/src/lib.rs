//! Test code that needs no communicator, so that any crate of oxccl can use it.

#![allow(missing_docs, reason = "only tests use this crate")]

pub mod c_library;
#[cfg(feature = "device")]
pub mod device;
pub mod hosts;
pub mod reference;
pub mod transport;

use std::env;
use std::process::Command;

/// Cargo, without the variables that describe the running test's package. `ring` watches those, and would be
/// compiled again, with all that depends on it, for this build and then for the next one outside a test.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    for (name, _) in env::vars_os() {
        let starts_with = |start| name.to_string_lossy().starts_with(start);
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].into_iter().any(starts_with) {
            cargo.env_remove(name);
        }
    }
    cargo
}
