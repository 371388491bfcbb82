//! A compute device: a queue and its memory.

use crate::gpu::Gpu;
use crate::{DeviceMemory, Queue};

/// A GPU, or anything else whose memory the host cannot simply read.
///
/// Any number of threads and communicators may share one. Its queue is the library's own, and never waits
/// for the application's work.
///
/// # Safety
/// The host can use whatever [`is_host_memory`](Self::is_host_memory) accepts, and the queue can use the
/// device's memory.
pub unsafe trait Device: Queue + DeviceMemory {
    /// Whether `address` is known to be in the host's memory, pinned or not. If all of a call's buffers
    /// are, the CPU does the call.
    fn is_host_memory(&self, address: *const u8) -> bool;

    /// The same device, if it runs the library's kernels.
    fn gpu(&self) -> Option<&dyn Gpu> {
        None
    }
}
