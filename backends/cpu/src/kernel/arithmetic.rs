//! Sums and products.

use std::marker::PhantomData;

use bytemuck::Pod;
use oxccl_backend::Reduction;

use super::Kernel;
use super::format::Format;
use super::number::{Float, Integer, Number};
use crate::lanes::Lanes;
use crate::simd::Simd;

pub type Sum<F> = Arithmetic<F, Add>;
pub type Product<F> = Arithmetic<F, Multiply>;
pub type PreMulSum<F> = Arithmetic<F, ScaleAndAdd>;
pub type FloatAverage<F> = Arithmetic<F, AddAndDivide<<F as Format>::Lane>>;

/// Reduces elements of the format `F` by a [`Rule`].
pub struct Arithmetic<F, R> {
    rule: R,
    format: PhantomData<F>,
}

/// How a reduction of SIMD lanes of type `T` differs from their plain sum.
pub trait Rule<T: Number> {
    /// Each source is multiplied by its scale first.
    const SCALES: bool = false;

    fn new(sources: usize) -> Self;

    #[inline(always)]
    fn combine(earlier: T, later: T) -> T {
        earlier.plus(later)
    }

    /// The last step, when all the sources have been combined.
    #[inline(always)]
    fn finish<W: Pod>(&self, lanes: W) -> W {
        lanes
    }
}

impl<F: Format, R: Rule<F::Lane>> Kernel for Arithmetic<F, R> {
    const ELEMENT_BYTES: usize = size_of::<F::Bits>();
    type Partial<V: Pod> = F::Wide<V>;

    #[inline(always)]
    fn new(reduction: &Reduction<'_>) -> Self {
        Self { rule: R::new(reduction.sources.len()), format: PhantomData }
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, simd: S, elements: S::Vector, scale: u64) -> Self::Partial<S::Vector> {
        if !R::SCALES {
            return F::widen(simd, elements);
        }
        let scale = F::widen(simd, Lanes::splat(F::Bits::truncate(scale))).first_lane();
        F::widen(simd, elements).map_lanes(|element: F::Lane| element.times(scale))
    }

    #[inline(always)]
    fn combine<V: Pod>(earlier: Self::Partial<V>, later: Self::Partial<V>) -> Self::Partial<V> {
        earlier.zip_lanes(later, R::combine)
    }

    #[inline(always)]
    fn narrow<S: Simd>(&self, simd: S, partial: Self::Partial<S::Vector>) -> S::Vector {
        F::narrow(simd, self.rule.finish(partial))
    }

    #[inline(always)]
    fn scale(reduction: &Reduction<'_>, index: usize) -> u64 {
        if R::SCALES { reduction.scales[index] } else { 0 }
    }
}

pub struct Add;

impl<T: Number> Rule<T> for Add {
    #[inline(always)]
    fn new(_: usize) -> Self {
        Self
    }
}

pub struct Multiply;

impl<T: Number> Rule<T> for Multiply {
    #[inline(always)]
    fn new(_: usize) -> Self {
        Self
    }

    #[inline(always)]
    fn combine(earlier: T, later: T) -> T {
        earlier.times(later)
    }
}

pub struct ScaleAndAdd;

impl<T: Number> Rule<T> for ScaleAndAdd {
    const SCALES: bool = true;

    #[inline(always)]
    fn new(_: usize) -> Self {
        Self
    }
}

pub struct AddAndDivide<T> {
    sources: T,
}

impl<T: Float> Rule<T> for AddAndDivide<T> {
    #[inline(always)]
    fn new(sources: usize) -> Self {
        Self { sources: T::from_count(sources) }
    }

    #[inline(always)]
    fn finish<W: Pod>(&self, sums: W) -> W {
        sums.map_lanes(|sum: T| sum / self.sources)
    }
}
