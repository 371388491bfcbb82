//! A ring buffer of one writer's numbered messages.

use std::marker::PhantomData;
use std::ops::Range;

use oxccl_backend::ring::{CELLS, Capacity, SLOTS, Tier};

use crate::{Counter, Header};

const LINE: usize = 64;

const _: () = assert!(Capacity::LINE == LINE - size_of::<Header>());

/// Processors fetch lines in aligned pairs, so cells do not share a pair.
#[inline(always)]
const fn cell_stride(capacity: Capacity) -> usize {
    (LINE + capacity.cell).next_multiple_of(2 * LINE)
}

/// The size of a ring with no bulk slots.
pub(crate) const fn ring_bytes(capacity: Capacity) -> usize {
    let cells = CELLS as usize * cell_stride(capacity);
    (size_of::<Control>() + cells + SLOTS as usize * capacity.slot).next_multiple_of(2 * LINE)
}

/// An outbox is a ring with bulk slots.
pub(crate) const fn outbox_bytes(capacity: Capacity) -> usize {
    ring_bytes(capacity) + SLOTS as usize * capacity.bulk()
}

#[repr(C, align(128))]
struct Control {
    released: Counter,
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
    /// `start` is aligned to 128 bytes, and has `ring_bytes(capacity)` of shared memory for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn new(start: *mut u8, capacity: Capacity) -> Self {
        Self {
            start,
            cell_stride: cell_stride(capacity) as u32,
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

    /// The offset of the payload of `message` from the ring's start. It is the same in all rings of one
    /// capacity.
    #[inline(always)]
    pub fn payload_offset(self, message: u64, tier: Tier) -> usize {
        match tier {
            Tier::Line => self.cell_offset(message % CELLS) + size_of::<Header>(),
            Tier::Cell => self.cell_offset(message % CELLS) + LINE,
            Tier::Slot => self.cell_offset(CELLS) + (message % SLOTS) as usize * self.slot_bytes as usize,
            Tier::Bulk => {
                let (index, slot) = ((message % SLOTS) as usize, self.slot_bytes as usize);
                self.cell_offset(CELLS) + SLOTS as usize * slot + index * Capacity { cell: 0, slot }.bulk()
            }
        }
    }

    /// Faults in the cells. A page is placed on the NUMA node that touches it first, which should be its
    /// writer's, but readers poll a header before it is written.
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

    /// How many messages have been read. In an outbox, this counts what its owner has read from all outboxes.
    /// In a pair's ring, it counts what the receiver has read from that ring.
    #[inline(always)]
    pub fn released(self) -> &'a Counter {
        &self.control().released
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

/// The outboxes of a host's ranks. They lie at equal distances, so a loop over them needs no table.
#[derive(Clone, Copy)]
pub struct Outboxes<'a> {
    first: Ring<'a>,
    stride: usize,
    ranks: usize,
}

impl<'a> Outboxes<'a> {
    /// # Safety
    /// There are so many rings like `first`, each `stride` bytes after the one before.
    pub(crate) unsafe fn new(first: Ring<'a>, stride: usize, ranks: usize) -> Self {
        Self { first, stride, ranks }
    }

    /// That of `rank`.
    #[inline(always)]
    pub fn of(self, rank: usize) -> Ring<'a> {
        assert!(rank < self.ranks);
        self.at(rank)
    }

    /// Those of `ranks`, each with its rank.
    #[inline(always)]
    pub fn each(self, ranks: Range<usize>) -> impl Iterator<Item = (usize, Ring<'a>)> {
        assert!(ranks.end <= self.ranks);
        ranks.map(move |rank| (rank, self.at(rank)))
    }

    #[inline(always)]
    fn at(self, rank: usize) -> Ring<'a> {
        Ring { start: self.first.start.wrapping_add(rank * self.stride), ..self.first }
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

/// Starts to fetch the cache line of any address, to read it.
#[inline(always)]
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "a prefetch follows no pointer")]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch has no effect but on the caches, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}
