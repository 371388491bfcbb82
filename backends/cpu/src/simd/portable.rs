//! The 128-bit vectors that every processor of the target has.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::uint8x16_t as Vector;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128i as Vector, _mm_sfence, _mm_stream_si128};

use bytemuck::cast;
use oxccl_backend::Reduction;

use super::{ShortAccess, Simd, load_ends, store_ends};
use crate::kernel::Kernel;
use crate::lanes::{Lanes, round_off};
use crate::sweep::{self, Span};

#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Vector = Vector;

    #[inline(never)]
    unsafe fn run<K: Kernel>(reduction: &Reduction<'_>, span: Span) {
        // SAFETY: the contract is the caller's.
        unsafe { sweep::any::<_, K>(Self, reduction, span) }
    }

    #[inline(always)]
    unsafe fn stream(self, destination: *mut u8, vector: Vector) {
        // SAFETY: the caller vouches for the range and its alignment.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            _mm_stream_si128(destination.cast(), vector);
            // Arm cores notice a run of whole lines, and stream it by themselves.
            #[cfg(target_arch = "aarch64")]
            self.store(destination, vector);
        }
    }

    // This and its inverse are too large to repeat in every kernel.
    #[inline(never)]
    fn widen_f16(self, elements: Vector) -> [Vector; 2] {
        [
            elements.map_lanes(|pair: u32| f16_to_f32(pair & 0xffff)),
            elements.map_lanes(|pair: u32| f16_to_f32(pair >> 16)),
        ]
    }

    #[inline(never)]
    fn narrow_f16(self, [low, high]: [Vector; 2]) -> Vector {
        low.zip_lanes(high, |low, high| f32_to_f16(low) | f32_to_f16(high) << 16)
    }
}

impl ShortAccess for Portable {
    #[inline(always)]
    unsafe fn load_short(self, source: *const u8, bytes: usize) -> Vector {
        // SAFETY: the caller vouches for the range, which holds the type that each arm reads.
        cast(unsafe {
            match bytes {
                8.. => load_ends::<u64>(source, bytes),
                4.. => load_ends::<u32>(source, bytes).map(u64::from),
                2.. => load_ends::<u16>(source, bytes).map(u64::from),
                _ => [source.read().into(), 0],
            }
        })
    }

    #[inline(always)]
    unsafe fn store_short(self, destination: *mut u8, bytes: usize, vector: Vector) {
        let [first, last]: [u64; 2] = cast(vector);
        // SAFETY: the caller vouches for the range, which holds the type that each arm writes.
        unsafe {
            match bytes {
                8.. => store_ends(destination, bytes, [first, last]),
                4.. => store_ends(destination, bytes, [first as u32, last as u32]),
                2.. => store_ends(destination, bytes, [first as u16, last as u16]),
                _ => destination.write(first as u8),
            }
        }
    }
}

/// Orders streaming stores before later ones, such as the flag that publishes them.
#[inline]
pub fn finish_streaming() {
    // SAFETY: every x86-64 processor has SSE.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_sfence();
    }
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
