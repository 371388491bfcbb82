//! The rules that one rank's steps can be held to without running them.

use std::slice;

use oxccl_backend::Compression;
use oxccl_backend::transport::MAX_TRANSFER;

use super::fault::{Verdict, require};
use crate::plan::{Buffer, Operand, Step, Task};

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
        let mut group = 0;
        for (index, step) in steps.iter().enumerate() {
            if let Step::Await(awaited) = *step {
                group = awaited;
            }
            let verdict = self
                .check_step(step, operands, group)
                .and_then(|()| self.check_reach(&steps[..=index], operands));
            verdict.map_err(|fault| fault.within(format_args!("{step:?} of rank {}", self.task.rank)))?;
        }
        Ok(())
    }

    /// The CPU does the last of `steps` even if a device has done those before it, and has the buffers.
    fn check_reach(&self, steps: &[Step], operands: &[Operand]) -> Verdict {
        let (sources, to) = match steps.last() {
            _ if !self.task.is_on_device => return Ok(()),
            Some(Step::Compress { from, to, .. } | Step::Decompress { from, to, .. }) => {
                (slice::from_ref(from), to)
            }
            Some(Step::ReduceCompressed { sources, to, .. }) => (&operands[sources.clone()], to),
            _ => return Ok(()),
        };
        require!(matches!(steps, [.., Step::Flush, _]), Race, "the device may still be at work");
        let is_reached = sources.iter().chain([to]).all(|operand| matches!(operand, Operand::Scratch(_)));
        require!(is_reached, OutOfBounds, "the CPU cannot reach a device's memory");
        Ok(())
    }

    fn check_step(&self, step: &Step, operands: &[Operand], group: usize) -> Verdict {
        let task = self.task;
        let groups = task.topology.as_ref().map_or(1, |topology| topology.link.depth);
        require!(group < groups, OutOfBounds, "there is no such group");
        if let Step::Send { peer, bytes, group: posted, .. } | Step::Recv { peer, bytes, group: posted, .. } =
            *step
        {
            require!(peer < task.size && peer != task.rank, OutOfBounds, "that rank is no peer");
            require!(posted == group, OutOfBounds, "the chunk's group is {group}");
            require!(bytes <= MAX_TRANSFER, OutOfBounds, "no transport takes so much");
        }
        let read = |operand, bytes, wide: bool| {
            let width = if wide { task.partial().data_type } else { task.data_type }.size();
            self.check_range(operand, bytes, width, group)
        };
        let write = |operand, bytes, wide| {
            require!(
                !matches!(operand, Operand::Input(_) | Operand::Offer { .. }),
                ForeignWrite,
                "an input is written"
            );
            read(operand, bytes, wide)
        };
        let compressed =
            |bytes, compression: Compression| compression.bytes_for(bytes / task.data_type.size());
        match *step {
            Step::Send { from, bytes, .. } => read(from, bytes, false),
            Step::Recv { to, bytes, .. } => write(to, bytes, false),
            Step::Copy { from, to, bytes } => read(from, bytes, false).and(write(to, bytes, false)),
            Step::Convert { from, to, bytes, widens } => read(from, task.grown(bytes, !widens), !widens)
                .and(write(to, task.grown(bytes, widens), widens)),
            Step::Reduce { ref sources, to, bytes, wide } => operands[sources.clone()]
                .iter()
                .try_for_each(|&from| read(from, bytes, wide))
                .and(write(to, bytes, wide)),
            Step::Compress { from, to, bytes, wide, compression } => read(
                from,
                task.grown(bytes, wide),
                wide,
            )
            .and(write(to, compressed(bytes, compression), false)),
            Step::Decompress { from, to, bytes, compression } => {
                read(from, compressed(bytes, compression), false).and(write(to, bytes, false))
            }
            Step::ReduceCompressed { ref sources, to, bytes, wide, compression } => {
                read(operands[sources.start], task.grown(bytes, wide), wide)?;
                operands[sources.clone()][1..]
                    .iter()
                    .try_for_each(|&from| read(from, compressed(bytes, compression), false))
                    .and(write(to, bytes, false))
            }
            Step::ReduceAll { origin, to, bytes, .. } => {
                read(Operand::Input(origin), bytes, false).and(write(to, bytes, false))
            }
            Step::CopyAll { bytes, .. } => write(Operand::Output(0), task.size * bytes, false),
            Step::Begin(exchange) => {
                let is_in_window = match exchange.shared {
                    None => true,
                    Some(Buffer::Input) => task.can_share_input,
                    Some(Buffer::Output) => task.can_share_output,
                    Some(Buffer::Scratch) => false,
                };
                require!(is_in_window, OutOfBounds, "the rank shares what is in no window");
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn check_range(&self, operand: Operand, bytes: usize, width: usize, group: usize) -> Verdict {
        let workspace = self.task.topology.as_ref().map_or(0, |topology| topology.workspace);
        let (offset, room) = match operand {
            Operand::Input(offset) => (offset, 0..self.input),
            Operand::Output(offset) => (offset, 0..self.output),
            Operand::Scratch(offset) => (offset, group * workspace..(group + 1) * workspace),
            // Their room depends on the exchange, which the machine knows.
            Operand::Message { offset, .. } | Operand::Offer { offset, .. } => (offset, 0..usize::MAX),
        };
        let is_within = bytes == 0 || room.start <= offset && offset + bytes <= room.end;
        require!(is_within, OutOfBounds, "{operand:?} is not in {room:?}");
        require!(
            offset.is_multiple_of(width) && bytes.is_multiple_of(width),
            SplitElement,
            "an element has {width} bytes"
        );
        Ok(())
    }
}
