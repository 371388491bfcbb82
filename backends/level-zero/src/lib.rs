//! Intel GPUs, through Level Zero. The loader is opened at first need.
//!
//! [`Device::adopt`] takes an application's context and device, and [`Device::all`] lists the GPUs for a
//! program that has none. A [`Stream`] puts calls in order with the application's own work.

#[macro_use]
mod call;
mod context;
mod device;
mod driver;
mod engines;
mod gate;
mod ipc;
mod kernels;
mod lane;
mod memory;
mod stream;
mod supplies;

pub use device::{Device, devices};
pub use gate::HostEvent;
use oxccl_level_zero_sys as sys;
pub use stream::Stream;
