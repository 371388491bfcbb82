//! Reductions that are done in stages, as between hosts, with no rounding or overflow between the stages.

use crate::{DataType, ReduceOp};

/// The type in which a partial result is sent, and the op that reduces it further.
///
/// | elements | op | partial |
/// |---|---|---|
/// | floats of 8 or 16 bits | all but min and max | `f32` |
/// | integers of 8 or 16 bits | average | `i32` |
/// | integers of 32 bits | average | `i64` |
/// | integers of 64 bits | average | two `i64`: the low 32 bits, then the rest |
/// | others | | the element's type |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Partial {
    /// The element type of a partial result.
    pub data_type: DataType,
    /// The op that combines partial results.
    pub op: ReduceOp,
    /// How many times longer a partial is than an element.
    pub growth: usize,
    /// An input must go through [`Direction::Widen`] first.
    pub widens: bool,
    /// The result must go through [`Direction::Narrow`].
    pub narrows: bool,
}

impl Partial {
    /// The most ranks whose partials cannot overflow.
    pub const MAX_RANKS: usize = 1 << 15;

    /// The partial results of reducing `data_type` with `op`.
    #[inline]
    pub fn of(data_type: DataType, op: ReduceOp) -> Self {
        let (wide, growth) = match (data_type.size(), op) {
            (_, ReduceOp::Min | ReduceOp::Max) => (data_type, 1),
            (size @ (1 | 2), _) if data_type.is_float() => (DataType::F32, 4 / size),
            _ if data_type.is_float() || op != ReduceOp::Average => (data_type, 1),
            (size @ (1 | 2), _) => (DataType::I32, 4 / size),
            _ => (DataType::I64, 2),
        };
        Self {
            data_type: wide,
            op: if op.is_average() || op == ReduceOp::PreMulSum { ReduceOp::Sum } else { op },
            growth,
            widens: growth > 1 || op == ReduceOp::PreMulSum,
            narrows: growth > 1 || op.is_average(),
        }
    }
}

/// A conversion between elements and their [`Partial`]s, where those differ.
///
/// Like a [`Reduction`](crate::Reduction), it will gain no field, and [`Direction`] no variant.
#[derive(Clone, Copy, Debug)]
pub struct Conversion {
    /// The type of the elements.
    pub data_type: DataType,
    /// The op of the whole reduction.
    pub op: ReduceOp,
    /// Which way.
    pub direction: Direction,
    /// What is read.
    pub source: *const u8,
    /// What is written.
    pub destination: *mut u8,
    /// The number of elements.
    pub count: usize,
}

/// Widening, reducing in order and narrowing give the same bits as one [`Reduction`](crate::Reduction).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From one rank's elements to partials.
    Widen {
        /// As in [`Reduction::scales`](crate::Reduction::scales).
        scale: u64,
    },
    /// From the reduction of all partials to elements.
    Narrow {
        /// What an average divides by.
        ranks: usize,
    },
}
