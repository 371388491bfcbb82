//! A long all-reduce or reduce along a chain: each rank adds its input to the piece that the rank before it has left.
//!
//! No rank copies its input before it is reduced, which saves a pass over memory. The chain is in rank order, so it gives
//! the same bits as the other algorithms, for types that need no wider accumulator.
//!
//! Message 0 is empty. Message `k` of rank `r` holds piece `k - 1 - r`, [where](Swap::Chain) that piece has been all along.

use oxccl_backend::ring::{SLOTS, Tier};

use super::{HostAlgorithm, Shape, Swap};
use crate::plan::{Kind, LINE, Operand, Step, Steps, Task, piece_of};

pub(super) struct Chain;

/// A result is collected this many rounds after it is due, so that one late rank does not stop all the others.
const LAG: usize = 3;

/// What a round costs beside its data, in bytes that a core could move meanwhile.
const ROUND_COST: usize = 4096;

/// A longer piece would fill the chain too slowly.
const MAX_PIECE: usize = 64 << 10;

impl HostAlgorithm for Chain {
    fn name(&self) -> &'static str {
        "chain"
    }

    fn cost(&self, task: &Task) -> Option<usize> {
        let applies =
            matches!(task.kind, Kind::AllReduce | Kind::Reduce) && task.longest > 0 && !task.needs_partials();
        if !applies || !Swap::fits_chain(task.size) {
            return None;
        }
        // Helper threads and windows both make the other algorithms' extra pass cheap.
        if task.machine.has_helpers || task.has_windows {
            return Some(usize::MAX);
        }
        let Shape { rounds, piece, .. } = self.shape(task);
        // Every rank of an all-reduce also collects the result, but only the root of a reduce.
        let work = if task.kind == Kind::AllReduce { 9 * piece / 4 } else { 3 * piece / 2 };
        Some(rounds.saturating_mul(work + ROUND_COST))
    }

    fn shape(&self, task: &Task) -> Shape {
        let balanced = (task.longest / task.size).saturating_mul(ROUND_COST).isqrt();
        let piece = balanced.clamp(LINE, MAX_PIECE.min(task.capacity.slot)) / LINE * LINE;
        // The last messages are empty, so that a later claim of a slot also waits for the last piece.
        const { assert!(LAG + 1 >= SLOTS as usize) };
        let rounds = task.longest.div_ceil(piece) + task.size + LAG;
        Shape { rounds, piece, tier: Tier::Line, swap: Swap::Chain(task.size), ..Shape::default() }
    }

    fn round(&self, task: &Task, shape: &Shape, round: usize, steps: &mut Steps) {
        let piece_in = |rank: usize, message: usize| {
            let (origin, bytes) = piece_of(task.longest, shape.piece, message.checked_sub(1 + rank)?);
            (bytes > 0).then_some((Operand::Message { rank, message, offset: 0 }, origin, bytes))
        };
        if round == 0 {
            steps.push(Step::Claim(0));
            steps.push(Step::Signal(0));
            // Every rank has then finished with the slots.
            steps.wait(0..task.size, 0);
        } else if let Some((to, origin, bytes)) = piece_in(task.rank, round) {
            steps.push(Step::Claim(round));
            if let Some(rank) = task.rank.checked_sub(1) {
                steps.wait(rank..rank + 1, round - 1);
                let before = Operand::Message { rank, message: round - 1, offset: 0 };
                let sources = steps.list(&mut [before, Operand::Input(origin)].into_iter());
                steps.push(Step::Reduce { sources, to, bytes, wide: false });
            } else {
                steps.copy(Operand::Input(origin), to, bytes);
            }
            steps.push(Step::Signal(round));
        }

        let (Some(message), last) = (round.checked_sub(LAG), task.size - 1) else { return };
        if let Some((result, origin, bytes)) = piece_in(last, message).filter(|_| task.receives()) {
            steps.wait(last..task.size, message);
            steps.copy(result, Operand::Output(origin), bytes);
        }
        steps.push(Step::Release(if round + 1 == shape.rounds { round } else { message }));
    }
}
