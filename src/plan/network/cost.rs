//! The cost model: time, counted in the bytes that a host's link carries meanwhile.
//!
//! In that unit, networks differ little: faster links also have shorter delays.

use crate::plan::{Kind, Topology};

/// The delay of a message between hosts.
pub const HOP: usize = 24 << 10;
/// The work of posting one message between hosts and taking one in.
pub const MESSAGE: usize = 20 << 10;
/// The work of a message inside a host, and its delay.
pub const LOCAL_MESSAGE: usize = 1 << 10;

/// Moving `bytes` between two ranks of a host.
pub const fn local(bytes: usize) -> usize {
    bytes / 2
}

/// Copying `bytes`, or reading them for a fold.
pub const fn memory(bytes: usize) -> usize {
    bytes / 4
}

/// `chunks` that each take `work` and wait out `hops`, of which the pipeline hides all it can.
pub fn pipelined(chunks: usize, work: usize, hops: usize) -> usize {
    let waves = chunks.div_ceil(Topology::DEPTH);
    chunks.saturating_mul(work).saturating_add(hops * HOP).max(waves.saturating_mul(work + hops * HOP))
}

/// The cost of an algorithm that takes `time`, but sends more than a link has to carry.
///
/// A long all-reduce takes it only as a last resort. That call is most of a job's traffic, and links may be
/// slower or busier than this model knows.
pub fn with_excess_traffic(kind: Kind, chunks: usize, time: usize) -> usize {
    if kind == Kind::AllReduce && chunks > Topology::DEPTH { usize::MAX } else { time }
}
