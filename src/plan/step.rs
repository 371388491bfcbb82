//! The instruction set: what algorithms write, the executor runs, and the checker proves.
//!
//! Steps name buffers and offsets, never addresses, so they can be cached. Copies and reductions may run later, in
//! order; flags and transfers take effect only after those before them.

use std::ops::{Add, Range};

use oxccl_backend::Compression;
use oxccl_backend::ring::Tier;

use super::{Kind, Swap};

/// One of a rank's own regions of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    Input,
    Output,
    Scratch,
}

/// Where a step reads or writes. A `rank` is an index among the ranks of this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Input(usize),
    Output(usize),
    Scratch(usize),
    /// In a message that `rank` writes.
    Message {
        rank: usize,
        message: usize,
        offset: usize,
    },
    /// Data that `rank` offers: at `origin` in its buffer if it [shares](Exchange::shared) that, or else at `offset`
    /// in its message.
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

/// One collective among the ranks of a host, in messages that are numbered from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Exchange {
    pub kind: Kind,
    pub messages: usize,
    pub tier: Tier,
    pub swap: Swap,
    /// How many of the first messages carry the parts that are swapped.
    pub swapped_messages: usize,
    /// Each message fits a cell.
    pub is_short: bool,
    /// The buffer that peers read in place. The ranks differ only in this.
    pub shared: Option<Buffer>,
}

/// It has a tag of its own, which is quicker to dispatch on than one that is folded into an operand's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Step {
    Copy {
        from: Operand,
        to: Operand,
        bytes: usize,
    },
    /// Reduces a [list](Steps::list) of operands in order. They hold partials if `wide`, or else elements.
    Reduce {
        sources: Range<usize>,
        to: Operand,
        bytes: usize,
        wide: bool,
    },
    /// Converts this rank's elements to partials if it `widens`, or else the reduction of all ranks' partials to
    /// elements. `bytes` is the length of the elements.
    Convert {
        from: Operand,
        to: Operand,
        bytes: usize,
        widens: bool,
    },
    /// Compresses elements, or partials if `wide`. Here and in the next two, `bytes` is the length of the elements.
    ///
    /// The CPU does all three. So on a device they touch only scratch memory, and each follows a `Flush`.
    Compress {
        from: Operand,
        to: Operand,
        bytes: usize,
        wide: bool,
        compression: Compression,
    },
    /// Turns what has been compressed into elements.
    Decompress {
        from: Operand,
        to: Operand,
        bytes: usize,
        compression: Compression,
    },
    /// The last reduction of a sum or an average, which gives elements. The first of the [list](Steps::list) holds
    /// elements, or partials if `wide`, and the others are compressed.
    ReduceCompressed {
        sources: Range<usize>,
        to: Operand,
        bytes: usize,
        wide: bool,
        compression: Compression,
    },
    /// Short for a `Copy` of every other rank's [`Operand::Offer`] to that rank's block of the output.
    CopyAll {
        message: usize,
        offset: usize,
        origin: usize,
        bytes: usize,
    },
    /// Short for a `Reduce`, in rank order, of this rank's input and every other rank's [`Operand::Offer`].
    ReduceAll {
        message: usize,
        offset: usize,
        origin: usize,
        to: Operand,
        bytes: usize,
    },

    /// Starts an exchange. The steps down to `End` come only inside one.
    Begin(Exchange),
    /// Waits until the readers have released what was last written where this message goes.
    Claim(usize),
    /// Publishes this rank's message. Like `Release`, it first fails if a peer may have taken its shared buffer back
    /// while this rank was reading it.
    Signal(usize),
    /// Waits for the message of each of `ranks` other than this one.
    Wait {
        ranks: Range<usize>,
        message: usize,
    },
    /// Says that this rank has finished reading all messages up to this one.
    Release(usize),
    /// Waits until the readers have released this message.
    Drain(usize),
    End,

    /// Starts a transfer to a rank of the communicator. Its memory is in use until its group has been awaited.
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

    /// Holds up the CPU's next work, and the end of the call, until a device has finished its copies and reductions.
    /// The runtime adds the last.
    Flush,
}

impl Step {
    /// Whether it is work on no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(
            self,
            Self::Copy { bytes: 0, .. }
                | Self::Reduce { bytes: 0, .. }
                | Self::Convert { bytes: 0, .. }
                | Self::Compress { bytes: 0, .. }
                | Self::Decompress { bytes: 0, .. }
                | Self::ReduceCompressed { bytes: 0, .. }
                | Self::CopyAll { bytes: 0, .. }
                | Self::ReduceAll { bytes: 0, .. }
        )
    }
}

/// A list of steps. It keeps its memory when it is cleared.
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
    pub fn push(&mut self, step: Step) {
        if !step.is_empty() {
            self.all.push(step);
        }
    }

    /// Like [`push`](Self::push), but lengthens the last step instead if `step` continues it and its index is at least
    /// `first`.
    pub fn merge(&mut self, first: usize, step: Step) {
        use Step::{Copy, Reduce};
        match (self.all[first..].last_mut(), &step) {
            (Some(Copy { from, to, bytes }), &Copy { from: next_from, to: next_to, bytes: more })
                if (*from + *bytes, *to + *bytes) == (next_from, next_to) =>
            {
                *bytes += more
            }
            (
                Some(Reduce { sources, to, bytes, .. }),
                Reduce { sources: next, to: next_to, bytes: more, .. },
            ) if *to + *bytes == *next_to
                && (self.operands[sources.clone()].iter().map(|&source| source + *bytes))
                    .eq(self.operands[next.clone()].iter().copied()) =>
            {
                *bytes += more;
                self.operands.truncate(next.start);
            }
            _ => self.push(step),
        }
    }

    pub fn list(&mut self, operands: &mut dyn Iterator<Item = Operand>) -> Range<usize> {
        let start = self.operands.len();
        operands.for_each(|operand| self.operands.push(operand));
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
