//! Runs the steps that [`plan`](crate::plan) writes: on the calling thread for host memory, and as kernels for a device's.

mod device;
pub(crate) mod host;
pub(crate) mod p2p;

pub(crate) use device::*;
