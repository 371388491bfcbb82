//! Where each ring lies in a segment.

use std::ops::Range;
use std::os::fd::OwnedFd;

use oxccl_backend::Result;
use oxccl_backend::transport::Stream;

use crate::block_pool::Block;
use crate::segment::rank_state_start;
use crate::{BlockPool, MAX_RANKS, PairRing, ring};
use oxccl_backend::ring::Capacity;
use oxccl_os::{create_file, grow_file};

/// The bytes that a rank's plain sends may have under way, shared evenly among its peers. Its tagged sends may have
/// half as many.
const SEND_BUDGET: usize = 4 << 20;

/// A block is at most this long, and a ring for plain sends has at least so many.
const MAX_BLOCK_BYTES: usize = 32 << 10;
const MIN_RING_BLOCKS: usize = 8;

/// The layout of a segment: the error flag, each rank's state and outbox, two rings for each ordered pair of ranks,
/// and the blocks that those carry.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    ranks: usize,
    outbox: Capacity,
    outboxes_start: usize,
    outbox_bytes: usize,
    pair_rings_start: usize,
    block_bytes: usize,
    /// Of a pair's ring for plain messages, and of that for tagged ones.
    ring_blocks: [usize; 2],
    /// That of the rings of [`ShmTransport`](crate::ShmTransport), if the communicator spans hosts.
    transport_ring: Option<Capacity>,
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
        let outbox = Capacity::of_outbox(slot);
        let share = |budget: usize| (budget / ranks.next_power_of_two()).min(slot.next_power_of_two());
        let block_bytes = (share(SEND_BUDGET) / MIN_RING_BLOCKS).min(MAX_BLOCK_BYTES);
        let blocks = |budget| (share(budget) / block_bytes).min(PairRing::MAX_BLOCKS);
        // An outbox has pages of its own, so that they can lie on its rank's NUMA node.
        let (outboxes_start, outbox_bytes) =
            (whole_pages(rank_state_start(ranks)), whole_pages(ring::outbox_bytes(outbox)));
        Self {
            ranks,
            outbox,
            outboxes_start,
            outbox_bytes,
            pair_rings_start: outboxes_start + ranks * outbox_bytes,
            block_bytes,
            ring_blocks: [blocks(SEND_BUDGET), blocks(SEND_BUDGET / 2)],
            transport_ring: None,
        }
    }

    /// For one host of several. It has rings for [`ShmTransport`](crate::ShmTransport) too, and in exchange its outboxes
    /// have shorter slots and no bulk slots.
    pub fn multi_host(ranks: usize, slot: usize) -> Self {
        let layout @ Self { outbox, outboxes_start, .. } = Self::new(ranks, slot.min(Capacity::MAX_SLOT / 4));
        let outbox_bytes = whole_pages(ring::ring_bytes(outbox));
        let ring =
            Capacity { cell: 192, slot: ((512 << 10) / ranks.next_power_of_two()).min(slot / 256 * 64) };
        Self {
            outbox_bytes,
            pair_rings_start: outboxes_start + ranks * outbox_bytes,
            transport_ring: Some(ring),
            ..layout
        }
    }

    /// The payloads of a collective's messages.
    #[inline(always)]
    pub fn outbox(&self) -> Capacity {
        self.outbox
    }

    #[inline(always)]
    pub(crate) fn transport_ring(&self) -> Capacity {
        self.transport_ring.expect("the communicator spans hosts")
    }

    #[inline(always)]
    pub(crate) fn ranks(&self) -> usize {
        self.ranks
    }

    pub(crate) fn is_multi_host(&self) -> bool {
        self.transport_ring.is_some()
    }

    #[inline(always)]
    pub(crate) fn outbox_start(&self, rank: usize) -> usize {
        assert!(rank < self.ranks);
        self.outboxes_start + rank * self.outbox_bytes
    }

    pub(crate) fn outbox_stride(&self) -> usize {
        self.outbox_bytes
    }

    pub(crate) fn pair_ring_start(&self, stream: Stream, from: usize, to: usize) -> usize {
        self.pair_start(from, to) + usize::from(stream == Stream::Tagged) * size_of::<PairRing>()
    }

    #[inline(always)]
    pub(crate) fn transport_ring_start(&self, from: usize, to: usize) -> usize {
        self.pair_start(from, to) + size_of::<[PairRing; 2]>()
    }

    #[inline(always)]
    fn pair_start(&self, from: usize, to: usize) -> usize {
        assert!(from < self.ranks && to < self.ranks);
        self.pair_rings_start + (from * self.ranks + to) * self.pair_bytes()
    }

    #[inline(always)]
    fn pair_bytes(&self) -> usize {
        size_of::<[PairRing; 2]>() + self.transport_ring.map_or(0, ring::ring_bytes)
    }

    pub(crate) fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub(crate) fn blocks_start(&self) -> usize {
        whole_pages(self.pair_rings_start + self.ranks * self.ranks * self.pair_bytes())
    }

    pub(crate) fn block_count(&self) -> Block {
        self.pool_blocks(self.ranks).start
    }

    /// The blocks with which the pool of `rank` starts. Those of its rings follow them.
    pub(crate) fn pool_blocks(&self, rank: usize) -> Range<Block> {
        let first = rank * (BlockPool::WARM + self.ranks * (self.ring_blocks[0] + self.ring_blocks[1]));
        first as Block..(first + BlockPool::WARM) as Block
    }

    /// The blocks that the ring of `stream` from `from` to `to` adds to its sender's pool.
    pub(crate) fn ring_blocks(&self, stream: Stream, from: usize, to: usize) -> Range<Block> {
        let [plain, tagged] = self.ring_blocks.map(|blocks| blocks as Block);
        let first = self.pool_blocks(from).end + to as Block * (plain + tagged);
        if stream == Stream::Tagged { first + plain..first + plain + tagged } else { first..first + plain }
    }

    /// The size of the segment. Only the pages that are used take memory.
    pub fn bytes(&self) -> usize {
        self.blocks_start() + self.block_count() as usize * self.block_bytes
    }

    /// The part of the file that only ranks with a GPU map. It follows the segment's last page.
    pub(crate) fn device_area(&self) -> Option<Range<usize>> {
        let start = whole_pages(self.bytes());
        (self.ranks <= Self::MAX_DEVICE_RANKS && (self.ranks > 1 || !self.is_multi_host()))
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

fn whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(rustix::param::page_size())
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_rank_never_has_18_mib() {
        for ranks in 1..=MAX_RANKS {
            for slot in [Capacity::MAX_SLOT / Capacity::SLOTS_IN_BULK, Capacity::MAX_SLOT] {
                assert!(Layout::new(ranks, slot).bytes() / ranks < 18 << 20, "{ranks} ranks");
            }
            assert!(
                Layout::multi_host(ranks, Capacity::MAX_SLOT).bytes() / ranks < 13 << 20,
                "{ranks} ranks"
            );
        }
    }
}
