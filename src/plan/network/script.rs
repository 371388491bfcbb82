//! One member's view of a stage: where its blocks lie, and how to write its steps.

use super::Stage;
use crate::plan::{Buffer, Operand, Step, Steps, Task};

/// A range of one of this rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::plan) struct Block {
    pub buffer: Buffer,
    pub offset: usize,
    pub bytes: usize,
}

/// Where each of several blocks lies.
pub(in crate::plan) type View<'a> = &'a dyn Fn(usize) -> Block;

impl Block {
    pub const NONE: Self = Self { buffer: Buffer::Scratch, offset: 0, bytes: 0 };

    pub fn at(self) -> Operand {
        match self.buffer {
            Buffer::Input => Operand::Input(self.offset),
            Buffer::Output => Operand::Output(self.offset),
            Buffer::Scratch => Operand::Scratch(self.offset),
        }
    }

    /// All but the first `bytes`.
    pub fn skip(self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        Self { offset: self.offset + bytes, bytes: self.bytes - bytes, ..self }
    }

    /// At most the first `bytes`.
    pub fn take(self, bytes: usize) -> Self {
        Self { bytes: self.bytes.min(bytes), ..self }
    }

    /// Piece `index`, of pieces of `bytes`. Past the end it is empty.
    pub fn piece(self, index: usize, bytes: usize) -> Self {
        self.skip(index * bytes).take(bytes)
    }

    /// Appends a copy of as much as both blocks hold, unless they are the same memory.
    pub fn copy_to(self, to: Self, task: &Task, steps: &mut Steps) {
        if !task.is_same_memory(self.at(), to.at()) {
            steps.merge(0, Step::Copy { from: self.at(), to: to.at(), bytes: self.bytes.min(to.bytes) });
        }
    }
}

/// Members are numbered from 0 within the team.
pub(in crate::plan) struct Script<'a> {
    pub stage: Stage,
    /// This rank's number in the team, and the root's.
    pub member: usize,
    pub root: usize,
    /// In an all-to-all, each block is received where it is sent from.
    pub in_place: bool,
    pub scratch: Block,
    /// The rest is for the methods.
    pub rank_of: &'a dyn Fn(usize) -> usize,
    pub inputs: View<'a>,
    pub outputs: View<'a>,
    pub wide: bool,
    pub group: usize,
    pub task: &'a Task,
    pub steps: &'a mut Steps,
}

impl Script<'_> {
    /// What this rank has for `receiver`.
    pub fn input(&self, receiver: usize) -> Block {
        (self.inputs)(if self.stage.kind.deals() { receiver } else { 0 })
    }

    /// Where the block of `sender`, or the reduction of all, belongs.
    pub fn output(&self, sender: usize) -> Block {
        (self.outputs)(if self.stage.kind.collects() { sender } else { 0 })
    }

    /// Room for so many of the longest block in the scratch memory, from the `first` on.
    pub fn slots(&self, first: usize, count: usize) -> Block {
        self.scratch.skip(first * self.stage.block).take(count * self.stage.block)
    }

    pub fn send(&mut self, member: usize, from: Block) {
        self.post(
            from,
            Step::Send {
                peer: (self.rank_of)(member),
                from: from.at(),
                bytes: from.bytes,
                group: self.group,
            },
        );
    }

    pub fn recv(&mut self, member: usize, to: Block) {
        self.post(
            to,
            Step::Recv { peer: (self.rank_of)(member), to: to.at(), bytes: to.bytes, group: self.group },
        );
    }

    /// Empty messages are left out, unless the whole call is empty and so a barrier.
    fn post(&mut self, block: Block, step: Step) {
        if block.bytes > 0 || self.task.longest == 0 {
            self.steps.push(step);
        }
    }

    /// Copies as much as both blocks hold.
    pub fn copy(&mut self, from: Block, to: Block) {
        from.copy_to(to, self.task, self.steps);
    }

    /// Fills `to` with the reduction of `sources`, in their order. It may be one of them.
    pub fn reduce(&mut self, sources: impl IntoIterator<Item = Block>, to: Block) {
        let sources = self.steps.list(&mut sources.into_iter().map(Block::at));
        self.steps.push(Step::Reduce { sources, to: to.at(), bytes: to.bytes, wide: self.wide });
    }
}
