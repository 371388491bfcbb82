//! Sums and products of 8-bit floats.
//!
//! Their conversions are long. So the format, the scales and the divisor are values, and not kernels of their own.

use std::marker::PhantomData;

use bytemuck::Pod;
use oxccl_backend::{Float8Format, ReduceOp, Reduction};

use super::Kernel;
use super::arithmetic::Rule;
use crate::lanes::Lanes;
use crate::simd::Simd;

/// Combines elements as the [`Rule`] does.
pub struct Float8<R> {
    format: Float8Format,
    divisor: f32,
    rule: PhantomData<R>,
}

impl<R: Rule<f32>> Kernel for Float8<R> {
    const ELEMENT_BYTES: usize = 1;
    /// The first byte of every four, then the second, and so on, which needs no shuffle.
    type Partial<V: Pod> = [V; 4];

    #[inline(always)]
    fn new(reduction: &Reduction<'_>) -> Self {
        let divisor = if reduction.op == ReduceOp::Average { reduction.sources.len() as i32 } else { 1 };
        Self { format: Float8Format::of(reduction.data_type), divisor: divisor as f32, rule: PhantomData }
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, _: S, elements: S::Vector, scale: u64) -> [S::Vector; 4] {
        let (mut wide, scale) = ([elements; 4], f32::from_bits(scale as u32));
        for (byte, lanes) in wide.iter_mut().enumerate() {
            *lanes = lanes.map_lanes(
                #[inline(always)]
                |four: u32| (self.format.widen(four >> (8 * byte)) * scale).to_bits(),
            );
        }
        wide
    }

    #[inline(always)]
    fn combine<V: Pod>(earlier: [V; 4], later: [V; 4]) -> [V; 4] {
        earlier.zip_lanes(later, R::combine)
    }

    #[inline(always)]
    fn narrow<S: Simd>(&self, _: S, partial: [S::Vector; 4]) -> S::Vector {
        let mut elements = S::Vector::splat(0u32);
        for lanes in partial {
            elements = elements.zip_lanes(
                lanes,
                #[inline(always)]
                |four: u32, sum| four >> 8 | self.format.narrow(f32::from_bits(sum) / self.divisor) << 24,
            );
        }
        elements
    }

    /// As the bits of an `f32`.
    #[inline(always)]
    fn scale(reduction: &Reduction<'_>, index: usize) -> u64 {
        let scale = match reduction.op {
            ReduceOp::PreMulSum => {
                Float8Format::of(reduction.data_type).widen(reduction.scales[index] as u32)
            }
            _ => 1.0,
        };
        scale.to_bits().into()
    }
}
