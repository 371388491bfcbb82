//! A call as the algorithms see it: ranges of bytes, and no addresses.

use std::ops::Range;
use std::sync::Arc;

use oxccl_backend::ring::Capacity;
use oxccl_backend::{Compression, DataType, Partial, ReduceOp};

use super::{Operand, Topology};

/// So many threads have, between them, the cache for a piece that is as many times longer.
pub(crate) const MIN_HELPER_THREADS: usize = Capacity::SLOTS_IN_BULK;

/// The pattern of a call. Its uneven form is the same kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Kind {
    #[default]
    Barrier,
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    Gather,
    Scatter,
    AllToAll,
    Send,
    Recv,
}

impl Kind {
    pub const COLLECTIVES: [Self; 9] = {
        use Kind::*;
        [Barrier, AllReduce, Reduce, ReduceScatter, AllGather, Broadcast, Gather, Scatter, AllToAll]
    };

    /// The kind whose discriminant this is. Traces store those, so they never change.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::COLLECTIVES.iter().chain(&[Self::Send, Self::Recv]).nth(code.into()).copied()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::AllReduce => "all_reduce",
            Self::Reduce => "reduce",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllGather => "all_gather",
            Self::Broadcast => "broadcast",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllToAll => "all_to_all",
            Self::Send => "send",
            Self::Recv => "recv",
        }
    }

    pub fn is_collective(self) -> bool {
        !matches!(self, Self::Send | Self::Recv)
    }

    /// A receiver combines its senders' blocks into one.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// A sender's input has a block for each rank.
    pub fn deals(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::Scatter | Self::AllToAll)
    }

    /// A receiver's output has a block for each rank.
    pub fn collects(self) -> bool {
        matches!(self, Self::AllGather | Self::Gather | Self::AllToAll)
    }

    pub fn only_root_sends(self) -> bool {
        matches!(self, Self::Broadcast | Self::Scatter)
    }

    pub fn only_root_receives(self) -> bool {
        matches!(self, Self::Reduce | Self::Gather)
    }

    pub fn has_root(self) -> bool {
        self.only_root_sends() || self.only_root_receives()
    }

    /// In its uneven form, a rank knows only the lengths of the blocks that it sends or receives.
    pub fn has_private_counts(self) -> bool {
        matches!(self, Self::Gather | Self::Scatter | Self::AllToAll)
    }
}

/// Where each rank's block lies in a buffer. It keeps its memory from call to call.
#[derive(Clone, Debug, Default)]
pub(crate) struct Blocks {
    stride: usize,
    bytes: usize,
    /// Where each block starts and the last one ends. Empty if the blocks are equal.
    bounds: Vec<usize>,
}

impl Blocks {
    /// Equal blocks: one after another if `spread`, or else the same one for every rank.
    #[inline]
    pub fn set_equal(&mut self, bytes: usize, spread: bool) {
        (self.stride, self.bytes) = (if spread { bytes } else { 0 }, bytes);
        self.bounds.clear();
    }

    pub fn set_uneven(&mut self, sizes: impl Iterator<Item = usize>) {
        self.set_equal(0, false);
        self.bounds.push(0);
        let mut end = 0;
        for bytes in sizes {
            end += bytes;
            self.bytes = self.bytes.max(bytes);
            self.bounds.push(end);
        }
    }

    /// The offset and length of the block for `rank`.
    #[inline]
    pub fn of(&self, rank: usize) -> (usize, usize) {
        match self.bounds.get(rank..rank + 2) {
            Some(&[start, end]) => (start, end - start),
            _ => (rank * self.stride, self.bytes),
        }
    }

    #[inline]
    pub fn longest(&self) -> usize {
        self.bytes
    }
}

/// How data gets from one rank of a host to another. All ranks agree on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Route {
    /// In pieces that fit a slot, since some rank may copy its input to messages.
    #[default]
    Staged,
    /// Every rank shares its input, so no piece has to fit a slot.
    ZeroCopy,
}

/// What is true of every rank of a communicator.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Machine {
    /// It has at least [`MIN_HELPER_THREADS`] for long copies and reductions.
    pub has_helpers: bool,
    /// Its cores lie far apart. To take back a line that several have read, a writer then has to ask them all.
    pub has_far_caches: bool,
}

/// One rank's view of a call.
#[derive(Clone, Debug, Default)]
pub(crate) struct Task {
    pub kind: Kind,
    pub rank: usize,
    pub size: usize,
    /// The root, if there is one.
    pub peer: usize,
    /// The longest block that any rank sends. All ranks agree on it.
    pub longest: usize,
    /// In this rank's input, by receiver.
    pub sent: Blocks,
    /// In this rank's output, by sender.
    pub received: Blocks,
    /// Where this rank's block starts in each sender's input. Empty if [`sent`](Self::sent) tells.
    pub origins: Vec<usize>,
    /// This rank's own block is the same memory in its input and its output.
    pub in_place: bool,
    /// The ranks of this host can read this rank's input in place, and its output.
    pub can_share_input: bool,
    pub can_share_output: bool,
    /// A device does the stages inside the host. See [`Plan::slice_per_rank`](super::Plan::slice_per_rank).
    pub is_network_only: bool,
    /// The CPU may be unable to reach this rank's input and output.
    pub is_on_device: bool,
    pub route: Route,
    pub capacity: Capacity,
    pub machine: Machine,
    /// The ranks have registered a window in shared memory at some time, and so are likely to share their inputs.
    pub has_windows: bool,
    /// If the ranks are on several hosts.
    pub topology: Option<Arc<Topology>>,
    /// The blocks may differ in length.
    pub uneven: bool,
    pub data_type: DataType,
    pub op: ReduceOp,
    /// What the call asks for, in place of the [communicator's](Topology::compression).
    pub compression: Option<Compression>,
}

impl Task {
    /// Whether it is worth asking if all ranks can share their inputs, by any means. The kernel's copy is slow to start, so
    /// it pays only once staging would spill out of a core's own cache. Ranks that read the same pages also wait
    /// for each other's locks, which only the long blocks of an all-gather bear.
    #[inline(always)]
    pub fn may_gain(kind: Kind, size: usize, block: usize) -> bool {
        let min_block = match kind {
            Kind::AllToAll => 16 << 10,
            Kind::AllGather => 256 << 10,
            _ => return false,
        };
        size > 1 && block >= min_block && block.saturating_mul(size) >= 640 << 10
    }

    /// Whether a long message is short enough to stay in its reader's cache, so that a [swap](super::Swap) pays.
    pub fn gains_by_swaps(&self) -> bool {
        self.route == Route::Staged && !self.machine.has_helpers
    }

    pub fn gains_if_all_share(&self) -> bool {
        Self::may_gain(self.kind, self.size, self.longest)
    }

    /// The largest payload of a message. One that `swaps` must stay in the cache for a lap of the slots.
    #[inline]
    pub fn slot(&self, swaps: bool) -> usize {
        match self.machine.has_helpers {
            true => self.capacity.bulk().max(self.capacity.slot),
            false if swaps => (self.capacity.slot / 2).max(Capacity::MIN_SLOT),
            false => self.capacity.slot,
        }
    }

    /// Whether a copy between these would do nothing, as in a call that works in place.
    pub fn is_same_memory(&self, from: Operand, to: Operand) -> bool {
        match (from, to) {
            (Operand::Input(from), Operand::Output(to)) if self.in_place => {
                from + self.received.of(self.rank).0 == to + self.sent.of(self.rank).0
            }
            _ => from == to,
        }
    }

    /// What stands for an element between the stages of a reduction.
    pub fn partial(&self) -> Partial {
        Partial::of(self.data_type, self.op)
    }

    /// Whether reducing plain elements in stages would round, overflow, scale or divide too often.
    pub fn needs_partials(&self) -> bool {
        self.kind.reduces() && (self.partial().widens || self.partial().narrows)
    }

    /// Whether the order in which ranks are reduced can change the result.
    pub fn order_matters(&self) -> bool {
        self.kind.reduces() && self.data_type.is_float() && !matches!(self.op, ReduceOp::Min | ReduceOp::Max)
    }

    /// The length of `bytes` of elements, or if `wide` of their partials.
    pub fn grown(&self, bytes: usize, wide: bool) -> usize {
        if wide { bytes * self.partial().growth } else { bytes }
    }

    #[inline]
    pub fn senders(&self) -> Range<usize> {
        if self.kind.only_root_sends() { self.peer..self.peer + 1 } else { 0..self.size }
    }

    #[inline]
    pub fn receivers(&self) -> Range<usize> {
        if self.kind.only_root_receives() { self.peer..self.peer + 1 } else { 0..self.size }
    }

    #[inline]
    pub fn sends(&self) -> bool {
        !self.kind.only_root_sends() || self.rank == self.peer
    }

    #[inline]
    pub fn receives(&self) -> bool {
        !self.kind.only_root_receives() || self.rank == self.peer
    }

    /// Where this rank's block starts in the input of `sender`.
    #[inline]
    pub fn origin(&self, sender: usize) -> usize {
        self.origins.get(sender).copied().unwrap_or_else(|| self.sent.of(self.rank).0)
    }
}
