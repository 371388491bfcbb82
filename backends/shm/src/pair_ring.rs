//! The ring through which one rank sends messages to one other.
//!
//! A message starts in a cell, with its envelope, and a short one lies there whole. A longer one takes a cell for each
//! of its [blocks](crate::BlockPool), which the receiver reads while the sender is still filling it. Instead the
//! sender may *offer* a message, to be read where it lies. It can withdraw the offer until the receiver has claimed it.

use std::ops::Range;

use crate::block_pool::Block;
use crate::sync::{AtomicU32, AtomicU64, Ordering};
use crate::{BlockPool, Counter, prefetch_for_writing};

const LINE: usize = 64;
const CELLS: u64 = 16;

// The values of `Cell::body` that are not a number of bytes.
const OFFERED: u64 = u64::MAX;
const CLAIMED: u64 = u64::MAX - 1;
const WITHDRAWN: u64 = u64::MAX - 2;

/// Two cache lines, since processors fetch lines in aligned pairs.
#[repr(C, align(128))]
struct Cell {
    /// The number of the cell's use, plus one so that zeroed memory holds none.
    flag: AtomicU64,
    envelope: [AtomicU64; 2],
    /// How many bytes of its block have been written, or the state of its offer.
    body: AtomicU64,
    /// A short message, a block's number, or an offer's locator.
    payload: [AtomicU64; 12],
}

/// The receiver writes these, and the sender reads them only when it runs out of cells or blocks.
#[repr(C, align(128))]
struct Credits {
    cells: Counter,
    blocks: Counter,
    offered_bytes: Counter,
    /// Entry `i % CELLS` is what the receiver has given in exchange for the sender's block `i`.
    exchanged: [AtomicU32; CELLS as usize],
}

/// One pair's ring in a [`Segment`](crate::Segment).
#[repr(C)]
pub struct PairRing {
    cells: [Cell; CELLS as usize],
    credits: Credits,
    refused: [Counter; 2],
}

impl PairRing {
    /// The longest message that lies in its cell.
    pub const INLINE: usize = 96;

    /// The most blocks that a ring can carry at once.
    pub(crate) const MAX_BLOCKS: usize = CELLS as usize;

    /// The numbers of the last send and of the last receive that had invalid arguments.
    pub fn refused(&self) -> &[Counter; 2] {
        &self.refused
    }

    #[inline(always)]
    fn cell(&self, number: u64) -> &Cell {
        &self.cells[(number % CELLS) as usize]
    }

    #[inline(always)]
    fn payload(&self, number: u64) -> *mut u8 {
        self.cell(number).payload.as_ptr().cast_mut().cast()
    }
}

/// The sender's end of a [`PairRing`].
pub struct PairWriter<'a> {
    ring: &'a PairRing,
    /// How many cells and blocks have been published, and how many may be before the credits are read again.
    cells: u64,
    blocks: u64,
    cell_limit: u64,
    block_limit: u64,
    max_blocks: u64,
}

impl<'a> PairWriter<'a> {
    /// Takes the end of a ring that has not been used, and puts the ring's `blocks` into the sender's pool.
    pub(crate) fn new(ring: &'a PairRing, blocks: Range<Block>, pool: &mut BlockPool) -> Self {
        let max_blocks = blocks.len() as u64;
        pool.add(blocks);
        Self { ring, cells: 0, blocks: 0, cell_limit: CELLS, block_limit: max_blocks, max_blocks }
    }

    /// How many blocks can follow a withdrawn offer, without the receiver.
    pub fn capacity(&self) -> usize {
        self.max_blocks.min(CELLS - 1) as usize
    }

    /// If the next cell is free: its room for [`PairRing::INLINE`] bytes.
    #[inline(always)]
    pub fn free_cell(&mut self) -> Option<*mut u8> {
        if self.cells == self.cell_limit {
            self.cell_limit = self.ring.credits.cells.get() + CELLS;
        }
        (self.cells < self.cell_limit).then(|| self.ring.payload(self.cells))
    }

    /// If the next cell is free and another block may be sent: the cell's block, which must then be published.
    #[inline(always)]
    pub fn take_block(&mut self, pool: &mut BlockPool) -> Option<*mut u8> {
        self.free_cell()?;
        if self.blocks == self.block_limit && !self.collect_blocks(pool) {
            return None;
        }
        let block = pool.take();
        self.blocks += 1;
        self.ring.cell(self.cells).payload[0].store(block.into(), Ordering::Relaxed);
        Some(pool.address(block))
    }

    /// Returns whether the receiver has given any.
    #[inline(never)]
    fn collect_blocks(&mut self, pool: &mut BlockPool) -> bool {
        let Credits { blocks, exchanged, .. } = &self.ring.credits;
        for number in self.block_limit - self.max_blocks..blocks.get() {
            pool.put(exchanged[(number % CELLS) as usize].load(Ordering::Relaxed));
            self.block_limit += 1;
        }
        self.blocks < self.block_limit
    }

    /// Publishes the free cell. If it has a block, the first `written` bytes of that are ready.
    #[inline(always)]
    pub fn publish(&mut self, envelope: [u64; 2], written: usize) {
        self.publish_body(envelope, written as u64);
    }

    /// Says that the first `written` bytes of the last published block are ready.
    #[inline(always)]
    pub fn extend(&mut self, written: usize) {
        self.ring.cell(self.cells - 1).body.store(written as u64, Ordering::Release);
    }

    /// Publishes the free cell, for a message that is to be read at `locator`.
    pub fn offer(&mut self, envelope: [u64; 2], locator: u64) {
        self.ring.cell(self.cells).payload[0].store(locator, Ordering::Relaxed);
        self.publish_body(envelope, OFFERED);
    }

    #[inline(always)]
    fn publish_body(&mut self, envelope: [u64; 2], body: u64) {
        let cell = self.ring.cell(self.cells);
        self.cells += 1;
        cell.envelope[0].store(envelope[0], Ordering::Relaxed);
        cell.envelope[1].store(envelope[1], Ordering::Relaxed);
        cell.body.store(body, Ordering::Relaxed);
        cell.flag.store(self.cells, Ordering::Release);
    }

    /// Withdraws the last cell's offer, unless it has been claimed. The message must then follow in blocks.
    pub fn withdraw(&mut self) -> bool {
        let body = &self.ring.cell(self.cells - 1).body;
        body.compare_exchange(OFFERED, WITHDRAWN, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }

    /// Whether the receiver has finished with every cell.
    pub fn is_drained(&mut self) -> bool {
        self.cell_limit = self.ring.credits.cells.get() + CELLS;
        self.cell_limit == self.cells + CELLS
    }

    /// A number that grows while the receiver reads an offer.
    pub fn offered_bytes_read(&self) -> u64 {
        self.ring.credits.offered_bytes.get()
    }

    /// Starts to take back from the receiver's cache the lines of the cell that a next message of `bytes` would write.
    #[inline(always)]
    pub fn prefetch(&self, bytes: usize) {
        let payload = self.ring.payload(self.cells);
        prefetch_for_writing(payload);
        if (PairRing::INLINE - LINE + 1..=PairRing::INLINE).contains(&bytes) {
            prefetch_for_writing(payload.wrapping_add(LINE));
        }
    }
}

/// The receiver's end of a [`PairRing`].
pub struct PairReader<'a> {
    ring: &'a PairRing,
    /// How many of each have been released.
    cells: u64,
    blocks: u64,
    offered_bytes: u64,
}

impl<'a> PairReader<'a> {
    /// Takes the end of a ring that has not been used.
    pub fn new(ring: &'a PairRing) -> Self {
        Self { ring, cells: 0, blocks: 0, offered_bytes: 0 }
    }

    #[inline(always)]
    fn published(&self) -> Option<&'a Cell> {
        Some(self.ring.cell(self.cells)).filter(|cell| cell.flag.load(Ordering::Acquire) == self.cells + 1)
    }

    /// The envelope in the next cell, if that has been published.
    #[inline(always)]
    pub fn peek(&self) -> Option<[u64; 2]> {
        let [first, second] = &self.published()?.envelope;
        Some([first.load(Ordering::Relaxed), second.load(Ordering::Relaxed)])
    }

    /// The bytes of that message, if it is short.
    #[inline(always)]
    pub fn inline(&self) -> *const u8 {
        self.ring.payload(self.cells)
    }

    /// Starts on that message, if it is not short. Returns the locator of its offer, which is then claimed, or
    /// `None` if it comes in blocks.
    #[inline(always)]
    pub fn open(&mut self) -> Option<u64> {
        let Cell { body, payload, .. } = self.ring.cell(self.cells);
        if body.load(Ordering::Relaxed) < WITHDRAWN {
            return None;
        }
        if body.compare_exchange(OFFERED, CLAIMED, Ordering::Relaxed, Ordering::Relaxed).is_ok() {
            return Some(payload[0].load(Ordering::Relaxed));
        }
        self.release();
        None
    }

    /// If the next cell, which is of a message that is not short, has a block: that, and how many bytes of it are ready.
    #[inline(always)]
    pub fn block(&self, pool: &BlockPool) -> Option<(*const u8, usize)> {
        let Cell { body, payload, .. } = self.published()?;
        let written = body.load(Ordering::Acquire) as usize;
        (written <= pool.block_bytes())
            .then(|| (pool.address(payload[0].load(Ordering::Relaxed) as Block).cast_const(), written))
    }

    /// Frees a cell whose block has been read, and keeps the block in exchange for another.
    #[inline(always)]
    pub fn release_block(&mut self, pool: &mut BlockPool) {
        let other = pool.exchange(self.ring.cell(self.cells).payload[0].load(Ordering::Relaxed) as Block);
        self.ring.credits.exchanged[(self.blocks % CELLS) as usize].store(other, Ordering::Relaxed);
        self.blocks += 1;
        self.ring.credits.blocks.set(self.blocks);
        self.release();
    }

    /// Shows the sender that `bytes` more of its offer have been read, so that it does not time out.
    pub fn note_offer_progress(&mut self, bytes: usize) {
        self.offered_bytes += bytes as u64;
        self.ring.credits.offered_bytes.set(self.offered_bytes);
    }

    /// Frees a cell that has been read.
    #[inline(always)]
    pub fn release(&mut self) {
        self.cells += 1;
        self.ring.credits.cells.set(self.cells);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::{HashSet, VecDeque};
    use std::{slice, thread};

    use oxccl_backend::ring::Capacity;
    use oxccl_backend::transport::Stream;

    use super::*;
    use crate::{Layout, Segment};

    fn segment(ranks: usize) -> Segment {
        let layout = Layout::new(ranks, Capacity::MIN_SLOT);
        Segment::open(layout.create_file().unwrap(), layout, 0).unwrap()
    }

    /// Both ends of a ring whose counters are about to pass 2^32.
    fn ends<'a>(
        segment: &'a Segment,
        [from, to]: [usize; 2],
        pool: &mut BlockPool,
    ) -> (PairWriter<'a>, PairReader<'a>) {
        let (writer, start) = (segment.pair_writer(Stream::Tagged, from, to, pool), (1 << 32) - 50);
        let (ring, cell_limit, block_limit) = (writer.ring, start + CELLS, start + writer.max_blocks);
        ring.credits.cells.set(start);
        ring.credits.blocks.set(start);
        (
            PairWriter { cells: start, blocks: start, cell_limit, block_limit, ..writer },
            PairReader { ring, cells: start, blocks: start, offered_bytes: 0 },
        )
    }

    fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
        loop {
            match attempt() {
                Some(value) => return value,
                None => thread::yield_now(),
            }
        }
    }

    #[test]
    fn a_block_is_read_while_it_is_written() {
        let segment = segment(2);
        let [mut sender_pool, mut pool] = [0, 1].map(|rank| segment.block_pool(rank));
        let ((mut writer, mut reader), half) =
            (ends(&segment, [0, 1], &mut sender_pool), pool.block_bytes() / 2);
        thread::scope(|scope| {
            scope.spawn(move || {
                for value in 0..=u8::MAX {
                    let block = retry(|| writer.take_block(&mut sender_pool));
                    // SAFETY: the block has been taken, and each half is written before it is published.
                    let fill = |offset| unsafe { block.add(offset).write_bytes(value, half) };
                    fill(0);
                    writer.publish([value.into(), 0], half);
                    fill(half);
                    writer.extend(2 * half);
                }
            });
            for value in 0..=u8::MAX {
                assert_eq!((retry(|| reader.peek()), reader.open()), ([value.into(), 0], None));
                for needed in [half, 2 * half] {
                    let (block, bytes) = retry(|| reader.block(&pool).filter(|&(_, bytes)| bytes >= needed));
                    // SAFETY: these bytes have been published.
                    assert!(unsafe { slice::from_raw_parts(block, bytes) }.iter().all(|&byte| byte == value));
                }
                reader.release_block(&mut pool);
            }
        });
    }

    #[test]
    fn under_any_traffic_each_ring_gets_its_blocks_and_no_block_is_in_two() {
        const RANKS: usize = 3;
        let segment = segment(RANKS);
        let mut pools: Vec<_> = (0..RANKS).map(|rank| segment.block_pool(rank)).collect();
        let mut rings: Vec<_> = (0..RANKS * RANKS)
            .map(|ring| {
                (ends(&segment, [ring / RANKS, ring % RANKS], &mut pools[ring / RANKS]), VecDeque::new())
            })
            .collect();
        let mut in_flight = HashSet::new();
        for step in 0..20_000 {
            let random = (oxccl_backend::mix(oxccl_backend::mix(0, step), 0) >> 8) as usize;
            let (ring, run, sends) = (random % rings.len(), (random >> 16) % 40, random >> 32 & 1 == 0);
            let ((writer, reader), sent) = &mut rings[ring];
            for _ in 0..run {
                if !sends && let Some(block) = sent.pop_front() {
                    assert_eq!(reader.block(&pools[ring % RANKS]), Some((block, 1)));
                    reader.release_block(&mut pools[ring % RANKS]);
                    in_flight.remove(&block);
                } else if sends && let Some(block) = writer.take_block(&mut pools[ring / RANKS]) {
                    assert!(in_flight.insert(block.cast_const()));
                    writer.publish([0; 2], 1);
                    sent.push_back(block.cast_const());
                } else {
                    assert_eq!(sent.len() as u64, if sends { writer.max_blocks } else { 0 });
                }
            }
        }
    }

    #[test]
    fn an_answer_travels_in_the_block_of_its_question() {
        let segment = segment(2);
        let mut pools = [0, 1].map(|rank| segment.block_pool(rank));
        let mut rings = [0, 1].map(|from| ends(&segment, [from, 1 - from], &mut pools[from]));
        let pass = |from: usize| {
            let (writer, reader) = &mut rings[from];
            let block = writer.take_block(&mut pools[from]).unwrap();
            writer.publish([0; 2], 1);
            reader.release_block(&mut pools[1 - from]);
            block
        };
        assert_eq!((0..100).map(|turn| turn % 2).map(pass).collect::<HashSet<_>>().len(), 1);
    }

    #[test]
    fn an_offer_is_either_claimed_or_withdrawn() {
        let segment = segment(1);
        let mut pool = segment.block_pool(0);
        let (mut writer, mut reader) = ends(&segment, [0, 0], &mut pool);
        writer.offer([1, 2], 77);
        assert_eq!((reader.peek(), reader.block(&pool), reader.open()), (Some([1, 2]), None, Some(77)));
        assert!(!writer.withdraw() && !writer.is_drained());
        reader.release();
        assert!(writer.is_drained());

        writer.offer([3, 4], 78);
        assert!(writer.withdraw());
        assert_eq!((reader.peek(), reader.open(), reader.block(&pool)), (Some([3, 4]), None, None));
        assert!(writer.is_drained());
    }
}
