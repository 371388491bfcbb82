//! What an array holds, in the core's types.

use std::fmt;

use oxccl::half::{bf16, f16};
use oxccl::{DataType, F8E4M3, F8E5M2, Op, Scalar};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::{invalid, raise};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Number(DataType),
    Bool,
    /// With the type of each part.
    Complex(DataType),
    /// Another small float, which can only be moved, with its code in DLPack.
    Byte(u8),
}

#[derive(Clone, Copy)]
enum Family {
    Signed,
    Unsigned,
    Float,
}

fn number(family: Family, bits: usize) -> Option<DataType> {
    use DataType::*;
    let sizes: &[DataType] = match family {
        Family::Signed => &[I8, I16, I32, I64],
        Family::Unsigned => &[U8, U16, U32, U64],
        Family::Float => &[F16, F32, F64],
    };
    sizes.iter().copied().find(|data_type| data_type.size() * 8 == bits)
}

impl Element {
    /// From a format of the `struct` module, in this machine's byte order.
    pub fn of_format(format: &[u8], bytes: usize) -> Option<Self> {
        let ([b'@' | b'=' | b'<', letters @ ..] | letters) = format;
        match letters {
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => number(Family::Signed, 8 * bytes).map(Self::Number),
            [b'c' | b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'] => {
                number(Family::Unsigned, 8 * bytes).map(Self::Number)
            }
            [b'e' | b'f' | b'd'] => number(Family::Float, 8 * bytes).map(Self::Number),
            b"Zf" | b"Zd" | b"F" | b"D" => number(Family::Float, 4 * bytes).map(Self::Complex),
            b"?" if bytes == 1 => Some(Self::Bool),
            _ => None,
        }
    }

    /// From a `DLDataTypeCode` and the bits in all of an element's lanes.
    pub fn of_dlpack(code: u8, bits: usize) -> Option<Self> {
        match (code, bits) {
            (0, _) => number(Family::Signed, bits).map(Self::Number),
            (1, _) => number(Family::Unsigned, bits).map(Self::Number),
            (2, _) => number(Family::Float, bits).map(Self::Number),
            (4, 16) => Some(Self::Number(DataType::Bf16)),
            (5, _) => number(Family::Float, bits / 2).map(Self::Complex),
            (6, 8) => Some(Self::Bool),
            (10, 8) => Some(Self::Number(DataType::F8E4M3)),
            (12, 8) => Some(Self::Number(DataType::F8E5M2)),
            (7.., 8) => Some(Self::Byte(code)),
            _ => None,
        }
    }

    pub fn data_type(self) -> DataType {
        match self {
            Self::Number(data_type) | Self::Complex(data_type) => data_type,
            Self::Bool | Self::Byte(_) => DataType::U8,
        }
    }

    /// In bytes.
    pub fn size(self) -> usize {
        self.parts() * self.data_type().size()
    }

    /// How many of the core's elements make one.
    pub fn parts(self) -> usize {
        if matches!(self, Self::Complex(_)) { 2 } else { 1 }
    }

    /// The core's op that does what `op`, a name, a `PreMulSum` or a `_Compressed`, means for these elements.
    pub fn op(self, op: &Bound<'_, PyAny>) -> PyResult<Op> {
        let op = match op.cast::<PyString>() {
            Ok(name) => named_op(name.to_str()?),
            Err(_) if let Some(scalar) = op.getattr_opt("scalar")? => Some(self.scaled_sum(&scalar)?),
            Err(_) if let Some(compression) = op.getattr_opt("compression")? => {
                return compressed(self.op(&op.getattr("op")?)?, &compression);
            }
            Err(_) => None,
        }
        .ok_or_else(|| {
            invalid(format!(
                "op is {op:?}, but must be sum, prod, min, max, avg, and, or, xor or a PreMulSum"
            ))
        })?;
        self.defined(op)
    }

    /// The core's op that does what `op` means for these elements.
    pub fn defined(self, op: Op) -> PyResult<Op> {
        match (self, op) {
            (Self::Number(_), _) | (Self::Complex(_), Op::Sum | Op::Average | Op::PreMulSum(_)) => Ok(op),
            (Self::Bool, Op::Sum | Op::Max | Op::Or) => Ok(Op::Or),
            (Self::Bool, Op::Product | Op::Min | Op::And) => Ok(Op::And),
            (Self::Bool, Op::Xor) => Ok(op),
            _ => Err(PyTypeError::new_err(format!("op {} is not defined for {self}", op.kind()))),
        }
    }

    pub fn scaled_sum(self, scalar: &Bound<'_, PyAny>) -> PyResult<Op> {
        let data_type = self.data_type();
        let scalar = match data_type {
            DataType::F16 => f16::from_f64(scalar.extract()?).into(),
            DataType::Bf16 => bf16::from_f64(scalar.extract()?).into(),
            DataType::F8E4M3 => F8E4M3::from_f32(scalar.extract()?).into(),
            DataType::F8E5M2 => F8E5M2::from_f32(scalar.extract()?).into(),
            DataType::F32 => scalar.extract::<f32>()?.into(),
            DataType::F64 => scalar.extract::<f64>()?.into(),
            _ => {
                // Integers wrap, so only the low bits matter.
                let bits: u64 = scalar
                    .call_method0("__index__")
                    .and_then(|whole| whole.bitand(u64::MAX)?.extract())
                    .map_err(|_| {
                        PyTypeError::new_err(format!("the scalar is {scalar:?}, but {self} needs an integer"))
                    })?;
                Scalar::from_bytes(data_type, &bits.to_le_bytes()).expect("no type is wider")
            }
        };
        Ok(Op::PreMulSum(scalar))
    }
}

fn compressed(op: Op, compression: &Bound<'_, PyAny>) -> PyResult<Op> {
    let compression = compression.str()?.to_str()?.parse().map_err(raise)?;
    match op {
        Op::Sum => Ok(Op::CompressedSum(compression)),
        Op::Average => Ok(Op::CompressedAverage(compression)),
        _ => Err(invalid(format!("a call's compression is for sum and avg, not for {}", op.kind()))),
    }
}

fn named_op(name: &str) -> Option<Op> {
    const NAMES: [(&str, Op); 11] = [
        ("sum", Op::Sum),
        ("prod", Op::Product),
        ("product", Op::Product),
        ("min", Op::Min),
        ("max", Op::Max),
        ("avg", Op::Average),
        ("average", Op::Average),
        ("mean", Op::Average),
        ("and", Op::And),
        ("or", Op::Or),
        ("xor", Op::Xor),
    ];
    NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, op)| op)
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(data_type) => data_type.fmt(f),
            Self::Bool => f.write_str("bool"),
            Self::Complex(part) => write!(f, "complex{}", 16 * part.size()),
            Self::Byte(code) => write!(f, "a float of 8 bits or fewer (DLPack type {code})"),
        }
    }
}
