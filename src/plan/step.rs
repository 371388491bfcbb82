//! The instructions that an algorithm gives to the engine.
//!
//! Messages are numbered from the start of the call. Copies and reductions may run later, in order;
//! flags and transfers take effect only after those before them.

use std::ops::{Add, Range};

/// A region and an offset in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Input(usize),
    Output(usize),
    /// In memory that only this rank uses.
    Scratch(usize),
    /// In a message that `rank` writes.
    Message {
        rank: usize,
        message: usize,
        offset: usize,
    },
    /// Part of the input of `rank`: at `origin` if it shares_input its input, or else copied to `offset` in
    /// its message.
    Offer {
        rank: usize,
        message: usize,
        offset: usize,
        origin: usize,
    },
}

impl Add<usize> for Operand {
    type Output = Self;

    fn add(mut self, bytes: usize) -> Self {
        match &mut self {
            Self::Input(offset)
            | Self::Output(offset)
            | Self::Scratch(offset)
            | Self::Message { offset, .. } => {
                *offset += bytes;
            }
            Self::Offer { offset, origin, .. } => (*offset, *origin) = (*offset + bytes, *origin + bytes),
        }
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Waits until the readers have released what was last written where this message goes.
    Claim(usize),
    Copy {
        from: Operand,
        to: Operand,
        bytes: usize,
    },
    /// Folds, in rank order, this rank's input at `origin` and every other rank's [`Operand::Offer`].
    Reduce {
        message: usize,
        offset: usize,
        origin: usize,
        to: Operand,
        bytes: usize,
    },
    /// Copies every other rank's [`Operand::Offer`], which is its whole block, to that block of the output.
    Collect {
        message: usize,
        offset: usize,
        origin: usize,
        bytes: usize,
    },
    /// Publishes this rank's message.
    Signal(usize),
    /// Waits for the message of each of `ranks`. In a collective that leaves out this rank.
    Wait {
        ranks: Range<usize>,
        message: usize,
    },
    /// Fails if a lent input may have been taken back while it was being read.
    Confirm,
    /// Says that this rank has finished reading all messages up to this one.
    Release(usize),
    /// Waits until the readers have released this message.
    Drain(usize),

    /// Starts a transfer. Its memory is in use until its group has been awaited.
    Send {
        peer: usize,
        from: Operand,
        bytes: usize,
        group: usize,
    },
    Recv {
        peer: usize,
        to: Operand,
        bytes: usize,
        group: usize,
    },
    /// Waits for all the transfers of a group.
    Await(usize),
    /// Folds a [list](Steps::list) of places in order: partials if `wide`, or else elements. Here and in
    /// conversions, `bytes` counts the elements' bytes.
    Fold {
        operands: Range<usize>,
        to: Operand,
        bytes: usize,
        wide: bool,
    },
    /// From this rank's elements to partials.
    Widen {
        from: Operand,
        to: Operand,
        bytes: usize,
    },
    /// From the fold of all ranks' partials to elements.
    Narrow {
        from: Operand,
        to: Operand,
        bytes: usize,
    },
    /// Writes what the two ends of a send must agree on.
    Seal(Operand),
    /// Fails if a peer's seal is not what this rank's would be.
    Verify(Operand),
}

/// The steps of one round. It keeps its memory from round to round.
#[derive(Default)]
pub(crate) struct Steps {
    pub all: Vec<Step>,
    pub operands: Vec<Operand>,
}

impl Steps {
    #[inline]
    pub fn clear(&mut self) {
        self.all.clear();
        self.operands.clear();
    }

    /// Work on no bytes is left out.
    #[inline]
    pub fn push(&mut self, step: Step) {
        use Step::{Collect, Copy, Fold, Narrow, Reduce, Widen};
        let (Copy { bytes: 0, .. }
        | Collect { bytes: 0, .. }
        | Reduce { bytes: 0, .. }
        | Fold { bytes: 0, .. }
        | Widen { bytes: 0, .. }
        | Narrow { bytes: 0, .. }) = step
        else {
            return self.all.push(step);
        };
    }

    pub fn list(&mut self, operands: impl IntoIterator<Item = Operand>) -> Range<usize> {
        let start = self.operands.len();
        self.operands.extend(operands);
        start..self.operands.len()
    }

    #[inline]
    pub fn copy(&mut self, from: Operand, to: Operand, bytes: usize) {
        self.push(Step::Copy { from, to, bytes });
    }

    #[inline]
    pub fn wait(&mut self, ranks: Range<usize>, message: usize) {
        self.push(Step::Wait { ranks, message });
    }
}
