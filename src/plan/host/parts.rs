//! Where the parts of a message lie, if each is for another reader.

use oxccl_backend::ring::Tier;

use crate::plan::Task;

/// A reader's prefetcher runs on to the end of the page, and would take the next part's lines from their reader.
const GAP: usize = 4096;

/// Shorter parts gain more from a cell, whose lines are ready before the call, than they would from gaps.
const MIN_SPACED_PART: usize = 256;

/// The distance from each of so many parts of `bytes` to the next, and where they all fit.
pub(super) fn lay_out(task: &Task, parts: usize, bytes: usize) -> (usize, Tier) {
    let tier = task.capacity.tier(parts * bytes);
    let gains = if tier == Tier::Slot { parts > 1 } else { parts > 2 && bytes >= MIN_SPACED_PART };
    if gains && parts * (bytes + GAP) <= task.capacity.slot {
        (bytes + GAP, Tier::Slot)
    } else {
        (bytes, tier)
    }
}
