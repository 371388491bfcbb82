//! Who sends which range to whom: pure arithmetic that turns a [`Task`] into [`Step`]s.
//!
//! Every algorithm pulls. A rank offers data in its own messages, or lends its input, and the others
//! read it; none writes a peer's memory. Message 0 of a collective comes from every rank, and every
//! rank that receives anything waits for all of them, which is how a disagreement is found.

#[cfg(test)]
mod checker;
mod lane;
mod one_shot;
mod step;
mod task;
mod two_shot;

pub(crate) use step::{Place, Step, Steps};
pub(crate) use task::{Blocks, Kind, Task};

use oxccl_shm::Tier;

/// The selector's choices. Between equal costs the earlier wins.
static ALGORITHMS: &[&dyn Algorithm] = &[&one_shot::OneShot, &two_shot::TwoShot, &lane::Lane];

/// A cache line. Pieces start on one, so no element is split and no two readers share a line.
const LINE: usize = 64;

/// A way to carry out a task.
pub(crate) trait Algorithm: Sync {
    /// The name that `OXCCL_ALGO` takes.
    fn name(&self) -> &'static str;

    /// The time that the slowest rank needs, in bytes that a core could move meanwhile, or `None` if
    /// the algorithm cannot do the task. It reads only what all ranks share.
    fn cost(&self, task: &Task) -> Option<usize>;

    /// How the task is cut up. Ranks may differ only in [`Plan::lends`].
    fn plan(&self, task: &Task) -> Plan;

    /// Appends this rank's steps for one of the plan's rounds.
    fn round(&self, task: &Task, plan: &Plan, round: usize, steps: &mut Steps);
}

/// How a task is cut into messages. Each round has one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    pub rounds: usize,
    /// The most bytes of one block in one message.
    pub piece: usize,
    pub tier: Tier,
    /// Whether peers read this rank's input where it lies.
    pub lends: bool,
}

/// The forced algorithm if it can do the task, or else the cheapest.
#[inline]
pub(crate) fn select(task: &Task, forced: Option<&'static dyn Algorithm>) -> &'static dyn Algorithm {
    if let Some(forced) = forced.filter(|forced| forced.cost(task).is_some()) {
        return forced;
    }
    let able = ALGORITHMS.iter().filter_map(|&algorithm| Some((algorithm.cost(task)?, algorithm)));
    able.min_by_key(|&(cost, _)| cost).expect("every kind of call has an algorithm").1
}

/// The algorithms that can be forced: those that do collectives.
pub(crate) fn for_collectives() -> impl Iterator<Item = &'static dyn Algorithm> {
    ALGORITHMS.iter().copied().filter(|algorithm| algorithm.name() != lane::Lane.name())
}

/// What one more exchange of flags between `ranks` costs.
fn sync_cost(ranks: usize) -> usize {
    4096 + 512 * ranks
}

/// The offset and length of piece `index` of a block of `bytes`. Past the end it is empty.
#[inline]
fn piece_of(bytes: usize, piece: usize, index: usize) -> (usize, usize) {
    let start = (index * piece).min(bytes);
    (start, piece.min(bytes - start))
}
