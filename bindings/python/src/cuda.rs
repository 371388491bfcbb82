//! CUDA's streams, as Python's callers name them.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use oxccl::backend::Device;
use oxccl::{Communicator, cuda};
use pyo3::prelude::*;

use crate::error::{invalid, raise};
use crate::signals::INTERVAL;

/// A `CUstream` of the caller's.
#[derive(Clone, Copy)]
pub struct Stream(pub usize);

impl Stream {
    pub const DEFAULT: Self = Self(0);
    const PER_THREAD: usize = 2;

    /// DLPack does not allow zero, and uses CUDA's other name for the default stream.
    pub fn for_dlpack(self) -> usize {
        self.0.max(1)
    }

    /// Whether the handle means another stream on each thread.
    pub fn is_per_thread(self) -> bool {
        self.0 == Self::PER_THREAD
    }

    /// The stream, on the device of a call's arrays, or else on the thread's.
    pub fn on(self, ordinal: Option<usize>) -> PyResult<cuda::Stream> {
        let device =
            ordinal.map_or_else(cuda::Device::current, |ordinal| cuda::Device::numbered(ordinal).map(Some));
        let device = device
            .map_err(raise)?
            .ok_or_else(|| invalid("a call in a stream needs CUDA arrays or a current device"))?;
        // SAFETY: Python's caller vouches for the handle, which is used only during this call of theirs.
        unsafe { cuda::Stream::adopt(&device, ptr::with_exposed_provenance_mut(self.0)) }.map_err(raise)
    }
}

/// The handle of a new stream, which is never destroyed.
#[pyfunction]
pub fn new_stream(py: Python<'_>, ordinal: usize) -> PyResult<usize> {
    let new = || cuda::Stream::new(&cuda::Device::numbered(ordinal)?);
    py.detach(|| new().map(|stream| ManuallyDrop::new(stream).raw().expose_provenance())).map_err(raise)
}

/// Waits until a device's default stream is idle, and gives the device for a call with no stream.
///
/// The call cannot be put in that stream: ranks that are threads share it, and would wait for each other.
pub fn when_ready(py: Python<'_>, ordinal: usize, comm: &Communicator) -> PyResult<Arc<dyn Device>> {
    let stream = Stream::DEFAULT.on(Some(ordinal))?;
    let is_idle_soon = || {
        let start = Instant::now();
        while !stream.is_done()? {
            match start.elapsed() {
                // A failed call may have stopped the stream.
                waited if waited > INTERVAL => return comm.status_of_calls().map(|()| false),
                waited if waited > Duration::from_millis(1) => thread::sleep(waited / 50),
                _ => thread::yield_now(),
            }
        }
        Ok(true)
    };
    while !py.detach(is_idle_soon).map_err(raise)? {
        py.check_signals()?;
    }
    Ok(oxccl::backend::Stream::device(&stream))
}
