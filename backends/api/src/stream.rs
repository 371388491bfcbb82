//! An application's own queue of work on a device, in which calls take their place.

use std::sync::Arc;

use crate::{Device, Result};

/// Such as a SYCL queue, an OpenCL command queue or a Level Zero immediate list.
pub trait Stream {
    /// The device that does the work of the calls in this stream.
    fn device(&self) -> Arc<dyn Device>;

    /// Makes all later work in the stream wait until the result is dropped. It never blocks.
    fn hold(&self) -> Result<Box<dyn Hold>>;
}

/// A point at which a [`Stream`] stops. It may outlive the stream, and be dropped on any thread, even
/// before the stream has got there. Dropping it never blocks.
pub trait Hold: Send + Sync {
    /// Whether all the work before it has finished, with its writes visible to the [`Device`] and to the
    /// host. It never blocks.
    fn is_reached(&self) -> Result<bool>;
}
