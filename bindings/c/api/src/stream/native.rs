//! OpenCL and Level Zero behind one face, CUDA's streams, and the errors of a build that lacks any of them.

use std::ffi::c_void;
use std::sync::Arc;

use oxccl::Result;
use oxccl::backend::{Device, Stream};
use oxccl_c_shared::call::Named;

/// A device beneath SYCL.
pub trait Backend: Sync {
    fn device(&self) -> Arc<dyn Device>;
    fn gate(&self) -> Result<Box<dyn Gate>>;
}

/// A native event that the host signals.
pub trait Gate: Send + Sync {
    fn raw(&self) -> *mut c_void;
    fn open(self: Box<Self>) -> Option<Remains>;
}

/// What must be kept until the queue has passed a gate.
pub type Remains = Box<dyn Send>;

#[cfg(not(all(feature = "cuda", feature = "opencl", feature = "level-zero")))]
fn not_built<T>(feature: &str) -> Result<T> {
    Err(oxccl::backend::error!(
        Device,
        "this libccl.so.2 is built without the feature {feature}: install one with it"
    ))
}

/// # Safety
/// `stream` is a default one, or alive for as long as the result.
#[cfg(feature = "cuda")]
pub unsafe fn cuda_stream(stream: *mut c_void) -> Result<Named> {
    use oxccl_c_shared::cuda;
    // SAFETY: by this function's own condition.
    unsafe { cuda::stream(&cuda::default_device()?, stream) }
}

#[cfg(not(feature = "cuda"))]
pub unsafe fn cuda_stream(_: *mut c_void) -> Result<Named> {
    not_built("cuda")
}

#[cfg(feature = "opencl")]
pub mod opencl {
    use oxccl::backend::error;
    use oxccl::opencl::{self, HostEvent};

    use super::*;

    /// # Safety
    /// As for [`opencl::Device::adopt`].
    pub unsafe fn adopt(context: *mut c_void, device: *mut c_void) -> Result<Box<dyn Backend>> {
        // SAFETY: by this function's own condition.
        Ok(Box::new(unsafe { opencl::Device::adopt(context, device) }?))
    }

    /// # Safety
    /// `queue` is null or alive.
    pub unsafe fn stream(queue: *mut c_void) -> Result<Box<dyn Stream + Send>> {
        if queue.is_null() {
            return Err(error!(InvalidArgument, "the OpenCL command queue is null"));
        }
        // SAFETY: by this function's own condition.
        Ok(Box::new(unsafe { opencl::Stream::adopt(queue) }?))
    }

    impl Backend for opencl::Device {
        fn device(&self) -> Arc<dyn Device> {
            self.shared()
        }

        fn gate(&self) -> Result<Box<dyn Gate>> {
            Ok(Box::new(HostEvent::new(self)?))
        }
    }

    impl Gate for HostEvent {
        fn raw(&self) -> *mut c_void {
            self.raw()
        }

        /// Dropping it signals it, and SYCL has a reference of its own.
        fn open(self: Box<Self>) -> Option<Remains> {
            None
        }
    }
}

#[cfg(not(feature = "opencl"))]
pub mod opencl {
    use super::*;

    pub unsafe fn adopt(_: *mut c_void, _: *mut c_void) -> Result<Box<dyn Backend>> {
        not_built("opencl")
    }

    pub unsafe fn stream(_: *mut c_void) -> Result<Box<dyn Stream + Send>> {
        not_built("opencl")
    }
}

#[cfg(feature = "level-zero")]
pub mod level_zero {
    use oxccl::level_zero::{self, HostEvent};

    use super::*;

    /// # Safety
    /// As for [`level_zero::Device::adopt`].
    pub unsafe fn adopt(context: *mut c_void, device: *mut c_void) -> Result<Box<dyn Backend>> {
        // SAFETY: by this function's own condition.
        Ok(Box::new(unsafe { level_zero::Device::adopt(context, device) }?))
    }

    /// A stream over a command queue if there is an `ordinal`, and else over an immediate list.
    ///
    /// # Safety
    /// As for [`adopt`], and for [`level_zero::Stream::adopt_queue`] or `adopt_list`.
    pub unsafe fn stream(
        context: *mut c_void,
        device: *mut c_void,
        lane: *mut c_void,
        ordinal: Option<u32>,
    ) -> Result<Box<dyn Stream + Send>> {
        // SAFETY: by this function's own condition.
        Ok(Box::new(unsafe {
            let device = level_zero::Device::adopt(context, device)?;
            match ordinal {
                Some(ordinal) => level_zero::Stream::adopt_queue(&device, lane, ordinal)?,
                None => level_zero::Stream::adopt_list(&device, lane)?,
            }
        }))
    }

    impl Backend for level_zero::Device {
        fn device(&self) -> Arc<dyn Device> {
            self.shared()
        }

        fn gate(&self) -> Result<Box<dyn Gate>> {
            Ok(Box::new(HostEvent::new(self)?))
        }
    }

    impl Gate for HostEvent {
        fn raw(&self) -> *mut c_void {
            self.raw()
        }

        fn open(self: Box<Self>) -> Option<Remains> {
            self.signal();
            Some(self)
        }
    }
}

#[cfg(not(feature = "level-zero"))]
pub mod level_zero {
    use super::*;

    pub unsafe fn adopt(_: *mut c_void, _: *mut c_void) -> Result<Box<dyn Backend>> {
        not_built("level-zero")
    }

    pub unsafe fn stream(
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        _: Option<u32>,
    ) -> Result<Box<dyn Stream + Send>> {
        not_built("level-zero")
    }
}
