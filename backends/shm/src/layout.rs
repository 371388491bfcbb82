//! Where each ring lies in a segment.

use std::ops::Range;
use std::os::fd::OwnedFd;

use oxccl_backend::Result;
use oxccl_backend::transport::Stream;

use crate::segment::rank_state_start;
use crate::{MAX_RANKS, ring};
use oxccl_backend::ring::Capacity;
use oxccl_os::{create_file, grow_file};

/// The layout of a segment: the error flag, each rank's state and outbox, and a ring for each ordered pair of
/// ranks.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    ranks: usize,
    outbox: Capacity,
    pair_ring: Capacity,
    outboxes_start: usize,
    outbox_bytes: usize,
    pair_rings_start: usize,
    pair_ring_bytes: usize,
    rings_per_pair: usize,
}

impl Layout {
    /// The most ranks for which the file has a device area.
    pub const MAX_DEVICE_RANKS: usize = 16;
    /// Each rank's share of the device area.
    pub const DEVICE_BYTES: usize = 64 << 20;

    /// A segment for `ranks`, whose outboxes have slots of about `slot` bytes.
    pub fn new(ranks: usize, slot: usize) -> Self {
        assert!(
            (1..=MAX_RANKS).contains(&ranks) && (Capacity::MIN_SLOT..=Capacity::MAX_SLOT).contains(&slot)
        );
        let outbox = Capacity { cell: Capacity::CELL, slot: slot / 64 * 64 };
        // A rank's pair rings share one budget, however many peers it has.
        let pair_ring =
            Capacity { cell: 192, slot: ((1 << 20) / ranks.next_power_of_two()).min(slot / 256 * 64) };
        // An outbox has pages of its own, so that they can lie on its rank's NUMA node.
        let whole_pages = |bytes: usize| bytes.next_multiple_of(rustix::param::page_size());
        let (outboxes_start, pair_ring_bytes) =
            (whole_pages(rank_state_start(ranks)), ring::ring_bytes(pair_ring));
        let outbox_bytes = whole_pages(ring::outbox_bytes(outbox));
        let pair_rings_start = outboxes_start + ranks * outbox_bytes;
        Self {
            ranks,
            outbox,
            pair_ring,
            outboxes_start,
            outbox_bytes,
            pair_rings_start,
            pair_ring_bytes,
            rings_per_pair: 1,
        }
    }

    /// For one host of several. Its ranks use [`ShmTransport`](crate::ShmTransport), and not their outboxes.
    pub fn multi_host(ranks: usize, slot: usize) -> Self {
        let Self { pair_ring, pair_ring_bytes, .. } = Self::new(ranks, slot);
        Self { pair_ring, pair_ring_bytes, rings_per_pair: 2, ..Self::new(ranks, Capacity::MIN_SLOT) }
    }

    /// The payloads of a collective's messages.
    #[inline(always)]
    pub fn outbox(&self) -> Capacity {
        self.outbox
    }

    /// The payloads of messages between two ranks.
    #[inline(always)]
    pub fn pair_ring(&self) -> Capacity {
        self.pair_ring
    }

    #[inline(always)]
    pub(crate) fn ranks(&self) -> usize {
        self.ranks
    }

    pub(crate) fn is_multi_host(&self) -> bool {
        self.rings_per_pair > 1
    }

    #[inline(always)]
    pub(crate) fn outbox_start(&self, rank: usize) -> usize {
        assert!(rank < self.ranks);
        self.outboxes_start + rank * self.outbox_bytes
    }

    #[inline(always)]
    pub(crate) fn pair_ring_start(&self, stream: Stream, from: usize, to: usize) -> usize {
        let (ranks, set) = (self.ranks, usize::from(stream == Stream::Collective));
        assert!(from < ranks && to < ranks && set < self.rings_per_pair);
        self.pair_rings_start + ((set * ranks + from) * ranks + to) * self.pair_ring_bytes
    }

    /// The size of the segment. Only the pages that are used take memory.
    pub fn bytes(&self) -> usize {
        self.pair_rings_start + self.rings_per_pair * self.ranks * self.ranks * self.pair_ring_bytes
    }

    /// The part of the file that only ranks with a GPU map. It follows the segment's last page.
    pub(crate) fn device_area(&self) -> Option<Range<usize>> {
        let start = self.bytes().next_multiple_of(rustix::param::page_size());
        (!self.is_multi_host() && self.ranks <= Self::MAX_DEVICE_RANKS)
            .then(|| start..start + self.ranks * Self::DEVICE_BYTES)
    }

    /// A new, zeroed file of this shape. It has no device area if a `ulimit -f` forbids that.
    pub fn create_file(&self) -> Result<OwnedFd> {
        let file = create_file(c"oxccl-segment")?;
        if self.device_area().is_none_or(|area| grow_file(&file, area.end as u64).is_err()) {
            grow_file(&file, self.bytes() as u64)?;
        }
        Ok(file)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_rank_never_has_16_mib() {
        for ranks in 1..=MAX_RANKS {
            for slot in [Capacity::MAX_SLOT / Capacity::SLOTS_IN_BULK, Capacity::MAX_SLOT] {
                assert!(Layout::new(ranks, slot).bytes() / ranks < 16 << 20, "{ranks} ranks");
            }
            // The other 4 MiB are the workspace of the network's algorithms.
            assert!(
                Layout::multi_host(ranks, Capacity::MAX_SLOT).bytes() / ranks < 12 << 20,
                "{ranks} ranks"
            );
        }
    }
}
