//! A device's engines, and the ways to give them commands.
//!
//! Intel's driver has one ring for each engine and priority, which all the lists and queues of a process
//! share, and a wait stops the whole ring. So work that a held stream is waiting for must not go to the
//! engine of that stream, nor to one that the application's later commands may be waiting on.

use std::ptr;

use oxccl_backend::Result;

use crate::call::{Handle, Owned, lock};
use crate::context::{Context, Found};
use crate::supplies::List;
use crate::sys::*;

/// Where commands run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    pub ordinal: u32,
    pub index: u32,
    pub low_priority: bool,
}

/// The ring for one kind of work while no stream is held, and the ring while one is.
pub type Choice = [Ring; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The compute engine that applications use unless they ask for another.
    pub first: Ring,
    pub compute: Choice,
    pub upload: Choice,
    pub download: Choice,
}

impl Layout {
    /// `None` if the device has no compute engine.
    pub fn of(found: Found) -> Result<Option<Self>> {
        let stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES;
        let empty = ze_command_queue_group_properties_t { stype, ..Default::default() };
        // SAFETY: a listed device lasts as long as the process.
        let groups = unsafe { list!(zeDeviceGetCommandQueueGroupProperties(found.device), empty)? };
        let (mut computing, mut copying) = (Vec::new(), Vec::new());
        for (ordinal, group) in (0..).zip(groups) {
            let rings = (0..group.numQueues).map(|index| Ring { ordinal, index, low_priority: false });
            if group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE != 0 {
                computing.extend(rings);
            } else if group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY != 0 {
                copying.extend(rings);
            }
        }
        Ok(Self::choose(&computing, &copying))
    }

    /// Takes the last engines of each kind, and leaves the first to the application.
    fn choose(computing: &[Ring], copying: &[Ring]) -> Option<Self> {
        let compute = match *computing {
            [] => return None,
            [only] => [only, Ring { low_priority: true, ..only }],
            [_, .., last] => [last; 2],
        };
        let (upload, download) = match *copying {
            [] => (compute, compute),
            // Copy engines have no ring of low priority.
            [only] => ([only, compute[1]], [only, compute[1]]),
            [_, last] => ([last; 2], [last; 2]),
            [_, .., other, last] => ([other; 2], [last; 2]),
        };
        Some(Self { first: computing[0], compute, upload, download })
    }
}

/// Takes commands, from one thread at a time.
#[derive(Clone, Copy)]
pub enum Lane {
    Immediate(Handle<_ze_command_list_handle_t>),
    Queue { queue: Handle<_ze_command_queue_handle_t>, ordinal: u32 },
}

impl Lane {
    /// Starts the commands that `append` puts in a list. On a queue they need a list of their own, which
    /// goes back to the supplies once they have finished.
    ///
    /// # Safety
    /// The lane exists, is of this context, and is not being used by another thread.
    pub unsafe fn run(
        self,
        context: &Context,
        append: &mut dyn FnMut(ze_command_list_handle_t) -> Result<()>,
    ) -> Result<Option<List>> {
        match self {
            Self::Immediate(list) => append(list.raw()).map(|()| None),
            Self::Queue { queue, ordinal } => {
                let list = lock(&context.supplies).take_list(ordinal)?;
                append(list.raw())?;
                // SAFETY: the list is open, of the queue's ordinal, and this thread's alone.
                unsafe {
                    call!(zeCommandListClose(list.raw()))?;
                    call!(zeCommandQueueExecuteCommandLists(
                        queue.raw(),
                        1,
                        &mut list.raw(),
                        ptr::null_mut()
                    ))?;
                }
                Ok(Some(list))
            }
        }
    }
}

/// A lane of the library's own. All its commands must have signalled their events before it is dropped.
pub enum OwnLane {
    Immediate(Owned<_ze_command_list_handle_t>),
    Queue { queue: Owned<_ze_command_queue_handle_t>, ordinal: u32 },
}

impl OwnLane {
    /// An immediate list if that will do, and else a queue.
    pub fn open(context: &Context, ring: Ring) -> Result<Self> {
        // Before 2024, Intel's driver ignored the priority of an immediate list.
        if !ring.low_priority {
            let (raw, device, description) = (context.raw(), context.device(), describe(ring));
            // SAFETY: the device has that engine.
            let list = unsafe {
                create!(zeCommandListCreateImmediate(raw, device, &description), zeCommandListDestroy)
            };
            if let Ok(list) = list {
                return Ok(Self::Immediate(list));
            }
        }
        Self::open_queue(context, ring)
    }

    pub fn open_queue(context: &Context, ring: Ring) -> Result<Self> {
        let (raw, device, description) = (context.raw(), context.device(), describe(ring));
        // SAFETY: the device has that engine.
        let queue =
            unsafe { create!(zeCommandQueueCreate(raw, device, &description), zeCommandQueueDestroy)? };
        Ok(Self::Queue { queue, ordinal: ring.ordinal })
    }

    pub fn lane(&self) -> Lane {
        match *self {
            Self::Immediate(ref list) => Lane::Immediate(Handle::new(list.raw())),
            Self::Queue { ref queue, ordinal } => Lane::Queue { queue: Handle::new(queue.raw()), ordinal },
        }
    }
}

impl Drop for OwnLane {
    fn drop(&mut self) {
        if let Self::Queue { queue, .. } = self {
            // SAFETY: the queue exists. Only its own epilogue can still be running.
            unsafe { status!(zeCommandQueueSynchronize(queue.raw(), u64::MAX)) };
        }
    }
}

fn describe(Ring { ordinal, index, low_priority }: Ring) -> ze_command_queue_desc_t {
    ze_command_queue_desc_t {
        stype: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
        ordinal,
        index,
        mode: ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
        priority: if low_priority {
            ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW
        } else {
            ZE_COMMAND_QUEUE_PRIORITY_NORMAL
        },
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(ordinal: u32, engines: u32) -> Vec<Ring> {
        (0..engines).map(|index| Ring { ordinal, index, low_priority: false }).collect()
    }

    #[test]
    fn while_a_stream_is_held_the_first_engines_are_left_alone() {
        for computing in (1..=4).map(|engines| group(0, engines)) {
            for copying in (0..=4).map(|engines| group(1, engines)) {
                let layout = Layout::choose(&computing, &copying).unwrap();
                for [_, held] in [layout.compute, layout.upload, layout.download] {
                    assert!(held != computing[0] && Some(&held) != copying.first(), "{layout:?}");
                }
                assert_eq!(layout.upload[0].ordinal == 1, !copying.is_empty(), "{layout:?}");
                assert_eq!(layout.upload != layout.download, copying.len() > 2, "{layout:?}");
            }
        }
        assert_eq!(Layout::choose(&[], &group(0, 1)), None);
    }
}
