//! Algorithms for ranks on several hosts, made of sends and receives. Between ranks of one host, those
//! go through shared memory.
//!
//! An algorithm cuts its task into chunks, and says what a rank does in each [phase](Phased::phase) of
//! one chunk. A phase starts when the transfers of the one before have finished. [`Pipelined`] keeps
//! several chunks under way at different phases, so that folds and both kinds of transfer overlap.
//!
//! Two ranks post the transfers between them in the same order, and a send may wait for its receive.

mod bruck;
mod butterfly;
mod chunk;
mod circulant;
mod cost;
mod direct;
mod doubling;
mod pairwise;
mod relay;
mod script;
mod shares;
mod stream;
mod tree;

use super::{Algorithm, LINE, Plan, Step, Steps, Task, Topology};
use script::Script;

pub(crate) use stream::Stream;

/// The selector's choices. Between equal costs the earlier wins.
pub(super) static ALGORITHMS: &[&dyn Algorithm] = &[
    &Pipelined(doubling::Doubling),
    &Pipelined(pairwise::Pairwise),
    &Pipelined(tree::Tree::BRANCHING),
    &Pipelined(tree::Tree::RING),
    &Pipelined(direct::Direct::FLAT),
    &Pipelined(direct::Direct::HIERARCHICAL),
    &Pipelined(butterfly::Butterfly),
    &Pipelined(circulant::Circulant),
    &Pipelined(bruck::Bruck),
    &Pipelined(relay::Relay),
    &Stream,
];

/// How a task is cut up. All ranks agree on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    pub chunks: usize,
    pub phases: usize,
    /// The most bytes of one block in one chunk.
    pub piece: usize,
    /// Ranks fold and pass on partials, not elements.
    pub wide: bool,
    /// One of an algorithm's own variants.
    pub variant: usize,
}

trait Phased: Sync {
    fn name(&self) -> &'static str;

    /// The shape and its [cost](Algorithm::cost), if the algorithm can do the task.
    fn shape(&self, task: &Task, topology: &Topology) -> Option<(Shape, usize)>;

    fn phase(&self, chunk: usize, phase: usize, script: &mut Script<'_>);
}

struct Pipelined<A>(A);

/// Chunk `c` goes in lane `c % lanes`, and each lane starts `stagger` rounds after the one before.
struct Schedule {
    lanes: usize,
    stagger: usize,
    /// With one at the end, which only waits.
    rounds: usize,
}

impl Schedule {
    fn of(shape: Shape) -> Self {
        let lanes = shape.chunks.min(Topology::DEPTH);
        let stagger = (shape.phases / lanes).max(1);
        Self {
            lanes,
            stagger,
            rounds: shape.chunks.div_ceil(lanes) * shape.phases + (lanes - 1) * stagger + 1,
        }
    }
}

impl<A: Phased> Algorithm for Pipelined<A> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn cost(&self, task: &Task) -> Option<usize> {
        let topology = task.topology.as_deref().filter(|_| task.kind.is_collective())?;
        self.0.shape(task, topology).map(|(_, cost)| cost)
    }

    fn plan(&self, task: &Task) -> Plan {
        let shape = task.topology.as_deref().and_then(|topology| self.0.shape(task, topology));
        let (shape, _) = shape.expect("only an algorithm with a cost is planned");
        Plan { rounds: Schedule::of(shape).rounds, shape, ..Plan::default() }
    }

    fn round(&self, task: &Task, plan: &Plan, round: usize, steps: &mut Steps) {
        run_round(&self.0, task, plan.shape, round, steps);
    }
}

fn run_round(algorithm: &dyn Phased, task: &Task, shape: Shape, round: usize, steps: &mut Steps) {
    let Schedule { lanes, stagger, rounds } = Schedule::of(shape);
    let topology = task.topology.as_deref().expect("the task was planned");
    for lane in 0..lanes {
        let Some(turn) = round.checked_sub(lane * stagger) else { break };
        let chunk = turn / shape.phases * lanes + lane;
        if chunk < shape.chunks || round + 1 == rounds {
            steps.push(Step::Await(lane));
        }
        if chunk < shape.chunks {
            algorithm.phase(chunk, turn % shape.phases, &mut Script::new(task, topology, shape, lane, steps));
        }
    }
}

/// The piece for blocks of `longest` bytes if there is `room` for it, and how many pieces a block has.
/// Pieces are about equal, and hold whole elements of any type.
fn cut(longest: usize, room: usize) -> Option<(usize, usize)> {
    let unit = if room >= 16 * LINE && longest >= 16 * LINE { LINE } else { 8 };
    let room =
        Some(room.min(oxccl_backend::transport::MAX_TRANSFER / 4) / unit * unit).filter(|&room| room > 0)?;
    let piece = longest.div_ceil(longest.div_ceil(room).max(1)).next_multiple_of(unit).max(unit);
    Some((piece, longest.div_ceil(piece).max(1)))
}

/// Whether folding in stages would be allowed, and if so whether it needs partials.
fn staged_fold(task: &Task, topology: &Topology) -> Option<bool> {
    let order_matters = task.order_matters() && task.longest > 0;
    (!(topology.reproducible && order_matters)).then(|| task.needs_partials())
}
