//! Copies and reductions on the CPU.
//!
//! Each fold is written once, lane by lane (`kernel`), carried over the buffers by one loop (`sweep`),
//! and compiled for every instruction set (`simd`). That is why they all give the same bits.

mod cache;
mod float_mode;
mod isa;
mod kernel;
mod lanes;
mod queue;
mod simd;
mod sweep;

pub use cache::last_level_cache_bytes;
pub use isa::Isa;
pub use queue::Cpu;
