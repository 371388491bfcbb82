//! The loops that apply a kernel to the buffers.
//!
//! Uneven lengths are covered by vectors that overlap. Those are all read before any is written, which
//! keeps a reduction in place correct.

use std::hint;
use std::ops::Range;

use oxccl_backend::Reduction;

use crate::cache;
use crate::kernel::Kernel;
use crate::simd::{self, ShortAccess, Simd};

/// The vectors of each source that are read together, so that their cache misses overlap.
const BLOCK: usize = 4;

/// The hardware prefetcher follows each page separately, and only a short way ahead. An interleaved span is
/// therefore read from several pages in turn, which keeps more cache misses in flight.
const PAGE: usize = 4096;
const INTERLEAVED_PAGES: usize = 4;
const PAGE_GROUP: usize = INTERLEAVED_PAGES * PAGE;

/// How far ahead, in each page, lines are prefetched.
const PREFETCH_BYTES: usize = 1024;

/// An array with `$value` for each vector of a block. A loop or a closure would leave it to the compiler
/// whether the block stays in registers.
macro_rules! each_vector {
    (|$vector:ident| $value:expr) => {
        each_vector!(|$vector| $value, 0 1 2 3)
    };
    (|$vector:ident| $value:expr, $($index:literal)*) => {
        [$({
            let $vector: usize = $index;
            $value
        }),*]
    };
}

/// A range of bytes, the same in every buffer of a reduction, and how to write it.
#[derive(Clone, Copy)]
pub struct Span {
    start: usize,
    end: usize,
    stream: bool,
    is_interleaved: bool,
    is_prefetched: bool,
}

impl Span {
    /// Whole elements, to be written as usual.
    #[inline]
    pub fn cached(bytes: Range<usize>) -> Self {
        Self {
            start: bytes.start,
            end: bytes.end,
            stream: false,
            is_interleaved: false,
            is_prefetched: false,
        }
    }

    /// Whole elements that are also whole cache lines of the destination, to be written past the cache.
    #[inline]
    pub fn streamed(bytes: Range<usize>) -> Self {
        Self { stream: true, is_prefetched: true, ..Self::cached(bytes) }
    }

    /// Sets whether the span is read from several pages in turn.
    #[inline]
    pub fn interleaved(self, is_interleaved: bool) -> Self {
        Self { is_interleaved, ..self }
    }

    /// Sets whether its lines are asked for ahead: the sources', and the destination's unless that is streamed.
    #[inline]
    pub fn prefetched(self, is_prefetched: bool) -> Self {
        Self { is_prefetched, ..self }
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

/// Like [`any`] in a fifth of the code: a vector at a time, and never past the cache.
///
/// # Safety
/// As for [`Simd::run`].
#[inline(always)]
pub unsafe fn compact<S: ShortAccess, K: Kernel>(simd: S, reduction: &Reduction<'_>, span: Span) {
    let mut start = span.start;
    while start < span.end {
        keep_rolled();
        // SAFETY: these are whole elements of the span, and at most a vector.
        unsafe { short::<S, K>(simd, reduction, Span::cached(start..span.end.min(start + S::BYTES))) };
        start += S::BYTES;
    }
}

/// Reduces a span of at least one vector.
///
/// # Safety
/// As for [`Simd::run`].
#[inline(always)]
pub unsafe fn long<S: Simd, K: Kernel>(simd: S, reduction: &Reduction<'_>, span: Span) {
    // SAFETY: the caller promises both. Saying so saves every kernel the checks.
    unsafe { hint::assert_unchecked(!reduction.sources.is_empty() && span.start < span.end) };
    let kernel = K::new(reduction);
    // What is left over must be nothing, or at least a vector.
    let spare = if span.bytes().is_multiple_of(PAGE_GROUP) { 0 } else { S::BYTES };
    let interleaved = if span.is_interleaved { (span.bytes() - spare) / PAGE_GROUP * PAGE_GROUP } else { 0 };
    let ahead = if interleaved > 0 { INTERLEAVED_PAGES * PREFETCH_BYTES } else { PREFETCH_BYTES };
    let offset_at =
        |position: usize| span.start + interleave(position - span.start, BLOCK * S::BYTES, interleaved);
    let mut start = span.start;
    while start < span.end {
        let (mut end, first) = (start + BLOCK * S::BYTES, offset_at(start));
        let mut offsets = each_vector!(|vector| first + vector * S::BYTES);
        if end > span.end - S::BYTES {
            hint::cold_path();
            // A block stops early rather than leave less than a vector behind.
            end = if end < span.end { span.end - S::BYTES } else { span.end };
            offsets = each_vector!(|vector| offsets[vector].min(end - S::BYTES));
        }
        // Never beyond the span, where another core may be writing.
        if span.is_prefetched && end + ahead <= span.end {
            prefetch_block::<S>(reduction, offset_at(start + ahead), !span.stream);
        }
        // SAFETY: every vector lies within the span, and is aligned if the span is whole cache lines.
        unsafe { block(simd, &kernel, reduction, offsets, span.stream) };
        start = end;
    }
}

/// The offset of the block that is processed after `done` bytes, if the first `interleaved` bytes are
/// interleaved.
#[inline(always)]
fn interleave(done: usize, block: usize, interleaved: usize) -> usize {
    let index = done % PAGE_GROUP / block;
    if done < interleaved {
        done - done % PAGE_GROUP + index % INTERLEAVED_PAGES * PAGE + index / INTERLEAVED_PAGES * block
    } else {
        done
    }
}

#[inline(always)]
fn prefetch_block<S: Simd>(reduction: &Reduction<'_>, start: usize, with_destination: bool) {
    if with_destination {
        for line in 0..BLOCK * S::BYTES / cache::LINE {
            simd::prefetch_for_writing(reduction.destination.wrapping_add(start + line * cache::LINE));
        }
    }
    for source in reduction.sources {
        keep_rolled();
        for line in 0..BLOCK * S::BYTES / cache::LINE {
            simd::prefetch(source.wrapping_add(start + line * cache::LINE));
        }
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
    // SAFETY: the caller vouches for a vector at each offset of each buffer.
    let mut partials = unsafe { read_block(simd, kernel, reduction, 0, offsets) };
    for index in 1..reduction.sources.len() {
        keep_rolled();
        // SAFETY: as above.
        let later = unsafe { read_block(simd, kernel, reduction, index, offsets) };
        partials = each_vector!(|vector| K::combine(partials[vector], later[vector]));
    }
    let results = each_vector!(|vector| kernel.narrow(simd, partials[vector]));
    let destination = reduction.destination;
    // SAFETY: as above, and the caller streams only to aligned vectors.
    unsafe {
        if stream {
            each_vector!(|vector| simd.stream(destination.add(offsets[vector]), results[vector]));
        } else {
            each_vector!(|vector| simd.store(destination.add(offsets[vector]), results[vector]));
        }
    }
}

/// What the vectors at `offsets` of the source at `index` contribute.
#[inline(always)]
unsafe fn read_block<S: Simd, K: Kernel>(
    simd: S,
    kernel: &K,
    reduction: &Reduction<'_>,
    index: usize,
    offsets: [usize; BLOCK],
) -> [K::Partial<S::Vector>; BLOCK] {
    let (source, scale) = (reduction.sources[index], K::scale(reduction, index));
    // SAFETY: the caller vouches for a vector at each offset.
    let elements = unsafe { each_vector!(|vector| simd.load(source.add(offsets[vector]))) };
    each_vector!(|vector| kernel.widen(simd, elements[vector], scale))
}

/// Reduces a span that is neither empty nor longer than a vector.
#[inline(always)]
unsafe fn short<S: ShortAccess, K: Kernel>(simd: S, reduction: &Reduction<'_>, span: Span) {
    let bytes = span.bytes();
    // SAFETY: there is a source, and a span is whole elements. Saying so removes the code for the rest.
    unsafe { hint::assert_unchecked(!reduction.sources.is_empty() && bytes >= K::ELEMENT_BYTES) };
    let kernel = K::new(reduction);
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

/// Stops the compiler from unrolling the enclosing loop. Unrolling over the sources would only add code.
#[inline(always)]
fn keep_rolled() {
    // SAFETY: there are no instructions.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
}
