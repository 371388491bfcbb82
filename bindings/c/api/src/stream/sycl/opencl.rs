//! A SYCL queue on OpenCL, which waits while a thread of the library makes a call.

use std::sync::Arc;

use oxccl::Result;
use oxccl::backend::{Device, Hold, Stream};
use oxccl::opencl::{self, HostEvent};

use super::{AnyStream, Backend, Bridge, Native, Owned, Queue};

/// # Safety
/// The context and the device stay alive for ever.
pub unsafe fn adopt(native: Native) -> Result<Box<dyn Backend>> {
    // SAFETY: guaranteed by the caller.
    Ok(Box::new(unsafe { opencl::Device::adopt(native.context, native.device) }?))
}

impl Backend for opencl::Device {
    fn device(&self) -> Arc<dyn Device> {
        self.shared()
    }

    fn stream(&'static self, queue: Queue) -> Result<AnyStream> {
        Ok(Box::new(HeldQueue { queue, device: self }))
    }
}

struct HeldQueue {
    queue: Queue,
    device: &'static opencl::Device,
}

// SAFETY: the bridge marks the end of the queue, and makes later work wait for the event.
unsafe impl Stream for HeldQueue {
    fn device(&self) -> Arc<dyn Device> {
        self.device.shared()
    }

    fn hold(&self) -> Result<Box<dyn Hold>> {
        let (Queue { bridge, copy, .. }, event) = (&self.queue, HostEvent::new(self.device)?);
        // SAFETY: the event is of the queue's context, and SYCL takes a reference of its own.
        let hold =
            unsafe { Owned::new(bridge.release, |raw| (bridge.hold_queue)(copy.raw, event.raw(), raw))? };
        Ok(Box::new(QueueHold { _event: event, hold, bridge }))
    }
}

struct QueueHold {
    /// Dropping the event signals it. That must happen before `hold` is released, so this field comes first.
    _event: HostEvent,
    hold: Owned,
    bridge: &'static Bridge,
}

// SAFETY: the bridge asks the command that marks the end of the earlier work.
unsafe impl Hold for QueueHold {
    fn is_reached(&self) -> Result<bool> {
        let mut is_reached = false;
        // SAFETY: the bridge keeps the hold until it is released.
        unsafe { (self.bridge.is_reached)(self.hold.raw, &mut is_reached) }.checked().map(|()| is_reached)
    }
}
