//! The compute interface: copies and reductions, which may be asynchronous.

use crate::{Conversion, DataType, ReduceOp, Result};

/// Runs copies and reductions in the order in which they are given.
///
/// The CPU runs each at once, and a device enqueues it. An address is either the queue's own memory, which
/// the core never reads, or host memory. Addresses have any alignment, and no byte outside the stated ranges
/// may be touched. A queue from outside oxccl fails for a type or an op that it does not know.
///
/// # Safety
/// Work touches only the ranges that it was given. It has stopped doing so once [`mark`](Self::mark) or
/// [`has_reached`](Self::has_reached) has said that it has finished, or has failed or panicked: the core then
/// gives the memory back to its owner.
pub unsafe trait Queue: Send + Sync {
    /// Copies `bytes` from `source` to `destination`.
    ///
    /// # Safety
    /// The ranges do not overlap, and are valid until the work has finished.
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, reuse: Reuse) -> Result<()>;

    /// Reduces the sources into the destination. The slices in `reduction` live only for this call.
    ///
    /// # Safety
    /// The ranges are valid until the work has finished. A source either is the destination or does
    /// not overlap it.
    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()>;

    /// Turns elements into partials, or partials into elements.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn convert(&self, conversion: &Conversion) -> Result<()>;

    /// A mark behind all the work given so far, or `None` if that work has finished.
    fn mark(&self) -> Result<Option<Mark>>;

    /// Whether the work before `mark` has finished, with its writes visible to the host. Never blocks.
    fn has_reached(&self, mark: Mark) -> Result<bool>;
}

/// A position in a [`Queue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark(pub u64);

/// When the destination will be read again: a hint about caches, which never changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reuse {
    /// Keep it in the cache.
    Soon,
    /// It would be evicted first, so write past the cache.
    Late,
}

/// One element-wise reduction of many sources.
///
/// It will gain no field, which a backend could overlook. A new ability comes as a new method of [`Queue`].
#[derive(Clone, Copy, Debug)]
pub struct Reduction<'a> {
    /// The type of the sources, the scales and the destination.
    pub data_type: DataType,
    /// The op, which supports `data_type`.
    pub op: ReduceOp,
    /// At least one, in the order in which they are reduced.
    pub sources: &'a [*const u8],
    /// For [`ReduceOp::PreMulSum`], the bits of one element for each source, zero-extended. Else ignored.
    pub scales: &'a [u64],
    /// Where the result goes.
    pub destination: *mut u8,
    /// The elements in each source.
    pub count: usize,
    /// When the destination will be read again.
    pub reuse: Reuse,
}
