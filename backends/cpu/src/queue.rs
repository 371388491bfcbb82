//! The CPU's [`Queue`].

use std::fmt;
use std::ops::Range;

use oxccl_backend::{
    Compression, Conversion, DataType, Direction, Mark, Partial, Queue, ReduceOp, Reduction, Result, Reuse,
};

use crate::compression::{Decompression, Elements, Pass};
use crate::float_mode::DefaultFloatMode;
use crate::sweep::Span;
use crate::threads::Threads;
use crate::{Allowance, Caches, Isa, cache, convert, kernel, simd};

/// Below this, the fence after non-temporal stores costs more than they save.
const MIN_STREAMED_BYTES: usize = 1024;

/// The narrowest register beyond the portable one.
const MIN_WIDE_BYTES: usize = 32;

/// One core reads less than this in a few microseconds, of which threads would save little.
const MIN_PARALLEL_BYTES: usize = 64 << 10;

/// A shorter copy has too few pages to read in turn.
const MIN_INTERLEAVED_BYTES: usize = 32 << 10;

/// Which end of a copy lies in the caches of other cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remote {
    /// Another core has written it.
    Source,
    /// Other cores have read what it held before.
    Destination,
}

/// A [`Queue`] that has done its work by the time that it returns.
///
/// # Panics
/// If a [`Reduction`] breaks its documented rules, or averages more than 256 sources of integers.
pub struct Cpu {
    /// Never above [`Isa::detect`].
    isa: Isa,
    caches: Caches,
    threads: Option<Box<Threads>>,
}

impl fmt::Debug for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cpu({})", self.isa.name())
    }
}

impl Cpu {
    /// A queue that uses the best instruction set here that is not above `limit`.
    pub fn new(limit: Option<Isa>) -> Self {
        let best = Isa::detect();
        Self { isa: limit.map_or(best, |limit| limit.min(best)), caches: Caches::detect(), threads: None }
    }

    /// Tunes for `caches` in place of this machine's. No result changes.
    pub fn with_caches(self, caches: Caches) -> Self {
        Self { caches, ..self }
    }

    /// Lets long copies and reductions use more threads than the caller's, if the `rayon` feature is on.
    /// None is started until there is such work.
    pub fn with_threads(self, allowance: Allowance) -> Self {
        Self { threads: Threads::new(allowance).map(Box::new), ..self }
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Like [`Queue::copy`], for memory that other cores share. Where those lie far apart, `memcpy` keeps too few cache
    /// misses under way.
    ///
    /// # Safety
    /// As for [`Queue::copy`].
    pub unsafe fn copy_between_cores(
        &self,
        source: *const u8,
        destination: *mut u8,
        bytes: usize,
        reuse: Reuse,
        remote: Remote,
    ) -> Result<()> {
        let gains = self.caches.are_far() && bytes >= MIN_INTERLEAVED_BYTES && reuse == Reuse::Soon;
        if !gains || self.threads_for(bytes).is_some() {
            // SAFETY: the caller vouches for both ranges.
            return unsafe { self.copy(source, destination, bytes, reuse) };
        }
        let span = Span::cached(0..bytes).interleaved(true).prefetched(remote == Remote::Destination);
        // SAFETY: as above.
        unsafe { self.reduce_span(&as_sum(&[source], destination, bytes, reuse), span) };
        Ok(())
    }

    /// Writes [`Compression::bytes_for`] `count` elements to `destination`. `compression` is not `Off`.
    ///
    /// # Safety
    /// Both ranges are valid, and do not overlap.
    pub unsafe fn compress(
        &self,
        compression: Compression,
        source: Elements,
        destination: *mut u8,
        count: usize,
    ) {
        // SAFETY: the processor has `self.isa`, and the caller vouches for the buffers.
        unsafe { Pass::Compress { compression, source, destination, count }.run(self.isa) }
    }

    /// Adds up what [`compress`](Self::compress) has written.
    ///
    /// # Safety
    /// The ranges are valid. The destination overlaps no other, unless it is the addend and has its type.
    pub unsafe fn decompress(&self, decompression: &Decompression<'_>) {
        // SAFETY: as above.
        unsafe { Pass::Decompress(decompression).run(self.isa) }
    }

    /// Reduces one span of the buffers, which are as [`Queue::reduce`] requires.
    // Not inlined, so that the kernels are compiled once, here, and not in each crate that calls them.
    #[inline(never)]
    unsafe fn reduce_span(&self, reduction: &Reduction<'_>, span: Span) {
        // SAFETY: the processor has `self.isa`, and the caller vouches for the buffers.
        unsafe {
            match self.isa {
                // The wider instruction sets would only fall back to this one.
                _ if span.bytes() < MIN_WIDE_BYTES => kernel::dispatch::<simd::Portable>(reduction, span),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512 => kernel::dispatch::<simd::Avx512>(reduction, span),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => kernel::dispatch::<simd::Avx2>(reduction, span),
                _ => kernel::dispatch::<simd::Portable>(reduction, span),
            }
        }
    }

    /// Writes the destination's whole cache lines with non-temporal stores, and its two ends as usual.
    #[inline(never)]
    unsafe fn reduce_streaming(&self, reduction: &Reduction<'_>, bytes: Range<usize>) {
        let start = bytes.start + (reduction.destination.addr() + bytes.start).wrapping_neg() % cache::LINE;
        let end = bytes.end - (bytes.end - start) % cache::LINE;
        // If elements straddle cache lines, there is nowhere to split.
        let stream = start.is_multiple_of(reduction.data_type.size());
        let spans: &[Span] = if stream {
            &[
                Span::cached(bytes.start..start),
                Span::streamed(start..end).interleaved(self.caches.are_far()),
                Span::cached(end..bytes.end),
            ]
        } else {
            &[Span::cached(bytes)]
        };
        for &span in spans {
            // SAFETY: each span is whole elements of the caller's buffers, and the streamed one whole lines.
            unsafe { self.reduce_span(reduction, span) };
        }
        simd::finish_streaming();
    }

    /// Copies these bytes of the buffers, which are as [`Queue::copy`] requires, on this thread.
    #[inline(always)]
    unsafe fn serial_copy(&self, source: *const u8, destination: *mut u8, bytes: Range<usize>, reuse: Reuse) {
        let (start, count) = (bytes.start, bytes.end);
        // SAFETY: the caller vouches for both ranges, and that they do not overlap.
        unsafe {
            if should_stream(reuse, count - start) {
                self.reduce_streaming(&as_sum(&[source], destination, count, reuse), bytes);
            } else {
                source.add(start).copy_to_nonoverlapping(destination.add(start), count - start);
            }
        }
    }

    /// Reduces these whole elements of the buffers, which are as [`Queue::reduce`] requires, on this thread.
    #[inline(always)]
    unsafe fn serial_reduce(&self, reduction: &Reduction<'_>, bytes: Range<usize>) {
        let _mode = DefaultFloatMode::enter();
        // SAFETY: the caller vouches for these bytes of every buffer.
        unsafe {
            if should_stream(reduction.reuse, bytes.end - bytes.start) {
                self.reduce_streaming(reduction, bytes);
            } else {
                self.reduce_span(reduction, Span::cached(bytes).interleaved(self.caches.are_far()));
            }
        }
    }

    /// The helper threads, if there are any and reading `bytes` is worth splitting.
    #[inline(always)]
    fn threads_for(&self, bytes: usize) -> Option<&Threads> {
        self.threads.as_deref().filter(|_| cfg!(feature = "rayon") && bytes >= MIN_PARALLEL_BYTES)
    }

    /// As [`Queue::copy`].
    #[cold]
    #[inline(never)]
    unsafe fn parallel_copy(
        &self,
        threads: &Threads,
        ends: (*const u8, *mut u8),
        bytes: usize,
        reuse: Reuse,
    ) {
        let ends = Disjoint(ends);
        // SAFETY: each part lies within the caller's ranges.
        threads.split(bytes, 1, &|part| unsafe { self.serial_copy(ends.get().0, ends.get().1, part, reuse) });
    }

    /// As [`Queue::reduce`]. Each result depends only on the sources' elements at its index, so splitting
    /// changes no bit.
    #[cold]
    #[inline(never)]
    unsafe fn parallel_reduce(&self, threads: &Threads, reduction: &Reduction<'_>, bytes: usize) {
        let (sources, reduction) = (reduction.sources.len(), Disjoint(reduction));
        // SAFETY: each part lies within the caller's buffers, and no element spans two.
        threads.split(bytes, sources, &|part| unsafe { self.serial_reduce(reduction.get(), part) });
    }
}

/// Addresses at which each thread touches a range of its own.
struct Disjoint<T>(T);

// SAFETY: `Threads::split` gives no two threads the same range, and returns only when all have finished.
unsafe impl<T> Sync for Disjoint<T> {}

impl<T> Disjoint<T> {
    /// A closure that named the field would capture it without the wrapper.
    fn get(&self) -> &T {
        &self.0
    }
}

/// A copy, for the kernels: the sum of one source of bytes is that source.
#[inline(always)]
fn as_sum(sources: &[*const u8; 1], destination: *mut u8, count: usize, reuse: Reuse) -> Reduction<'_> {
    Reduction { data_type: DataType::U8, op: ReduceOp::Sum, sources, scales: &[], destination, count, reuse }
}

#[inline]
fn should_stream(reuse: Reuse, bytes: usize) -> bool {
    reuse == Reuse::Late && bytes >= MIN_STREAMED_BYTES
}

// SAFETY: the kernels keep to their ranges, and all work has finished when its call returns.
unsafe impl Queue for Cpu {
    #[inline]
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, reuse: Reuse) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            match self.threads_for(bytes) {
                None => self.serial_copy(source, destination, 0..bytes, reuse),
                Some(threads) => self.parallel_copy(threads, (source, destination), bytes, reuse),
            }
        }
        Ok(())
    }

    #[inline]
    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()> {
        let bytes = reduction.count * reduction.data_type.size();
        // SAFETY: the caller vouches for `bytes` of every buffer.
        unsafe {
            match self.threads_for(bytes * reduction.sources.len()) {
                None => self.serial_reduce(reduction, 0..bytes),
                Some(threads) => self.parallel_reduce(threads, reduction, bytes),
            }
        }
        Ok(())
    }

    unsafe fn convert(&self, conversion: &Conversion) -> Result<()> {
        let Conversion { data_type, op, direction, source, destination, count } = *conversion;
        if let (Direction::Widen { scale }, 1) = (direction, Partial::of(data_type, op).growth) {
            // Only scaling is left, which is the pre-multiplied sum of one source.
            let (sources, scales, reuse) = (&[source], &[scale], Reuse::Soon);
            // SAFETY: the caller vouches for both buffers.
            return unsafe {
                self.reduce(&Reduction { data_type, op, sources, scales, destination, count, reuse })
            };
        }
        let _mode = DefaultFloatMode::enter();
        // SAFETY: the caller vouches for both buffers.
        unsafe { convert::convert(conversion) };
        Ok(())
    }

    #[inline]
    fn mark(&self) -> Result<Option<Mark>> {
        Ok(None)
    }

    #[inline]
    fn has_reached(&self, _: Mark) -> Result<bool> {
        Ok(true)
    }
}
