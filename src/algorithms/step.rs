//! The instructions that an algorithm gives to the engine.
//!
//! Messages are numbered from the start of the call. Copies and reductions may run later, in order;
//! `Signal`, `Confirm` and `Release` take effect only after those before them.

use std::ops::Range;

/// A region and an offset in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Input(usize),
    Output(usize),
    /// In a message that `rank` writes.
    Message {
        rank: usize,
        message: usize,
        offset: usize,
    },
    /// Part of the input of `rank`: at `origin` if it lends its input, or else copied to `offset` in
    /// its message.
    Offer {
        rank: usize,
        message: usize,
        offset: usize,
        origin: usize,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Waits until the readers have released what was last written where this message goes.
    Claim(usize),
    Copy {
        from: Place,
        to: Place,
        bytes: usize,
    },
    /// Folds, in rank order, this rank's input at `origin` and every other rank's [`Place::Offer`].
    Reduce {
        message: usize,
        offset: usize,
        origin: usize,
        to: Place,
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
}

/// The steps of one round. It keeps its memory from round to round.
#[derive(Default)]
pub(crate) struct Steps(pub Vec<Step>);

impl Steps {
    #[inline]
    pub fn push(&mut self, step: Step) {
        if !matches!(step, Step::Copy { bytes: 0, .. } | Step::Reduce { bytes: 0, .. }) {
            self.0.push(step);
        }
    }

    #[inline]
    pub fn copy(&mut self, from: Place, to: Place, bytes: usize) {
        self.push(Step::Copy { from, to, bytes });
    }

    #[inline]
    pub fn wait(&mut self, ranks: Range<usize>, message: usize) {
        self.push(Step::Wait { ranks, message });
    }
}
