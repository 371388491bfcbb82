//! Where two ranks send each other as much, they swap places on every lap of their slots.
//!
//! A cache line that a rank has read is then in its cache, and so is the cheapest for it to write next. Its
//! writer would have to fetch it back first, which takes as long again as the reading.

use oxccl_shm::Tier;

/// How a plan's messages divide into parts that have one reader each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Swap {
    /// They do not.
    #[default]
    Never,
    /// There are two ranks.
    Whole,
    /// Part `r`, of so many bytes, is for rank `r`. Anybody may read the writer's own.
    Parts(usize),
}

impl Swap {
    /// Cells are fetched ahead of time instead.
    pub fn in_tier(self, tier: Tier) -> Self {
        if tier == Tier::Slot { self } else { Self::Never }
    }

    /// In whose slot, and where, `offset` of the message of `writer` lies, given the channel's number for it.
    #[inline(always)]
    pub fn locate(self, writer: usize, offset: usize, number: u64) -> (usize, usize) {
        match self {
            _ if (number / Tier::Slot.depth()).is_multiple_of(2) => (writer, offset),
            Self::Never => (writer, offset),
            Self::Whole => (writer ^ 1, offset),
            Self::Parts(bytes) => (offset / bytes, writer * bytes + offset % bytes),
        }
    }
}
