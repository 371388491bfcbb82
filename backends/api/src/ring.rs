//! The sizes of a ring buffer of messages in shared memory. Algorithms plan for them, and the host's
//! transport provides them.
//!
//! Message `m` has its header in cell `m % CELLS`. A small payload follows the header; a large one
//! lies in slot `m % SLOTS`. Cells are many, so that a rank that only sends can run ahead. Slots are
//! few, so that they stay in the cache.

/// The most ranks that share memory.
pub const MAX_RANKS_PER_HOST: usize = 256;

/// The cells of a ring.
pub const CELLS: u64 = 16;
/// The slots of a ring.
pub const SLOTS: u64 = 4;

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
    /// In one of an outbox's bulk slots. They are larger, for ranks whose helper threads have more cache
    /// between them.
    Bulk,
}

impl Tier {
    /// How many messages later the same cell or slot is written again.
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
    pub const LINE: usize = 32;

    /// The payload of a collective's cell.
    pub const CELL: usize = 4096;
    /// The smallest slot: a cache line for each of the most ranks on a host.
    pub const MIN_SLOT: usize = 64 * MAX_RANKS_PER_HOST;
    /// The largest slot that keeps a rank's share of a host's shared memory under 16 MiB.
    pub const MAX_SLOT: usize = 2 << 20;

    /// The length of a bulk slot, in slots.
    pub const SLOTS_IN_BULK: usize = 4;

    /// That of a ring for collectives, with slots of about `slot` bytes.
    pub const fn of_outbox(slot: usize) -> Self {
        Self { cell: Self::CELL, slot: slot / 64 * 64 }
    }

    /// The largest payload of [`Tier::Bulk`], or 0 if the slots are too large to have such a tier.
    #[inline(always)]
    pub const fn bulk(self) -> usize {
        let bytes = Self::SLOTS_IN_BULK * self.slot;
        if bytes <= Self::MAX_SLOT { bytes } else { 0 }
    }

    /// The smallest tier that holds `bytes`, which is at most a bulk slot.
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
}
