//! NVIDIA's GPUs, through the driver API. `libcuda.so.1` is opened when a device is first asked for.
//!
//! While a stream waits for a call, the application may enter the driver and wait for that stream, as
//! `cudaFree` and the first launch of a kernel do. The driver then keeps every other thread out of that
//! context. Or its next commands may fill the hardware queue that the library's would need. So a call never
//! waits for the application's context once it has been enqueued, and does its work in one of two places:
//!
//! - in a kernel that was put in the stream with the call, and takes commands from the host (`worker`);
//! - in a context of the library's own, where that kernel would keep other ranks off the GPU (`launcher`).

#[macro_use]
mod call;

mod chip;
mod desk;
mod device;
mod driver;
mod gate;
mod guard;
mod ipc;
mod launcher;
mod memory;
mod ptx;
mod stream;
mod watch;
mod worker;

pub use device::{Device, devices};
pub use stream::Stream;
#[doc(hidden)]
pub use {call::is_loaded, device::is_pageable};

use cudarc::driver::sys;
