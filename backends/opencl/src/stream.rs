//! An application's command queue, and how a call is ordered in it.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use opencl3::command_queue::{
    CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE, enqueue_barrier_with_wait_list, enqueue_marker_with_wait_list, finish,
    flush, get_command_queue_data, release_command_queue, retain_command_queue,
};
use opencl3::event::{CL_COMPLETE, create_user_event, release_event, set_user_event_status};
use oxccl_backend::{Hold, Result};

use crate::Device;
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
        let ask =
            |parameter| ptr::with_exposed_provenance_mut(value_of(get_command_queue_data(queue, parameter)));
        // SAFETY: the caller vouches for the queue, which keeps its context and its device alive.
        let (queue, device) = unsafe {
            retain_command_queue(queue).context("clRetainCommandQueue")?;
            (
                Handle::new(queue, release_command_queue),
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
        finish(self.raw()).context("clFinish")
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
            // With no list, a marker waits for everything before it, even in an out-of-order queue.
            let marker = enqueue_marker_with_wait_list(self.raw(), 0, ptr::null());
            let marker = Handle::new(marker.context("clEnqueueMarkerWithWaitList")?, release_event);
            let barrier = enqueue_barrier_with_wait_list(self.raw(), 2, [marker.raw(), gate.raw()].as_ptr());
            drop(Handle::new(barrier.context("clEnqueueBarrierWithWaitList")?, release_event));
            marker
        };
        flush(self.raw()).context("clFlush")?;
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
        is_complete(self.marker.raw(), "the work before the call in its OpenCL queue")
    }
}

/// A user event that completes when this is dropped.
pub struct HostEvent(Handle);

impl HostEvent {
    /// One in the context of `device`, whose kernels it loads first, since a queue is about to wait.
    pub fn new(device: &Device) -> Result<Self> {
        device.gpu.prepare()?;
        let event = create_user_event(device.context()?).context("clCreateUserEvent")?;
        // SAFETY: the new reference is ours.
        Ok(Self(unsafe { Handle::new(event, release_event) }))
    }

    /// Its `cl_event`. Whoever keeps it must retain it.
    pub fn raw(&self) -> *mut c_void {
        self.0.raw()
    }
}

impl Drop for HostEvent {
    fn drop(&mut self) {
        // Never with an error, which would make the queue and its context useless.
        _ = set_user_event_status(self.raw(), CL_COMPLETE);
    }
}
