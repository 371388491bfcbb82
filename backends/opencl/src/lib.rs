//! Devices and queues through OpenCL, with Intel's USM or with SVM.
//!
//! `libOpenCL.so.1` is opened when a device is first asked for.

mod api;
mod device;
mod driver;
mod engines;
mod handle;
mod memory;
mod properties;
// Public only for the tests, which run it on a simulated driver.
#[doc(hidden)]
pub mod scheduler;
mod stream;
mod usm;

pub use device::{Device, devices};
#[doc(hidden)]
pub use scheduler::Arithmetic;
pub use stream::{HostEvent, Stream};
