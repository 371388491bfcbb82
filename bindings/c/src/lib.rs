//! `libccl.so.2`. The functions are in `api/`: this crate only links them, so that it can have the
//! optimiser that the kernels need while they are built for size.

use oxccl_c_api as _;

#[cfg(all(target_env = "gnu", not(debug_assertions)))]
mod backtrace;
