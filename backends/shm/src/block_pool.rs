//! The blocks of shared memory in which long messages travel.
//!
//! To write a cache line that another core holds takes as long as to fetch it. So a receiver keeps a block that it
//! has read, for its own next send, and gives the sender another in exchange. Ranks that both send and receive then
//! write only into their own caches, and use few pages however many peers they have.

use std::collections::VecDeque;
use std::ops::Range;

/// The number of a block in its segment.
pub type Block = u32;

/// The blocks that one rank owns: `WARM` of them, and one for each that it may still send.
pub struct BlockPool {
    start: *mut u8,
    block_bytes: usize,
    /// In the whole segment.
    count: Block,
    /// Those that this rank has read, the latest last.
    warm: VecDeque<Block>,
    cold: Vec<Block>,
    /// The most that it can own.
    limit: usize,
}

// SAFETY: it only computes addresses, in a shared mapping that any thread may use.
unsafe impl Send for BlockPool {}

impl BlockPool {
    /// The most blocks that a rank keeps after it has read them.
    pub(crate) const WARM: usize = 16;

    /// A pool that owns `own`, among the `count` blocks at `start`.
    pub(crate) fn new(start: *mut u8, block_bytes: usize, count: Block, own: Range<Block>) -> Self {
        let (warm, cold) = (VecDeque::with_capacity(Self::WARM + 1), Vec::from_iter(own));
        Self { start, block_bytes, count, warm, limit: cold.len(), cold }
    }

    /// The length of a block. It is a power of two.
    #[inline(always)]
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// Adds blocks that have never been used. They are taken last, since their pages do not exist yet.
    pub(crate) fn add(&mut self, blocks: Range<Block>) {
        self.limit += blocks.len();
        self.cold.reserve(self.limit - self.cold.len());
        blocks.for_each(|block| self.cold.insert(0, block));
    }

    #[inline(always)]
    pub(crate) fn address(&self, block: Block) -> *mut u8 {
        assert!(block < self.count);
        self.start.wrapping_add(block as usize * self.block_bytes)
    }

    /// Takes the block that is cheapest to write.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Block {
        self.warm.pop_back().or_else(|| self.cold.pop()).expect("there is a block for each that may be sent")
    }

    /// Adds a block that a receiver has given in exchange.
    #[inline(always)]
    pub(crate) fn put(&mut self, block: Block) {
        self.cold.push(block);
    }

    /// Keeps a block that has just been read, and gives up another.
    #[inline(always)]
    pub(crate) fn exchange(&mut self, block: Block) -> Block {
        self.warm.push_back(block);
        let other = if self.warm.len() > Self::WARM { self.warm.pop_front() } else { self.cold.pop() };
        other.expect("a pool owns at least as many blocks as it may keep warm")
    }
}
