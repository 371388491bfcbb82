//! The queue that the core drives.

use oxccl_backend::{Conversion, DataType, Direction, Fold, Mark, Partial, Queue, Reduction, Result, Reuse};

use crate::float_mode::DefaultFloatMode;
use crate::sweep::Span;
use crate::{Isa, cache, convert, kernel, simd};

/// Below this, the fence after streaming stores costs more than they save.
const MIN_STREAMED_BYTES: usize = 1024;

/// A [`Queue`] that does its work at once, on the calling thread.
///
/// # Panics
/// If a [`Reduction`] breaks its documented rules, or averages more than 256 sources of integers.
#[derive(Clone, Debug)]
pub struct Cpu {
    /// Never above [`Isa::detect`].
    isa: Isa,
}

impl Cpu {
    /// A queue that uses the best instruction set here that is not above `limit`.
    pub fn new(limit: Option<Isa>) -> Self {
        let best = Isa::detect();
        Self { isa: limit.map_or(best, |limit| limit.min(best)) }
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Reduces one span of the buffers, which are as [`Queue::reduce`] requires.
    // Not inlined, so that the kernels are compiled once, here, and not in each crate that calls them.
    #[inline(never)]
    unsafe fn reduce_span(&self, reduction: &Reduction<'_>, span: Span) {
        // SAFETY: the processor has `self.isa`, and the caller vouches for the buffers.
        unsafe {
            match self.isa {
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512 => kernel::dispatch::<simd::Avx512>(reduction, span),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => kernel::dispatch::<simd::Avx2>(reduction, span),
                _ => kernel::dispatch::<simd::Portable>(reduction, span),
            }
        }
    }

    /// Writes the destination's whole cache lines past the cache, and its two ends as usual.
    #[inline(never)]
    unsafe fn reduce_streaming(&self, reduction: &Reduction<'_>, bytes: usize) {
        let start = reduction.destination.addr().wrapping_neg() % cache::LINE;
        let end = bytes - (bytes - start) % cache::LINE;
        // Elements that straddle the lines leave no place to split.
        let stream = start.is_multiple_of(reduction.data_type.size());
        let spans: &[Span] = if stream {
            &[Span::cached(0..start), Span::streamed(start..end), Span::cached(end..bytes)]
        } else {
            &[Span::cached(0..bytes)]
        };
        for &span in spans {
            // SAFETY: each span is whole elements of the caller's buffers, and the streamed one whole lines.
            unsafe { self.reduce_span(reduction, span) };
        }
        simd::finish_streaming();
    }
}

#[inline]
fn should_stream(reuse: Reuse, bytes: usize) -> bool {
    reuse == Reuse::Late && bytes >= MIN_STREAMED_BYTES
}

impl Queue for Cpu {
    #[inline]
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, reuse: Reuse) -> Result<()> {
        if should_stream(reuse, bytes) {
            // The sum of one source of bytes is that source.
            let (data_type, fold, sources) = (DataType::U8, Fold::Sum, &[source]);
            let copy = Reduction { data_type, fold, sources, scales: &[], destination, count: bytes, reuse };
            // SAFETY: the caller vouches for both ranges.
            unsafe { self.reduce_streaming(&copy, bytes) };
        } else {
            // SAFETY: the caller vouches for both ranges, and that they do not overlap.
            unsafe { source.copy_to_nonoverlapping(destination, bytes) };
        }
        Ok(())
    }

    #[inline]
    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()> {
        let bytes = reduction.count * reduction.data_type.size();
        let _mode = DefaultFloatMode::enter();
        // SAFETY: the caller vouches for `bytes` of every buffer.
        unsafe {
            if should_stream(reduction.reuse, bytes) {
                self.reduce_streaming(reduction, bytes);
            } else {
                self.reduce_span(reduction, Span::cached(0..bytes));
            }
        }
        Ok(())
    }

    unsafe fn convert(&self, conversion: &Conversion) -> Result<()> {
        let Conversion { data_type, fold, direction, source, destination, count } = *conversion;
        if let (Direction::Widen { scale }, 1) = (direction, Partial::of(data_type, fold).growth) {
            // Only scaling is left, which is the pre-multiplied sum of one source.
            let (sources, scales, reuse) = (&[source], &[scale], Reuse::Soon);
            // SAFETY: the caller vouches for both buffers.
            return unsafe {
                self.reduce(&Reduction { data_type, fold, sources, scales, destination, count, reuse })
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
