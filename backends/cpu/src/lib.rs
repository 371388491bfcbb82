//! Copies and reductions on the CPU.
//!
//! Each op is written once, SIMD lane by SIMD lane (`kernel`), applied to the buffers by one loop (`sweep`),
//! and compiled for every instruction set (`simd`). That is why all instruction sets give the same bits.

#[cfg(not(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_endian = "little")))]
compile_error!("oxccl runs on x86-64 and little-endian AArch64");

mod allowance;
mod cache;
mod compression;
mod convert;
mod float_mode;
mod isa;
mod kernel;
mod lanes;
mod queue;
mod simd;
mod sweep;
#[cfg_attr(not(feature = "rayon"), path = "no_threads.rs")]
mod threads;

pub use allowance::{Allowance, Spawn, work_alone};
pub use cache::Caches;
pub use compression::{Decompression, Elements};
pub use isa::Isa;
pub use queue::{Cpu, Remote};
