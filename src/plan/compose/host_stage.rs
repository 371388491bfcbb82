//! A stage inside a host: a [`host`](crate::plan::host) algorithm, run on blocks that need not lie together.
//!
//! The algorithm plans an ordinary call with equal blocks, each made of equal *units*. Its steps are then pointed at
//! where each unit really lies. Whatever a unit lacks of its full length is neither read nor written.

use super::Chunk;
use crate::plan::host::HostPlan;
use crate::plan::network::Block;
use crate::plan::{Buffer, Kind, Link, MIN_ZERO_COPY, Machine, Operand, Step, Steps, Task, link};

/// Ranks are named by their indices on the host.
#[derive(Clone, Copy)]
pub(super) struct HostStage<'a> {
    /// Only whether it reduces and whether it deals counts. The next three fields decide if it has a root.
    pub kind: Kind,
    /// The most ranks of any host that have data, and that want data. A reduction takes the first so many.
    pub senders: usize,
    pub receivers: usize,
    /// The sender or the receiver, where there is only one.
    pub root: usize,
    /// Whether this host does the stage.
    pub is_here: bool,
    /// The units in a block, and the full length of each.
    pub units: usize,
    pub unit: usize,
    /// By sender, receiver and unit. It must be right for other senders too, whose buffers may be read in place.
    pub input: &'a dyn Fn(usize, usize, usize) -> Block,
    /// By sender and unit.
    pub output: &'a dyn Fn(usize, usize) -> Block,
}

/// Where part of a step's operand really lies.
#[derive(Clone, Copy)]
struct Part {
    at: Operand,
    /// How many bytes from there hold data, and how many there are to the end of the unit.
    bytes: usize,
    room: usize,
}

impl HostStage<'_> {
    fn block(&self) -> usize {
        self.units * self.unit
    }

    /// The collective that the host's algorithm runs, unless one rank has only to copy.
    fn collective(&self) -> Option<Kind> {
        let (has_one_sender, has_one_receiver) = (self.senders == 1, self.receivers == 1);
        Some(match (self.kind.reduces(), self.kind.deals()) {
            _ if has_one_sender && has_one_receiver => return None,
            (_, true) if has_one_sender => Kind::Scatter,
            (_, false) if has_one_sender => Kind::Broadcast,
            (true, _) if has_one_receiver => Kind::Reduce,
            (false, _) if has_one_receiver => Kind::Gather,
            (true, true) => Kind::ReduceScatter,
            (true, false) => Kind::AllReduce,
            (false, true) => Kind::AllToAll,
            (false, false) => Kind::AllGather,
        })
    }

    /// On a host of so many ranks.
    pub fn time(&self, ranks: usize) -> f64 {
        let blocks = |count: usize| link::memory(count * self.units, count * self.block());
        let Some(kind) = self.collective() else { return blocks(1) };
        let flags = Link::SHARED_MEMORY.latency + Link::SHARED_MEMORY.cpu(ranks, 0);
        let one_shot = flags + blocks(if kind.deals() { self.receivers } else { 1 } + self.senders);
        if kind.reduces() && !kind.deals() { one_shot.min(2.0 * flags + blocks(4)) } else { one_shot }
    }

    pub fn write(&self, chunk: &Chunk<'_>, steps: &mut Steps) {
        let (whole, rank, size) = (chunk.task, chunk.index, chunk.members().len());
        let Some(kind) = self.collective().filter(|_| size > 1) else {
            let copy = |unit| (self.input)(rank, rank, unit).copy_to((self.output)(rank, unit), whole, steps);
            return (0..if rank == self.root { self.units } else { 0 }).for_each(copy);
        };
        let (first_receiver, block) = (if kind.has_root() { self.root } else { 0 }, self.block());
        let buffer = (self.input)(rank, first_receiver, 0).buffer;
        let is_in_window = match buffer {
            Buffer::Input => whole.can_share_input,
            Buffer::Output => whole.can_share_output,
            Buffer::Scratch => false,
        };
        let gains_in_place = match kind {
            // An owner waits for all who read its block in place, and so is late for the network's next chunk.
            Kind::AllGather if whole.machine.has_far_caches => false,
            _ => block * if kind.deals() { size } else { 1 } >= MIN_ZERO_COPY,
        };
        // A few senders would take too long to write a copy for each reader.
        let has_far_caches = whole.machine.has_far_caches && self.senders >= size;
        let mut task = Task {
            kind,
            rank,
            size,
            peer: self.root,
            longest: block,
            data_type: if chunk.plan.wide { whole.partial().data_type } else { whole.data_type },
            op: if chunk.plan.wide { whole.partial().op } else { whole.op },
            in_place: kind == Kind::AllToAll && whole.in_place && !chunk.has_hosts(),
            can_share_input: is_in_window && gains_in_place,
            has_windows: whole.has_windows && gains_in_place,
            capacity: whole.capacity,
            machine: Machine { has_far_caches, ..whole.machine },
            ..Task::default()
        };
        task.sent.set_equal(block, kind.deals());
        task.received.set_equal(block, kind.collects());

        let (plan, start) = (HostPlan::new(&task, chunk.plan.forced), steps.all.len());
        (0..plan.shape.rounds).for_each(|round| plan.write(&task, buffer, round, steps));
        let end = steps.all.len();
        (start..end).for_each(|index| self.redirect(steps.all[index].clone(), &task, chunk, steps));
        steps.all.drain(start..end);
    }

    /// Appends what `step` of `task` comes to.
    fn redirect(&self, step: Step, task: &Task, chunk: &Chunk<'_>, steps: &mut Steps) {
        match step {
            Step::Copy { from, to, bytes } => {
                self.redirect_work(1, &|_, _| from, (to, bytes), (task, chunk), steps)
            }
            Step::CopyAll { message, offset, origin, bytes } => {
                for rank in (task.rank + 1..task.size).chain(0..task.rank) {
                    let (from, to) =
                        (Operand::Offer { rank, message, offset, origin }, Operand::Output(rank * bytes));
                    self.redirect(Step::Copy { from, to, bytes }, task, chunk, steps);
                }
            }
            Step::Reduce { sources, to, bytes, .. } => {
                let source = &|steps: &Steps, index| steps.operands[sources.start + index];
                self.redirect_work(sources.len(), source, (to, bytes), (task, chunk), steps);
            }
            Step::ReduceAll { message, offset, origin, to, bytes } => {
                let source = &|_: &Steps, rank| match rank == task.rank {
                    true => Operand::Input(origin),
                    false => Operand::Offer { rank, message, offset, origin },
                };
                self.redirect_work(self.senders.min(task.size), source, (to, bytes), (task, chunk), steps);
            }
            step => steps.push(step),
        }
    }

    /// Appends a copy of one source, or a reduction of several, for each stretch in which all operands hold data.
    fn redirect_work(
        &self,
        count: usize,
        source: &dyn Fn(&Steps, usize) -> Operand,
        (to, bytes): (Operand, usize),
        (task, chunk): (&Task, &Chunk<'_>),
        steps: &mut Steps,
    ) {
        let (first, mut done) = (steps.all.len(), 0);
        while done < bytes {
            let (mut part, start) = (self.locate(to + done, task), steps.operands.len());
            for index in 0..count {
                let source = self.locate(source(steps, index) + done, task);
                (part.bytes, part.room) = (part.bytes.min(source.bytes), part.room.min(source.room));
                steps.operands.push(source.at);
            }
            let (from, to, length) = (steps.operands[start], part.at, part.room.min(bytes - done));
            let bytes = part.bytes.min(length);
            if count > 1 && bytes > 0 {
                steps.merge(
                    first,
                    Step::Reduce { sources: start..start + count, to, bytes, wide: chunk.plan.wide },
                );
            } else {
                steps.operands.truncate(start);
                if !chunk.task.is_same_memory(from, to) {
                    steps.merge(first, Step::Copy { from, to, bytes });
                }
            }
            done += length;
        }
    }

    fn locate(&self, operand: Operand, task: &Task) -> Part {
        let part = |offset: usize, is_spread: bool, view: &dyn Fn(usize, usize) -> Block| {
            let (rank, within) =
                (if is_spread { offset / self.block() } else { self.root }, offset % self.block());
            let block = view(rank, within / self.unit).skip(within % self.unit);
            (block.offset, Part { at: block.at(), bytes: block.bytes, room: self.unit - within % self.unit })
        };
        let input =
            |sender, offset| part(offset, task.kind.deals(), &|to, unit| (self.input)(sender, to, unit));
        match operand {
            Operand::Input(offset) => input(task.rank, offset).1,
            Operand::Output(offset) => part(offset, task.kind.collects(), self.output).1,
            Operand::Offer { rank, message, offset, origin } => {
                let (origin, part) = input(rank, origin);
                Part { at: Operand::Offer { rank, message, offset, origin }, ..part }
            }
            at => Part { at, bytes: usize::MAX, room: usize::MAX },
        }
    }
}
