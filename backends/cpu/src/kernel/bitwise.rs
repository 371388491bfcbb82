//! And, or and xor, which are the same for integers of every size.

use bytemuck::Pod;
use oxccl_backend::Reduction;

use super::Kernel;
use crate::lanes::Lanes;
use crate::simd::Simd;

macro_rules! bitwise {
    ($name:ident, $operator:tt) => {
        pub struct $name;

        impl Kernel for $name {
            const ELEMENT_BYTES: usize = 1;
            type Partial<V: Pod> = V;

            #[inline(always)]
            fn new(_: &Reduction<'_>) -> Self {
                Self
            }

            #[inline(always)]
            fn widen<S: Simd>(&self, _: S, elements: S::Vector, _: u64) -> S::Vector {
                elements
            }

            #[inline(always)]
            fn combine<V: Pod>(earlier: V, later: V) -> V {
                earlier.zip_lanes(later, |earlier: u64, later| earlier $operator later)
            }

            #[inline(always)]
            fn narrow<S: Simd>(&self, _: S, partial: S::Vector) -> S::Vector {
                partial
            }
        }
    };
}

bitwise!(And, &);
bitwise!(Or, |);
bitwise!(Xor, ^);
