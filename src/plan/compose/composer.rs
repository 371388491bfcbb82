//! Takes the stages of one chunk in order, and adds up their costs or writes the steps of one phase.
//!
//! A network stage with `n` hops has phases `0..=n`. Its last phase, the stages inside the host that follow, and the
//! first phase of the next network stage are together one phase of the chunk.

use super::host_stage::HostStage;
use super::{Chunk, Composition};
use crate::plan::network::{Block, Script, Stage, View};
use crate::plan::{Buffer, Kind, LINE, Step, Steps, Task, Topology, link};

/// What one chunk takes.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    pub hops: usize,
    pub scratch: usize,
    network: f64,
    delay: f64,
    /// The work inside a host: of all the stages, and of the longest.
    host: f64,
    longest_on_host: f64,
}

impl Cost {
    /// With a root, the stages before and after the network are mostly on different hosts, and so overlap.
    pub fn time(&self, chunks: usize, has_root: bool) -> f64 {
        let each_later_chunk = self.network + if has_root { self.longest_on_host } else { self.host };
        self.network + self.delay + self.host + (chunks - 1) as f64 * each_later_chunk
    }
}

/// A collective among ranks on different hosts.
pub(super) struct NetworkStage<'a> {
    pub kind: Kind,
    pub block: usize,
    /// See [`Stage::is_packed`].
    pub is_packed: bool,
    /// By receiver, and by sender.
    pub inputs: View<'a>,
    pub outputs: View<'a>,
}

/// The ranks that do a network stage together.
pub(super) struct Team<'a> {
    pub size: usize,
    /// This rank's number in the team, if it is in one.
    pub member: Option<usize>,
    pub root: usize,
    pub rank_of: &'a dyn Fn(usize) -> usize,
}

/// The inputs of a reduction: in the caller's buffer, or else converted into scratch memory.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    widened: Option<Block>,
    stride: usize,
    growth: usize,
}

impl Operands {
    /// Operand `index`, which is made of `elements`.
    pub fn get(self, index: usize, elements: Block) -> Block {
        self.widened.map_or(elements, |all| all.piece(index, self.stride).take(elements.bytes * self.growth))
    }
}

pub(super) struct Composer<'a> {
    pub task: &'a Task,
    pub topology: &'a Topology,
    plan: &'a Composition,
    /// Of the stages so far. `None` once the network algorithm has refused one.
    pub cost: Option<Cost>,
    /// What is left of the chunk's workspace starts here.
    free: usize,
    /// The phase to write and the chunk's group, unless only the cost is wanted.
    output: Option<((usize, usize), &'a mut Steps)>,
}

impl<'a> Composer<'a> {
    pub fn measuring(plan: &'a Composition, task: &'a Task, topology: &'a Topology) -> Self {
        Self { task, topology, plan, cost: Some(Cost::default()), free: 0, output: None }
    }

    pub fn writing(
        plan: &'a Composition,
        task: &'a Task,
        topology: &'a Topology,
        (phase, group): (usize, usize),
        steps: &'a mut Steps,
    ) -> Self {
        let output = Some(((phase, group), steps));
        Self { free: group * topology.workspace, output, ..Self::measuring(plan, task, topology) }
    }

    /// Every rank must ask for the same amounts, since they decide the length of a chunk.
    pub fn scratch(&mut self, bytes: usize) -> Block {
        let (offset, padded) = (self.free, bytes.next_multiple_of(LINE));
        self.free += padded;
        self.cost.iter_mut().for_each(|cost| cost.scratch += padded);
        Block { buffer: Buffer::Scratch, offset, bytes }
    }

    /// Counts work that has no hop, and gives the steps to append to if it is in the phase to write.
    pub fn local_work(&mut self, time: f64) -> Option<&mut Steps> {
        let cost = self.cost.as_mut()?;
        (cost.host, cost.longest_on_host) = (cost.host + time, cost.longest_on_host.max(time));
        self.output.as_mut().filter(|((phase, _), _)| *phase == cost.hops).map(|(_, steps)| &mut **steps)
    }

    /// Copies `count` blocks of up to `bytes`.
    pub fn copy(&mut self, count: usize, bytes: usize, from: View<'_>, to: View<'_>) {
        let task = self.task;
        if let Some(steps) = self.local_work(link::memory(count, count * bytes)) {
            (0..count).for_each(|index| from(index).copy_to(to(index), task, steps));
        }
    }

    /// Readies `count` blocks of the input, of up to `bytes`, to be reduced.
    pub fn operands(&mut self, count: usize, bytes: usize, elements: View<'_>) -> Operands {
        let (widens, growth) =
            (self.plan.wide && self.task.partial().widens, self.task.grown(1, self.plan.wide));
        let operands = Operands {
            widened: widens.then(|| self.scratch(count * bytes * growth)),
            stride: bytes * growth,
            growth,
        };
        if widens && let Some(steps) = self.local_work(link::memory(count, count * bytes * growth)) {
            for (index, from) in (0..count).map(elements).enumerate() {
                let to = operands.get(index, from).at();
                steps.push(Step::Convert { from: from.at(), to, bytes: from.bytes, widens });
            }
        }
        operands
    }

    /// Where the last reduction for `result` goes, which has up to `bytes`. [`narrow`](Self::narrow) must follow.
    pub fn sum_for(&mut self, chunk: &Chunk<'_>, result: Block, bytes: usize) -> Block {
        if chunk.narrows() {
            self.scratch(bytes * chunk.growth).take(result.bytes * chunk.growth)
        } else {
            result
        }
    }

    /// Turns the sum into the result, if they differ and this rank `has_sum`.
    pub fn narrow(&mut self, chunk: &Chunk<'_>, sum: Block, result: Block, has_sum: bool) {
        let time = link::memory(1, self.plan.piece * chunk.growth);
        if chunk.narrows()
            && let Some(steps) = self.local_work(time).filter(|_| has_sum)
        {
            steps.push(Step::Convert { from: sum.at(), to: result.at(), bytes: result.bytes, widens: false });
        }
    }

    pub fn on_host(&mut self, chunk: &Chunk<'_>, stage: HostStage<'_>) {
        let is_wanted = stage.is_here && !self.task.is_network_only;
        if let Some(steps) = self.local_work(stage.time(chunk.hosts.largest)).filter(|_| is_wanted) {
            stage.write(chunk, steps);
        }
    }

    /// A stage on every rail at once.
    pub fn on_rails(&mut self, chunk: &Chunk<'_>, stage: NetworkStage<'_>) {
        let rank_of = &|host| chunk.rank_at(host, chunk.rail()).expect("every host is on each rail");
        let member = (chunk.rail() < chunk.rails).then_some(chunk.host);
        self.on_network(Team { size: chunk.hosts.count(), member, root: chunk.root_host, rank_of }, stage);
    }

    pub fn on_network(&mut self, team: Team<'_>, stage: NetworkStage<'_>) {
        let (NetworkStage { kind, block, is_packed, inputs, outputs }, hosts) = (stage, &self.topology.hosts);
        let (remote, sharing) = match self.plan.rails {
            Some(rails) => (team.size - 1, rails),
            None => (team.size - hosts.smallest, if kind.has_root() { 1 } else { hosts.largest }),
        };
        let stage =
            Stage { kind, size: team.size, block, is_packed, remote, sharing, link: self.topology.link };
        let network = self.plan.algorithm.network;
        let (Some(before), Some(estimate)) = (self.cost, network.estimate(&stage)) else {
            self.cost = None;
            return;
        };
        // A message should still be in the cache when it is used, so no block fills the workspace.
        let scratch = self.scratch(estimate.scratch.max(2 * block));
        self.cost = self.cost.map(|cost| Cost {
            hops: cost.hops + estimate.hops,
            network: cost.network + estimate.work,
            delay: cost.delay + estimate.delay,
            ..cost
        });
        if let (Some(((phase, group), steps)), Some(member)) = (&mut self.output, team.member)
            && let Some(phase) = phase.checked_sub(before.hops).filter(|&phase| phase <= estimate.hops)
        {
            let script = &mut Script {
                stage,
                member,
                root: team.root,
                in_place: [kind, self.task.kind] == [Kind::AllToAll; 2]
                    && self.task.in_place
                    && self.plan.rails.is_none(),
                scratch,
                rank_of: team.rank_of,
                inputs,
                outputs,
                wide: self.plan.wide,
                group: *group,
                task: self.task,
                steps,
            };
            network.phase(phase, script);
        }
    }
}
