//! A device's engines, and the lists and queues that feed them.
//!
//! Intel's driver has one ring for each engine, which all the lists and queues of a process share. A kernel
//! that waits stops the whole ring.

use std::ptr;

use oxccl_backend::Result;

use crate::call::{Handle, Owned};
use crate::context::{Context, Found};
use crate::sys::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Engine {
    pub ordinal: u32,
    pub index: u32,
}

pub struct Engines {
    /// At least one. Applications use the first, unless they ask for another.
    pub compute: Vec<Engine>,
    /// For the library's copies: the last copy engine, or failing that the last compute engine.
    pub copy: Engine,
}

impl Engines {
    /// `None` if the device has no compute engine.
    pub fn of(found: Found) -> Result<Option<Self>> {
        let stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES;
        let empty = ze_command_queue_group_properties_t { stype, ..Default::default() };
        // SAFETY: a listed device lasts as long as the process.
        let groups = unsafe { list!(zeDeviceGetCommandQueueGroupProperties(found.device), empty)? };
        let (mut compute, mut copy) = (Vec::new(), None);
        for (ordinal, group) in (0..).zip(groups) {
            let mut engines = (0..group.numQueues).map(|index| Engine { ordinal, index });
            if group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE != 0 {
                compute.extend(engines);
            } else if group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY != 0 {
                copy = engines.next_back().or(copy);
            }
        }
        Ok(compute.last().copied().map(|last| Self { compute, copy: copy.unwrap_or(last) }))
    }
}

/// What takes commands: an immediate list, from one thread at a time, or a command queue.
#[derive(Clone, Copy)]
pub enum Sink {
    Immediate(Handle<_ze_command_list_handle_t>),
    Queue { queue: Handle<_ze_command_queue_handle_t>, ordinal: u32 },
}

/// An asynchronous list or queue of the library's own. Its commands must have finished when it is dropped.
pub enum OwnSink {
    Immediate(Owned<_ze_command_list_handle_t>),
    Queue { queue: Owned<_ze_command_queue_handle_t>, ordinal: u32 },
}

impl OwnSink {
    pub fn open(context: &Context, engine: Engine, priority: ze_command_queue_priority_t) -> Result<Self> {
        let Engine { ordinal, index } = engine;
        let (stype, mode) = (ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC, ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
        let description =
            &ze_command_queue_desc_t { stype, ordinal, index, mode, priority, ..Default::default() };
        let (raw, device) = (context.raw(), context.device());
        // SAFETY: the device has that engine.
        unsafe {
            if context.is_recent {
                create!(zeCommandListCreateImmediate(raw, device, description), zeCommandListDestroy)
                    .map(Self::Immediate)
            } else {
                create!(zeCommandQueueCreate(raw, device, description), zeCommandQueueDestroy)
                    .map(|queue| Self::Queue { queue, ordinal })
            }
        }
    }

    pub fn sink(&self) -> Sink {
        match *self {
            Self::Immediate(ref list) => Sink::Immediate(Handle::new(list.raw())),
            Self::Queue { ref queue, ordinal } => Sink::Queue { queue: Handle::new(queue.raw()), ordinal },
        }
    }
}

impl Drop for OwnSink {
    fn drop(&mut self) {
        if let Self::Queue { queue, .. } = self {
            // SAFETY: the queue exists. Only the driver's own epilogue can still be running.
            unsafe { status!(zeCommandQueueSynchronize(queue.raw(), u64::MAX)) };
        }
    }
}

/// Makes later commands wait for all earlier ones, and then signals `event` unless that is null.
///
/// # Safety
/// The list is open, and no other thread is using it.
pub unsafe fn append_barrier(list: ze_command_list_handle_t, event: ze_event_handle_t) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { call!(zeCommandListAppendBarrier(list, event, 0, ptr::null_mut())) }
}
