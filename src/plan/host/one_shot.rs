//! Every sender offers its input, and every receiver takes its part from each: one hop, for any collective.
//!
//! Long blocks go in equal pieces. A rank offers piece `k` before it takes piece `k - 1`, so that a peer that
//! is a little late delays nobody.

use std::ops::Range;

use super::{HostAlgorithm, Shape, Swap, parts};
use crate::plan::{Kind, LINE, Operand, Route, Step, Steps, Task, piece_of};

pub(super) struct OneShot;

/// Where the root only sends or only receives, both ends work at once if a block has this many pieces.
const PIPELINE_PIECES: usize = 4;
/// Below this, a piece costs more to announce than the overlap saves.
const MIN_PIPELINE_PIECE: usize = 16 << 10;

/// The blocks of an all-gather from which it pays to write a copy for each reader, and for how many ranks.
const MIN_FANNED_BLOCK: usize = 8 << 10;
const FANNING_RANKS: Range<usize> = 3..9;

/// Short enough not to delay other queues, or the check that peers are alive.
const ZERO_COPY_PIECE: usize = 1 << 20;

impl HostAlgorithm for OneShot {
    fn name(&self) -> &'static str {
        "one_shot"
    }

    fn cost(&self, task: &Task) -> Option<usize> {
        let blocks_moved = task.size - usize::from(task.kind.has_root());
        // Every rank reduces everything, which between two ranks decides it only for long buffers.
        let reducing = if task.kind == Kind::AllReduce { task.longest / 24 * (task.size - 1) } else { 0 };
        Some(task.longest.saturating_mul(blocks_moved).saturating_add(reducing))
    }

    fn shape(&self, task: &Task) -> Shape {
        if task.route == Route::ZeroCopy {
            return Shape {
                rounds: task.longest.div_ceil(ZERO_COPY_PIECE),
                piece: ZERO_COPY_PIECE,
                shares_input: has_readers(task),
                ..Shape::default()
            };
        }
        let fans_out = fans_out(task);
        let deals = task.kind.deals() || fans_out;
        let blocks = if deals { task.size } else { 1 };
        let swaps = !task.kind.has_root() && (deals || task.size == 2);
        let (piece, rounds) = if task.longest <= LINE {
            (task.longest, 1)
        } else {
            let mut piece = task.longest;
            if task.kind.has_root() {
                piece = piece.min((piece / PIPELINE_PIECES).max(MIN_PIPELINE_PIECE));
            }
            let piece = piece.next_multiple_of(LINE).min(task.slot(swaps) / blocks / LINE * LINE);
            let piece = task.longest.div_ceil(task.longest.div_ceil(piece)).next_multiple_of(LINE);
            (piece, task.longest.div_ceil(piece))
        };
        // In place, a rank would overwrite what its peers are still reading. And in any all-reduce, they would
        // take from its cache what it has yet to reduce.
        let needs_input = task.kind == Kind::AllReduce || task.kind == Kind::AllToAll && task.in_place;
        let shares_input = task.can_share_input && has_readers(task) && !needs_input;
        let (stride, tier) = parts::lay_out(task, blocks, piece);
        let swap = match (swaps, deals) {
            (false, _) => Swap::Never,
            (true, false) => Swap::Whole,
            (true, true) => Swap::Parts(stride),
        };
        Shape {
            rounds,
            piece,
            stride,
            tier,
            shares_input,
            swap: swap.in_tier(tier),
            swapped_messages: rounds,
            fans_out,
        }
    }

    fn round(&self, task: &Task, shape: &Shape, round: usize, steps: &mut Steps) {
        if round == 0 || has_readers(task) {
            steps.push(Step::Claim(round));
            if has_readers(task) && !shape.shares_input {
                stage(task, shape, round, steps);
            }
            steps.push(Step::Signal(round));
        }
        if task.sends() && task.receives() && !task.kind.reduces() && !task.in_place {
            let (origin, block) = task.sent.of(task.rank);
            let (skip, bytes) = piece_of(block, shape.piece, round);
            steps.copy(
                Operand::Input(origin + skip),
                Operand::Output(task.received.of(task.rank).0 + skip),
                bytes,
            );
        }
        if round > 0 {
            take(task, shape, round - 1, steps);
        }
        if round + 1 == shape.rounds {
            take(task, shape, round, steps);
            if shape.shares_input {
                steps.push(Step::Drain(round));
            }
        }
    }
}

/// Whether an all-gather writes a copy for each reader. It then has no line to take back from several, which costs
/// most where cores lie far apart. Ranks that share their inputs would only be slowed by the shorter pieces.
fn fans_out(task: &Task) -> bool {
    let gains = task.machine.has_far_caches && task.gains_by_swaps() && !task.has_windows;
    gains
        && task.kind == Kind::AllGather
        && task.longest >= MIN_FANNED_BLOCK
        && FANNING_RANKS.contains(&task.size)
}

/// Whether another rank reads this one's input.
fn has_readers(task: &Task) -> bool {
    task.sends() && task.receivers() != (task.rank..task.rank + 1)
}

/// Where a sender's message holds the piece for `receiver`.
fn offset_for(task: &Task, shape: &Shape, receiver: usize) -> usize {
    if task.kind.deals() || shape.fans_out { receiver * shape.stride } else { 0 }
}

fn stage(task: &Task, shape: &Shape, message: usize, steps: &mut Steps) {
    let mut stage_for = |receivers: Range<usize>| {
        let (origin, block) = task.sent.of(receivers.start);
        let (skip, bytes) = piece_of(block, shape.piece, message);
        let to =
            Operand::Message { rank: task.rank, message, offset: offset_for(task, shape, receivers.start) };
        steps.copy(Operand::Input(origin + skip), to, bytes * receivers.len());
    };
    if task.kind.deals() && shape.is_short() && !task.uneven && shape.stride == task.longest {
        // The blocks lie as they do in the input.
        [0..task.rank, task.rank + 1..task.size].into_iter().for_each(stage_for);
    } else if task.kind.deals() || shape.fans_out {
        (0..task.size)
            .filter(|&receiver| receiver != task.rank)
            .for_each(|receiver| stage_for(receiver..receiver + 1));
    } else {
        stage_for(0..1);
    }
}

fn take(task: &Task, shape: &Shape, message: usize, steps: &mut Steps) {
    let only_sends = task.kind.only_root_sends() && task.sends() || !task.receives();
    if !only_sends {
        // A receiver must hear from all ranks. If that is all there is to wait for, their flags can come together.
        let hears_all_at_once = shape.is_short() || !task.kind.only_root_sends();
        steps.wait(if hears_all_at_once { 0..task.size } else { task.senders() }, message);
        let offset = offset_for(task, shape, task.rank);
        if task.kind.reduces() {
            let (skip, bytes) = piece_of(task.received.longest(), shape.piece, message);
            let origin = task.origin(task.rank) + skip;
            steps.push(Step::ReduceAll { message, offset, origin, to: Operand::Output(skip), bytes });
        } else if task.kind.collects() && shape.is_short() && !task.uneven {
            steps.push(Step::CopyAll {
                message,
                offset,
                origin: task.origin(task.rank),
                bytes: task.longest,
            });
        } else {
            // Each rank starts after itself, so that they do not all read the same sender at once.
            let Range { start, end } = task.senders();
            for rank in (start.max(task.rank + 1)..end).chain(start..end.min(task.rank)) {
                let (destination, block) = task.received.of(rank);
                let (skip, bytes) = piece_of(block, shape.piece, message);
                let from = Operand::Offer { rank, message, offset, origin: task.origin(rank) + skip };
                steps.copy(from, Operand::Output(destination + skip), bytes);
            }
        }
        if message == 0 && !hears_all_at_once {
            steps.wait(0..task.size, 0);
        }
    }
    steps.push(Step::Release(message));
}
