//! All-reduce and reduce in two hops: owners each reduce one slice, and receivers collect the results.
//!
//! The buffer goes in chunks, with a slice for each owner. Message `k` has a part for each rank, with the
//! sender's input for that rank's slice of chunk `k`. It also carries the sender's result for chunk `k - 1`,
//! so a chunk costs one exchange of flags, not two. A result lies in the sender's own part or, if it has one
//! reader and a swap pays, in that reader's.

use std::ops::Range;

use super::{HostAlgorithm, Shape, Swap, parts};
use crate::plan::{Kind, LINE, Operand, Step, Steps, Task, piece_of};

pub(super) struct TwoShot;

const MIN_REDUCE_CHUNK: usize = 64 << 10;

/// The root of a longer reduce has enough to do with collecting. That of a shorter one gains more by the swaps, which
/// need every rank to read as much as it writes.
const MIN_BYTES_TO_EXCUSE_ROOT: usize = 512 << 10;

/// Every owner polls every rank's flag, so a very short reduce is quicker with fewer owners.
const MIN_REDUCE_SLICE: usize = 256;

/// The ranks that reduce: the first `count`, not counting one that is excused.
struct Owners {
    count: usize,
    excused: Option<usize>,
}

impl Owners {
    fn of(task: &Task) -> Self {
        let useful = task.longest.div_ceil(MIN_REDUCE_SLICE);
        if task.kind == Kind::Reduce && (useful < task.size || task.longest >= MIN_BYTES_TO_EXCUSE_ROOT) {
            Self { count: useful.min(task.size - 1), excused: Some(task.peer) }
        } else {
            Self { count: task.size, excused: None }
        }
    }

    fn slice_of(&self, rank: usize) -> Option<usize> {
        let index = match self.excused {
            Some(excused) if rank == excused => return None,
            Some(excused) if rank > excused => rank - 1,
            _ => rank,
        };
        (index < self.count).then_some(index)
    }

    /// It includes the excused rank if there are owners after that.
    fn ranks(&self) -> Range<usize> {
        0..self.count + usize::from(self.excused.is_some_and(|excused| excused < self.count))
    }
}

/// One owner's part of one chunk.
struct Slice {
    origin: usize,
    bytes: usize,
}

struct Chunk<'a> {
    owners: &'a Owners,
    start: usize,
    bytes: usize,
    /// A short last chunk is divided evenly too.
    slice_bytes: usize,
}

impl<'a> Chunk<'a> {
    fn new(task: &Task, shape: &Shape, owners: &'a Owners, index: usize) -> Self {
        let (start, bytes) = piece_of(task.longest, shape.piece * owners.count, index);
        let slice_bytes = bytes.div_ceil(owners.count).next_multiple_of(LINE);
        Self { owners, start, bytes, slice_bytes }
    }

    fn slice(&self, rank: usize) -> Option<Slice> {
        let index = self.owners.slice_of(rank)?;
        let (skip, bytes) = piece_of(self.bytes, self.slice_bytes, index);
        Some(Slice { origin: self.start + skip, bytes })
    }

    /// The slices of the other ranks, starting after this one so that they are not all read in step.
    fn others(&self, task: &Task) -> impl Iterator<Item = (usize, Slice)> {
        (task.rank + 1..task.size).chain(0..task.rank).filter_map(|rank| Some((rank, self.slice(rank)?)))
    }
}

impl HostAlgorithm for TwoShot {
    fn name(&self) -> &'static str {
        "two_shot"
    }

    fn cost(&self, task: &Task) -> Option<usize> {
        match task.kind {
            _ if task.size == 1 || task.longest == 0 => None,
            // One more exchange of flags costs most where every rank polls them all.
            Kind::AllReduce => {
                Some(3 * task.longest - 2 * task.longest / task.size + 2048 + 1536 * task.size)
            }
            Kind::Reduce => Some(2 * task.longest + 4096 + 512 * task.size),
            _ => None,
        }
    }

    fn shape(&self, task: &Task) -> Shape {
        let Owners { count: owners, excused } = Owners::of(task);
        // A root that only collects can do so while the owners reduce the next chunk.
        let min_chunks = if excused.is_some() { (task.longest / MIN_REDUCE_CHUNK).clamp(1, 8) } else { 1 };
        let fans_out =
            task.gains_by_swaps() && (excused.is_some() || task.kind == Kind::AllReduce && task.size == 2);
        let pieces_a_part = 1 + usize::from(result_follows_slice(task, fans_out));
        let room = task.slot(true) / (task.size * pieces_a_part) / LINE * LINE;
        // Equal chunks, since a short last one would leave its round nothing to overlap with.
        let chunks = min_chunks.max(task.longest.div_ceil(room * owners));
        let piece = task.longest.div_ceil(chunks * owners).next_multiple_of(LINE);
        let chunks = task.longest.div_ceil(piece * owners);
        let (stride, tier) = parts::lay_out(task, task.size, piece * pieces_a_part);
        let (swap, shares_input) = (Swap::Parts(stride).in_tier(tier), task.can_share_input);
        Shape {
            rounds: chunks + 1,
            piece,
            stride,
            tier,
            shares_input,
            swap,
            swapped_messages: chunks,
            fans_out,
        }
    }

    fn round(&self, task: &Task, shape: &Shape, round: usize, steps: &mut Steps) {
        let owners = Owners::of(task);
        let chunk = |index| Chunk::new(task, shape, &owners, index);
        let is_last = round + 1 == shape.rounds;

        steps.push(Step::Claim(round));
        if !is_last && !shape.shares_input {
            for (owner, slice) in chunk(round).others(task) {
                let part = Operand::Message { rank: task.rank, message: round, offset: owner * shape.stride };
                steps.copy(Operand::Input(slice.origin), part, slice.bytes);
            }
        }
        let Some(previous) = round.checked_sub(1) else {
            return steps.push(Step::Signal(round));
        };

        let slice = chunk(previous).slice(task.rank);
        if slice.is_some() || task.receives() {
            steps.wait(0..task.size, previous);
        }
        if let Some(Slice { origin, bytes }) = slice {
            let (offset, to) = (task.rank * shape.stride, result(task, shape, task.rank, round));
            steps.push(Step::ReduceAll { message: previous, offset, origin, to, bytes });
            // Now, since its readers will take it from this core's cache.
            if task.receives() {
                steps.copy(to, Operand::Output(origin), bytes);
            }
        }
        steps.push(Step::Signal(round));

        let collect = |message: usize, steps: &mut Steps| {
            if task.receives() && message > 0 {
                for (owner, Slice { origin, bytes }) in chunk(message - 1).others(task) {
                    steps.copy(result(task, shape, owner, message), Operand::Output(origin), bytes);
                }
            }
            steps.push(Step::Release(message));
        };
        collect(previous, steps);
        if is_last {
            // An owner's last message also says that it has finished with shared inputs.
            if task.receives() || shape.shares_input {
                steps.wait(owners.ranks(), round);
            }
            collect(round, steps);
        }
    }
}

/// Whether a result goes to a rank that is an owner too, and so shares a part with its slice.
fn result_follows_slice(task: &Task, fans_out: bool) -> bool {
    fans_out && task.kind == Kind::AllReduce
}

/// Where a message of `owner` holds its result.
fn result(task: &Task, shape: &Shape, owner: usize, message: usize) -> Operand {
    let offset = if result_follows_slice(task, shape.fans_out) {
        (owner ^ 1) * shape.stride + shape.piece
    } else if shape.fans_out {
        task.peer * shape.stride
    } else {
        owner * shape.stride
    };
    Operand::Message { rank: owner, message, offset }
}
