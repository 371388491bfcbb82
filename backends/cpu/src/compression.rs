//! Floats to and from the forms of a [`Compression`], a block at a time, in loops that the compiler vectorises.
//!
//! A block of `Int8` is its greatest finite magnitude as an `f32`, and then a signed byte for each element: that many
//! 126ths of the magnitude, or an infinity, or NaN. So an infinity costs its neighbours no precision.

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast};
use half::f16;
use half::slice::HalfFloatSliceExt;
use oxccl_backend::{Compression, DataType};

use crate::Isa;
use crate::float_mode::DefaultFloatMode;
use crate::kernel::Float;
use crate::lanes::round_off;

const BLOCK: usize = Compression::BLOCK;

/// The level of a block's greatest finite magnitude.
const LEVELS: f32 = 126.0;
const INFINITE_LEVEL: f32 = 127.0;
const NAN_LEVEL: f32 = -128.0;

/// A float whose last place is worth 1, so that a small number that is added to it is rounded into its low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// The greatest finite `bf16`.
const MAX_BF16: f32 = f32::from_bits(0x7f7f_0000);

type Floats = [f32; BLOCK];

/// Elements of `f32`, `bf16` or `f16`, at any alignment.
#[derive(Clone, Copy, Debug)]
pub struct Elements {
    /// Their type.
    pub data_type: DataType,
    /// Where they start.
    pub address: *mut u8,
}

/// A pass over `count` elements: `(addend + sources[0] + sources[1] + ...) / divisor`, computed in `f32`.
#[derive(Clone, Copy, Debug)]
pub struct Decompression<'a> {
    /// The form of the sources, which is not `Off`.
    pub compression: Compression,
    /// What is added without having been compressed.
    pub addend: Option<Elements>,
    /// Each has [`Compression::bytes_for`] the count.
    pub sources: &'a [*const u8],
    /// 1, unless this is an average.
    pub divisor: usize,
    /// Where the result goes.
    pub destination: Elements,
    /// The number of elements.
    pub count: usize,
}

/// One direction or the other.
#[derive(Clone, Copy)]
pub(crate) enum Pass<'a> {
    Compress { compression: Compression, source: Elements, destination: *mut u8, count: usize },
    Decompress(&'a Decompression<'a>),
}

impl Pass<'_> {
    /// # Safety
    /// The processor has `isa`, and the buffers are as `Cpu::compress` or `Cpu::decompress` requires.
    pub unsafe fn run(self, isa: Isa) {
        let _mode = DefaultFloatMode::enter();
        // SAFETY: guaranteed by the caller.
        unsafe {
            match isa {
                // This outruns the networks on which compression pays, so a copy for AVX-512 is not worth its size.
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 | Isa::Avx512 => self.run_avx2(),
                _ => self.run_portable(),
            }
        }
    }

    // Neither is inlined: see `float_mode`.
    #[cfg(target_arch = "x86_64")]
    #[inline(never)]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn run_avx2(self) {
        // SAFETY: guaranteed by the caller.
        unsafe { self.sweep() }
    }

    #[inline(never)]
    unsafe fn run_portable(self) {
        // SAFETY: guaranteed by the caller.
        unsafe { self.sweep() }
    }

    #[inline(always)]
    unsafe fn sweep(self) {
        let (Self::Compress { compression, count, .. }
        | Self::Decompress(&Decompression { compression, count, .. })) = self;
        for first in (0..count).step_by(BLOCK) {
            let length = BLOCK.min(count - first);
            let (offset, bytes) = (compression.bytes_for(first), compression.bytes_for(length));
            // SAFETY: each buffer has `count` elements, or the bytes that stand for them.
            unsafe {
                match self {
                    Self::Compress { source, destination, .. } => {
                        let floats = source.load(first, length);
                        match compression {
                            Compression::Int8 => write(&to_int8(&floats), destination.add(offset), bytes),
                            _ => write(&to_bf16(&floats), destination.add(offset), bytes),
                        }
                    }
                    Self::Decompress(&Decompression { addend, sources, divisor, destination, .. }) => {
                        let mut sum = [-0.0; BLOCK];
                        if let Some(addend) = addend {
                            sum = addend.load(first, length);
                        }
                        for source in sources {
                            let floats = match compression {
                                Compression::Int8 => from_int8(&read(source.add(offset), bytes)),
                                _ => from_bf16(&read(source.add(offset), bytes)),
                            };
                            sum = each(|index| sum[index] + floats[index]);
                        }
                        if divisor > 1 {
                            sum = each(|index| sum[index] / divisor as f32);
                        }
                        destination.store(first, length, &each(|index| sum[index].canonical()));
                    }
                }
            }
        }
    }
}

impl Elements {
    /// A block that is short is filled with zeros.
    #[inline(always)]
    unsafe fn load(self, first: usize, length: usize) -> Floats {
        let width = self.data_type.size();
        // SAFETY: the caller vouches for these elements.
        unsafe {
            let (source, bytes) = (self.address.add(first * width), length * width);
            match self.data_type {
                DataType::F32 => read(source, bytes),
                DataType::Bf16 => from_bf16(&read(source, bytes)),
                _ => {
                    let mut floats = [0.0; BLOCK];
                    read::<[f16; BLOCK]>(source, bytes).convert_to_f32_slice(&mut floats);
                    floats
                }
            }
        }
    }

    /// A NaN must be canonical.
    #[inline(always)]
    unsafe fn store(self, first: usize, length: usize, floats: &Floats) {
        let width = self.data_type.size();
        // SAFETY: the caller vouches for these elements.
        unsafe {
            let (destination, bytes) = (self.address.add(first * width), length * width);
            match self.data_type {
                DataType::F32 => write(floats, destination, bytes),
                DataType::Bf16 => write(&each(|index| round_to_bf16(floats[index])), destination, bytes),
                _ => {
                    let mut halves = [f16::ZERO; BLOCK];
                    halves.convert_from_f32_slice(floats);
                    write(&halves, destination, bytes);
                }
            }
        }
    }
}

#[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Int8Block {
    scale: f32,
    levels: [i8; BLOCK],
}

#[inline(always)]
fn to_int8(floats: &Floats) -> Int8Block {
    // Magnitudes are in the order of their bits.
    let mut greatest = 0;
    for value in floats {
        let magnitude: i32 = cast(value.abs());
        greatest = greatest.max(if magnitude < cast(f32::INFINITY) { magnitude } else { 0 });
    }
    let scale: f32 = if greatest == 0 { 1.0 } else { cast(greatest) };
    let level = |value: f32| {
        // It divides, since the inverse of a tiny scale would overflow.
        let level = (value / scale * LEVELS).clamp(-INFINITE_LEVEL, INFINITE_LEVEL);
        (if level.is_nan() { NAN_LEVEL } else { level } + ROUNDER).to_bits()
    };
    Int8Block { scale, levels: each(|index| level(floats[index]) as i8) }
}

#[inline(always)]
fn from_int8(block: &Int8Block) -> Floats {
    // So the greatest magnitude comes back exactly, and nothing finite overflows.
    const { assert!(LEVELS * (1.0 / LEVELS) == 1.0) };
    each(|index| {
        let level = f32::from(block.levels[index]);
        let not_finite = if level == NAN_LEVEL { f32::NAN } else { f32::INFINITY };
        level * (1.0 / LEVELS) * if level.abs() <= LEVELS { block.scale } else { not_finite }
    })
}

/// What is finite stays so.
#[inline(always)]
fn to_bf16(floats: &Floats) -> [u16; BLOCK] {
    each(|index| {
        let value = floats[index].canonical();
        let overflows = value.abs() > MAX_BF16 && value.abs() < f32::INFINITY;
        round_to_bf16(if overflows { MAX_BF16.copysign(value) } else { value })
    })
}

#[inline(always)]
fn round_to_bf16(value: f32) -> u16 {
    round_off(value.to_bits(), 16) as u16
}

#[inline(always)]
fn from_bf16(halves: &[u16; BLOCK]) -> Floats {
    each(|index| f32::from_bits(u32::from(halves[index]) << 16))
}

/// `array::from_fn`, but sure to be inlined, and so compiled for its caller's instruction set.
#[inline(always)]
fn each<T: Pod>(element: impl Fn(usize) -> T) -> [T; BLOCK] {
    let mut all = [T::zeroed(); BLOCK];
    for (index, place) in all.iter_mut().enumerate() {
        *place = element(index);
    }
    all
}

/// Reads the first `bytes` of a `T`, and leaves the rest zero.
#[inline(always)]
unsafe fn read<T: Pod>(source: *const u8, bytes: usize) -> T {
    // SAFETY: the caller vouches for `bytes`, which fit a `T`.
    unsafe {
        if bytes == size_of::<T>() {
            return source.cast::<T>().read_unaligned();
        }
        let mut value = T::zeroed();
        source.copy_to_nonoverlapping(bytes_of_mut(&mut value).as_mut_ptr(), bytes);
        value
    }
}

/// Writes the first `bytes` of `value`.
#[inline(always)]
unsafe fn write<T: Pod>(value: &T, destination: *mut u8, bytes: usize) {
    // SAFETY: as for a read.
    unsafe {
        if bytes == size_of::<T>() {
            destination.cast::<T>().write_unaligned(*value);
        } else {
            destination.copy_from_nonoverlapping(bytes_of(value).as_ptr(), bytes);
        }
    }
}
