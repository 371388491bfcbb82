//! AVX2 and F16C.

use std::arch::x86_64::*;

use oxccl_backend::Reduction;

use super::{Portable, ShortAccess, Simd, load_ends, store_ends};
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

    #[inline(never)]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn run<K: Kernel>(reduction: &Reduction<'_>, span: Span) {
        // SAFETY: the contract is the caller's.
        unsafe { sweep::any::<_, K>(Self(()), reduction, span) }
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

impl ShortAccess for Avx2 {
    #[inline(always)]
    unsafe fn load_short(self, source: *const u8, bytes: usize) -> __m256i {
        // SAFETY: the caller vouches for the range, and each arm is given the lengths that it takes.
        unsafe {
            if bytes >= Portable::BYTES {
                self.join(load_ends(source, bytes))
            } else {
                _mm256_zextsi128_si256(Portable.load_short(source, bytes))
            }
        }
    }

    #[inline(always)]
    unsafe fn store_short(self, destination: *mut u8, bytes: usize, vector: __m256i) {
        let halves = self.split(vector);
        // SAFETY: the caller vouches for the range, and each arm is given the lengths that it takes.
        unsafe {
            if bytes >= Portable::BYTES {
                store_ends(destination, bytes, halves);
            } else {
                Portable.store_short(destination, bytes, halves[0]);
            }
        }
    }
}
