//! An application's stream, and how a call takes its place in it.

use std::ffi::c_void;
use std::sync::Arc;

use oxccl_backend::{Hold, Marker, Neighbours, Result, error};

use crate::Device;
use crate::call::{Context, Handle};
use crate::chip::new_stream;
use crate::gate::{Gate, Until};
use crate::sys::{self, CUstreamCaptureStatus};
use crate::watch::Wait;
use crate::worker::{Role, Worker};

/// Null, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` name streams of the current context.
const LAST_DEFAULT_STREAM: usize = 2;

/// A `CUstream`, which is the same as a `cudaStream_t`.
pub struct Stream {
    handle: Handle<sys::CUstream_st>,
    context: Context,
    device: Device,
    is_owned: bool,
}

impl Stream {
    /// A new stream on `device`, which does not wait for the default stream.
    pub fn new(device: &Device) -> Result<Self> {
        let context = device.chip.primary()?;
        let _entered = context.enter()?;
        Ok(Self { handle: new_stream()?, context, device: device.clone(), is_owned: true })
    }

    /// An application's stream on `device`. Null is the legacy default stream.
    ///
    /// # Safety
    /// The stream is alive whenever the result is used. Turns that have been taken may outlive it.
    pub unsafe fn adopt(device: &Device, stream: *mut c_void) -> Result<Self> {
        let is_current =
            || Device::current().map(|current| current.is_some_and(|it| it.ordinal() == device.ordinal()));
        let context = if stream.addr() <= LAST_DEFAULT_STREAM && !is_current()? {
            device.chip.primary()?
        } else {
            // SAFETY: the caller vouches for the stream.
            Handle(unsafe { context_of(stream.cast()) }?)
        };
        let _entered = context.enter()?;
        if !is_current()? {
            return Err(error!(InvalidArgument, "the stream is not on CUDA device {}", device.ordinal()));
        }
        Ok(Self { handle: Handle(stream.cast()), context, device: device.clone(), is_owned: false })
    }

    /// Its `CUstream`.
    pub fn raw(&self) -> *mut c_void {
        self.handle.0.cast()
    }

    /// Waits for everything in the stream.
    pub fn finish(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is alive, and of this context.
        unsafe { call!(cuStreamSynchronize(self.handle.0)) }
    }

    /// # Safety
    /// Its context is current.
    unsafe fn refuse_capture(&self) -> Result<()> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamIsCapturing(self.handle.0, &mut status)) }?;
        if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(error!(
                InvalidUsage,
                "a call cannot be captured into a CUDA graph, since the host takes part in each: make it \
                 outside the capture"
            ));
        }
        Ok(())
    }
}

/// # Safety
/// The stream is alive.
unsafe fn context_of(stream: sys::CUstream) -> Result<sys::CUcontext> {
    let mut context = std::ptr::null_mut();
    // SAFETY: the contract is the caller's.
    unsafe { call!(cuStreamGetCtx(stream, &mut context)) }.map(|()| context)
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: it is ours, and the driver keeps it until its work has finished.
            unsafe { sys::cuStreamDestroy_v2(self.handle.0) };
        }
    }
}

// SAFETY: the gate and the events are put in the stream itself, which runs in order.
unsafe impl oxccl_backend::Stream for Stream {
    fn device(&self) -> Arc<dyn oxccl_backend::Device> {
        self.device.shared()
    }

    fn hold(&self) -> Result<Box<dyn Hold>> {
        self.hold_among(Neighbours::Processes)
    }

    fn hold_among(&self, neighbours: Neighbours) -> Result<Box<dyn Hold>> {
        let (chip, stream, _entered) = (self.device.chip, self.handle.0, self.context.enter()?);
        let stops_stream = neighbours != Neighbours::Threads;
        // SAFETY: the stream is alive, and its context is current.
        unsafe {
            self.refuse_capture()?;
            let gate = Gate::close(chip)?;
            let is_primary = self.context.0 == chip.primary()?.0;
            let worker = match neighbours {
                Neighbours::None if is_primary => chip.workers.launch(stream, &gate, Role::Alone).map(Some),
                Neighbours::Clients if is_primary => {
                    chip.workers.launch(stream, &gate, Role::Agent).map(Some)
                }
                Neighbours::Threads => gate.put_in(stream, Until::Nothing).map(|()| None),
                _ => gate.put_in(stream, Until::Released).map(|()| None),
            };
            match worker {
                Ok(worker) => Ok(Box::new(Stop { gate, wait: Wait::default(), worker, stops_stream })),
                Err(error) => {
                    gate.retire();
                    Err(error)
                }
            }
        }
    }

    fn record(&self) -> Result<Option<Marker>> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is alive, and its context is current.
        unsafe {
            self.refuse_capture()?;
            let event = Event(get!(cuEventCreate(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?);
            call!(cuEventRecord(event.0, self.handle.0)).map(|()| Some(Box::new(event) as _))
        }
    }

    fn wait_for(&self, marker: &Marker) -> Result<bool> {
        let Some(Event(event)) = marker.downcast_ref() else { return Ok(false) };
        let _entered = self.context.enter()?;
        // SAFETY: the stream and the event are alive, and the stream's context is current.
        unsafe { self.refuse_capture().and_then(|()| call!(cuStreamWaitEvent(self.handle.0, *event, 0))) }?;
        Ok(true)
    }
}

struct Event(sys::CUevent);

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver keeps it for those who wait.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

struct Stop {
    gate: Gate,
    wait: Wait,
    worker: Option<Worker>,
    stops_stream: bool,
}

// SAFETY: the stream itself signals its arrival at the gate, and the worker runs in the primary context.
unsafe impl Hold for Stop {
    fn is_reached(&self) -> Result<bool> {
        self.wait.note(self.gate.has_arrived(), self.gate.chip)
    }

    fn stops_stream(&self) -> bool {
        self.stops_stream
    }

    fn worker(&self) -> Option<&(dyn oxccl_backend::Device + 'static)> {
        self.worker.as_ref().map(|worker| worker.at(&self.gate) as _)
    }
}
