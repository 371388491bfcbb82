//! The shorter forms in which floats may cross a network.

use std::fmt;
use std::str::FromStr;

use crate::{DataType, Error, error};

/// What a long sum or average of floats sends between hosts. The manual's `numerics.md` bounds the error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Compression {
    /// The elements themselves.
    #[default]
    Off = 1,
    /// `bf16` in place of `f32`.
    Bf16,
    /// 8 bits in place of `f32`, `bf16` or `f16`, and a scale for each [block](Self::BLOCK).
    Int8,
}

impl Compression {
    /// Every form. Traces store their discriminants, so those never change.
    pub const ALL: &[Self] = &[Self::Off, Self::Bf16, Self::Int8];

    /// How many elements share a scale.
    pub const BLOCK: usize = 64;

    /// The name that `OXCCL_COMPRESSION` takes.
    pub const fn name(self) -> &'static str {
        ["off", "bf16", "int8"][self as usize - 1]
    }

    /// Whether it changes how elements of this type are sent.
    pub const fn shortens(self, data_type: DataType) -> bool {
        matches!(
            (self, data_type),
            (Self::Bf16, DataType::F32) | (Self::Int8, DataType::F32 | DataType::Bf16 | DataType::F16)
        )
    }

    /// The bytes that stand for `count` elements, padded to a multiple of 4.
    #[doc(hidden)]
    #[inline]
    pub const fn bytes_for(self, count: usize) -> usize {
        match self {
            Self::Off => count * size_of::<f32>(),
            Self::Bf16 => (2 * count).next_multiple_of(4),
            Self::Int8 => count.next_multiple_of(4) + count.div_ceil(Self::BLOCK) * size_of::<f32>(),
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match &*text.trim().to_ascii_lowercase() {
            "off" | "none" | "no" | "false" | "0" => Ok(Self::Off),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "int8" | "i8" => Ok(Self::Int8),
            _ => Err(error!(InvalidArgument, "the compression is {text:?}, but must be off, bf16 or int8")),
        }
    }
}
