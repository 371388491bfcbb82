//! Holding an application's immediate list or command queue.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use oxccl_backend::{Hold, Neighbours, Result, error};

use crate::Device;
use crate::call::{Handle, lock};
use crate::gate::Gate;
use crate::lane::{Lane, OwnLane};
use crate::supplies::{Event, Leftovers, List};
use crate::sys::*;

/// An immediate command list or a command queue, in which calls take their place.
///
/// It must be asynchronous, and on any engine but the last of its kind, unless that is the only one.
pub struct Stream {
    own: Option<Arc<OwnLane>>,
    lane: Lane,
    device: Device,
    /// Two threads must not append to one list at once.
    not_sync: PhantomData<Cell<()>>,
}

impl Stream {
    /// A stream with a queue of its own.
    pub fn new(device: &Device) -> Result<Self> {
        // Not an immediate list, which Intel's older drivers run synchronously on some chips.
        let own = Arc::new(OwnLane::open_queue(&device.context, device.context.layout.first)?);
        Self::over(device, own.lane(), Some(own))
    }

    /// A stream over the application's immediate `ze_command_list_handle_t`, in order or not.
    ///
    /// # Safety
    /// The list is of the device's context and device, and outlives the result. No other thread uses it
    /// while a call is being enqueued.
    pub unsafe fn adopt_list(device: &Device, list: *mut c_void) -> Result<Self> {
        let list: ze_command_list_handle_t = list.cast();
        if list.is_null() {
            return Err(error!(InvalidArgument, "the Level Zero command list is null"));
        }
        // SAFETY: the caller's promise.
        refuse_synchronous(unsafe { get!(zeCommandListImmediateGetMode(list)) })?;
        Self::over(device, Lane::Immediate(Handle::new(list)), None)
    }

    /// A stream over the application's `ze_command_queue_handle_t`, which was made with `ordinal`.
    ///
    /// # Safety
    /// The queue is of the device's context and device, and outlives the result.
    pub unsafe fn adopt_queue(device: &Device, queue: *mut c_void, ordinal: u32) -> Result<Self> {
        let queue: ze_command_queue_handle_t = queue.cast();
        if queue.is_null() {
            return Err(error!(InvalidArgument, "the Level Zero command queue is null"));
        }
        // SAFETY: the caller's promise.
        let (mode, actual) =
            unsafe { (get!(zeCommandQueueGetMode(queue)), get!(zeCommandQueueGetOrdinal(queue))) };
        refuse_synchronous(mode)?;
        if let Ok(actual) = actual
            && actual != ordinal
        {
            return Err(error!(InvalidArgument, "the command queue has the ordinal {actual}, not {ordinal}"));
        }
        Self::over(device, Lane::Queue { queue: Handle::new(queue), ordinal }, None)
    }

    fn over(device: &Device, lane: Lane, own: Option<Arc<OwnLane>>) -> Result<Self> {
        device.gpu.prepare()?;
        Ok(Self { own, lane, device: device.clone(), not_sync: PhantomData })
    }
}

/// Only newer drivers tell the mode.
fn refuse_synchronous(mode: Result<ze_command_queue_mode_t>) -> Result<()> {
    if mode == Ok(ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS) {
        return Err(error!(
            InvalidArgument,
            "a synchronous list or queue cannot wait for a call: make it with ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS"
        ));
    }
    Ok(())
}

// SAFETY: the first barrier waits for all earlier commands, and the second for the gate.
unsafe impl oxccl_backend::Stream for Stream {
    fn device(&self) -> Arc<dyn oxccl_backend::Device> {
        self.device.shared()
    }

    fn hold(&self) -> Result<Box<dyn Hold>> {
        self.hold_among(Neighbours::Processes)
    }

    fn hold_among(&self, neighbours: Neighbours) -> Result<Box<dyn Hold>> {
        let context = &self.device.context;
        let mut supplies = lock(&context.supplies);
        supplies.collect();
        let (reached, passed) = (supplies.take_event()?, supplies.take_event()?);
        drop(supplies);
        let gate = Gate::close(context)?;
        // The queues of a process that have the same engine share a ring.
        let stops_stream = neighbours != Neighbours::Threads;
        if !stops_stream {
            gate.open();
        }

        // A barrier that has events to wait for does not wait for earlier commands, so it takes two. If one
        // fails, the events may be in use, and are not used again.
        // SAFETY: the lane's maker has vouched for it, and the events are of its context.
        let list = unsafe {
            self.lane.run(context, &mut |list| {
                call!(zeCommandListAppendBarrier(list, reached.raw(), 0, ptr::null_mut()))?;
                call!(zeCommandListAppendBarrier(list, passed.raw(), 1, &mut gate.event.raw()))
            })?
        };
        Ok(Box::new(Barriers { reached, passed, list, own: self.own.clone(), gate, stops_stream }))
    }
}

struct Barriers {
    reached: Event,
    /// A fence would do, but it must be destroyed before the application's queue, which may go first.
    passed: Event,
    list: Option<List>,
    own: Option<Arc<OwnLane>>,
    gate: Gate,
    stops_stream: bool,
}

// SAFETY: the first barrier signals `reached`, and the gate is closed if `stops_stream`.
unsafe impl Hold for Barriers {
    fn is_reached(&self) -> Result<bool> {
        self.gate.context.has_fired(self.reached)
    }

    fn stops_stream(&self) -> bool {
        self.stops_stream
    }
}

impl Drop for Barriers {
    fn drop(&mut self) {
        self.gate.open();
        lock(&self.gate.context.supplies).return_later(Leftovers {
            passed: self.passed,
            others: [self.reached, self.gate.event],
            list: self.list.take(),
            own_lane: self.own.take(),
        });
    }
}
