//! The average of integers: of their exact sum, or of one that wraps.
//!
//! Signed elements are biased to unsigned ones, and summed in fields with room for the carries. Vectors
//! cannot divide integers, so the sums are divided as floats, in which they are exact.

use bytemuck::Pod;
use oxccl_backend::{ReduceOp, Reduction};

use super::number::Integer;
use super::{Kernel, is_signed};
use crate::lanes::Lanes;
use crate::simd::Simd;

/// As many bytes as can be summed in 16 bits, and as many 16-bit integers as in an `f32`.
const MAX_SOURCES: usize = 256;

pub struct IntegerAverage<T> {
    /// What makes an element unsigned: half its range, or zero.
    bias: T,
    divisor: Divisor,
    /// If the sum wraps: the bias of all sources but one.
    extra_bias: Option<u64>,
}

impl<T: Divide> IntegerAverage<T> {
    /// The low half of each sum.
    const FIELDS: u64 = u64::MAX / ((1 << T::FIELD_BITS) + 1);

    /// Drops the carries of exact sums, and keeps their bias.
    #[inline(always)]
    fn wrap<V: Pod>([even, odd]: [V; 2], extra_bias: u64) -> [V; 2] {
        let extra_bias = extra_bias * (Self::FIELDS / ((1 << T::FIELD_BITS) - 1));
        // A bias is half of a field's range, so without carries it is taken away by an exclusive or.
        let wrap = |sums: u64| ((sums ^ extra_bias) & Self::FIELDS) + extra_bias;
        match T::BITS {
            64 => [
                even.map_lanes(|low: u64| low & Self::FIELDS),
                even.zip_lanes(odd, |low: u64, high| wrap(high.wrapping_add(low >> 32))),
            ],
            _ => [even, odd].map_lanes(wrap),
        }
    }
}

impl<T: Divide> Kernel for IntegerAverage<T> {
    const ELEMENT_BYTES: usize = size_of::<T>();
    type Partial<V: Pod> = [V; 2];

    #[inline(always)]
    fn new(reduction: &Reduction<'_>) -> Self {
        assert!(reduction.sources.len() <= MAX_SOURCES, "too many sources for an integer average");
        let sources = reduction.sources.len() as u32;
        let signed = is_signed(reduction.data_type);
        let zero = if signed { u64::from(sources) << (T::FIELD_BITS - 1) } else { 0 };
        let extra_bias =
            (reduction.op == ReduceOp::WrappingAverage).then(|| zero - zero / u64::from(sources));
        Self {
            bias: if signed { T::MIN } else { T::zeroed() },
            divisor: Divisor { sources, zero },
            extra_bias,
        }
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, _: S, elements: S::Vector, _: u64) -> Self::Partial<S::Vector> {
        let unsigned = elements.map_lanes(|element: T| element ^ self.bias);
        [
            unsigned.map_lanes(|fields: u64| fields & Self::FIELDS),
            unsigned.map_lanes(|fields: u64| fields >> T::FIELD_BITS & Self::FIELDS),
        ]
    }

    #[inline(always)]
    fn combine<V: Pod>(earlier: Self::Partial<V>, later: Self::Partial<V>) -> Self::Partial<V> {
        earlier.zip_lanes(later, u64::wrapping_add)
    }

    #[inline(always)]
    fn narrow<S: Simd>(&self, _: S, partial: Self::Partial<S::Vector>) -> S::Vector {
        let sums = match self.extra_bias {
            Some(extra_bias) => Self::wrap(partial, extra_bias),
            None => partial,
        };
        T::divide(sums, self.divisor).map_lanes(|average: T| average ^ self.bias)
    }
}

#[derive(Clone, Copy)]
pub struct Divisor {
    sources: u32,
    /// What the top fields of zeros add up to. A smaller sum is negative, so it must be rounded up.
    zero: u64,
}

impl Divisor {
    /// Divides a sum of less than 24 bits, rounding toward `zero`.
    #[inline(always)]
    fn divide_small(self, sum: i32) -> i32 {
        let sources = self.sources as i32;
        let dividend = sum.wrapping_add(if sum < self.zero as i32 { sources - 1 } else { 0 });
        // SAFETY: there is at least one source, so the quotient is no greater than the dividend.
        unsafe { (dividend as f32 / sources as f32).to_int_unchecked() }
    }

    /// What to add to a dividend, whose top fields add up to `sum`, to round it toward `zero`.
    #[inline(always)]
    fn rounding(self, sum: u64) -> u64 {
        if (sum as i64) < self.zero as i64 { u64::from(self.sources - 1) } else { 0 }
    }

    /// Divides a number of at most 41 bits, rounding down.
    #[inline(always)]
    fn divide_large(self, dividend: u64) -> u64 {
        // Its last place is worth one, so adding to it converts without AVX-512's instructions.
        const BASE: f64 = (3_u64 << 51) as f64;
        let sources = f64::from(self.sources);
        // Centred on the multiple below, rounding to nearest rounds down, and is never near a tie.
        let centred = f64::from_bits(BASE.to_bits() | dividend) - BASE - (sources - 1.0) / 2.0;
        (centred * sources.recip() + BASE).to_bits() ^ BASE.to_bits()
    }
}

/// An integer whose sums can be divided.
pub trait Divide: Integer {
    /// The bits that are summed together: an element, or half of a 64-bit one.
    const FIELD_BITS: u32 = if Self::BITS < 32 { Self::BITS } else { 32 };

    /// Turns the sums of the even and the odd fields into biased averages.
    fn divide<V: Pod>(sums: [V; 2], divisor: Divisor) -> V;
}

impl Divide for i8 {
    #[inline(always)]
    fn divide<V: Pod>(sums: [V; 2], divisor: Divisor) -> V {
        let [even, odd] = sums.map_lanes(|pair: u32| {
            let [low, high] = [(pair & 0xffff) as i32, (pair >> 16) as i32];
            (divisor.divide_small(low) | divisor.divide_small(high) << 16) as u32
        });
        even.zip_lanes(odd, |even: u32, odd| even | odd << 8)
    }
}

impl Divide for i16 {
    #[inline(always)]
    fn divide<V: Pod>([even, odd]: [V; 2], divisor: Divisor) -> V {
        even.zip_lanes(odd, |even, odd| divisor.divide_small(even) | divisor.divide_small(odd) << 16)
    }
}

impl Divide for i32 {
    #[inline(always)]
    fn divide<V: Pod>(sums: [V; 2], divisor: Divisor) -> V {
        let [even, odd] =
            sums.map_lanes(|sum: u64| divisor.divide_large(sum.wrapping_add(divisor.rounding(sum))));
        even.zip_lanes(odd, |even: u64, odd| even | odd << 32)
    }
}

impl Divide for i64 {
    /// Long division, with digits of 32 bits.
    #[inline(always)]
    fn divide<V: Pod>([low, high]: [V; 2], divisor: Divisor) -> V {
        low.zip_lanes(high, |low: u64, high| {
            let high = high.wrapping_add(low >> 32);
            let upper = divisor.divide_large(high);
            let remainder = high.wrapping_sub((upper & 0xffff_ffff).wrapping_mul(divisor.sources.into()));
            let rest = (remainder << 32 | low & 0xffff_ffff).wrapping_add(divisor.rounding(high));
            (upper << 32).wrapping_add(divisor.divide_large(rest))
        })
    }
}
