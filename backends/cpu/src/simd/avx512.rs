//! AVX-512.

use std::arch::x86_64::*;

use oxccl_backend::Reduction;

use super::{Avx2, Simd};
use crate::kernel::Kernel;
use crate::sweep::{self, Span};

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Simd for Avx512 {
    type Vector = __m512i;
    type ForRareOps = Avx2;

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn run<K: Kernel>(reduction: &Reduction<'_>, span: Span) {
        // SAFETY: guaranteed by the caller, and AVX-512 includes AVX2.
        unsafe {
            if span.bytes() >= Self::BYTES {
                sweep::long::<_, K>(Self(()), reduction, span);
            } else {
                Avx2::run::<K>(reduction, span);
            }
        }
    }

    #[inline(always)]
    unsafe fn stream(self, destination: *mut u8, vector: __m512i) {
        // SAFETY: the caller vouches for the range and its alignment.
        unsafe { _mm512_stream_si512(destination.cast(), vector) }
    }

    #[inline(always)]
    fn widen_bf16(self, elements: __m512i) -> [__m512i; 2] {
        // SAFETY: `self` proves the instruction set.
        unsafe { [_mm512_slli_epi32::<16>(elements), _mm512_and_si512(elements, _mm512_set1_epi32(!0xffff))] }
    }

    #[inline(always)]
    fn widen_f16(self, elements: __m512i) -> [__m512i; 2] {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let low = _mm512_cvtph_ps(_mm512_castsi512_si256(elements));
            let high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(elements));
            [_mm512_castps_si512(low), _mm512_castps_si512(high)]
        }
    }

    #[inline(always)]
    fn narrow_f16(self, [low, high]: [__m512i; 2]) -> __m512i {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let low = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_castsi512_ps(low));
            let high = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_castsi512_ps(high));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
    }
}
