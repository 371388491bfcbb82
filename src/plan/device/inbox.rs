//! Where things lie in a rank's inbox: the flags, the rings for transfers, the short buffers, and the rings for
//! collectives, in that order.

use oxccl_backend::abi::{MAX_RANKS, RING_SLOTS, SHORT_BUFFERS, SLOTS, edge_offset};

/// A multiple of every size of page.
const PAGE: usize = 64 << 10;

/// With the counters and the controls, a rank stays under 64 MiB.
const MAX_BYTES: usize = 62 << 20;

/// What a send can leave with a receiver that has not come. It is halved for more than 8 ranks.
const EAGER_BYTES: usize = 4 << 20;

const SHORT_BYTES: usize = 7 << 20;

/// The same for every rank of a communicator.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InboxLayout {
    ranks: usize,
    /// `OXCCL_CHUNK`, with which the slots grow until the inbox is full.
    chunk: usize,
}

impl InboxLayout {
    pub const FLAG_BYTES: usize = edge_offset(false, MAX_RANKS).next_multiple_of(PAGE);

    pub fn new(ranks: usize, chunk: usize) -> Self {
        Self { ranks, chunk }
    }

    pub fn transfer_slot(self) -> usize {
        (EAGER_BYTES / SLOTS / self.ranks.div_ceil(8)).min(self.chunk / 512 * 256)
    }

    /// Where the short buffers start. Transfers use only what lies before.
    pub fn short_start(self) -> usize {
        (Self::FLAG_BYTES + self.ranks * RING_SLOTS * self.transfer_slot()).next_multiple_of(PAGE)
    }

    /// Half of a short buffer is tags.
    pub fn short_buffer(self) -> usize {
        (SHORT_BYTES / SHORT_BUFFERS / self.senders()).min(self.chunk) / 256 * 256
    }

    pub fn collective_start(self) -> usize {
        self.short_start() + (self.senders() * SHORT_BUFFERS * self.short_buffer()).next_multiple_of(PAGE)
    }

    /// A step costs about 2 µs whatever its length, and ranks that take turns on a GPU get through a ring in each turn.
    pub fn collective_slot(self, is_time_sliced: bool) -> usize {
        let room = (MAX_BYTES - self.collective_start()) / (self.senders() * RING_SLOTS);
        match is_time_sliced {
            true => room.min(self.chunk * 8) / 256 * 256,
            // With a power of two, a kernel's last pass over a piece is as full as the others.
            false => 1 << room.min(self.chunk * 4).ilog2(),
        }
    }

    pub fn bytes(self) -> usize {
        let rings = (self.ranks - 1) * RING_SLOTS * self.collective_slot(true);
        self.collective_start() + rings.next_multiple_of(PAGE)
    }

    /// A lone rank is laid out as if it had a peer.
    fn senders(self) -> usize {
        (self.ranks - 1).max(1)
    }
}

#[cfg(test)]
mod tests {
    use oxccl_backend::ring::Capacity;

    use super::*;

    #[test]
    fn an_inbox_fits_its_budget_and_takes_an_eager_send() {
        for ranks in 1..=MAX_RANKS {
            for chunk in [Capacity::MIN_SLOT, 100_001, 512 << 10, Capacity::MAX_SLOT] {
                let layout = InboxLayout::new(ranks, chunk);
                assert!(layout.bytes() <= MAX_BYTES && layout.collective_slot(false) >= 4096, "{layout:?}");
            }
            let eager = SLOTS * InboxLayout::new(ranks, 512 << 10).transfer_slot();
            assert_eq!(eager, if ranks <= 8 { 4 << 20 } else { 2 << 20 });
        }
    }
}
