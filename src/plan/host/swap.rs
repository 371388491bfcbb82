//! Where two ranks send each other as much, they swap places each time that they come back to a slot.
//!
//! A cache line that a rank has read is then in its cache, and so is the cheapest for it to write next. Its
//! writer would have to fetch it back first, which takes as long again as the reading.

use oxccl_backend::ring::{CELLS, SLOTS, Tier};

use crate::plan::Exchange;

/// How an exchange's messages divide into parts that have one reader each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Swap {
    /// They do not.
    #[default]
    Never,
    /// There are two ranks.
    Whole,
    /// Part `r`, of so many bytes, is for rank `r`. Anybody may read the writer's own.
    Parts(usize),
    /// Among so many ranks, each message takes over the slot of the last message of the rank before.
    Chain(usize),
}

/// Where part of a message lies.
#[derive(Clone, Copy)]
pub(crate) struct Location {
    /// Whose ring it is in.
    pub holder: usize,
    pub tier: Tier,
    /// The number of a message that has this cell or slot.
    pub number: u64,
    pub offset: usize,
}

impl Swap {
    /// Cells are fetched ahead of time instead.
    pub fn in_tier(self, tier: Tier) -> Self {
        if tier == Tier::Slot { self } else { Self::Never }
    }

    /// Whether the ranks' slots together can hold all the pieces that a chain has under way.
    pub fn fits_chain(ranks: usize) -> bool {
        chain_slots(ranks) <= SLOTS as usize * ranks
    }
}

/// A piece is used for a round by each rank, and a claim shows that it was released at most [`CELLS`] rounds later.
fn chain_slots(ranks: usize) -> usize {
    ranks + CELLS as usize
}

impl Exchange {
    /// Finds `offset` of a message of `writer`, if the ring's number for message 0 is `base`.
    #[inline(always)]
    pub fn locate(&self, turns: Turns, base: u64, writer: usize, message: usize, offset: usize) -> Location {
        let own = Location { holder: writer, tier: self.tier, number: base + message as u64, offset };
        match self.swap {
            Swap::Never => own,
            Swap::Chain(ranks) => {
                let slot = (message - writer) % chain_slots(ranks);
                Location { holder: slot % ranks, tier: Tier::Slot, number: (slot / ranks) as u64, offset }
            }
            _ if !turns.is_swapped(base, message) => own,
            Swap::Whole => Location { holder: writer ^ 1, ..own },
            Swap::Parts(bytes) => {
                Location { holder: offset / bytes, offset: writer * bytes + offset % bytes, ..own }
            }
        }
    }
}

/// A bit for each slot, set if its places are swapped. All ranks keep the same.
#[derive(Clone, Copy, Default)]
pub(crate) struct Turns(u8);

impl Turns {
    /// For `message` of an exchange whose first has the ring's number `base`.
    #[inline(always)]
    pub fn is_swapped(self, base: u64, message: usize) -> bool {
        let (slot, earlier_uses) = ((base + message as u64) % SLOTS, message as u64 / SLOTS);
        ((u64::from(self.0) >> slot) ^ earlier_uses) & 1 == 1
    }

    /// Takes note of an exchange's first `messages`, whose parts have changed hands. No other message counts, or a
    /// rank would come back to the lines that it has written, and not to those that it has read.
    #[inline(always)]
    pub fn pass(&mut self, base: u64, messages: usize) {
        (0..messages as u64 % (2 * SLOTS)).for_each(|message| self.0 ^= 1 << ((base + message) % SLOTS));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks would agree on any rule, so only this shows that it is the one that saves time.
    #[test]
    fn each_use_of_a_slot_is_the_other_way_round() {
        let (mut turns, mut base, mut last) = (Turns::default(), 0, [true; SLOTS as usize]);
        for (used, rounds) in [(1, 1), (2, 3), (0, 5), (4, 5), (11, 12), (8, 8), (3, 4), (21, 21)] {
            for message in 0..used {
                let slot = &mut last[((base + message as u64) % SLOTS) as usize];
                *slot = !*slot;
                assert_eq!(turns.is_swapped(base, message), *slot, "message {message} after {base}");
            }
            turns.pass(base, used);
            base += rounds;
        }
    }
}
