//! CUDA's streams, as calls take them.

use std::ffi::c_void;
use std::sync::Arc;

use oxccl::Result;
use oxccl::cuda::{Device, Stream};

use crate::call::IdentifiedStream;
use crate::group;

/// `cudaStreamLegacy`, which null stands for too.
const LEGACY: usize = 1;
/// `cudaStreamPerThread`.
const PER_THREAD: usize = 2;

/// The device on which CUDA's runtime would work: that of this thread's context, or else the first.
pub fn default_device() -> Result<Device> {
    Device::current()?.map_or_else(|| Device::numbered(0), Ok)
}

/// # Safety
/// As for [`Stream::adopt`].
pub unsafe fn stream(device: &Device, raw: *mut c_void) -> Result<IdentifiedStream> {
    // Each device has default streams of its own. These small numbers cannot collide with a stream's address.
    let identity = match raw.addr().max(LEGACY) {
        default @ (LEGACY | PER_THREAD) => default + 2 * device.ordinal(),
        address => address,
    };
    // To adopt a stream takes a lock in the driver, on which ranks that are threads would queue for each call.
    let is_same = |last: &IdentifiedStream| {
        last.identity == identity && last.stream.kernels().is_some_and(|queue| device.is(&**queue.device()))
    };
    if let Some(last) = group::last_stream().filter(is_same) {
        return Ok(last);
    }
    // SAFETY: guaranteed by the caller.
    Ok(IdentifiedStream { identity, stream: Arc::new(unsafe { Stream::adopt(device, raw) }?) })
}
