//! The scalar types that lanes hold.

use std::ops::{BitAnd, BitXor, Div, Not, Shr};

use bytemuck::Pod;

/// A lane with arithmetic, which wraps for integers.
pub trait Number: Pod {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

/// A signed integer, which also stands for the bits of any element of its size.
pub trait Integer:
    Number + Ord + Not<Output = Self> + BitAnd<Output = Self> + BitXor<Output = Self> + Shr<u32, Output = Self>
{
    const BITS: u32;
    const MIN: Self;
    const MAX: Self;

    /// The lowest bits of `bits`.
    fn truncate(bits: u64) -> Self;
    fn minus(self, other: Self) -> Self;
}

/// `f32` or `f64`.
pub trait Float: Number + Div<Output = Self> {
    fn from_count(count: usize) -> Self;

    /// Replaces any NaN by the positive quiet one with no payload.
    fn canonical(self) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
        }

        impl Integer for $type {
            const BITS: u32 = Self::BITS;
            const MIN: Self = Self::MIN;
            const MAX: Self = Self::MAX;

            #[inline(always)]
            fn truncate(bits: u64) -> Self {
                bits as Self
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty: $nan:literal),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }
        }

        impl Float for $type {
            #[inline(always)]
            fn from_count(count: usize) -> Self {
                count as i32 as Self
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }
    )*};
}

integers!(i8, i16, i32, i64);
floats!(f32: 0x7fc0_0000, f64: 0x7ff8_0000_0000_0000);
