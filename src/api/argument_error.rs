//! The ways in which a call's arguments can be invalid. Messages are formatted out of line, so that the
//! inlined checks stay small.

use std::fmt;

use oxccl_backend::{DataType, ReduceOp};

use crate::config::backends::NO_DEVICES;
use crate::plan::Kind;

/// The largest buffer. It is more than any machine can address, and leaves room to add and pack lengths
/// without overflow.
pub(super) const MAX_BYTES: usize = 1 << 55;

pub(crate) type Checked<T> = Result<T, ArgumentError>;

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Input,
    Output,
    Both,
}

#[derive(Clone, Copy)]
pub(crate) enum ArgumentError {
    NoSuchRank(usize),
    TwoTypes { input: DataType, output: DataType },
    ScalarType { scalar: DataType, buffers: DataType },
    NotIntegers(ReduceOp, DataType),
    PartOfElement(usize, DataType),
    Indivisible(usize),
    NumberOfCounts(usize),
    OwnBlock { sent: usize, received: usize },
    TooLong,
    Length { side: Side, bytes: usize, needed: usize, width: u8 },
    Null(Side),
    Wraps(Side),
    Overlap,
    NoDevices,
    TwoDevices,
    TaggedOnDevice,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Input => "the input",
            Self::Output => "the output",
            Self::Both => "the buffer",
        })
    }
}

impl ArgumentError {
    pub(super) fn describe(self, kind: Kind, rank: usize, size: usize) -> String {
        let role = if kind.has_root() { "root" } else { "peer" };
        match self {
            // A negative rank from C should read as one.
            Self::NoSuchRank(peer) => format!("{role} {} is not among the {size} ranks", peer as isize),
            Self::TwoTypes { input, output } => {
                format!("the input holds {input}, but the output holds {output}")
            }
            Self::ScalarType { scalar, buffers } => {
                format!("the scalar is {scalar}, but the buffers hold {buffers}")
            }
            Self::NotIntegers(op, data_type) => format!("op {op} is for integers, not {data_type}"),
            Self::PartOfElement(bytes, data_type) => {
                format!("{bytes} bytes are not a whole number of {data_type}")
            }
            Self::Indivisible(total) => format!("{total} elements do not divide among {size} ranks"),
            Self::NumberOfCounts(counts) => format!("there are {counts} counts for {size} ranks"),
            Self::OwnBlock { sent, received } => {
                format!("rank {rank} sends itself {sent} elements, but expects {received}")
            }
            Self::TooLong => "the count is over the limit of 2^55 bytes in a buffer".into(),
            Self::Length { side, bytes, needed, width } => match usize::from(width) {
                width if bytes % width == 0 => {
                    format!("{side} has {} elements, but needs {}", bytes / width, needed / width)
                }
                _ => format!("{side} has {bytes} bytes, but needs {needed}"),
            },
            Self::Null(side) => format!("{side} is a null pointer"),
            Self::Wraps(side) => format!("{side} runs past the end of the address space"),
            Self::Overlap => "the input and the output overlap, but not as an in-place call's do".into(),
            Self::NoDevices => NO_DEVICES.into(),
            Self::TwoDevices => "the input and the output are on different devices".into(),
            Self::TaggedOnDevice => "the buffer of a tagged call must be in host memory".into(),
        }
    }
}
