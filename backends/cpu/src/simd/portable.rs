//! The 128-bit vectors that every processor of the target has.

use bytemuck::cast;
use oxccl_backend::Reduction;

use super::baseline::{self, Vector};
use super::{ShortAccess, Simd, load_ends, store_ends};
use crate::kernel::Kernel;
use crate::sweep::{self, Span};

#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Vector = Vector;
    type ForRareOps = Self;

    #[inline(never)]
    unsafe fn run<K: Kernel>(reduction: &Reduction<'_>, span: Span) {
        // Nearly every x86-64 has AVX2, so there this path is kept small, not fast.
        let sweep = if cfg!(target_arch = "x86_64") { sweep::compact::<_, K> } else { sweep::any::<_, K> };
        // SAFETY: guaranteed by the caller.
        unsafe { sweep(Self, reduction, span) }
    }

    #[inline(always)]
    unsafe fn stream(self, destination: *mut u8, vector: Vector) {
        // SAFETY: the caller vouches for the range and its alignment.
        unsafe { baseline::stream(destination, vector) }
    }

    #[inline(always)]
    fn widen_f16(self, elements: Vector) -> [Vector; 2] {
        baseline::widen_f16(elements)
    }

    #[inline(always)]
    fn narrow_f16(self, [low, high]: [Vector; 2]) -> Vector {
        baseline::narrow_f16(low, high)
    }
}

impl ShortAccess for Portable {
    #[inline(always)]
    unsafe fn load_short(self, source: *const u8, bytes: usize) -> Vector {
        // SAFETY: the caller vouches for the range, which holds the type that each arm reads.
        cast(unsafe {
            match bytes {
                8.. => load_ends::<u64>(source, bytes),
                4.. => load_ends::<u32>(source, bytes).map(u64::from),
                2.. => load_ends::<u16>(source, bytes).map(u64::from),
                _ => [source.read().into(), 0],
            }
        })
    }

    #[inline(always)]
    unsafe fn store_short(self, destination: *mut u8, bytes: usize, vector: Vector) {
        let [first, last]: [u64; 2] = cast(vector);
        // SAFETY: the caller vouches for the range, which holds the type that each arm writes.
        unsafe {
            match bytes {
                8.. => store_ends(destination, bytes, [first, last]),
                4.. => store_ends(destination, bytes, [first as u32, last as u32]),
                2.. => store_ends(destination, bytes, [first as u16, last as u16]),
                _ => destination.write(first as u8),
            }
        }
    }
}
