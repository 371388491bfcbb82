//! An application's own queue of work on a device, with which calls are ordered.

use std::any::Any;
use std::sync::Arc;

use crate::gpu::KernelQueue;
use crate::{Device, Result, error};

/// Such as a CUDA stream, a SYCL queue, an OpenCL command queue or a Level Zero immediate list.
///
/// It implements one of two methods. With [`kernels`](Self::kernels), a call runs as kernels in the stream. With
/// [`hold`](Self::hold), the stream waits while a host thread makes the call.
///
/// # Safety
/// The application's work and the library's use the same buffers, and only the stream orders them. A hold
/// comes after all the work that the stream has, and later work waits for it. [`wait_for`](Self::wait_for)
/// returns true only if later work waits.
pub unsafe trait Stream {
    /// The device that does the work of the calls in this stream.
    fn device(&self) -> Arc<dyn Device>;

    /// The same queue, if it runs the library's kernels.
    fn kernels(&self) -> Option<&dyn KernelQueue> {
        None
    }

    /// Makes all later work in the stream wait until the result is dropped. It never blocks.
    fn hold(&self) -> Result<Box<dyn Hold>> {
        Err(error!(InvalidUsage, "a stream of {} cannot wait for the host", self.device().name()))
    }

    /// Records an event after the work that the stream has now, if its backend has events.
    fn record(&self) -> Result<Option<Marker>> {
        Ok(None)
    }

    /// Makes later work wait for another stream's event. Returns false if `marker` is from another backend.
    fn wait_for(&self, _marker: &Marker) -> Result<bool> {
        Ok(false)
    }
}

/// A backend's own event.
pub type Marker = Box<dyn Any>;

/// A point at which a [`Stream`] stops. It may outlive the stream, and be dropped on any thread, even
/// before the stream has got there. Dropping it never blocks.
///
/// # Safety
/// [`is_reached`](Self::is_reached) never returns true early.
pub unsafe trait Hold: Send + Sync {
    /// Whether all the work before it has finished, with its writes visible to the [`Device`] and to the
    /// host. It never blocks.
    fn is_reached(&self) -> Result<bool>;
}
