//! Decides who sends which range to whom: arithmetic that turns a [`Task`] into [`Step`]s, with no I/O.
//!
//! A [`host`] algorithm serves ranks that share memory, and a [`network`] algorithm ranks that send and receive.
//! [`compose`] joins the two kinds for a communicator that spans hosts.

pub(crate) mod call;
#[cfg(test)]
pub(crate) mod checker;
mod compose;
pub(crate) mod device;
mod host;
mod link;
mod network;
#[cfg(test)]
mod pairing;
#[cfg(test)]
mod simulator;
mod sorted;
mod step;
mod task;
mod topology;

use compose::Composition;
use host::HostPlan;

pub(crate) use host::{Location, Swap, Turns};
pub(crate) use link::Link;
pub(crate) use sorted::sorted;
pub(crate) use step::{Buffer, Exchange, Operand, Step, Steps};
pub(crate) use task::{Blocks, Kind, MIN_HELPER_THREADS, Machine, Route, Task};
pub(crate) use topology::{Hosts, Topology};

/// A cache line. Pieces start on one, so no element is split and no two readers share a line.
pub(crate) const LINE: usize = 64;

/// A smaller input is copied in less time than it takes to hear that its readers have finished.
pub(crate) const MIN_ZERO_COPY: usize = 4096;

/// The algorithm for a collective, and how it is cut into rounds.
///
/// The choice reads only what all ranks share: ranks that chose differently would hang.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Plan {
    OneHost(HostPlan),
    Composed(Composition),
}

impl Plan {
    /// Takes the algorithm named `forced` if it can do the task, or else the cheapest.
    #[inline(always)]
    pub fn new(task: &Task, forced: Option<&'static str>) -> Self {
        match &task.topology {
            None => Self::OneHost(HostPlan::new(task, forced)),
            Some(topology) => Self::Composed(Composition::new(task, topology, forced)),
        }
    }

    pub fn algorithm(&self) -> &'static str {
        match self {
            Self::OneHost(plan) => plan.algorithm.name(),
            Self::Composed(plan) => plan.algorithm.name,
        }
    }

    pub fn rounds(&self) -> usize {
        match self {
            Self::OneHost(plan) => plan.shape.rounds,
            Self::Composed(plan) => plan.rounds(),
        }
    }

    /// See [`Composition::slice_per_rank`].
    pub fn slice_per_rank(&self, task: &Task) -> Option<usize> {
        if let Self::Composed(plan) = self { plan.slice_per_rank(task) } else { None }
    }

    /// Appends this rank's steps for one round.
    #[inline(always)]
    pub fn write(&self, task: &Task, round: usize, steps: &mut Steps) {
        match self {
            Self::OneHost(plan) => plan.write(task, Buffer::Input, round, steps),
            Self::Composed(plan) => plan.write(task, round, steps),
        }
    }
}

/// The names that `OXCCL_ALGO` takes.
pub(crate) fn algorithms() -> impl Iterator<Item = &'static str> {
    let variants = network::NAMES.chunk_by(|a, b| a == b);
    host::ALGORITHMS.iter().map(|algorithm| algorithm.name()).chain(variants.map(|variants| variants[0]))
}

/// The offset and length of piece `index` of a block of `bytes`. Past the end it is empty.
#[inline]
fn piece_of(bytes: usize, piece: usize, index: usize) -> (usize, usize) {
    let start = (index * piece).min(bytes);
    (start, piece.min(bytes - start))
}
