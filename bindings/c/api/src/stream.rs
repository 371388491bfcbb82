//! What C's `void *stream`, device indices and pointers stand for.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use oxccl::Result;
use oxccl::backend::{Device, Stream, error};

/// A stream that stays valid, whatever becomes of the pointer that named it.
pub struct Named {
    /// The same for all pointers and handles to one queue: a group must hold each queue only once.
    pub identity: usize,
    pub stream: Box<dyn Stream + Send>,
}

/// # Safety
/// `stream` is not null, and is what the header asks for.
pub unsafe fn decode(_stream: *mut c_void) -> Result<Named> {
    Err(error!(InvalidArgument, "stream must be NULL: this build has no GPU backend"))
}

/// The device on which `onecclMemAlloc` allocates after `onecclSetDevice(index)`, or `None` for the host.
pub fn chosen_device(_index: c_int) -> Result<Option<Arc<dyn Device>>> {
    Ok(None)
}

/// The device of a buffer that is registered as a window, on a communicator of device `index`.
pub fn device_of(_address: *const u8, _index: c_int) -> Result<Option<Arc<dyn Device>>> {
    Ok(None)
}
