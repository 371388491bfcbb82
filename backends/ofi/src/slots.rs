//! The state of pending transfers.

use std::cell::UnsafeCell;
use std::mem;

use oxccl_backend::transport::{Stream, Transfer};

use crate::memory::Region;
use crate::sys::fi_context2;

/// One for each stream and direction.
pub const POOLS: usize = 2 * Stream::COUNT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Send,
    Receive,
}

/// Room for one transfer. It always serves the same stream and direction.
#[derive(Default)]
pub struct Slot {
    pub transfer: Option<Transfer>,
    /// The registration of the caller's memory, for this transfer only.
    pub region: Option<Region>,
    /// Whether the provider was given `bounce` in place of the caller's memory.
    pub uses_bounce: bool,
    pub bounce_region: Option<Region>,
    /// Only its capacity is used. It is kept for later transfers.
    pub bounce: Vec<u8>,
}

/// A fixed number of slots for each stream and direction.
pub struct Slots {
    /// One for each slot. The provider writes them while transfers are pending.
    contexts: Box<[UnsafeCell<fi_context2>]>,
    slots: Box<[Slot]>,
    /// Stacks, so that a few warm slots do most of the work.
    free: [Vec<u32>; POOLS],
    depth: usize,
}

impl Slots {
    pub fn new(depth: usize) -> Self {
        Self {
            contexts: (0..POOLS * depth).map(|_| UnsafeCell::default()).collect(),
            slots: (0..POOLS * depth).map(|_| Slot::default()).collect(),
            free: std::array::from_fn(|pool| {
                (pool * depth..(pool + 1) * depth).map(|index| index as u32).collect()
            }),
            depth,
        }
    }

    pub fn take(&mut self, stream: Stream, direction: Direction) -> Option<usize> {
        self.free[2 * stream as usize + direction as usize].pop().map(|index| index as usize)
    }

    pub fn release(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        (slot.transfer, slot.region, slot.uses_bounce) = (None, None, false);
        self.free[index / self.depth].push(index as u32);
    }

    pub fn get(&mut self, index: usize) -> &mut Slot {
        &mut self.slots[index]
    }

    pub fn direction(&self, index: usize) -> Direction {
        [Direction::Send, Direction::Receive][index / self.depth % 2]
    }

    pub fn context(&self, index: usize) -> *mut fi_context2 {
        self.contexts[index].get()
    }

    /// The pending transfer whose context is at that address, with its slot's index.
    pub fn pending(&self, context: usize) -> Option<(usize, Transfer)> {
        let index = context.checked_sub(self.contexts.as_ptr().addr())? / size_of::<fi_context2>();
        Some((index, self.slots.get(index)?.transfer?))
    }

    pub fn has_pending_send(&self, peer: usize, stream: Stream) -> bool {
        let pool = 2 * stream as usize + Direction::Send as usize;
        let slots = &self.slots[pool * self.depth..][..self.depth];
        slots.iter().any(|slot| slot.transfer.is_some_and(|send| send.peer == peer))
    }

    pub fn deregister(&mut self) {
        for slot in &mut self.slots {
            (slot.region, slot.bounce_region) = (None, None);
        }
    }

    /// Leaks the copies of unfinished sends, for a peer that may still read them.
    pub fn leak_pending_sends(&mut self) {
        for index in 0..self.slots.len() {
            if self.direction(index) == Direction::Send && self.slots[index].uses_bounce {
                mem::forget(mem::take(&mut self.slots[index].bounce));
            }
        }
    }
}
