//! Writes the steps of one phase, so that algorithms need not care whether a fold uses partials.

use super::Shape;
use crate::plan::{Operand, Step, Steps, Task, Topology};

pub(super) struct Script<'a> {
    pub task: &'a Task,
    pub topology: &'a Topology,
    pub shape: Shape,
    group: usize,
    steps: &'a mut Steps,
}

/// Lengths are in bytes of elements, except those of transfers and copies.
impl<'a> Script<'a> {
    pub fn new(
        task: &'a Task,
        topology: &'a Topology,
        shape: Shape,
        group: usize,
        steps: &'a mut Steps,
    ) -> Self {
        Self { task, topology, shape, group, steps }
    }

    /// A place in this chunk's workspace.
    pub fn scratch(&self, offset: usize) -> Operand {
        Operand::Scratch(self.group * self.topology.workspace + offset)
    }

    /// The length of `bytes` of elements while they are being folded.
    pub fn grown(&self, bytes: usize) -> usize {
        self.task.grown(bytes, self.shape.wide)
    }

    /// Whether an input must be converted before it is folded or passed on.
    pub fn widens(&self) -> bool {
        self.shape.wide && self.task.partial().widens
    }

    /// Empty messages are left out, unless the whole call is empty, and so only a meeting.
    pub fn send(&mut self, peer: usize, from: Operand, bytes: usize) {
        if bytes > 0 || self.task.longest == 0 {
            self.steps.push(Step::Send { peer, from, bytes, group: self.group });
        }
    }

    pub fn recv(&mut self, peer: usize, to: Operand, bytes: usize) {
        if bytes > 0 || self.task.longest == 0 {
            self.steps.push(Step::Recv { peer, to, bytes, group: self.group });
        }
    }

    pub fn copy(&mut self, from: Operand, to: Operand, bytes: usize) {
        self.steps.copy(from, to, bytes);
    }

    /// Makes part of the input ready to be folded, in `spare` if it must be converted, and says where.
    pub fn operand(&mut self, origin: usize, bytes: usize, spare: Operand) -> Operand {
        if !self.widens() {
            return Operand::Input(origin);
        }
        self.steps.push(Step::Widen { from: Operand::Input(origin), to: spare, bytes });
        spare
    }

    /// Like [`operand`](Self::operand), but always puts it in `to`.
    pub fn load(&mut self, origin: usize, bytes: usize, to: Operand) {
        if self.operand(origin, bytes, to) != to {
            self.copy(Operand::Input(origin), to, bytes);
        }
    }

    /// Folds operands, in order, into another. `to` may be one of them.
    pub fn fold(&mut self, operands: impl IntoIterator<Item = Operand>, to: Operand, bytes: usize) {
        let operands = self.steps.list(operands);
        self.steps.push(Step::Fold { operands, to, bytes, wide: self.shape.wide });
    }

    /// Folds the last operands into the result, through `spare` if that must be converted. `spare` may
    /// be one of them.
    pub fn conclude(
        &mut self,
        operands: impl IntoIterator<Item = Operand>,
        spare: Operand,
        to: Operand,
        bytes: usize,
    ) {
        if self.shape.wide && self.task.partial().narrows {
            self.fold(operands, spare, bytes);
            self.steps.push(Step::Narrow { from: spare, to, bytes });
        } else {
            self.fold(operands, to, bytes);
        }
    }
}
