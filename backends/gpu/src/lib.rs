//! What the backends for CUDA and Level Zero share: one source of kernels, compiled for both.
//!
//! The core plans a call as an [`abi::Program`], and a backend launches the kernel that runs it.

pub mod abi;
mod host_arithmetic;
mod image;

pub use host_arithmetic::{convert_on_host, reduce_on_host};
pub use image::{KERNELS, ptx, spirv};
