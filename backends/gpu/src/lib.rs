//! What the backends for CUDA and Level Zero share: one source of kernels, compiled for both.
//!
//! The core plans a call as an [`Program`](oxccl_backend::abi::Program), and a backend launches the kernel that runs it.

mod host_arithmetic;
mod image;

pub use host_arithmetic::{convert_on_host, reduce_on_host};
pub use image::{KERNELS, inflate, ptx, spirv};
