//! What differs between instruction sets: the register, loads and stores, and conversions of 16-bit floats.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg_attr(target_arch = "aarch64", path = "neon.rs")]
#[cfg_attr(target_arch = "x86_64", path = "sse2.rs")]
mod baseline;
mod portable;

pub use baseline::{finish_streaming, prefetch, prefetch_for_writing};
use bytemuck::Pod;
use oxccl_backend::Reduction;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use crate::kernel::Kernel;
use crate::lanes::Lanes;
use crate::sweep::Span;

/// An instruction set. A value is proof that the processor has it.
pub trait Simd: Copy {
    /// One register.
    type Vector: Pod;

    /// The instruction set for rarely used ops: this one, or a narrower one if another copy of them is not
    /// worth its size.
    type ForRareOps: Simd;

    /// The bytes in one register.
    const BYTES: usize = size_of::<Self::Vector>();

    /// Reduces `span` with `K`, compiled for this instruction set. Never inlined: see `float_mode`.
    ///
    /// # Safety
    /// The processor has the instruction set, and there is a source. `span` lies within buffers that are
    /// as `Queue::reduce` requires. If it is streamed, [`finish_streaming`] comes before they are used.
    unsafe fn run<K: Kernel>(reduction: &Reduction<'_>, span: Span);

    /// Reads a vector at any alignment.
    #[inline(always)]
    unsafe fn load(self, source: *const u8) -> Self::Vector {
        // SAFETY: the caller vouches for the range.
        unsafe { source.cast::<Self::Vector>().read_unaligned() }
    }

    /// Writes a vector at any alignment.
    #[inline(always)]
    unsafe fn store(self, destination: *mut u8, vector: Self::Vector) {
        // SAFETY: the caller vouches for the range.
        unsafe { destination.cast::<Self::Vector>().write_unaligned(vector) }
    }

    /// Writes an aligned vector with a non-temporal store, which bypasses the cache.
    unsafe fn stream(self, destination: *mut u8, vector: Self::Vector);

    /// Converts the even and the odd `bf16` to `f32`.
    // The wider sets override this with intrinsics: left to the compiler, the pre-multiplied sum gains
    // shuffles.
    #[inline(always)]
    fn widen_bf16(self, elements: Self::Vector) -> [Self::Vector; 2] {
        [elements.map_lanes(|pair: u32| pair << 16), elements.map_lanes(|pair: u32| pair & 0xffff_0000)]
    }

    /// Converts `f16` to `f32`, in an order of lanes that [`narrow_f16`](Self::narrow_f16) undoes.
    fn widen_f16(self, elements: Self::Vector) -> [Self::Vector; 2];

    /// Rounds `f32` to the nearest `f16`, ties to even. A NaN must be canonical, and stays so.
    fn narrow_f16(self, floats: [Self::Vector; 2]) -> Self::Vector;
}

/// Access to at least one byte and at most a vector, as a first and a last piece that may overlap.
///
/// A piece is a power of two in size, so elements stay whole and on their lanes.
pub trait ShortAccess: Simd {
    /// Reads `bytes`, leaving the spare lanes zero.
    unsafe fn load_short(self, source: *const u8, bytes: usize) -> Self::Vector;

    /// Writes `bytes` from the lanes into which [`load_short`](Self::load_short) reads them.
    unsafe fn store_short(self, destination: *mut u8, bytes: usize, vector: Self::Vector);
}

/// Reads the first and the last `T` of `bytes`, which hold at least one.
#[inline(always)]
unsafe fn load_ends<T: Pod>(source: *const u8, bytes: usize) -> [T; 2] {
    // SAFETY: both lie within the caller's range.
    unsafe { [source.cast::<T>().read_unaligned(), source.add(bytes).cast::<T>().sub(1).read_unaligned()] }
}

/// Writes the first and the last `T` of `bytes`, which hold at least one.
#[inline(always)]
unsafe fn store_ends<T: Pod>(destination: *mut u8, bytes: usize, [first, last]: [T; 2]) {
    // SAFETY: both lie within the caller's range.
    unsafe {
        destination.cast::<T>().write_unaligned(first);
        destination.add(bytes).cast::<T>().sub(1).write_unaligned(last);
    }
}
