//! `libccl.so.2`. The functions are in `api/`. This crate only links them, so that link-time optimisation can
//! run at the level that the kernels need while the functions are built for size.

use oxccl_c_api as _;

#[cfg(all(target_env = "gnu", not(debug_assertions)))]
mod backtrace;
