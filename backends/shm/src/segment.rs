//! The memory that the ranks of a communicator share.

use std::os::fd::AsFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use oxccl_backend::transport::Stream;
use oxccl_backend::{Error, Result};

use crate::liveness::LivenessLock;
use crate::notifier::Watchers;
use crate::poison::{Poison, Report};
use crate::{
    Absence, BlockPool, Counter, Journal, Layout, Notice, Notifier, Outboxes, PairRing, PairWriter, Ring,
};
use oxccl_os::Mapping;
use oxccl_os::process::lock;

/// The state that one rank shares with the others.
#[repr(C)]
struct RankState {
    notifier: Notifier,
    watchers: Watchers,
    liveness_lock: LivenessLock,
    journal: Journal,
    transfers: Journal,
    blame: Counter,
    /// The name of its process's service thread.
    service_thread: Counter,
    report: Report,
    notice: Notice,
    device_words: DeviceWords,
}

/// What a rank tells the others about its use of a GPU. The words are opaque to the transport.
#[repr(C, align(128))]
pub struct DeviceWords(pub [AtomicU64; 160]);

pub(crate) const fn rank_state_start(rank: usize) -> usize {
    size_of::<Poison>() + rank * size_of::<RankState>()
}

/// One rank's view of the shared memory.
pub struct Segment {
    mapping: Mapping,
    layout: Layout,
    rank: usize,
    own_state: usize,
    has_device_area: bool,
    /// Lets one thread at a time write this rank's report.
    reporting: Mutex<()>,
}

impl Segment {
    /// Maps, as `rank`, a file from [`Layout::create_file`].
    pub fn open(file: impl AsFd, layout: Layout, rank: usize) -> Result<Self> {
        assert!(rank < layout.ranks());
        let mapping = Mapping::new(&file, 0, layout.bytes())?;
        let file_bytes = rustix::fs::fstat(&file).map_or(0, |status| status.st_size as usize);
        let has_device_area = layout.device_area().is_some_and(|area| area.end <= file_bytes);
        mapping.exclude_from_core_dumps();
        let segment = Self {
            mapping,
            layout,
            rank,
            own_state: rank_state_start(rank),
            has_device_area,
            reporting: Mutex::new(()),
        };
        segment.outbox(rank).touch_cells();
        Ok(segment)
    }

    /// The layout.
    #[inline(always)]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The first byte of the mapping, and the length of its pages.
    pub fn pages(&self) -> (*mut u8, usize) {
        (self.at(0), self.layout.bytes().next_multiple_of(rustix::param::page_size()))
    }

    /// The first byte of this rank's outbox, and the length of its pages.
    pub fn own_outbox_pages(&self) -> (*mut u8, usize) {
        (self.at(self.layout.outbox_start(self.rank)), self.layout.outbox_stride())
    }

    /// The rank that this mapping belongs to.
    #[inline(always)]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks share the segment.
    #[inline(always)]
    pub fn ranks(&self) -> usize {
        self.layout.ranks()
    }

    /// The ring that `rank` writes for all the others.
    #[inline(always)]
    pub fn outbox(&self, rank: usize) -> Ring<'_> {
        let start = self.at(self.layout.outbox_start(rank));
        // SAFETY: the layout gives each rank an aligned ring here, and the mapping outlives the borrow.
        unsafe { Ring::new(start, self.layout.outbox()) }
    }

    /// Every rank's [`outbox`](Self::outbox).
    pub fn outboxes(&self) -> Outboxes<'_> {
        // SAFETY: the layout puts them one after another.
        unsafe { Outboxes::new(self.outbox(0), self.layout.outbox_stride(), self.ranks()) }
    }

    /// The ring that carries the plain or the tagged messages from `from` to `to`.
    pub fn pair_ring(&self, stream: Stream, from: usize, to: usize) -> &PairRing {
        // SAFETY: the layout gives each pair an aligned ring here, whose fields are atomics, valid for any bytes.
        unsafe { &*self.at(self.layout.pair_ring_start(stream, from, to)).cast() }
    }

    /// The sender's end of that ring. Make it once, with the pool of `from`.
    pub fn pair_writer(
        &self,
        stream: Stream,
        from: usize,
        to: usize,
        pool: &mut BlockPool,
    ) -> PairWriter<'_> {
        PairWriter::new(self.pair_ring(stream, from, to), self.layout.ring_blocks(stream, from, to), pool)
    }

    /// The pool of `rank`. Make it once.
    pub fn block_pool(&self, rank: usize) -> BlockPool {
        let layout = &self.layout;
        let start = self.at(layout.blocks_start());
        BlockPool::new(start, layout.block_bytes(), layout.block_count(), layout.pool_blocks(rank))
    }

    #[inline(always)]
    pub(crate) fn transport_ring(&self, from: usize, to: usize) -> Ring<'_> {
        // SAFETY: the layout gives each pair an aligned ring here, and the mapping outlives the borrow.
        unsafe {
            Ring::new(self.at(self.layout.transport_ring_start(from, to)), self.layout.transport_ring())
        }
    }

    /// The last collectives of `rank`.
    #[inline(always)]
    pub fn journal(&self, rank: usize) -> &Journal {
        &self.state(rank).journal
    }

    /// What `rank` has posted for all.
    pub fn notice(&self, rank: usize) -> &Notice {
        &self.state(rank).notice
    }

    /// The last sends and receives of `rank`, with all its peers.
    #[inline(always)]
    pub fn transfers(&self, rank: usize) -> &Journal {
        &self.state(rank).transfers
    }

    /// What `rank` reports that it is stalled on, or 0.
    pub fn blame(&self, rank: usize) -> &Counter {
        &self.state(rank).blame
    }

    /// Those of `ranks` that are alive, but whose process does not answer within `timeout`.
    pub fn stopped_among(&self, ranks: &[usize], timeout: Duration) -> Vec<usize> {
        let service_thread = |rank: usize| self.state(rank).service_thread.get();
        let silent = crate::descriptor_passing::find_silent(
            ranks.iter().map(|&rank| service_thread(rank)).collect(),
            timeout,
        );
        ranks
            .iter()
            .copied()
            .filter(|&rank| silent.contains(&service_thread(rank)) && self.absence(rank).is_none())
            .collect()
    }

    pub(crate) fn set_service_thread(&self, name: u64) {
        self.own_state().service_thread.set(name);
    }

    /// Whether `rank` is in this process.
    pub fn shares_process_with(&self, rank: usize) -> bool {
        self.state(rank).service_thread.get() == self.own_state().service_thread.get()
    }

    /// What `rank` says about its GPU.
    #[inline(always)]
    pub fn device_words(&self, rank: usize) -> &DeviceWords {
        &self.state(rank).device_words
    }

    /// Whether [`map_device_area`](Self::map_device_area) can work. It is the same for all ranks.
    pub fn has_device_area(&self) -> bool {
        self.has_device_area
    }

    /// A new mapping of whole pages of the device area, which has [`Layout::DEVICE_BYTES`] for each rank.
    pub fn map_device_area(&self, offset: usize, bytes: usize) -> Result<Mapping> {
        let area =
            self.layout.device_area().filter(|_| self.has_device_area).expect("there is a device area");
        assert!(offset + bytes <= area.len());
        self.mapping.map_again(area.start + offset, bytes)
    }

    /// Why `rank` is gone, if it is.
    pub fn absence(&self, rank: usize) -> Option<Absence> {
        self.state(rank).liveness_lock.absence()
    }

    /// What this rank sleeps on.
    #[inline(always)]
    pub fn notifier(&self) -> &Notifier {
        &self.own_state().notifier
    }

    /// Asks `peer` to notify this rank when it next sets a flag. Check the awaited condition again
    /// afterwards.
    pub fn watch(&self, peer: usize) {
        self.state(peer).watchers.add(self.rank);
    }

    /// Wakes the ranks that watch this one. It may miss one unless a `SeqCst` fence lies between the flag's
    /// store and this call.
    #[inline(always)]
    pub fn wake_watchers(&self) {
        if self.own_state().watchers.any() {
            self.notify_watchers();
        }
    }

    #[cold]
    fn notify_watchers(&self) {
        self.own_state().watchers.take(|watcher| self.state(watcher).notifier.notify());
    }

    /// Makes `error` the error of every rank, unless there already is one, and wakes them all.
    #[cold]
    pub fn poison(&self, error: &Error) {
        let _guard = lock(&self.reporting);
        if self.poison_flag().raise(self.rank, || self.own_state().report.write(error)) {
            (0..self.ranks()).for_each(|rank| self.state(rank).notifier.notify());
        }
    }

    /// The first error, if any rank has had one.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        self.poison_flag().reporter().map_or(Ok(()), |rank| Err(self.report(rank)))
    }

    /// Like [`check`](Self::check), but success also proves that this rank's zero-copy reads were valid: no
    /// peer had failed and reused its buffer.
    #[inline(always)]
    pub fn check_reads(&self) -> Result<()> {
        self.poison_flag().reporter_after_reads().map_or(Ok(()), |rank| Err(self.report(rank)))
    }

    #[cold]
    fn report(&self, rank: usize) -> Error {
        self.state(rank).report.read()
    }

    pub(crate) fn liveness_lock(&self) -> &LivenessLock {
        &self.own_state().liveness_lock
    }

    #[inline(always)]
    fn poison_flag(&self) -> &Poison {
        // SAFETY: the segment starts with it, and it is an atomic, valid for any bytes.
        unsafe { &*self.at(0).cast() }
    }

    #[inline(always)]
    fn state(&self, rank: usize) -> &RankState {
        assert!(rank < self.ranks());
        // SAFETY: the ranks' states follow the error flag, aligned. Every field is valid zeroed, and changes
        // only through atomics or the pthread functions.
        unsafe { &*self.at(rank_state_start(rank)).cast() }
    }

    #[inline(always)]
    fn own_state(&self) -> &RankState {
        // SAFETY: as in `state`.
        unsafe { &*self.at(self.own_state).cast() }
    }

    #[inline(always)]
    fn at(&self, offset: usize) -> *mut u8 {
        self.mapping.address().wrapping_add(offset)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_the_first_to_touch_the_cells_of_its_outbox() {
        let layout = Layout::new(3, 100_000);
        let segment = Segment::open(layout.create_file().unwrap(), layout, 1).unwrap();
        let page = rustix::param::page_size();
        let exists = |address: *mut u8| {
            let (start, mut resident) = (address.map_addr(|address| address / page * page), 0);
            // SAFETY: the page is in the mapping, and the answer for one page is one byte.
            assert_eq!(unsafe { libc::mincore(start.cast(), 1, &mut resident) }, 0);
            resident & 1 == 1
        };
        assert!((0..3).all(|rank| segment.outbox(rank).start().addr().is_multiple_of(page)));
        for cell in 0..oxccl_backend::ring::Tier::Cell.depth() {
            assert!(exists(segment.outbox(1).payload(cell, oxccl_backend::ring::Tier::Line)), "cell {cell}");
        }
    }

    #[test]
    fn the_first_error_wins_and_is_cut_between_characters() {
        let layout = Layout::new(2, oxccl_backend::ring::Capacity::MIN_SLOT);
        let file = layout.create_file().unwrap();
        let [first, second] = [0, 1].map(|rank| Segment::open(&file, layout, rank).unwrap());
        assert_eq!(second.check(), Ok(()));
        first.poison(&oxccl_backend::error!(Timeout, "{}", "é".repeat(600)));
        second.poison(&oxccl_backend::error!(Aborted, "later"));
        assert_eq!(second.check(), Err(oxccl_backend::error!(Timeout, "{}", "é".repeat(511))));
    }
}
