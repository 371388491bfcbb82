//! What the executors of all of a communicator's channels share.

use std::sync::Arc;

use oxccl_backend::{Device, Result};

use super::Router;
use crate::config::backends::shm::{BlockPool, Segment};
use crate::config::backends::{CAN_TRACE, Host};
use crate::config::if_built::IfNetwork;
use crate::config::trace::{Event, Recorder};
use crate::memory::{Block, Staging, ZeroCopy};
use crate::plan::call::Channel;

pub(crate) struct Resources {
    pub rank: usize,
    pub size: usize,
    /// Shared with the ranks of this host, which it numbers from 0.
    pub segment: Arc<Segment>,
    /// If the communicator spans hosts.
    pub router: Option<IfNetwork<Router>>,
    pub cpu: Host,
    pub zero_copy: ZeroCopy,
    pub staging: Staging,
    /// For sends and receives on this host.
    pub blocks: BlockPool,
    /// Each rank has a core, and so waits may spin.
    pub spins: bool,
    /// The poller is about to sleep, so whoever it waits for must wake it.
    pub is_about_to_sleep: bool,
    /// While a batch starts its sends: their bytes in all.
    pub batch_bytes: usize,
    pub recorder: Option<Recorder>,
}

impl Resources {
    /// The index of `rank` in the segment, if it is on this host.
    pub fn index_on_host(&self, rank: usize) -> Option<usize> {
        self.router.as_ref().map_or(Some(rank), |router| router.neighbours().binary_search(&rank).ok())
    }

    /// The rank that has `index` in the segment.
    #[inline(always)]
    pub fn rank_at(&self, index: usize) -> usize {
        self.router.as_ref().map_or(index, |router| router.neighbours()[index])
    }

    /// A block that `device` has pinned and the network has registered. A new one has at least `bytes`. It is kept until
    /// the router has been dropped, in [`Staging::spare_blocks`] while it is not in use.
    #[cold]
    pub fn take_block(&mut self, bytes: usize, device: &dyn Device) -> Block {
        let mut block = self.staging.spare_blocks.pop().unwrap_or_else(|| {
            let block = Block::new(bytes.max(Block::BOUNCE_BYTES));
            if let Some(router) = &mut self.router {
                // SAFETY: the engine drops its router before its staging memory and its queues.
                unsafe { router.register(block.start(), block.bytes()) };
            }
            block
        });
        block.pin(device);
        block
    }

    /// Has the kernel copy from `source` in the process of `rank`, which is on this host.
    ///
    /// # Safety
    /// `destination` is host memory that may be written for `bytes`.
    pub unsafe fn read_from(
        &self,
        rank: usize,
        source: usize,
        destination: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let index = self.index_on_host(rank).expect("only a rank of this host shares its input");
        // SAFETY: by this function's own condition.
        unsafe { self.zero_copy.read(&self.segment, [self.rank, rank], index, source, destination, bytes) }
    }

    #[inline(always)]
    pub fn record(&mut self, event: Event, channel: Channel, number: u64, details: [u64; 2]) {
        if CAN_TRACE && self.recorder.is_some() {
            self.record_on(channel.index(), event, number, details);
        }
    }

    /// Like [`record`](Self::record), for a queue as the trace numbers it.
    #[inline(always)]
    pub fn record_on(&mut self, queue: usize, event: Event, number: u64, details: [u64; 2]) {
        if CAN_TRACE && let Some(recorder) = &mut self.recorder {
            recorder.record(event, queue, number, details);
        }
    }
}

/// What a poll achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Progress {
    /// Nothing, and nothing will happen until a peer acts.
    Blocked,
    /// Nothing, and what is awaited, such as a device, will ring no notifier.
    NeedsPolling,
    Moved,
    /// A job has finished.
    Finished,
}
