//! Minimum and maximum.
//!
//! Each element is mapped to a key: a signed integer, ordered so that the result is the element with the
//! greatest key. One kernel then serves both ops, and all the types of one kind and size.

use bytemuck::Pod;
use oxccl_backend::{DataType, ReduceOp, Reduction};

use super::number::Integer;
use super::{Kernel, is_signed};
use crate::lanes::Lanes;
use crate::simd::Simd;

pub struct IntegerExtreme<T> {
    /// The bits in which an element differs from its key.
    flip: T,
}

impl<T: Integer> Kernel for IntegerExtreme<T> {
    const ELEMENT_BYTES: usize = size_of::<T>();
    type Partial<V: Pod> = V;

    #[inline(always)]
    fn new(reduction: &Reduction<'_>) -> Self {
        let to_signed = if is_signed(reduction.data_type) { T::zeroed() } else { T::MIN };
        Self { flip: to_signed ^ reversal(reduction.op) }
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, _: S, elements: S::Vector, _: u64) -> S::Vector {
        elements.map_lanes(|element: T| element ^ self.flip)
    }

    #[inline(always)]
    fn combine<V: Pod>(earlier: V, later: V) -> V {
        earlier.zip_lanes(later, T::max)
    }

    #[inline(always)]
    fn narrow<S: Simd>(&self, _: S, partial: S::Vector) -> S::Vector {
        partial.map_lanes(|key: T| key ^ self.flip)
    }
}

/// For the floats whose bits fit `T`.
///
/// In IEEE 754's total order the NaNs lie at both ends, `fraction` of them at each. Subtracting that many
/// wraps the lower ones round to the top, so that every NaN wins.
pub struct FloatExtreme<T> {
    reversal: T,
    /// The bits of the fraction, all set.
    fraction: T,
}

impl<T: Integer> Kernel for FloatExtreme<T> {
    const ELEMENT_BYTES: usize = size_of::<T>();
    type Partial<V: Pod> = V;

    #[inline(always)]
    fn new(reduction: &Reduction<'_>) -> Self {
        let fraction_bits = match reduction.data_type {
            // It has one NaN at each end, and its greatest number stands in for the infinity.
            DataType::F8E4M3 => 1,
            DataType::F8E5M2 => 2,
            DataType::F16 => 10,
            DataType::Bf16 => 7,
            DataType::F32 => 23,
            _ => 52,
        };
        Self { reversal: reversal(reduction.op), fraction: T::truncate((1 << fraction_bits) - 1) }
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, _: S, elements: S::Vector, _: u64) -> S::Vector {
        elements.map_lanes(|bits: T| (total_order(bits) ^ self.reversal).minus(self.fraction))
    }

    #[inline(always)]
    fn combine<V: Pod>(earlier: V, later: V) -> V {
        earlier.zip_lanes(later, T::max)
    }

    #[inline(always)]
    fn narrow<S: Simd>(&self, _: S, partial: S::Vector) -> S::Vector {
        let infinity = T::MAX ^ self.fraction;
        let nan = T::MAX ^ (self.fraction >> 1);
        let last_number = infinity.minus(self.fraction);
        partial.map_lanes(|key: T| {
            let bits = total_order(key.plus(self.fraction) ^ self.reversal);
            if key > last_number { nan } else { bits }
        })
    }
}

/// The bits to flip so that the result of `op` has the greatest key.
#[inline(always)]
fn reversal<T: Integer>(op: ReduceOp) -> T {
    if op == ReduceOp::Min { !T::zeroed() } else { T::zeroed() }
}

/// Turns the bits of a float into an integer that sorts as the float does, and back.
#[inline(always)]
fn total_order<T: Integer>(bits: T) -> T {
    bits ^ (bits >> (T::BITS - 1) & T::MAX)
}
