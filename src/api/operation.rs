//! The operations, described without their buffers.

use crate::Op;
use crate::plan::call::Channel;

/// A collective, a send or a receive.
///
/// A *block* is what one rank sends to one other. Where a buffer holds a block for each rank, they
/// lie in rank order with no gaps. Counts are in elements, one for each rank. A buffer that a rank has
/// no use for is ignored.
///
/// | | input | output | a single buffer, used in place |
/// |---|---|---|---|
/// | `AllReduce` | a block | a block | both |
/// | `Reduce` | a block | a block, at the root | both |
/// | `ReduceScatter` | a block for each rank | a block | the input; the result replaces this rank's block |
/// | `AllGather` | a block | a block for each rank | the output, with this rank's block filled in |
/// | `Broadcast` | a block, at the root | a block | both |
/// | `Gather` | a block | a block for each rank, at the root | at the root as `AllGather`, else the input |
/// | `Scatter` | a block for each rank, at the root | a block | at the root the input, else the output |
/// | `AllToAll` | a block for each rank | a block for each rank | both, if each pair swaps equal counts |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Operation<'a> {
    /// Every rank gets the reduction of all inputs.
    AllReduce { op: Op },
    /// The root gets the reduction of all inputs.
    Reduce { op: Op, root: usize },
    /// Rank `i` gets the reduction of every rank's block `i`.
    ReduceScatter { op: Op },
    /// With blocks of `counts`, which are the same on every rank.
    ReduceScatterV { op: Op, counts: &'a [usize] },
    /// Every rank gets all inputs.
    AllGather,
    /// With blocks of `counts`, which are the same on every rank.
    AllGatherV { counts: &'a [usize] },
    /// Every rank gets the root's input. The root needs no output.
    Broadcast { root: usize },
    /// The root gets all inputs.
    Gather { root: usize },
    /// With blocks of `counts`, which only the root needs.
    GatherV { root: usize, counts: &'a [usize] },
    /// Rank `i` gets the root's block `i`.
    Scatter { root: usize },
    /// With blocks of `counts`, which only the root needs.
    ScatterV { root: usize, counts: &'a [usize] },
    /// Rank `i` gets every rank's block `i`.
    AllToAll,
    /// With blocks of `send_counts` in this rank's input, and of `recv_counts` in its output.
    AllToAllV { send_counts: &'a [usize], recv_counts: &'a [usize] },
    /// No rank finishes before all have started.
    Barrier,
    /// Sends the input. It may finish before the receive starts, or wait for it.
    Send { to: usize },
    /// Receives the next send from that rank, which has the same count and type.
    Recv { from: usize },
    /// Sends the bytes of the input, which is host memory, to a tagged receive. It may wait for the receiver.
    SendTagged { to: usize, tag: u64 },
    /// Receives the earliest message with this tag from that rank, or with `None` from any. The message may be
    /// shorter than the output, which is host memory.
    RecvTagged { from: Option<usize>, tag: u64 },
}

impl Operation<'_> {
    /// The channel that it runs on among `size` ranks, or `None` if it is tagged or its peer does not exist.
    pub(crate) fn channel(self, size: usize) -> Option<Channel> {
        match self {
            Self::Send { to } => (to < size).then_some(Channel::To(to)),
            Self::Recv { from } => (from < size).then_some(Channel::From(from)),
            Self::SendTagged { .. } | Self::RecvTagged { .. } => None,
            _ => Some(Channel::Collective),
        }
    }
}
