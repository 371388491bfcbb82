//! The arithmetic of each fold, and the choice between them.

mod arithmetic;
mod bitwise;
mod extreme;
mod format;
mod integer_average;
mod number;

use arithmetic::{FloatAverage, PreMulSum, Product, Sum};
use bitwise::{And, Or, Xor};
use bytemuck::Pod;
use extreme::{FloatExtreme, IntegerExtreme};
use format::{Bf16, F16, Format};
use integer_average::{Divide, IntegerAverage};
use number::Float;
use oxccl_backend::{DataType, Fold, Reduction};

use crate::simd::{Portable, Simd};
use crate::sweep::Span;

/// A fold of one vector from each source, in three steps: widen, combine and narrow.
pub trait Kernel {
    /// The bytes that must stay together in a lane.
    const ELEMENT_BYTES: usize;

    /// The fold so far of one vector `V` of elements.
    type Partial<V: Pod>: Pod;

    /// Works out what is the same for every vector of `reduction`.
    fn new(reduction: &Reduction<'_>) -> Self;

    /// What the elements of one source contribute. `scale` matters only to a pre-multiplied sum.
    fn widen<S: Simd>(&self, simd: S, elements: S::Vector, scale: u64) -> Self::Partial<S::Vector>;

    /// Folds a later contribution into an earlier one.
    fn combine<V: Pod>(earlier: Self::Partial<V>, later: Self::Partial<V>) -> Self::Partial<V>;

    /// Turns the fold of all the sources back into elements.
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
    let fold = reduction.fold;
    // SAFETY: the contract is the caller's, and each kernel has the size of the type.
    unsafe {
        match reduction.data_type {
            DataType::I8 | DataType::U8 => for_integers::<S, i8>(fold)(reduction, span),
            DataType::I16 | DataType::U16 => for_integers::<S, i16>(fold)(reduction, span),
            DataType::I32 | DataType::U32 => for_integers::<S, i32>(fold)(reduction, span),
            DataType::I64 | DataType::U64 => for_integers::<S, i64>(fold)(reduction, span),
            DataType::F16 => for_floats::<S, F16>(fold)(reduction, span),
            DataType::Bf16 => for_floats::<S, Bf16>(fold)(reduction, span),
            DataType::F32 => for_floats::<S, f32>(fold)(reduction, span),
            DataType::F64 => for_floats::<S, f64>(fold)(reduction, span),
            _ => unreachable!("every type is listed"),
        }
    }
}

type Run = unsafe fn(&Reduction<'_>, Span);

/// Signed and unsigned integers share their kernels, to keep the library small.
#[inline(always)]
fn for_integers<S: Simd, T: Format + Divide>(fold: Fold) -> Run {
    match fold {
        Fold::Sum => S::run::<Sum<T>>,
        Fold::Product => S::ForRareFolds::run::<Product<T>>,
        Fold::Min | Fold::Max => S::ForRareFolds::run::<IntegerExtreme<T>>,
        // Seldom used, and by far the longest kernel.
        Fold::Average => Portable::run::<IntegerAverage<T>>,
        Fold::PreMulSum => S::ForRareFolds::run::<PreMulSum<T>>,
        Fold::And => S::ForRareFolds::run::<And>,
        Fold::Or => S::ForRareFolds::run::<Or>,
        Fold::Xor => S::ForRareFolds::run::<Xor>,
        _ => unreachable!("every fold is listed"),
    }
}

#[inline(always)]
fn for_floats<S: Simd, F: Format<Lane: Float>>(fold: Fold) -> Run {
    match fold {
        Fold::Sum => S::run::<Sum<F>>,
        Fold::Product => S::ForRareFolds::run::<Product<F>>,
        Fold::Min | Fold::Max => S::ForRareFolds::run::<FloatExtreme<F::Bits>>,
        Fold::Average => S::run::<FloatAverage<F>>,
        Fold::PreMulSum => S::ForRareFolds::run::<PreMulSum<F>>,
        _ => panic!("bitwise folds are not defined for floats"),
    }
}

/// Whether `data_type` is a signed integer.
#[inline(always)]
fn is_signed(data_type: DataType) -> bool {
    matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64)
}
