//! The kernel of each reduction op, and the dispatch to it.

mod arithmetic;
mod bitwise;
mod extreme;
mod float8;
mod format;
mod integer_average;
mod number;

use arithmetic::{Add, FloatAverage, Multiply, PreMulSum, Product, Sum};
use bitwise::{And, Or, Xor};
use bytemuck::Pod;
use extreme::{FloatExtreme, IntegerExtreme};
use float8::Float8;
use format::{Bf16, F16, Format};
use integer_average::{Divide, IntegerAverage};
pub use number::Float;
use oxccl_backend::{DataType, ReduceOp, Reduction};

use crate::simd::{Portable, Simd};
use crate::sweep::Span;

/// A reduction of one vector from each source, in three steps: widen, combine and narrow.
pub trait Kernel {
    /// The bytes that must stay together in a lane.
    const ELEMENT_BYTES: usize;

    /// The accumulator for one vector `V` of elements.
    type Partial<V: Pod>: Pod;

    /// Computes what is the same for every vector of `reduction`.
    fn new(reduction: &Reduction<'_>) -> Self;

    /// What the elements of one source contribute. `scale` matters only to a pre-multiplied sum.
    fn widen<S: Simd>(&self, simd: S, elements: S::Vector, scale: u64) -> Self::Partial<S::Vector>;

    /// Combines an earlier contribution with a later one.
    fn combine<V: Pod>(earlier: Self::Partial<V>, later: Self::Partial<V>) -> Self::Partial<V>;

    /// Turns the accumulator of all the sources back into elements.
    fn narrow<S: Simd>(&self, simd: S, partial: Self::Partial<S::Vector>) -> S::Vector;

    /// The scale of the source at `index`, for the kernels that take one.
    #[inline(always)]
    fn scale(_reduction: &Reduction<'_>, _index: usize) -> u64 {
        0
    }
}

/// Runs the kernel that `reduction` calls for.
///
/// # Safety
/// As for [`Simd::run`], except that the sources are counted here.
#[inline(always)]
pub unsafe fn dispatch<S: Simd>(reduction: &Reduction<'_>, span: Span) {
    assert!(!reduction.sources.is_empty(), "a reduction needs a source");
    let op = reduction.op;
    // SAFETY: guaranteed by the caller, and each kernel has the size of the type.
    unsafe {
        match reduction.data_type {
            DataType::I8 | DataType::U8 => for_integers::<S, i8>(op)(reduction, span),
            DataType::I16 | DataType::U16 => for_integers::<S, i16>(op)(reduction, span),
            DataType::I32 | DataType::U32 => for_integers::<S, i32>(op)(reduction, span),
            DataType::I64 | DataType::U64 => for_integers::<S, i64>(op)(reduction, span),
            DataType::F16 => for_floats::<S, F16>(op)(reduction, span),
            DataType::Bf16 => for_floats::<S, Bf16>(op)(reduction, span),
            DataType::F32 => for_floats::<S, f32>(op)(reduction, span),
            DataType::F64 => for_floats::<S, f64>(op)(reduction, span),
            DataType::F8E4M3 | DataType::F8E5M2 => for_float8::<S>(op)(reduction, span),
            _ => unreachable!("every type is listed"),
        }
    }
}

type Run = unsafe fn(&Reduction<'_>, Span);

/// Signed and unsigned integers share their kernels, to keep the library small.
#[inline(always)]
fn for_integers<S: Simd, T: Format + Divide>(op: ReduceOp) -> Run {
    match op {
        ReduceOp::Sum => S::run::<Sum<T>>,
        ReduceOp::Product => S::ForRareOps::run::<Product<T>>,
        ReduceOp::Min | ReduceOp::Max => S::ForRareOps::run::<IntegerExtreme<T>>,
        // Seldom used, and by far the longest kernel.
        ReduceOp::Average | ReduceOp::WrappingAverage => Portable::run::<IntegerAverage<T>>,
        ReduceOp::PreMulSum => S::ForRareOps::run::<PreMulSum<T>>,
        ReduceOp::And => S::ForRareOps::run::<And>,
        ReduceOp::Or => S::ForRareOps::run::<Or>,
        ReduceOp::Xor => S::ForRareOps::run::<Xor>,
        _ => unreachable!("every op is listed"),
    }
}

#[inline(always)]
fn for_floats<S: Simd, F: Format<Lane: Float>>(op: ReduceOp) -> Run {
    match op {
        ReduceOp::Sum => S::run::<Sum<F>>,
        ReduceOp::Product => S::ForRareOps::run::<Product<F>>,
        ReduceOp::Min | ReduceOp::Max => S::ForRareOps::run::<FloatExtreme<F::Bits>>,
        ReduceOp::Average => S::run::<FloatAverage<F>>,
        ReduceOp::PreMulSum => S::ForRareOps::run::<PreMulSum<F>>,
        _ => panic!("bitwise ops are not defined for floats"),
    }
}

#[inline(always)]
fn for_float8<S: Simd>(op: ReduceOp) -> Run {
    match op {
        ReduceOp::Sum | ReduceOp::Average | ReduceOp::PreMulSum => S::ForRareOps::run::<Float8<Add>>,
        ReduceOp::Product => Portable::run::<Float8<Multiply>>,
        ReduceOp::Min | ReduceOp::Max => S::ForRareOps::run::<FloatExtreme<i8>>,
        _ => panic!("bitwise ops are not defined for floats"),
    }
}

/// Whether `data_type` is a signed integer.
#[inline(always)]
fn is_signed(data_type: DataType) -> bool {
    matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64)
}
