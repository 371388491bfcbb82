//! Who sends which range to whom: pure arithmetic that turns a [`Task`] into [`Step`]s.
//!
//! Those of one host are here, and those of several in [`network`].
//!
//! On one host a rank offers data in its own messages, or shares_input its input, and the others read it. None
//! writes a peer's memory. Message 0 of a collective comes from every rank, and every
//! rank that receives anything waits for all of them, which is how a disagreement is found.

pub(crate) mod call;
#[cfg(test)]
pub(crate) mod checker;
pub(crate) mod device;
mod network;
mod one_shot;
#[cfg(test)]
mod pairing;
mod parts;
mod send_recv;
#[cfg(test)]
mod simulator;
mod step;
mod swap;
mod task;
mod topology;
mod two_shot;

pub(crate) use step::{Operand, Step, Steps};
pub(crate) use swap::{Swap, Turns};
pub(crate) use task::{Blocks, Kind, Machine, Route, TEAM, Task};
pub(crate) use topology::{Hosts, Topology};

use oxccl_backend::ring::{Capacity, Tier};

/// The selector's choices on one host. Between equal costs the earlier wins.
static ALGORITHMS: &[&dyn Algorithm] = &[&one_shot::OneShot, &two_shot::TwoShot, &send_recv::SendRecv];

/// The scratch memory that the sends to one peer, or the receives from one, need across hosts.
pub(crate) const STREAM_SCRATCH: usize = network::Stream::SCRATCH;

/// A cache line. Pieces start on one, so no element is split and no two readers share a line.
pub(crate) const LINE: usize = 64;

/// A way to carry out a task.
pub(crate) trait Algorithm: Sync {
    /// The name that `OXCCL_ALGO` takes.
    fn name(&self) -> &'static str;

    /// The time that the slowest rank needs, in bytes that a core could move meanwhile, or `None` if
    /// the algorithm cannot do the task. It reads only what all ranks share.
    fn cost(&self, task: &Task) -> Option<usize>;

    /// How the task is cut up. Ranks may differ only in [`Plan::shares_input`].
    fn plan(&self, task: &Task) -> Plan;

    /// Appends this rank's steps for one of the plan's rounds.
    fn round(&self, task: &Task, plan: &Plan, round: usize, steps: &mut Steps);
}

/// How a task is cut into rounds. On one host, each has one message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    pub rounds: usize,
    /// The most bytes of one block in one message.
    pub piece: usize,
    /// From one rank's part of a message to the next.
    pub stride: usize,
    pub tier: Tier,
    /// Whether peers read this rank's input where it lies.
    pub shares_input: bool,
    pub swap: Swap,
    /// How many of the first messages carry the parts that are swapped.
    pub swapped_messages: usize,
    /// Even what all receivers get lies in their own parts, so that no line has two readers.
    pub fans_out: bool,
    /// Across hosts.
    pub shape: network::Shape,
}

impl Plan {
    /// Whether the call is one message that fits a cell. A route with no payloads has a short tier at any length.
    #[inline(always)]
    pub fn is_short(&self) -> bool {
        self.rounds == 1 && matches!(self.tier, Tier::Line | Tier::Cell) && self.piece <= Capacity::CELL
    }
}

/// The forced algorithm if it can do the task, or else the cheapest.
#[inline]
pub(crate) fn select(task: &Task, forced: Option<&'static dyn Algorithm>) -> &'static dyn Algorithm {
    let choices = if task.topology.is_none() { ALGORITHMS } else { network::ALGORITHMS };
    let is_forced = |choice: &&&dyn Algorithm| forced.is_some_and(|forced| forced.name() == choice.name());
    if let Some(&forced) = choices.iter().find(is_forced).filter(|forced| forced.cost(task).is_some()) {
        return forced;
    }
    let able = choices.iter().filter_map(|&algorithm| Some((algorithm.cost(task)?, algorithm)));
    able.min_by_key(|&(cost, _)| cost).expect("every kind of call has an algorithm").1
}

/// The algorithms that can be forced: those that do collectives in any memory.
pub(crate) fn for_collectives() -> impl Iterator<Item = &'static dyn Algorithm> {
    let special = [send_recv::SendRecv.name(), network::Stream.name()];
    ALGORITHMS
        .iter()
        .chain(network::ALGORITHMS)
        .copied()
        .filter(move |algorithm| !special.contains(&algorithm.name()))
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
