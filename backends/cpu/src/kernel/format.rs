//! How elements become the numbers that are added and multiplied, and how they come back.

use bytemuck::Pod;

use super::number::{Float, Integer, Number};
use crate::lanes::{Lanes, round_off};
use crate::simd::Simd;

/// A type of element.
pub trait Format {
    /// The integer of the same size.
    type Bits: Integer;

    /// The type in which elements accumulate.
    type Lane: Number;

    /// One vector `V` of elements, as lanes.
    type Wide<V: Pod>: Pod;

    /// Converts exactly.
    fn widen<S: Simd>(simd: S, elements: S::Vector) -> Self::Wide<S::Vector>;

    /// Rounds to nearest with ties to even, and makes NaNs canonical.
    fn narrow<S: Simd>(simd: S, wide: Self::Wide<S::Vector>) -> S::Vector;
}

macro_rules! accumulate_as_themselves {
    ($($type:ty, $bits:ty, $finish:expr;)*) => {$(
        impl Format for $type {
            type Bits = $bits;
            type Lane = Self;
            type Wide<V: Pod> = V;

            #[inline(always)]
            fn widen<S: Simd>(_: S, elements: S::Vector) -> S::Vector {
                elements
            }

            #[inline(always)]
            fn narrow<S: Simd>(_: S, wide: S::Vector) -> S::Vector {
                $finish(wide)
            }
        }
    )*};
}

accumulate_as_themselves! {
    i8, i8, std::convert::identity;
    i16, i16, std::convert::identity;
    i32, i32, std::convert::identity;
    i64, i64, std::convert::identity;
    f32, i32, canonical::<f32, _>;
    f64, i64, canonical::<f64, _>;
}

#[inline(always)]
fn canonical<T: Float, V: Pod>(floats: V) -> V {
    floats.map_lanes(T::canonical)
}

/// IEEE 754 half precision.
pub struct F16;

impl Format for F16 {
    type Bits = i16;
    type Lane = f32;
    type Wide<V: Pod> = [V; 2];

    #[inline(always)]
    fn widen<S: Simd>(simd: S, elements: S::Vector) -> [S::Vector; 2] {
        simd.widen_f16(elements)
    }

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, wide: [S::Vector; 2]) -> S::Vector {
        simd.narrow_f16(canonical::<f32, _>(wide))
    }
}

/// The upper half of an `f32`. Even and odd elements are widened apart, which needs no shuffle.
pub struct Bf16;

impl Format for Bf16 {
    type Bits = i16;
    type Lane = f32;
    type Wide<V: Pod> = [V; 2];

    #[inline(always)]
    fn widen<S: Simd>(simd: S, elements: S::Vector) -> [S::Vector; 2] {
        simd.widen_bf16(elements)
    }

    // Rounds with integers, because `vcvtneps2bf16` flushes subnormals.
    #[inline(always)]
    fn narrow<S: Simd>(_: S, wide: [S::Vector; 2]) -> S::Vector {
        let [even, odd] = canonical::<f32, _>(wide);
        even.zip_lanes(odd, |even, odd| round_off(even, 16) | round_off(odd, 16) << 16)
    }
}
