//! Ordering a call with the work on a CUDA device.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use oxccl::backend::{self, Device, Hold, Neighbours, Stream as _};
use oxccl::{Communicator, Result, Turn, cuda};
use pyo3::prelude::*;

use crate::error::{invalid, raise};
use crate::signals::{INTERVAL, lock};

/// Where a call takes its place.
#[derive(Clone, Copy)]
pub enum Order {
    /// In no stream.
    Host,
    /// After the stream's work so far, and before its later work.
    In(Stream),
    /// Only after the stream's work so far.
    After(Stream),
}

impl Order {
    /// The stream in which the call's arrays must be ready.
    pub fn stream(self) -> Stream {
        match self {
            Self::Host => Stream::DEFAULT,
            Self::In(stream) | Self::After(stream) => stream,
        }
    }
}

/// A `CUstream` of the caller's.
#[derive(Clone, Copy)]
pub struct Stream(pub usize);

impl Stream {
    const DEFAULT: Self = Self(0);

    /// DLPack does not allow zero, and uses CUDA's other name for the default stream.
    pub fn for_dlpack(self) -> usize {
        self.0.max(1)
    }

    /// Takes the place at its end.
    pub fn turn(self, ordinal: Option<usize>, comm: &Communicator) -> PyResult<Turn> {
        self.on(&device_for(ordinal)?).and_then(|stream| Turn::take(&stream, &[comm])).map_err(raise)
    }

    /// Like [`Stream::turn`], but only the streams that are given to the latch wait for the call.
    pub fn passing_turn(self, ordinal: Option<usize>, comm: &Communicator) -> PyResult<(Turn, Latch)> {
        let device = device_for(ordinal)?;
        let mark = self.mark(&device).map_err(raise)?;
        let passage = Arc::new(Passage { mark, device, stops: Mutex::default() });
        let latch = Latch(Arc::downgrade(&passage));
        Ok((Turn::take(&SharedPassage(passage), &[comm]).map_err(raise)?, latch))
    }

    /// Shows when the stream has got here, and does not stop it.
    fn mark(self, device: &cuda::Device) -> Result<Box<dyn Hold>> {
        self.on(device)?.hold_among(Neighbours::Threads)
    }

    fn on(self, device: &cuda::Device) -> Result<cuda::Stream> {
        // SAFETY: Python's caller vouches for the handle, which is used only during this call of theirs.
        unsafe { cuda::Stream::adopt(device, ptr::with_exposed_provenance_mut(self.0)) }
    }
}

/// The device of a call's arrays, or else the thread's.
fn device_for(ordinal: Option<usize>) -> PyResult<cuda::Device> {
    let device =
        ordinal.map_or_else(cuda::Device::current, |ordinal| cuda::Device::numbered(ordinal).map(Some));
    device.map_err(raise)?.ok_or_else(|| invalid("a call in a stream needs CUDA arrays or a current device"))
}

/// The core drops it when its call has finished, and so lets the stopped streams go.
struct Passage {
    mark: Box<dyn Hold>,
    device: cuda::Device,
    stops: Mutex<Vec<Box<dyn Hold>>>,
}

#[derive(Clone)]
struct SharedPassage(Arc<Passage>);

// SAFETY: the mark is behind the stream's work, and whoever uses the result first has a `Latch` stop their
// stream, or waits for the call.
unsafe impl backend::Stream for SharedPassage {
    fn device(&self) -> Arc<dyn Device> {
        self.0.device.shared()
    }

    fn hold(&self) -> Result<Box<dyn Hold>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: the mark is a hold of the stream's own, and the stops last as long as the passage.
unsafe impl Hold for SharedPassage {
    fn is_reached(&self) -> Result<bool> {
        self.0.mark.is_reached()
    }
}

/// Makes streams wait for a call that is already under way.
pub struct Latch(Weak<Passage>);

impl Latch {
    pub fn hold(&self, stream: Stream) -> Result<()> {
        if let Some(passage) = self.0.upgrade() {
            let stop = stream.on(&passage.device)?.hold()?;
            lock(&passage.stops).push(stop);
        }
        Ok(())
    }
}

/// Waits for the work that a device's default stream has now, and gives the device for a call with no stream.
///
/// A turn in that stream would not do: ranks that are threads share it, and would wait for each other.
pub fn when_ready(py: Python<'_>, ordinal: usize) -> PyResult<Arc<dyn Device>> {
    let device = cuda::Device::numbered(ordinal).map_err(raise)?;
    let mark = Stream::DEFAULT.mark(&device).map_err(raise)?;
    let is_reached_soon = || {
        let start = Instant::now();
        while !mark.is_reached()? {
            match start.elapsed() {
                waited if waited > INTERVAL => return Ok(false),
                waited if waited > Duration::from_millis(1) => thread::sleep(waited / 50),
                _ => thread::yield_now(),
            }
        }
        Ok(true)
    };
    while !py.detach(is_reached_soon).map_err(raise)? {
        py.check_signals()?;
    }
    Ok(device.shared())
}
