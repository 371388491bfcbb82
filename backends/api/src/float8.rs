//! The two 8-bit floats of the Open Compute Project, as CUDA, NCCL and PyTorch have them.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::DataType;

const SIGN: u32 = 0x80;

/// The layout of an 8-bit float. Its conversions have no branches, so that loops of them are vectorised.
#[derive(Clone, Copy, Debug)]
pub struct Float8Format {
    fraction_bits: u32,
    /// The bits of the greatest number. Greater ones are the infinity, if there is one, and the NaNs.
    max: u32,
    nan: u32,
}

impl Float8Format {
    const E4M3: Self = Self { fraction_bits: 3, max: 0x7e, nan: 0x7f };
    const E5M2: Self = Self { fraction_bits: 2, max: 0x7b, nan: 0x7e };

    /// That of `data_type`, which is an 8-bit float.
    #[inline(always)]
    pub fn of(data_type: DataType) -> Self {
        debug_assert!(data_type.is_float() && data_type.size() == 1);
        if data_type == DataType::F8E4M3 { Self::E4M3 } else { Self::E5M2 }
    }

    /// Converts the lowest byte of `bits`, exactly.
    #[inline(always)]
    pub fn widen(self, bits: u32) -> f32 {
        let magnitude = bits & (SIGN - 1);
        let normal = f32::from_bits((magnitude << self.extra_bits()) + self.rebias());
        // A subnormal has no leading one, and the exponent of the least normal number.
        let subnormal = normal + normal - self.min_normal();
        let finite = if subnormal < normal { subnormal } else { normal };
        let not_finite = if magnitude > self.max { f32::INFINITY.to_bits() } else { 0 };
        f32::from_bits((bits & SIGN) << 24 | finite.to_bits() | not_finite)
    }

    /// Rounds to nearest with ties to even. What is too great, infinity included, becomes the greatest number.
    #[inline(always)]
    pub fn narrow(self, value: f32) -> u32 {
        let (magnitude, extra) = (value.abs(), self.extra_bits());
        // The last place of this float is worth the least subnormal, so an addition to it rounds and counts in those.
        let base = f32::from_bits(self.min_normal().to_bits() + (extra << 23));
        let subnormal = (magnitude + base).to_bits().wrapping_sub(base.to_bits());
        let bits = magnitude.to_bits().wrapping_sub(self.rebias());
        let normal = (bits.wrapping_add((1 << (extra - 1)) - 1 + (bits >> extra & 1)) >> extra).min(self.max);
        let number = if magnitude < self.min_normal() { subnormal } else { normal };
        if value.is_nan() { self.nan } else { value.to_bits() >> 24 & SIGN | number }
    }

    /// How many more bits of fraction `f32` has.
    #[inline(always)]
    fn extra_bits(self) -> u32 {
        23 - self.fraction_bits
    }

    /// The difference between the biases of the exponents, in the place of an `f32`'s.
    #[inline(always)]
    fn rebias(self) -> u32 {
        (128 - (64 >> self.fraction_bits)) << 23
    }

    #[inline(always)]
    fn min_normal(self) -> f32 {
        f32::from_bits(self.rebias() + (1 << 23))
    }
}

macro_rules! float8 {
    ($(#[$doc:meta])+ $name:ident: $format:ident) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The float with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds to nearest with ties to even, and saturates: an infinity too becomes the greatest number.
            #[inline]
            pub fn from_f32(value: f32) -> Self {
                Self(Float8Format::$format.narrow(value) as u8)
            }

            /// Converts exactly.
            #[inline]
            pub fn to_f32(self) -> f32 {
                Float8Format::$format.widen(self.0.into())
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

float8! {
    /// A float with 4 bits of exponent and 3 of fraction: `ncclFloat8e4m3`, or `torch.float8_e4m3fn`. Its greatest
    /// number is 448, and it has no infinity.
    F8E4M3: E4M3
}

float8! {
    /// A float with 5 bits of exponent and 2 of fraction: `ncclFloat8e5m2`, or `torch.float8_e5m2`. Its greatest
    /// number is 57344.
    F8E5M2: E5M2
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From the tables of the OCP's specification.
    #[test]
    fn the_edges_of_each_format() {
        for (bits, value) in [(0x01, 2f32.powi(-9)), (0x08, 2f32.powi(-6)), (0x38, 1.0), (0xfe, -448.0)] {
            assert_eq!((F8E4M3(bits).to_f32(), F8E4M3::from_f32(value).0), (value, bits));
        }
        for (bits, value) in [(0x01, 2f32.powi(-16)), (0x04, 2f32.powi(-14)), (0x3c, 1.0), (0xfb, -57344.0)] {
            assert_eq!((F8E5M2(bits).to_f32(), F8E5M2::from_f32(value).0), (value, bits));
        }
        assert!(F8E4M3(0x7f).to_f32().is_nan() && F8E5M2(0x7d).to_f32().is_nan());
        assert_eq!(F8E5M2(0x7c).to_f32(), f32::INFINITY);
        assert_eq!((F8E4M3::from_f32(f32::INFINITY).0, F8E5M2::from_f32(f32::NEG_INFINITY).0), (0x7e, 0xfb));
    }
}
