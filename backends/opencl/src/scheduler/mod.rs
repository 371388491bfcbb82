//! Runs copies, reductions and conversions on the library's own queues.
//!
//! [`Driver`] and [`Engines`] are little more than OpenCL's calls, and [`Gpu`] makes a
//! [`Device`](oxccl_backend::Device) of them. Each copy, reduction or conversion is a job
//! (`job`). It is cut into steps that the device or the host can do, through bounded bounce memory
//! (`plan`), and the steps overlap wherever they touch different bytes (`schedule`).

mod bounce;
mod driver;
mod gpu;
mod job;
mod kernels;
mod plan;
mod schedule;
mod step;

pub use driver::{Argument, Arithmetic, Command, Driver, Engine, Engines, Event, Launch, Location};
pub use gpu::Gpu;
pub use kernels::Module;
