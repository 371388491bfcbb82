//! Commands whose end can be waited for, and the events and lists that they use again and again.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use oxccl_backend::Result;

use crate::call::{Owned, lock};
use crate::context::Context;
use crate::engines::{Sink, append_barrier};
use crate::sys::*;

/// Puts commands in an open list.
pub type Append<'a> = &'a mut dyn FnMut(ze_command_list_handle_t) -> Result<()>;

/// Commands and then a barrier that signals an event. A fence would do for a command queue, but it must be
/// destroyed before the application's queue, which may go first.
pub struct Batch {
    // Before its pool, which must outlive it.
    done: Owned<_ze_event_handle_t>,
    _pool: Owned<_ze_event_pool_handle_t>,
    /// For the command queues of one ordinal.
    list: Option<(u32, Owned<_ze_command_list_handle_t>)>,
    /// Its event must not be reset while this one waits for it.
    awaited: Option<Arc<Batch>>,
}

impl Batch {
    fn new(context: &Context) -> Result<Self> {
        let (stype, flags) = (ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, ZE_EVENT_POOL_FLAG_HOST_VISIBLE);
        let of_one = ze_event_pool_desc_t { stype, flags, count: 1, ..Default::default() };
        let (stype, signal) = (ZE_STRUCTURE_TYPE_EVENT_DESC, ZE_EVENT_SCOPE_FLAG_HOST);
        let for_host = ze_event_desc_t { stype, signal, ..Default::default() };
        // SAFETY: the context can use the device, and this thread alone has the pool.
        unsafe {
            let pool = create!(
                zeEventPoolCreate(context.raw(), &of_one, 1, &mut context.device()),
                zeEventPoolDestroy
            )?;
            let done = create!(zeEventCreate(pool.raw(), &for_host), zeEventDestroy)?;
            Ok(Self { done, _pool: pool, list: None, awaited: None })
        }
    }

    /// An empty list for a queue of `ordinal`. The batch's commands have finished.
    fn list_for(&mut self, context: &Context, ordinal: u32) -> Result<ze_command_list_handle_t> {
        let stype = ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC;
        let description =
            ze_command_list_desc_t { stype, commandQueueGroupOrdinal: ordinal, ..Default::default() };
        // SAFETY: this thread alone has the list, and the device has finished with it.
        unsafe {
            if let Some((_, list)) = self.list.as_ref().filter(|(known, _)| *known == ordinal) {
                return call!(zeCommandListReset(list.raw())).map(|()| list.raw());
            }
            let list = create!(
                zeCommandListCreate(context.raw(), context.device(), &description),
                zeCommandListDestroy
            )?;
            Ok(self.list.insert((ordinal, list)).1.raw())
        }
    }

    /// It fails if the device is lost.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: any thread may wait, and the event is not reset while the caller shares the batch.
        unsafe { call!(zeEventHostSynchronize(self.done.raw(), u64::MAX)) }
    }

    fn ends_within(&self, nanoseconds: u64) -> bool {
        // SAFETY: as for `wait`.
        unsafe { status!(zeEventHostSynchronize(self.done.raw(), nanoseconds)) != ZE_RESULT_NOT_READY }
    }
}

/// A device's batches, about in the order of their ends.
#[derive(Default)]
pub struct Batches(Mutex<VecDeque<Arc<Batch>>>);

impl Batches {
    /// How many are looked at for one that has ended. Those of a queue that waits must not hide all the others.
    const SEARCHED: usize = 4;

    fn take(&self, context: &Context) -> Result<Arc<Batch>> {
        let mut all = lock(&self.0);
        for _ in 0..all.len().min(Self::SEARCHED) {
            if Arc::strong_count(&all[0]) == 1 && all[0].ends_within(0) {
                // SAFETY: the event has been signalled, and nothing waits for it.
                unsafe { call!(zeEventHostReset(all[0].done.raw()))? };
                return Ok(all.pop_front().expect("there is a first"));
            }
            all.rotate_left(1);
        }
        drop(all);
        Batch::new(context).map(Arc::new)
    }

    /// Starts the commands of `append`, after `awaited` has ended.
    ///
    /// # Safety
    /// The sink is of the context and its device, and no other thread is using it.
    pub unsafe fn submit(
        &self,
        context: &Context,
        sink: Sink,
        awaited: Option<Arc<Batch>>,
        append: Append<'_>,
    ) -> Result<Arc<Batch>> {
        let mut shared = self.take(context)?;
        let batch = Arc::get_mut(&mut shared).expect("a batch that is taken is not shared");
        batch.awaited = awaited;
        let mut list = match sink {
            Sink::Immediate(list) => list.raw(),
            Sink::Queue { ordinal, .. } => batch.list_for(context, ordinal)?,
        };
        // SAFETY: the list is open and this thread's alone, and the events are of its context.
        let mut start = || unsafe {
            if let Some(awaited) = &batch.awaited {
                call!(zeCommandListAppendBarrier(list, ptr::null_mut(), 1, &mut awaited.done.raw()))?;
            }
            append(list)?;
            append_barrier(list, batch.done.raw())?;
            let Sink::Queue { queue, .. } = sink else { return Ok(()) };
            call!(zeCommandListClose(list))?;
            call!(zeCommandQueueExecuteCommandLists(queue.raw(), 1, &mut list, ptr::null_mut()))
        };
        if let Err(error) = start() {
            if let Sink::Immediate(_) = sink {
                // Some of its commands may be running, and nothing will tell when they have ended.
                mem::forget(shared);
            }
            return Err(error);
        }
        lock(&self.0).push_back(Arc::clone(&shared));
        Ok(shared)
    }

    /// Waits a moment for all to end, and says whether they have.
    pub fn settle(&self) -> bool {
        lock(&self.0).iter().all(|batch| batch.ends_within(1_000_000_000))
    }
}
