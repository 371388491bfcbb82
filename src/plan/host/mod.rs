//! Algorithms for ranks that share memory.
//!
//! A rank copies data into its own messages, or shares its input, and the others read it. None writes a peer's
//! buffers. Message 0 comes from every rank, and every rank that receives anything waits for all of them, which is
//! how a disagreement is found.

mod chain;
mod one_shot;
mod parts;
mod swap;
mod two_shot;

use std::fmt;

use oxccl_backend::ring::{Capacity, Tier};

use super::{Buffer, Exchange, Step, Steps, Task};

pub(crate) use swap::{Location, Swap, Turns};

/// Between equal costs the earlier wins.
pub(super) static ALGORITHMS: &[&dyn HostAlgorithm] =
    &[&one_shot::OneShot, &two_shot::TwoShot, &chain::Chain];

pub(crate) trait HostAlgorithm: Sync {
    /// The name that `OXCCL_ALGO` takes.
    fn name(&self) -> &'static str;

    /// The time that the slowest rank needs, in bytes that a core could move meanwhile, or `None` if the algorithm
    /// cannot do the task. It reads only what all ranks share.
    fn cost(&self, task: &Task) -> Option<usize>;

    /// How the task is cut up. Ranks may differ only in [`Shape::shares_input`].
    fn shape(&self, task: &Task) -> Shape;

    /// Appends this rank's steps for one round.
    fn round(&self, task: &Task, shape: &Shape, round: usize, steps: &mut Steps);
}

impl fmt::Debug for dyn HostAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How a task is cut into rounds, each of which has one message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    pub rounds: usize,
    /// The most bytes of one block in one message.
    pub piece: usize,
    /// From one rank's part of a message to the next.
    pub stride: usize,
    pub tier: Tier,
    /// Whether peers read this rank's input in place.
    pub shares_input: bool,
    pub swap: Swap,
    /// How many of the first messages carry the parts that are swapped.
    pub swapped_messages: usize,
    /// Even data for all receivers is written into each one's part, so that no line has two readers.
    pub fans_out: bool,
}

impl Shape {
    /// Whether the call is one message that fits a cell.
    fn is_short(&self) -> bool {
        self.rounds == 1 && self.fits_cells()
    }

    /// Data that does not travel in its messages has a short tier at any length.
    fn fits_cells(&self) -> bool {
        matches!(self.tier, Tier::Line | Tier::Cell)
            && self.piece <= Capacity::CELL
            && self.swap == Swap::Never
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct HostPlan {
    pub algorithm: &'static dyn HostAlgorithm,
    pub shape: Shape,
}

impl HostPlan {
    pub(super) fn new(task: &Task, forced: Option<&str>) -> Self {
        let rank = |&algorithm: &&'static dyn HostAlgorithm| {
            Some(((forced != Some(algorithm.name()), algorithm.cost(task)?), algorithm))
        };
        let (_, algorithm) =
            ALGORITHMS.iter().filter_map(rank).min_by_key(|&(key, _)| key).expect("one_shot can do any task");
        Self { algorithm, shape: algorithm.shape(task) }
    }

    /// Appends the steps of one round. The task's input lies in `input`.
    pub(super) fn write(&self, task: &Task, input: Buffer, round: usize, steps: &mut Steps) {
        let shape @ Shape { rounds, tier, swap, swapped_messages, .. } = self.shape;
        if round == 0 {
            steps.push(Step::Begin(Exchange {
                kind: task.kind,
                messages: rounds,
                tier,
                swap,
                swapped_messages,
                is_short: shape.fits_cells(),
                shared: shape.shares_input.then_some(input),
            }));
        }
        self.algorithm.round(task, &shape, round, steps);
        if round + 1 == rounds {
            steps.push(Step::End);
        }
    }
}
