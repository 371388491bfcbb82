//! AVX2 and F16C.

use std::arch::x86_64::*;

use oxccl_backend::Reduction;

use super::{Portable, Simd};
use crate::kernel::Kernel;
use crate::sweep::{self, Span};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    #[inline(always)]
    fn split(self, vector: __m256i) -> [__m128i; 2] {
        // SAFETY: `self` proves the instruction set.
        unsafe { [_mm256_castsi256_si128(vector), _mm256_extracti128_si256::<1>(vector)] }
    }

    #[inline(always)]
    fn join(self, [low, high]: [__m128i; 2]) -> __m256i {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm256_set_m128i(high, low) }
    }
}

impl Simd for Avx2 {
    type Vector = __m256i;
    type ForRareOps = Self;

    #[inline(never)]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn run<K: Kernel>(reduction: &Reduction<'_>, span: Span) {
        // SAFETY: guaranteed by the caller.
        unsafe {
            if span.bytes() >= Self::BYTES {
                sweep::long::<_, K>(Self(()), reduction, span);
            } else {
                Portable::run::<K>(reduction, span);
            }
        }
    }

    #[inline(always)]
    unsafe fn stream(self, destination: *mut u8, vector: __m256i) {
        // SAFETY: the caller vouches for the range and its alignment.
        unsafe { _mm256_stream_si256(destination.cast(), vector) }
    }

    #[inline(always)]
    fn widen_bf16(self, elements: __m256i) -> [__m256i; 2] {
        // SAFETY: `self` proves the instruction set.
        unsafe { [_mm256_slli_epi32::<16>(elements), _mm256_and_si256(elements, _mm256_set1_epi32(!0xffff))] }
    }

    #[inline(always)]
    fn widen_f16(self, elements: __m256i) -> [__m256i; 2] {
        let [low, high] = self.split(elements);
        // SAFETY: `self` proves the instruction set.
        unsafe { [_mm256_castps_si256(_mm256_cvtph_ps(low)), _mm256_castps_si256(_mm256_cvtph_ps(high))] }
    }

    #[inline(always)]
    fn narrow_f16(self, [low, high]: [__m256i; 2]) -> __m256i {
        // SAFETY: `self` proves the instruction set.
        self.join(unsafe {
            [
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(low)),
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(high)),
            ]
        })
    }
}
