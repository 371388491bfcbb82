//! The loops that carry a kernel over the buffers.
//!
//! Uneven lengths are covered by vectors that overlap. Those are all read before any is written, which
//! keeps a reduction in place correct.

use std::ops::Range;

use oxccl_backend::Reduction;

use crate::kernel::Kernel;
use crate::simd::{ShortAccess, Simd};

/// The vectors of each source that are read together, so that their cache misses overlap.
const BLOCK: usize = 4;

/// A range of bytes, the same in every buffer of a reduction, and how to write it.
#[derive(Clone, Copy)]
pub struct Span {
    start: usize,
    end: usize,
    stream: bool,
}

impl Span {
    /// Whole elements, to be written as usual.
    #[inline]
    pub fn cached(bytes: Range<usize>) -> Self {
        Self { start: bytes.start, end: bytes.end, stream: false }
    }

    /// Whole elements that are also whole cache lines of the destination, to be written past the cache.
    #[inline]
    pub fn streamed(bytes: Range<usize>) -> Self {
        Self { start: bytes.start, end: bytes.end, stream: true }
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.end - self.start
    }
}

/// Reduces a span of any length.
///
/// # Safety
/// As for [`Simd::run`].
#[inline(always)]
pub unsafe fn any<S: ShortAccess, K: Kernel>(simd: S, reduction: &Reduction<'_>, span: Span) {
    // SAFETY: each is given the lengths that it takes.
    unsafe {
        if span.bytes() >= S::BYTES {
            long::<S, K>(simd, reduction, span);
        } else if span.bytes() > 0 {
            short::<S, K>(simd, reduction, span);
        }
    }
}

/// Reduces a span of at least one vector.
///
/// # Safety
/// As for [`Simd::run`].
#[inline(always)]
pub unsafe fn long<S: Simd, K: Kernel>(simd: S, reduction: &Reduction<'_>, span: Span) {
    let kernel = K::new(reduction);
    let mut start = span.start;
    while start < span.end {
        // A block stops early rather than leave less than a vector behind.
        let full = start + BLOCK * S::BYTES;
        let end = if full < span.end { full.min(span.end - S::BYTES) } else { span.end };
        let mut offsets = [start; BLOCK];
        for (vector, offset) in offsets.iter_mut().enumerate().skip(1) {
            *offset = (start + vector * S::BYTES).min(end - S::BYTES);
        }
        // SAFETY: every vector lies within the span, and is aligned if the span is whole cache lines.
        unsafe { block(simd, &kernel, reduction, offsets, span.stream) };
        start = end;
    }
}

/// Reduces the vectors at `offsets`.
#[inline(always)]
unsafe fn block<S: Simd, K: Kernel>(
    simd: S,
    kernel: &K,
    reduction: &Reduction<'_>,
    offsets: [usize; BLOCK],
    stream: bool,
) {
    let mut partials: [K::Partial<S::Vector>; BLOCK] = bytemuck::Zeroable::zeroed();
    for vector in 0..BLOCK {
        // SAFETY: the caller vouches for a vector at each offset of each buffer.
        let elements = unsafe { simd.load(reduction.sources[0].add(offsets[vector])) };
        partials[vector] = kernel.widen(simd, elements, K::scale(reduction, 0));
    }
    for index in 1..reduction.sources.len() {
        keep_rolled();
        let source = reduction.sources[index];
        for vector in 0..BLOCK {
            // SAFETY: as above.
            let elements = unsafe { simd.load(source.add(offsets[vector])) };
            partials[vector] =
                K::combine(partials[vector], kernel.widen(simd, elements, K::scale(reduction, index)));
        }
    }
    let mut results: [S::Vector; BLOCK] = bytemuck::Zeroable::zeroed();
    for vector in 0..BLOCK {
        results[vector] = kernel.narrow(simd, partials[vector]);
    }
    for vector in 0..BLOCK {
        // SAFETY: as above, and the caller streams only to aligned vectors.
        unsafe {
            let destination = reduction.destination.add(offsets[vector]);
            if stream {
                simd.stream(destination, results[vector]);
            } else {
                simd.store(destination, results[vector]);
            }
        }
    }
}

/// Reduces a span that is neither empty nor as long as a vector.
#[inline(always)]
unsafe fn short<S: ShortAccess, K: Kernel>(simd: S, reduction: &Reduction<'_>, span: Span) {
    let kernel = K::new(reduction);
    let bytes = span.bytes();
    // SAFETY: a span is whole elements. Saying so removes the code for shorter ones.
    unsafe { std::hint::assert_unchecked(bytes >= K::ELEMENT_BYTES) };
    // SAFETY: the caller vouches for the span of each buffer.
    let elements = unsafe { simd.load_short(reduction.sources[0].add(span.start), bytes) };
    let mut partial = kernel.widen(simd, elements, K::scale(reduction, 0));
    for index in 1..reduction.sources.len() {
        keep_rolled();
        // SAFETY: as above.
        let elements = unsafe { simd.load_short(reduction.sources[index].add(span.start), bytes) };
        partial = K::combine(partial, kernel.widen(simd, elements, K::scale(reduction, index)));
    }
    // SAFETY: as above.
    unsafe { simd.store_short(reduction.destination.add(span.start), bytes, kernel.narrow(simd, partial)) };
}

/// Stops the compiler from unrolling a loop, which over the sources would only make it larger.
#[inline(always)]
fn keep_rolled() {
    // SAFETY: there are no instructions.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
}
