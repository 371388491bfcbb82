//! The production algorithms pass.

mod across_hosts;
mod compressed;
mod limits;
mod one_host;

use fastrand::Rng;

use super::case::Case;
use super::scheduler::check;

/// Checks `cases` as consecutive calls, mixed so that each follows calls of other kinds and sizes.
fn prove(mut cases: Vec<Case>, rng: &mut Rng) {
    rng.shuffle(&mut cases);
    if let Err(fault) = check(&cases) {
        panic!("{:?}: {}", fault.rule, fault.detail);
    }
}
