//! The streams of CUDA, OpenCL and Level Zero, and the errors of a build that lacks any of them.

use std::ffi::c_void;

use oxccl::Result;
use oxccl::backend::Stream;
use oxccl_c_shared::call::IdentifiedStream;

pub type AnyStream = Box<dyn Stream + Send + Sync>;

#[cfg(not(all(feature = "cuda", feature = "opencl", feature = "level-zero")))]
pub fn not_built<T>(feature: &str) -> Result<T> {
    Err(oxccl::backend::error!(
        Device,
        "this libccl.so.2 is built without the feature {feature}: install one with it"
    ))
}

/// # Safety
/// `stream` is a default one, or alive for as long as the result.
#[cfg(feature = "cuda")]
pub unsafe fn cuda_stream(stream: *mut c_void) -> Result<IdentifiedStream> {
    use oxccl_c_shared::cuda;
    // SAFETY: guaranteed by the caller.
    unsafe { cuda::stream(&cuda::default_device()?, stream) }
}

#[cfg(not(feature = "cuda"))]
pub unsafe fn cuda_stream(_: *mut c_void) -> Result<IdentifiedStream> {
    not_built("cuda")
}

/// # Safety
/// `queue` is null or alive.
#[cfg(feature = "opencl")]
pub unsafe fn opencl_stream(queue: *mut c_void) -> Result<AnyStream> {
    if queue.is_null() {
        return Err(oxccl::backend::error!(InvalidArgument, "the OpenCL command queue is null"));
    }
    // SAFETY: guaranteed by the caller.
    Ok(Box::new(unsafe { oxccl::opencl::Stream::adopt(queue) }?))
}

#[cfg(not(feature = "opencl"))]
pub unsafe fn opencl_stream(_: *mut c_void) -> Result<AnyStream> {
    not_built("opencl")
}

/// A stream over a command queue if there is an `ordinal`, and else over an immediate list.
///
/// # Safety
/// As for `Device::adopt`, and for `Stream::adopt_queue` or `adopt_list`, of [`oxccl::level_zero`].
#[cfg(feature = "level-zero")]
pub unsafe fn level_zero_stream(
    context: *mut c_void,
    device: *mut c_void,
    queue: *mut c_void,
    ordinal: Option<u32>,
) -> Result<AnyStream> {
    use oxccl::level_zero::{Device, Stream};
    // SAFETY: guaranteed by the caller.
    Ok(Box::new(unsafe {
        let device = Device::adopt(context, device)?;
        match ordinal {
            Some(ordinal) => Stream::adopt_queue(&device, queue, ordinal)?,
            None => Stream::adopt_list(&device, queue)?,
        }
    }))
}

#[cfg(not(feature = "level-zero"))]
pub unsafe fn level_zero_stream(
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    _: Option<u32>,
) -> Result<AnyStream> {
    not_built("level-zero")
}
