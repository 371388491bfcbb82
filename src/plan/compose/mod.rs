//! Collectives across hosts, as a host's algorithm, then a network's, then a host's again.
//!
//! A call is cut into chunks. Each collective is a function that lists the stages of one chunk for a [`Composer`],
//! which either adds up their costs or writes their steps. Several chunks are under way at once, at different stages,
//! so that work inside the hosts overlaps with the transfers between them.

mod blocks;
mod chunk;
mod composer;
mod compressed;
mod host_stage;
mod node_aware;
mod slices;

use oxccl_backend::{Compression, ReduceOp};

use super::network::{ALGORITHMS, Algorithm, Teams};
use super::{Hosts, Kind, LINE, Step, Steps, Task, Topology};
use chunk::Chunk;
use composer::{Composer, Cost};

/// A queue averages no more integers than this at once.
const MAX_AVERAGED: usize = 256;

/// Up to this many bytes, partials cost little more than 16-bit floats, and save a rounding.
const MAX_WIDENED: usize = 16 << 10;

/// Shorter chunks would not fill a pipeline any sooner.
const MIN_PIPELINED_PIECE: usize = 8 << 10;

/// One way to do a call. All ranks choose the same.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Composition {
    pub algorithm: &'static Algorithm,
    /// How many ranks of each host use the network. `None` if every rank counts as a host of its own.
    pub(super) rails: Option<usize>,
    /// A reduction between hosts is a reduce-scatter, and then an all-gather or a gather.
    pub(super) splits: bool,
    /// Ranks reduce and send partials, not elements.
    pub(super) wide: bool,
    /// What they send in place of either.
    pub(super) compression: Compression,
    /// The most bytes of one block in one chunk.
    pub(super) piece: usize,
    pub(super) chunks: usize,
    /// How many chunks are under way at once. Chunk `c` has the workspace and the transfers of group `c % groups`.
    groups: usize,
    /// Of one chunk, in all its stages.
    pub(super) hops: usize,
    /// `OXCCL_ALGO`, which may also name the hosts' algorithm.
    forced: Option<&'static str>,
}

impl Composition {
    /// Takes the cheapest composition of the algorithm named `forced` if it has any, or else of all.
    pub(super) fn new(task: &Task, topology: &Topology, forced: Option<&'static str>) -> Self {
        let mut best: Option<((bool, f64), Self)> = None;
        Self::for_each(task, topology, forced, &mut |time, composition| {
            let key = (forced != Some(composition.algorithm.name), time);
            if best.is_none_or(|(least, _)| key < least) {
                best = Some((key, composition));
            }
        });
        best.expect("direct or pairwise can do any task").1
    }

    /// Visits each composition that can do the task, with the time that it would take.
    pub(super) fn for_each(
        task: &Task,
        topology: &Topology,
        forced: Option<&'static str>,
        visit: &mut dyn FnMut(f64, Self),
    ) {
        // A workspace can be too small for a block from each host. The call is then exact.
        for compression in [compressed::choose(task, topology), Compression::Off] {
            let mut has_any = false;
            for algorithm in ALGORITHMS.iter().filter(|algorithm| (algorithm.applies)(kind_of(task))) {
                for rails in rail_counts(algorithm.teams, task, &topology.hosts) {
                    for splits in [false, true] {
                        let draft = Self {
                            algorithm,
                            rails,
                            splits,
                            wide: false,
                            compression,
                            piece: 0,
                            chunks: 0,
                            groups: 0,
                            hops: 0,
                            forced,
                        };
                        if let Some((time, composition)) = draft.cut(task, topology) {
                            visit(time, composition);
                            has_any = true;
                        }
                    }
                }
            }
            if has_any {
                return;
            }
        }
    }

    /// Cuts the call into chunks, and says how long it takes. `None` if this algorithm cannot do it on these rails.
    pub(super) fn cut(mut self, task: &Task, topology: &Topology) -> Option<(f64, Self)> {
        let can_split = matches!(task.kind, Kind::AllReduce | Kind::Reduce)
            && task.longest > 0
            && self.algorithm.teams != Teams::NodeAware;
        // A rank that stands in for its neighbours must know the lengths of their blocks.
        if self.splits && !can_split || self.rails.is_some() && task.uneven && task.kind.has_private_counts()
        {
            return None;
        }
        let block = match self.compression {
            Compression::Off => None,
            _ if self.can_compress(topology) && self.splits == can_split => {
                Some(Compression::BLOCK * task.data_type.size())
            }
            _ => return None,
        };
        (self.wide, self.piece, self.chunks) =
            (self.needs_partials(task, topology)?, block.unwrap_or(LINE), 1);
        // Scratch memory grows with the piece, but for the padding that aligns each of a few blocks.
        let scratch_a_byte = self.cost(task, topology)?.scratch.div_ceil(self.piece).max(1);
        let mut room = (topology.workspace - 8 * LINE) / scratch_a_byte;
        let longest = task.longest.div_ceil(self.pieces_a_block(task, topology));
        let mut best: Option<(f64, Self)> = None;
        while let Some(pieces) = divide(longest, room, block, longest == task.longest) {
            (self.piece, self.chunks) = pieces;
            let Some(cost) = self.cost(task, topology) else { break };
            let time = cost.time(self.chunks, kind_of(task).has_root());
            if best.is_some_and(|(least, _)| least <= time) {
                break;
            }
            best =
                Some((time, Self { hops: cost.hops, groups: self.chunks.min(topology.link.depth), ..self }));
            // Where data flows one way, a host can start on the first chunk while the next is on its way.
            room = if task.kind.has_root() && self.piece > MIN_PIPELINED_PIECE {
                self.piece / 2 + LINE
            } else {
                0
            };
        }
        best
    }

    /// Whether each host's sum goes straight to the owner of its piece, and nothing else crosses the network.
    fn can_compress(&self, topology: &Topology) -> bool {
        self.algorithm.network.reduces_at_once()
            && self.algorithm.teams != Teams::NodeAware
            && self.hosts(topology).count() == topology.hosts.count()
    }

    /// Whether the stages must pass on partials, to keep the promises on rounding. `None` if even that would not.
    fn needs_partials(&self, task: &Task, topology: &Topology) -> Option<bool> {
        let is_at_once = self.algorithm.network.reduces_at_once();
        if task.longest == 0 {
            return Some(false);
        }
        if is_at_once && self.rails.is_none() {
            let is_long_average = task.op.is_average() && task.size > MAX_AVERAGED;
            return Some(task.kind.reduces() && (task.op == ReduceOp::PreMulSum || is_long_average));
        }
        // An 8-bit float has too few digits for that, and would saturate on the way.
        let may_round_twice = matches!(task.op, ReduceOp::Sum | ReduceOp::Product)
            && task.data_type.size() > 1
            && task.longest > MAX_WIDENED
            && (is_at_once || self.hosts(topology).count() == 2);
        (!(topology.reproducible && task.order_matters())).then(|| task.needs_partials() && !may_round_twice)
    }

    fn hosts<'a>(&self, topology: &'a Topology) -> &'a Hosts {
        if self.rails.is_some() { &topology.hosts } else { &topology.flat }
    }

    /// Into how many pieces each chunk of the call's longest block is divided.
    fn pieces_a_block(&self, task: &Task, topology: &Topology) -> usize {
        let has_slices =
            !task.kind.deals() && !task.kind.collects() && self.algorithm.teams != Teams::NodeAware;
        let slices = self.rails.filter(|_| has_slices).unwrap_or(1);
        slices * if self.splits { self.hosts(topology).count() } else { 1 }
    }

    fn cost(&self, task: &Task, topology: &Topology) -> Option<Cost> {
        let mut composer = Composer::measuring(self, task, topology);
        self.compose(0, &mut composer);
        composer.cost
    }

    fn compose(&self, number: usize, composer: &mut Composer<'_>) {
        let chunk = Chunk::new(self, composer.task, self.hosts(composer.topology), number);
        let list_stages = match kind_of(composer.task) {
            _ if self.algorithm.teams == Teams::NodeAware => node_aware::any,
            Kind::Broadcast => slices::broadcast,
            Kind::AllGather | Kind::Gather => blocks::gather,
            Kind::ReduceScatter | Kind::Scatter => blocks::scatter,
            Kind::AllToAll if self.rails.is_some() => blocks::all_to_all,
            Kind::AllToAll => blocks::flat_all_to_all,
            _ => slices::reduce,
        };
        list_stages(&chunk, composer);
    }

    /// If the call is an all-reduce in which each rank of this host sends one slice, made of elements: the length of
    /// the slices. A device can then do the stages inside the host, and leave [the rest](Task::is_network_only).
    pub fn slice_per_rank(&self, task: &Task) -> Option<usize> {
        let topology = task.topology.as_deref()?;
        let ranks = topology.hosts.members(topology.hosts.place(task.rank).0).len();
        let applies =
            task.kind == Kind::AllReduce && task.longest > 0 && self.algorithm.teams != Teams::NodeAware;
        (applies && self.rails == Some(ranks) && !(self.wide && task.partial().widens))
            .then(|| self.chunks * self.piece * self.pieces_a_block(task, topology) / ranks)
    }

    /// The groups start at different rounds, so that they are at different stages.
    fn first_round(&self, group: usize) -> usize {
        group * self.hops / self.groups
    }

    pub(super) fn rounds(&self) -> usize {
        self.first_round(self.groups - 1) + self.chunks.div_ceil(self.groups) * self.hops + 1
    }

    /// Takes each group one hop further. A chunk's last phase posts nothing, so the group's next chunk starts with it.
    pub(super) fn write(&self, task: &Task, round: usize, steps: &mut Steps) {
        let (topology, groups) = (task.topology.as_deref().expect("the task spans hosts"), self.groups);
        for group in 0..groups {
            let Some(turn) = round.checked_sub(self.first_round(group)) else { break };
            let (chunk, phase) = (turn / self.hops * groups + group, turn % self.hops);
            let ending = chunk.checked_sub(groups).filter(|&last| phase == 0 && last < self.chunks);
            let due = [ending.map(|last| (last, self.hops)), (chunk < self.chunks).then_some((chunk, phase))];
            if due != [None; 2] {
                steps.push(Step::Await(group));
            }
            for (chunk, phase) in due.into_iter().flatten() {
                self.compose(chunk, &mut Composer::writing(self, task, topology, (phase, group), steps));
            }
        }
    }
}

/// A call with no data only checks that all ranks have made it, as an empty all-reduce does.
fn kind_of(task: &Task) -> Kind {
    if task.longest == 0 { Kind::AllReduce } else { task.kind }
}

/// The values of [`Composition::rails`] that are worth a try.
fn rail_counts(teams: Teams, task: &Task, hosts: &Hosts) -> impl Iterator<Item = Option<usize>> + use<> {
    let (fewest, most) = match teams {
        _ if hosts.largest == 1 => (1, 0),
        Teams::Flat => (1, 0),
        Teams::NodeAware => (hosts.count(), hosts.count().min(hosts.smallest)),
        _ if kind_of(task) == Kind::AllToAll => (hosts.largest, hosts.smallest),
        _ => (1, if task.longest == 0 { 1 } else { hosts.smallest }),
    };
    let doubling =
        std::iter::successors(Some(fewest), move |&rails| (rails < most).then(|| most.min(2 * rails)));
    let flat = matches!(teams, Teams::Flat | Teams::FlatOrRails).then_some(None);
    doubling.filter(move |&rails| rails <= most).map(Some).chain(flat)
}

/// The piece for blocks of `longest` bytes if there is `room` for it, and how many pieces a block has. Pieces are about
/// equal, and hold whole elements of any type, or else whole `unit`s. A block that `is_whole` holds whole elements itself.
fn divide(longest: usize, room: usize, unit: Option<usize>, is_whole: bool) -> Option<(usize, usize)> {
    let unit = unit.unwrap_or(if room >= 16 * LINE && longest >= 16 * LINE { LINE } else { 8 });
    let room = Some(room / unit * unit).filter(|&room| room > 0)?;
    if is_whole && longest <= room {
        return Some((longest, 1));
    }
    let piece = longest.div_ceil(longest.div_ceil(room)).next_multiple_of(unit);
    Some((piece, longest.div_ceil(piece)))
}
