//! The memory that a step uses, and the rules that one rank's steps can be held to without running them.

use oxccl_backend::transport::MAX_TRANSFER;

use crate::plan::checker::fault::{Verdict, require};
use crate::plan::{Operand, STREAM_SCRATCH, Step, Task, Topology};

/// The bytes that the executor writes for [`Step::Seal`].
const SEAL: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub place: Operand,
    pub bytes: usize,
    pub writes: bool,
    /// The step works on whole things of this size.
    unit: usize,
}

/// What `step` reads, and then what it writes.
pub fn accesses(task: &Task, step: &Step, operands: &[Operand]) -> Vec<Access> {
    let read = |place, bytes, wide| Access {
        place,
        bytes: task.grown(bytes, wide),
        writes: false,
        unit: task.grown(task.data_type.size(), wide),
    };
    let write = |place, bytes, wide| Access { writes: true, ..read(place, bytes, wide) };
    match *step {
        Step::Await(_) => vec![],
        Step::Send { from, bytes, .. } => vec![read(from, bytes, false)],
        Step::Recv { to, bytes, .. } => vec![write(to, bytes, false)],
        Step::Copy { from, to, bytes } => vec![read(from, bytes, false), write(to, bytes, false)],
        Step::Widen { from, to, bytes } => vec![read(from, bytes, false), write(to, bytes, true)],
        Step::Narrow { from, to, bytes } => vec![read(from, bytes, true), write(to, bytes, false)],
        Step::Fold { operands: ref list, to, bytes, wide } => {
            let sources = operands[list.clone()].iter().map(|&from| read(from, bytes, wide));
            sources.chain([write(to, bytes, wide)]).collect()
        }
        Step::Seal(place) => vec![write(place, SEAL, false)],
        Step::Verify(place) => vec![read(place, SEAL, false)],
        _ => unreachable!("{step:?} is for one host"),
    }
}

/// One rank's task, and the lengths of its buffers.
pub struct Bounds<'a> {
    pub task: &'a Task,
    pub input: usize,
    pub output: usize,
}

impl Bounds<'_> {
    /// `steps` are whole rounds.
    pub fn check(&self, steps: &[Step], operands: &[Operand]) -> Verdict {
        // A chunk's steps follow the wait for its group.
        let mut lane = 0;
        for step in steps {
            if let Step::Await(group) = *step {
                lane = group;
            }
            let verdict = self.check_step(step, operands, lane);
            verdict.map_err(|fault| fault.within(format_args!("{step:?} of rank {}", self.task.rank)))?;
        }
        Ok(())
    }

    fn check_step(&self, step: &Step, operands: &[Operand], lane: usize) -> Verdict {
        let Task { kind, rank, size, .. } = *self.task;
        require!(lane < Topology::DEPTH, OutOfBounds, "there is no such group");
        if let Step::Send { peer, bytes, group, .. } | Step::Recv { peer, bytes, group, .. } = *step {
            let is_peer =
                if kind.is_collective() { peer < size && peer != rank } else { peer == self.task.peer };
            require!(is_peer, OutOfBounds, "that rank is no peer");
            require!(group == lane, OutOfBounds, "the chunk's group is {lane}");
            require!(bytes <= MAX_TRANSFER, OutOfBounds, "no transport takes so much");
        }
        accesses(self.task, step, operands).into_iter().try_for_each(|access| self.check_access(access, lane))
    }

    fn check_access(&self, Access { place, bytes, writes, unit }: Access, lane: usize) -> Verdict {
        let workspace = self.task.topology.as_ref().expect("the case has hosts").workspace;
        let (offset, room) = match place {
            Operand::Input(offset) => (offset, 0..self.input),
            Operand::Output(offset) => (offset, 0..self.output),
            Operand::Scratch(offset) if !self.task.kind.is_collective() => (offset, 0..STREAM_SCRATCH),
            Operand::Scratch(offset) => (offset, lane * workspace..(lane + 1) * workspace),
            _ => unreachable!("{place:?} is for one host"),
        };
        require!(!(writes && matches!(place, Operand::Input(_))), ForeignWrite, "an input is written");
        require!(
            room.start <= offset && offset + bytes <= room.end,
            OutOfBounds,
            "{place:?} is not in {room:?}"
        );
        let is_whole = offset.is_multiple_of(unit) && bytes.is_multiple_of(unit);
        require!(is_whole, SplitElement, "an element has {unit} bytes");
        Ok(())
    }
}
