//! One writer's numbered messages, and where each lies.
//!
//! Message `m` has its header in cell `m % CELLS`. A small payload follows the header; a large one
//! lies in slot `m % SLOTS`. Cells are many, so that a rank that only sends can run ahead. Slots are
//! few, so that they stay in the cache. An outbox also has bulk slots, for teams of threads.

use std::marker::PhantomData;

use crate::{Counter, Header, Layout};

const LINE: usize = 64;
const CELLS: u64 = 16;
const SLOTS: u64 = 4;

/// Where a message's payload lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Tier {
    /// In the header's cache line, so that flag and data arrive together.
    #[default]
    Line,
    /// In the lines after the header.
    Cell,
    /// In one of the large slots.
    Slot,
    /// In one of an outbox's bulk slots, which a team of threads has the cache for.
    Bulk,
}

impl Tier {
    /// How many messages later the same place is written again.
    #[inline(always)]
    pub const fn depth(self) -> u64 {
        match self {
            Self::Line | Self::Cell => CELLS,
            Self::Slot | Self::Bulk => SLOTS,
        }
    }

    /// How many messages the readers must have released before `message` may be written.
    #[inline(always)]
    pub const fn credit_for(self, message: u64) -> u64 {
        (message + 1).saturating_sub(self.depth())
    }
}

/// The largest payloads of a ring, in bytes. Both are multiples of a cache line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Of [`Tier::Cell`].
    pub cell: usize,
    /// Of [`Tier::Slot`].
    pub slot: usize,
}

impl Capacity {
    /// The largest payload of [`Tier::Line`].
    pub const LINE: usize = LINE - size_of::<Header>();

    /// A bulk slot is as long as so many slots.
    pub const SLOTS_IN_BULK: usize = 4;

    /// The largest payload of [`Tier::Bulk`], or 0 if the slots are too large to have such a tier.
    #[inline(always)]
    pub const fn bulk(self) -> usize {
        bulk_slot(self.slot)
    }

    /// The nearest place that holds `bytes`, which is at most a bulk slot.
    #[inline(always)]
    pub const fn tier(self, bytes: usize) -> Tier {
        if bytes <= Self::LINE {
            Tier::Line
        } else if bytes <= self.cell {
            Tier::Cell
        } else if bytes <= self.slot {
            Tier::Slot
        } else {
            Tier::Bulk
        }
    }

    /// Processors fetch lines in aligned pairs, so cells do not share a pair.
    #[inline(always)]
    const fn cell_stride(self) -> usize {
        (LINE + self.cell).next_multiple_of(2 * LINE)
    }

    #[inline(always)]
    const fn slots_start(self) -> usize {
        size_of::<Control>() + CELLS as usize * self.cell_stride()
    }

    pub(crate) const fn ring_bytes(self) -> usize {
        (self.slots_start() + SLOTS as usize * self.slot).next_multiple_of(2 * LINE)
    }

    /// What an outbox has beyond [`ring_bytes`](Self::ring_bytes).
    pub(crate) const fn bulk_bytes(self) -> usize {
        SLOTS as usize * self.bulk()
    }
}

#[inline(always)]
const fn bulk_slot(slot: usize) -> usize {
    let bytes = Capacity::SLOTS_IN_BULK * slot;
    if bytes <= Layout::MAX_SLOT { bytes } else { 0 }
}

#[repr(C, align(128))]
struct Control {
    released: Counter,
    refused_send: Counter,
    refused_receive: Counter,
}

/// A view of one ring in a [`Segment`](crate::Segment).
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    start: *mut u8,
    cell_stride: u32,
    slot_bytes: u32,
    segment: PhantomData<&'a Control>,
}

impl<'a> Ring<'a> {
    /// # Safety
    /// `start` is aligned to 128 bytes, and has `capacity.ring_bytes()` of shared memory for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn new(start: *mut u8, capacity: Capacity) -> Self {
        Self {
            start,
            cell_stride: capacity.cell_stride() as u32,
            slot_bytes: capacity.slot as u32,
            segment: PhantomData,
        }
    }

    /// The header of `message`.
    #[inline(always)]
    pub fn header(self, message: u64) -> &'a Header {
        // SAFETY: the cell is aligned and in the ring, and a header is atomics, valid for any bytes.
        unsafe { &*self.cell(message).cast() }
    }

    /// The payload of `message`.
    #[inline(always)]
    pub fn payload(self, message: u64, tier: Tier) -> *mut u8 {
        self.start.wrapping_add(self.payload_offset(message, tier))
    }

    /// The first byte.
    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    /// How far that is from the payload of `message`, in this and every other ring of its kind.
    #[inline(always)]
    pub fn payload_offset(self, message: u64, tier: Tier) -> usize {
        match tier {
            Tier::Line => self.cell_offset(message % CELLS) + size_of::<Header>(),
            Tier::Cell => self.cell_offset(message % CELLS) + LINE,
            Tier::Slot => self.cell_offset(CELLS) + (message % SLOTS) as usize * self.slot_bytes as usize,
            Tier::Bulk => {
                let (place, slot) = ((message % SLOTS) as usize, self.slot_bytes as usize);
                self.cell_offset(CELLS) + SLOTS as usize * slot + place * bulk_slot(slot)
            }
        }
    }

    /// A page goes to the NUMA node of whoever touches it first. For a slot that is its writer, but a header
    /// is polled before it is written.
    pub(crate) fn touch_cells(self) {
        for message in 0..CELLS {
            std::hint::black_box(self.header(message).holds(message));
        }
    }

    /// Starts to fetch, for writing, the header of `message` and `bytes` of a [`Tier::Cell`] payload.
    #[inline(always)]
    pub fn prepare_to_write(self, message: u64, bytes: usize) {
        for line in 0..1 + bytes.div_ceil(LINE) {
            prefetch_for_writing(self.cell(message).wrapping_add(line * LINE));
        }
    }

    /// How many messages have been read: by the owner of an outbox from all outboxes, or by the
    /// receiver of a lane from that lane.
    #[inline(always)]
    pub fn released(self) -> &'a Counter {
        &self.control().released
    }

    /// The number of the last send on this lane whose arguments were refused.
    pub fn refused_send(self) -> &'a Counter {
        &self.control().refused_send
    }

    /// The number of the last receive on this lane whose arguments were refused.
    pub fn refused_receive(self) -> &'a Counter {
        &self.control().refused_receive
    }

    #[inline(always)]
    fn control(self) -> &'a Control {
        // SAFETY: the ring starts with it, and it is atomics, valid for any bytes.
        unsafe { &*self.start.cast() }
    }

    #[inline(always)]
    fn cell(self, message: u64) -> *mut u8 {
        self.start.wrapping_add(self.cell_offset(message % CELLS))
    }

    #[inline(always)]
    fn cell_offset(self, index: u64) -> usize {
        size_of::<Control>() + index as usize * self.cell_stride as usize
    }
}

/// Starts to fetch the cache line of any address.
#[inline(always)]
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "a prefetch follows no pointer")]
pub fn prefetch_for_writing(address: *const u8) {
    // SAFETY: a prefetch has no effect but on the caches, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}
