//! The Rust types that buffers hold, and the ways to reduce them.

use oxccl_backend::{Compression, DataType, F8E4M3, F8E5M2, ReduceOp};

mod sealed {
    pub trait Sealed {}
}

/// A type that collectives carry: the integers of 8 to 64 bits, `f32`, `f64`, `half`'s two floats, [`F8E4M3`] and
/// [`F8E5M2`].
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// This type, as a value.
    const DATA_TYPE: DataType;
}

macro_rules! elements {
    ($($rust:ty => $name:ident),+) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DATA_TYPE: DataType = DataType::$name;
        }
    )+};
}

elements! {
    i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64,
    half::f16 => F16, half::bf16 => Bf16, f32 => F32, f64 => F64, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2
}

/// One element of any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scalar {
    pub(crate) data_type: DataType,
    pub(crate) bits: u64,
    /// `bits` holds the element's address, not its value.
    pub(crate) is_address: bool,
}

impl Scalar {
    /// The element at the start of `bytes`, or `None` if they are too few.
    pub fn from_bytes(data_type: DataType, bytes: &[u8]) -> Option<Self> {
        const { assert!(cfg!(target_endian = "little")) };
        let mut bits = [0; 8];
        bits[..data_type.size()].copy_from_slice(bytes.get(..data_type.size())?);
        Some(Self { data_type, bits: u64::from_le_bytes(bits), is_address: false })
    }

    /// The element at `address`. It is read when the call starts, or when its stream reaches its
    /// [`Turn`](crate::Turn).
    ///
    /// # Safety
    /// Until each call that uses it has finished, the address is valid for that call's device, or for the
    /// host if it has none.
    pub unsafe fn at(data_type: DataType, address: *const u8) -> Self {
        Self { data_type, bits: address.expose_provenance() as u64, is_address: true }
    }

    /// Its address, if it was made with [`at`](Self::at).
    pub fn address(self) -> Option<*const u8> {
        self.is_address.then(|| std::ptr::with_exposed_provenance(self.bits as usize))
    }

    /// Its type.
    pub fn data_type(self) -> DataType {
        self.data_type
    }
}

impl<T: Element> From<T> for Scalar {
    fn from(value: T) -> Self {
        Self::from_bytes(T::DATA_TYPE, bytemuck::bytes_of(&value)).expect("an element has its type's size")
    }
}

/// How a reduction combines the ranks' elements.
///
/// A result has the same bits on every rank and in every run. On one host, or with `OXCCL_REPRODUCIBLE`,
/// inputs are reduced in rank order at every message size, floats of 8 and 16 bits round once, and nothing is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ReduceOp")]
pub enum Op {
    /// Integers wrap.
    Sum,
    /// Integers wrap.
    Product,
    /// NaN wins, and -0 is less than +0.
    Min,
    /// NaN wins, and +0 is greater than -0.
    Max,
    /// For integers: the exact sum, divided and truncated toward zero.
    Average,
    /// The sum of each rank's input times that rank's scalar, which has the buffers' type.
    ///
    /// ```
    /// # use oxccl::{Communicator, Op};
    /// # let comm = Communicator::from_env()?;
    /// let mut data = [3.0f32];
    /// comm.all_reduce(&mut data, Op::PreMulSum(0.5f32.into()))?;
    /// assert_eq!(data, [1.5 * comm.size() as f32]);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    PreMulSum(Scalar),
    /// Integers only.
    And,
    /// Integers only.
    Or,
    /// Integers only.
    Xor,
    /// A sum that is sent between hosts in this form, whatever `OXCCL_COMPRESSION` says. All ranks name the same.
    ///
    /// Short calls stay exact, and so do types that the form does not [shorten](Compression::shortens).
    ///
    /// ```
    /// # use oxccl::{Communicator, Compression, Op};
    /// # let comm = Communicator::from_env()?;
    /// let mut gradient = vec![1.0f32; 1 << 20];
    /// comm.all_reduce(&mut gradient, Op::CompressedSum(Compression::Int8))?;
    /// assert!((gradient[0] / comm.size() as f32 - 1.0).abs() <= 1.0 / 125.0);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    CompressedSum(Compression),
    /// The same for an average.
    CompressedAverage(Compression),
    /// Integers only: the sum, which wraps, divided and truncated toward zero. It is NCCL's average of integers.
    WrappingAverage,
}

impl Op {
    /// The op without its scalar or its compression.
    #[inline]
    pub fn kind(self) -> ReduceOp {
        match self {
            Self::Sum | Self::CompressedSum(_) => ReduceOp::Sum,
            Self::Product => ReduceOp::Product,
            Self::Min => ReduceOp::Min,
            Self::Max => ReduceOp::Max,
            Self::Average | Self::CompressedAverage(_) => ReduceOp::Average,
            Self::PreMulSum(_) => ReduceOp::PreMulSum,
            Self::And => ReduceOp::And,
            Self::Or => ReduceOp::Or,
            Self::Xor => ReduceOp::Xor,
            Self::WrappingAverage => ReduceOp::WrappingAverage,
        }
    }

    #[inline(always)]
    pub(crate) fn compression(self) -> Option<Compression> {
        match self {
            Self::CompressedSum(compression) | Self::CompressedAverage(compression) => Some(compression),
            _ => None,
        }
    }
}
