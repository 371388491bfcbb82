//! An application's command queue, and how a call is ordered in it.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use opencl_sys::{CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE};
use oxccl_backend::{Hold, Result};

use crate::Device;
use crate::api::{self, release_event};
use crate::handle::{Handle, StatusExt, is_complete, value_of};

/// A `cl_command_queue`, in order or out of order.
pub struct Stream {
    queue: Handle,
    device: Device,
}

impl Stream {
    /// A new in-order queue on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        device.gpu.prepare()?;
        Ok(Self { queue: device.driver.memory()?.new_queue()?, device: device.clone() })
    }

    /// An application's `cl_command_queue`, of which this keeps a reference.
    ///
    /// # Safety
    /// The queue is alive.
    pub unsafe fn adopt(queue: *mut c_void) -> Result<Self> {
        let ask = |parameter| {
            // SAFETY: the caller vouches for the queue.
            ptr::with_exposed_provenance_mut(value_of(unsafe { api::queue_info(queue, parameter) }))
        };
        // SAFETY: the caller vouches for the queue, which keeps its context and its device alive.
        let (queue, device) = unsafe {
            api::retain_queue(queue).context("clRetainCommandQueue")?;
            (
                Handle::new(queue, api::release_queue),
                Device::adopt(ask(CL_QUEUE_CONTEXT), ask(CL_QUEUE_DEVICE))?,
            )
        };
        device.gpu.prepare()?;
        Ok(Self { queue, device })
    }

    /// Its `cl_command_queue`.
    pub fn raw(&self) -> *mut c_void {
        self.queue.raw()
    }

    /// Waits for everything in the queue.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the queue is alive.
        unsafe { api::finish(self.raw()) }.context("clFinish")
    }
}

// SAFETY: the marker waits for all earlier commands, and the barrier for the gate.
unsafe impl oxccl_backend::Stream for Stream {
    fn device(&self) -> Arc<dyn oxccl_backend::Device> {
        self.device.shared()
    }

    fn hold(&self) -> Result<Box<dyn Hold>> {
        let gate = HostEvent::new(&self.device)?;
        // SAFETY: the queue and the events are alive, and the new references are ours.
        let marker = unsafe {
            let marker = api::enqueue_marker(self.raw()).context("clEnqueueMarkerWithWaitList")?;
            let marker = Handle::new(marker, release_event);
            api::enqueue_barrier(self.raw(), &[marker.raw(), gate.raw()])
                .context("clEnqueueBarrierWithWaitList")?;
            api::flush(self.raw()).context("clFlush")?;
            marker
        };
        Ok(Box::new(QueueHold { marker, _gate: gate }))
    }
}

struct QueueHold {
    marker: Handle,
    _gate: HostEvent,
}

// SAFETY: the marker has completed only when all before it has, and the gate opens when this is dropped.
unsafe impl Hold for QueueHold {
    fn is_reached(&self) -> Result<bool> {
        // SAFETY: the marker is ours.
        unsafe { is_complete(self.marker.raw(), "the work before the call in its OpenCL queue") }
    }
}

/// A user event that completes when this is dropped.
pub struct HostEvent(Handle);

impl HostEvent {
    /// One in the context of `device`, whose kernels it loads first, since a queue is about to wait.
    pub fn new(device: &Device) -> Result<Self> {
        device.gpu.prepare()?;
        // SAFETY: the device keeps its context alive, and the new reference is ours.
        unsafe {
            let event = api::create_user_event(device.context()?).context("clCreateUserEvent")?;
            Ok(Self(Handle::new(event, release_event)))
        }
    }

    /// Its `cl_event`. Whoever keeps it must retain it.
    pub fn raw(&self) -> *mut c_void {
        self.0.raw()
    }
}

impl Drop for HostEvent {
    fn drop(&mut self) {
        // Never with an error, which would make the queue and its context useless.
        // SAFETY: the event is ours.
        _ = unsafe { api::complete_user_event(self.raw()) };
    }
}
