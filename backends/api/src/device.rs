//! A queue with memory of its own.

use crate::{DeviceMemory, Queue, Reduction, Result};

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

    /// Like [`reduce`](Queue::reduce), and each of `mirrors` gets the result too.
    ///
    /// # Safety
    /// Each mirror is as a destination must be, and overlaps no other.
    unsafe fn reduce_to_many(&self, reduction: &Reduction<'_>, mirrors: &[*mut u8]) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { self.reduce(reduction).and_then(|()| reduction.copy_result(self, mirrors)) }
    }
}
