//! Sums and products.

use std::marker::PhantomData;

use bytemuck::Pod;
use oxccl_backend::Reduction;

use super::Kernel;
use super::format::Format;
use super::number::{Float, Integer, Number};
use crate::lanes::Lanes;
use crate::simd::Simd;

pub struct Sum<F>(PhantomData<F>);

impl<F: Format> Kernel for Sum<F> {
    const ELEMENT_BYTES: usize = size_of::<F::Bits>();
    type Partial<V: Pod> = F::Wide<V>;

    #[inline(always)]
    fn new(_: &Reduction<'_>) -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, simd: S, elements: S::Vector, _: u64) -> Self::Partial<S::Vector> {
        F::widen(simd, elements)
    }

    #[inline(always)]
    fn combine<V: Pod>(earlier: Self::Partial<V>, later: Self::Partial<V>) -> Self::Partial<V> {
        earlier.zip_lanes(later, F::Lane::plus)
    }

    #[inline(always)]
    fn narrow<S: Simd>(&self, simd: S, partial: Self::Partial<S::Vector>) -> S::Vector {
        F::narrow(simd, partial)
    }
}

pub struct Product<F>(PhantomData<F>);

impl<F: Format> Kernel for Product<F> {
    const ELEMENT_BYTES: usize = size_of::<F::Bits>();
    type Partial<V: Pod> = F::Wide<V>;

    #[inline(always)]
    fn new(_: &Reduction<'_>) -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, simd: S, elements: S::Vector, _: u64) -> Self::Partial<S::Vector> {
        F::widen(simd, elements)
    }

    #[inline(always)]
    fn combine<V: Pod>(earlier: Self::Partial<V>, later: Self::Partial<V>) -> Self::Partial<V> {
        earlier.zip_lanes(later, F::Lane::times)
    }

    #[inline(always)]
    fn narrow<S: Simd>(&self, simd: S, partial: Self::Partial<S::Vector>) -> S::Vector {
        F::narrow(simd, partial)
    }
}

pub struct PreMulSum<F>(PhantomData<F>);

impl<F: Format> Kernel for PreMulSum<F> {
    const ELEMENT_BYTES: usize = size_of::<F::Bits>();
    type Partial<V: Pod> = F::Wide<V>;

    #[inline(always)]
    fn new(_: &Reduction<'_>) -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, simd: S, elements: S::Vector, scale: u64) -> Self::Partial<S::Vector> {
        let scale = F::widen(simd, Lanes::splat(F::Bits::truncate(scale))).first_lane();
        F::widen(simd, elements).map_lanes(|element: F::Lane| element.times(scale))
    }

    #[inline(always)]
    fn combine<V: Pod>(earlier: Self::Partial<V>, later: Self::Partial<V>) -> Self::Partial<V> {
        earlier.zip_lanes(later, F::Lane::plus)
    }

    #[inline(always)]
    fn narrow<S: Simd>(&self, simd: S, partial: Self::Partial<S::Vector>) -> S::Vector {
        F::narrow(simd, partial)
    }

    #[inline(always)]
    fn scale(reduction: &Reduction<'_>, index: usize) -> u64 {
        reduction.scales[index]
    }
}

pub struct FloatAverage<F: Format> {
    sources: F::Lane,
}

impl<F: Format<Lane: Float>> Kernel for FloatAverage<F> {
    const ELEMENT_BYTES: usize = size_of::<F::Bits>();
    type Partial<V: Pod> = F::Wide<V>;

    #[inline(always)]
    fn new(reduction: &Reduction<'_>) -> Self {
        Self { sources: Float::from_count(reduction.sources.len()) }
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, simd: S, elements: S::Vector, _: u64) -> Self::Partial<S::Vector> {
        F::widen(simd, elements)
    }

    #[inline(always)]
    fn combine<V: Pod>(earlier: Self::Partial<V>, later: Self::Partial<V>) -> Self::Partial<V> {
        earlier.zip_lanes(later, F::Lane::plus)
    }

    #[inline(always)]
    fn narrow<S: Simd>(&self, simd: S, partial: Self::Partial<S::Vector>) -> S::Vector {
        F::narrow(simd, partial.map_lanes(|sum: F::Lane| sum / self.sources))
    }
}
