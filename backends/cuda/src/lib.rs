//! NVIDIA's GPUs, through the driver API. `libcuda.so.1` is opened when a device is first asked for.

#[macro_use]
mod call;

mod chip;
mod device;
mod driver;
mod graphs;
mod ipc;
mod memory;
mod stream;
mod watch;

pub use device::{Device, devices};
pub use stream::Stream;
#[doc(hidden)]
pub use {call::is_loaded, device::is_pageable};

use cudarc::driver::sys;
