//! Events and command lists, which are dear to make, and so are used again.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use oxccl_backend::Result;

use crate::call::{Handle, Owned};
use crate::lane::OwnLane;
use crate::sys::*;

const EVENTS_IN_A_POOL: u32 = 256;

/// Ample for a stream with nothing in it but open gates.
const PATIENCE_NS: u64 = 1_000_000_000;

/// It lasts as long as its [`Supplies`]. Signalling it flushes the caches as far as the host, and waiting
/// for it invalidates them.
pub type Event = Handle<_ze_event_handle_t>;

/// A command list for the queues of one group.
pub struct List {
    handle: Owned<_ze_command_list_handle_t>,
    ordinal: u32,
}

impl List {
    pub fn raw(&self) -> ze_command_list_handle_t {
        self.handle.raw()
    }
}

/// What a stream goes on using after it has been released, until it signals `passed`.
pub struct Leftovers {
    pub passed: Event,
    pub others: [Event; 2],
    pub list: Option<List>,
    pub own_lane: Option<Arc<OwnLane>>,
}

pub struct Supplies {
    context: Handle<_ze_context_handle_t>,
    device: Handle<_ze_device_handle_t>,
    // In the order in which they must be destroyed.
    leftovers: Vec<Leftovers>,
    spare_lists: VecDeque<List>,
    spare_events: Vec<Event>,
    events: Vec<Owned<_ze_event_handle_t>>,
    pools: Vec<Owned<_ze_event_pool_handle_t>>,
}

impl Supplies {
    pub fn new(context: ze_context_handle_t, device: ze_device_handle_t) -> Self {
        Self {
            context: Handle::new(context),
            device: Handle::new(device),
            leftovers: Vec::new(),
            spare_lists: VecDeque::new(),
            spare_events: Vec::new(),
            events: Vec::new(),
            pools: Vec::new(),
        }
    }

    /// An event that has not been signalled.
    pub fn take_event(&mut self) -> Result<Event> {
        if let Some(event) = self.spare_events.pop() {
            return Ok(event);
        }
        let made = self.events.len() as u32;
        let (pool, index) = ((made / EVENTS_IN_A_POOL) as usize, made % EVENTS_IN_A_POOL);
        if pool == self.pools.len() {
            self.add_pool()?;
        }
        let (stype, scope) =
            (ZE_STRUCTURE_TYPE_EVENT_DESC, ZE_EVENT_SCOPE_FLAG_HOST | ZE_EVENT_SCOPE_FLAG_DEVICE);
        let description = ze_event_desc_t { stype, index, signal: scope, wait: scope, ..Default::default() };
        // SAFETY: that place in the pool is free, and this thread alone has the pool.
        let event = unsafe { create!(zeEventCreate(self.pools[pool].raw(), &description), zeEventDestroy)? };
        Ok(Handle::new(self.events.push_mut(event).raw()))
    }

    fn add_pool(&mut self) -> Result<()> {
        let description = ze_event_pool_desc_t {
            stype: ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
            flags: ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
            count: EVENTS_IN_A_POOL,
            ..Default::default()
        };
        let (context, mut device) = (self.context.raw(), self.device.raw());
        // SAFETY: the context can use the device.
        let pool =
            unsafe { create!(zeEventPoolCreate(context, &description, 1, &mut device), zeEventPoolDestroy)? };
        self.pools.push(pool);
        Ok(())
    }

    /// No command may still signal it or wait for it: a wait that saw it reset would never end.
    pub fn return_event(&mut self, event: Event) {
        // SAFETY: the event exists.
        if unsafe { status!(zeEventHostReset(event.raw())) } == ZE_RESULT_SUCCESS {
            self.spare_events.push(event);
        }
    }

    /// An open, empty list.
    pub fn take_list(&mut self, ordinal: u32) -> Result<List> {
        // The oldest, and reset only now: a list ends a moment after it has signalled its last event.
        let spare = self.spare_lists.iter().position(|list| list.ordinal == ordinal);
        if let Some(list) = spare.and_then(|index| self.spare_lists.remove(index)) {
            // SAFETY: its commands have finished.
            return unsafe { call!(zeCommandListReset(list.raw())) }.map(|()| list);
        }
        let description = ze_command_list_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC,
            commandQueueGroupOrdinal: ordinal,
            ..Default::default()
        };
        let (context, device) = (self.context.raw(), self.device.raw());
        // SAFETY: the context can use the device.
        let handle =
            unsafe { create!(zeCommandListCreate(context, device, &description), zeCommandListDestroy)? };
        Ok(List { handle, ordinal })
    }

    /// Its commands must have finished.
    pub fn return_list(&mut self, list: Option<List>) {
        self.spare_lists.extend(list);
    }

    pub fn return_later(&mut self, leftovers: Leftovers) {
        self.leftovers.push(leftovers);
    }

    /// Takes back the leftovers that their streams have passed.
    pub fn collect(&mut self) {
        for index in (0..self.leftovers.len()).rev() {
            // SAFETY: the event exists.
            if unsafe { status!(zeEventQueryStatus(self.leftovers[index].passed.raw())) } == ZE_RESULT_SUCCESS
            {
                let Leftovers { passed, others: [reached, gate], list, .. } =
                    self.leftovers.swap_remove(index);
                self.return_list(list);
                for event in [passed, reached, gate] {
                    self.return_event(event);
                }
            }
        }
    }
}

impl Drop for Supplies {
    fn drop(&mut self) {
        // The application cannot wait for the library's own streams before it destroys their context.
        for leftovers in self.leftovers.iter().filter(|leftovers| leftovers.own_lane.is_some()) {
            // SAFETY: the event exists.
            if unsafe { status!(zeEventHostSynchronize(leftovers.passed.raw(), PATIENCE_NS)) }
                != ZE_RESULT_SUCCESS
            {
                break;
            }
        }
        self.collect();
        if !self.leftovers.is_empty() {
            // A stream still needs them, and may be busy for any time yet.
            mem::forget((
                mem::take(&mut self.leftovers),
                mem::take(&mut self.events),
                mem::take(&mut self.pools),
            ));
        }
    }
}
