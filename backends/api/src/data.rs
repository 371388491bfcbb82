//! Element types, and the ways to combine them.

use std::fmt;

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after its Rust type")]
pub enum DataType {
    I8,
    #[default]
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    Bf16,
    F32,
    F64,
    F8E4M3,
    F8E5M2,
}

impl DataType {
    /// Every type, in the order of its discriminant.
    pub const ALL: &[Self] = {
        use DataType::*;
        &[I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64, F8E4M3, F8E5M2]
    };

    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64 | Self::F8E4M3 | Self::F8E5M2)
    }

    /// The name of the Rust type in lower case, such as `bf16`.
    pub const fn name(self) -> &'static str {
        [
            "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f16", "bf16", "f32", "f64", "f8e4m3",
            "f8e5m2",
        ][self as usize]
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A reduction op, like `ncclRedOp_t` or `MPI_Op`: how a [`Reduction`](crate::Reduction) combines its
/// sources, first to last.
///
/// Floats of 8 and 16 bits accumulate in `f32` and round once, and the former saturate. Nothing is fused or reordered,
/// subnormals are kept, and every NaN result is the type's positive quiet NaN with no payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Integers wrap.
    #[default]
    Sum,
    /// Integers wrap.
    Product,
    /// NaN wins, and -0 is less than +0.
    Min,
    /// NaN wins, and +0 is greater than -0.
    Max,
    /// The sum divided by the number of sources. For integers: the exact sum, truncated toward zero.
    Average,
    /// The sum of each source times its own scale. Integers wrap.
    PreMulSum,
    /// Integers only.
    And,
    /// Integers only.
    Or,
    /// Integers only.
    Xor,
    /// Integers only: the sum, which wraps, divided by the number of sources and truncated toward zero.
    WrappingAverage,
}

impl ReduceOp {
    /// Every op, in the order of its discriminant.
    pub const ALL: &[Self] = {
        use ReduceOp::*;
        &[Sum, Product, Min, Max, Average, PreMulSum, And, Or, Xor, WrappingAverage]
    };

    /// Whether this op is defined for `data_type`.
    #[inline]
    pub const fn supports(self, data_type: DataType) -> bool {
        !(matches!(self, Self::And | Self::Or | Self::Xor | Self::WrappingAverage) && data_type.is_float())
    }

    /// Whether it divides a sum by the number of sources.
    #[inline]
    pub const fn is_average(self) -> bool {
        matches!(self, Self::Average | Self::WrappingAverage)
    }

    /// A short name, such as `avg`.
    pub const fn name(self) -> &'static str {
        ["sum", "prod", "min", "max", "avg", "premulsum", "and", "or", "xor", "wrapavg"][self as usize]
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
