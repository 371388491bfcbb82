//! What the ranks of a host tell each other about their GPUs, in shared memory.
//!
//! A channel starts with the host's protocol. The first rank to put a call of it on a GPU asks for a *cutover*: from
//! that call on, every rank runs [programs](crate::plan::device), wherever its buffers are. A rank on the host may have
//! started later calls by then, so the cutover is the first call that no rank has started. A communicator that spans
//! hosts has no cutover.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::config::backends::shm::{DeviceWords, Segment};
use bytemuck::{Pod, Zeroable};
use oxccl_backend::abi::{CHANNELS, MAX_RANKS, Ranks};

use crate::memory::Handle;
use crate::plan::call::Channel;
use crate::plan::device::Links;

/// In place of a cutover that has been asked for, but not chosen.
const REQUESTED: u64 = u64::MAX;

/// A rank's GPU.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuInfo {
    /// Its inbox in device memory. It also names the device, if there is no such inbox.
    pub inbox: Handle,
    pub chip: u64,
    pub has_wide_kernels: u16,
    /// It takes turns with the other processes on its GPU.
    pub is_time_sliced: u16,
    /// `OXCCL_DEVICE_SHARING=on`: it does so even if no rank is known to be there.
    pub is_shared: u32,
}

impl GpuInfo {
    pub fn takes_turns_with(&self, other: &Self) -> bool {
        let are_rivals = self.chip == other.chip && !self.inbox.is_in_process_of(&other.inbox);
        (self.is_time_sliced | other.is_time_sliced) != 0
            && (are_rivals || self.is_shared | other.is_shared != 0)
    }
}

/// Keeps words that every call reads apart from those that every call writes.
#[repr(C, align(128))]
struct Line<T>(T);

/// One rank's words. Only it writes them, except for the cutovers and the links.
#[repr(C)]
pub(crate) struct PeerState {
    /// By channel: the number of the last call that it has come to on the host.
    claims: Line<[AtomicU64; CHANNELS]>,
    /// For collectives, in rank 0, and then for its sends to each peer.
    cutovers: Line<[AtomicU64; 1 + MAX_RANKS]>,
    /// In rank 0.
    links: AtomicU64,
    has_gpu: AtomicU64,
    gpu: [AtomicU64; size_of::<GpuInfo>() / 8],
    /// The ranks whose inboxes it has tried to map, those that it has mapped, and those whose pinned inboxes it has
    /// used for a transfer.
    pub tried: AtomicU64,
    pub mapped: AtomicU64,
    pub used_pinned: AtomicU64,
    /// Between hosts: a digest of its last collective whose stages inside the host its kernels were ready to do.
    pub offered_stages: AtomicU64,
    /// Not 0 once a graph has recorded one of its calls.
    pub has_graphs: AtomicU64,
    /// By channel: how many calls with invalid arguments it has passed.
    pub refusals: [AtomicU64; CHANNELS],
}

const _: () = assert!(size_of::<PeerState>() <= size_of::<DeviceWords>());
const _: () = assert!(MAX_RANKS == crate::config::backends::shm::Layout::MAX_DEVICE_RANKS);

impl PeerState {
    pub fn gpu(&self) -> Option<GpuInfo> {
        let read = || bytemuck::cast(self.gpu.each_ref().map(|word| word.load(Ordering::Relaxed)));
        self.has_gpu().then(read)
    }

    pub fn has_gpu(&self) -> bool {
        self.has_gpu.load(Ordering::Acquire) != 0
    }

    pub fn publish(&self, gpu: GpuInfo) {
        let words = bytemuck::cast_slice::<_, u64>(std::slice::from_ref(&gpu));
        self.gpu.iter().zip(words).for_each(|(word, &value)| word.store(value, Ordering::Relaxed));
        self.has_gpu.store(1, Ordering::Release);
    }

    pub fn claimed(&self, channel: Channel) -> u64 {
        self.claims.0[channel.index()].load(Ordering::SeqCst)
    }
}

/// How this rank claims the host's protocol for the calls of one channel.
pub(crate) struct Claims {
    claimed: &'static AtomicU64,
    cutover: &'static AtomicU64,
    peers: Peers,
    channel: Channel,
}

impl Claims {
    /// Says that this rank has come to call `number` on the host. Returns whether that call has the host's protocol.
    #[inline(always)]
    pub fn claim(&self, number: u64) -> bool {
        // Either this rank sees the request, or whoever chooses the cutover sees the claim.
        self.claimed.swap(number, Ordering::SeqCst);
        self.cutover.load(Ordering::SeqCst) == 0 || number < self.peers.cut_over(self.channel)
    }
}

/// The ranks of a communicator on this host, if they can run programs: at most [`MAX_RANKS`]. It numbers them from 0.
#[derive(Clone)]
pub(crate) struct Peers(Arc<Segment>);

impl Peers {
    pub fn new(segment: &Arc<Segment>) -> Option<Self> {
        segment.has_device_area().then(|| Self(Arc::clone(segment)))
    }

    #[inline(always)]
    pub fn of(&self, rank: usize) -> &PeerState {
        // SAFETY: both are atomic words with the same alignment, and the state is no longer.
        unsafe { &*std::ptr::from_ref(self.0.device_words(rank)).cast() }
    }

    #[inline(always)]
    pub fn own(&self) -> &PeerState {
        self.of(self.0.rank())
    }

    pub fn all(&self) -> Ranks {
        Ranks::MAX >> (MAX_RANKS - self.0.ranks())
    }

    pub fn claims(&self, channel: Channel) -> Claims {
        let words = [&self.own().claims.0[channel.index()], self.cutover_word(channel)];
        // SAFETY: they lie in the segment, which is kept with them.
        let [claimed, cutover] = words.map(|word| unsafe { &*std::ptr::from_ref(word) });
        Claims { claimed, cutover, peers: self.clone(), channel }
    }

    /// The number of the channel's first call that is a program. It is chosen now, if it has not been.
    #[inline(never)]
    pub fn cut_over(&self, channel: Channel) -> u64 {
        let (word, own) = (self.cutover_word(channel), self.0.rank());
        let advance = |from, to| {
            word.compare_exchange(from, to, Ordering::SeqCst, Ordering::SeqCst).err().unwrap_or(to)
        };
        let known = word.load(Ordering::Acquire);
        if known != 0 && known != REQUESTED {
            return known;
        }
        advance(0, REQUESTED);
        let claimed = match channel {
            Channel::Collective => {
                (0..self.0.ranks()).map(|rank| self.of(rank).claimed(channel)).fold(0, u64::max)
            }
            Channel::To(peer) => self.own().claimed(channel).max(self.of(peer).claimed(Channel::From(own))),
            Channel::From(peer) => self.own().claimed(channel).max(self.of(peer).claimed(Channel::To(own))),
        };
        advance(REQUESTED, claimed + 1)
    }

    fn cutover_word(&self, channel: Channel) -> &AtomicU64 {
        match channel {
            Channel::Collective => &self.of(0).cutovers.0[0],
            Channel::To(peer) => &self.own().cutovers.0[1 + peer],
            Channel::From(peer) => &self.of(peer).cutovers.0[1 + self.0.rank()],
        }
    }

    /// They are agreed before the collectives' cutover is asked for.
    pub fn links(&self) -> Option<Links> {
        let word = self.of(0).links.load(Ordering::Acquire);
        let [is_agreed, is_on_devices, has_wide_kernels, is_on_one_chip, shares_addresses, is_time_sliced] =
            std::array::from_fn(|bit| word >> bit & 1 == 1);
        is_agreed.then_some(Links {
            is_on_devices,
            has_wide_kernels,
            is_on_one_chip,
            shares_addresses,
            is_time_sliced,
        })
    }

    /// Makes the links what is known of the ranks now, unless another rank has done so.
    pub fn agree(&self) {
        let gpus: Vec<_> = (0..self.0.ranks()).filter_map(|rank| self.of(rank).gpu()).collect();
        let holds_for_all =
            |holds: &dyn Fn(&GpuInfo) -> bool| gpus.len() == self.0.ranks() && gpus.iter().all(holds);
        let has_mapped_all = |rank| self.of(rank).mapped.load(Ordering::Acquire) == self.all().into();
        let is_on_devices = (0..self.0.ranks()).all(has_mapped_all);
        let bits = [
            true,
            is_on_devices,
            holds_for_all(&|gpu| gpu.has_wide_kernels != 0),
            holds_for_all(&|gpu| gpu.chip == gpus[0].chip),
            is_on_devices && holds_for_all(&|gpu| gpu.inbox.shares_addresses_with(&gpus[0].inbox)),
            gpus.iter().any(|gpu| gpus.iter().any(|other| gpu.takes_turns_with(other))),
        ];
        let word = bits.iter().rev().fold(0, |word, &bit| word << 1 | u64::from(bit));
        let _ = self.of(0).links.compare_exchange(0, word, Ordering::AcqRel, Ordering::Acquire);
    }
}
