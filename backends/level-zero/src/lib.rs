//! Intel GPUs, through Level Zero. The loader is opened at first need.
//!
//! [`Device::adopt`] takes an application's context and device, and [`Device::all`] lists the GPUs for a
//! program that has none. A [`Stream`] runs calls as kernels in the application's own list or queue.

#[macro_use]
mod call;
mod batches;
mod context;
mod device;
mod engines;
mod gpu;
mod ipc;
mod kernels;
mod memory;
mod scratch;
mod stream;

pub use device::{Device, devices};
use oxccl_level_zero_sys as sys;
pub use stream::Stream;
