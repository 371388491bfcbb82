//! The baseline of x86-64.

use std::arch::x86_64::{__m128i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm_stream_si128};

use crate::lanes::{Lanes, round_off};

pub type Vector = __m128i;

/// Writes an aligned vector with a non-temporal store, which bypasses the cache.
#[inline(always)]
pub unsafe fn stream(destination: *mut u8, vector: Vector) {
    // SAFETY: the caller vouches for the range and its alignment.
    unsafe { _mm_stream_si128(destination.cast(), vector) }
}

/// Orders streaming stores before later ones, such as the flag that publishes them.
#[inline(always)]
pub fn finish_streaming() {
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() }
}

/// Starts to fetch a cache line.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

/// Starts to take a cache line from the cores that share it.
#[inline(always)]
pub fn prefetch_for_writing(address: *const u8) {
    // SAFETY: a prefetch never faults, and an x86-64 processor that lacks this one ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
    };
}

// The conversions are too large to repeat in every kernel.
#[inline(never)]
pub fn widen_f16(elements: Vector) -> [Vector; 2] {
    [
        elements.map_lanes(|pair: u32| f16_to_f32(pair & 0xffff)),
        elements.map_lanes(|pair: u32| f16_to_f32(pair >> 16)),
    ]
}

#[inline(never)]
pub fn narrow_f16(even: Vector, odd: Vector) -> Vector {
    even.zip_lanes(odd, |even, odd| f32_to_f16(even) | f32_to_f16(odd) << 16)
}

const F16_SIGN: u32 = 0x8000;
const F16_INFINITY: u32 = 0x7c00;
const F16_NAN: u32 = 0x7e00;
const F16_MIN_NORMAL: f32 = 1.0 / 16384.0;
/// How many more bits of fraction `f32` has.
const EXTRA_BITS: u32 = 13;
/// The difference between the biases of the exponents, in the place of an `f32`'s.
const REBIAS: u32 = (127 - 15) << 23;
/// A float whose last place is worth the smallest `f16`, so that adding to it counts in subnormals.
const SUBNORMAL_BASE: f32 = 0.5;

#[inline(always)]
fn f16_to_f32(bits: u32) -> u32 {
    let magnitude = bits & !F16_SIGN;
    let subnormal = (f32::from_bits(SUBNORMAL_BASE.to_bits() + magnitude) - SUBNORMAL_BASE).to_bits();
    let normal = (magnitude << EXTRA_BITS) + REBIAS;
    let finite = if normal < F16_MIN_NORMAL.to_bits() { subnormal } else { normal };
    let not_finite = if magnitude >= F16_INFINITY { f32::INFINITY.to_bits() } else { 0 };
    (bits & F16_SIGN) << 16 | finite | not_finite
}

#[inline(always)]
fn f32_to_f16(bits: u32) -> u32 {
    let magnitude = f32::from_bits(bits).abs();
    let subnormal = (magnitude + SUBNORMAL_BASE).to_bits().wrapping_sub(SUBNORMAL_BASE.to_bits());
    let normal = round_off(magnitude.to_bits().wrapping_sub(REBIAS), EXTRA_BITS).min(F16_INFINITY);
    let number = if magnitude < F16_MIN_NORMAL { subnormal } else { normal };
    (bits >> 16) & F16_SIGN | if magnitude.is_nan() { F16_NAN } else { number }
}
