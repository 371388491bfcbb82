//! A rank's inboxes and counters, and its mappings of its peers' inboxes.
//!
//! Every rank has an inbox in the host's shared memory, whose pages exist only once they are used. A rank with a GPU
//! has another in device memory. Collectives use the same kind on all ranks. For a transfer, each rank writes to its
//! peer's device memory if it has mapped that, and the peer looks wherever it may have written.

use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::config::backends::shm::{Layout, Offer, Segment, ServiceThread};
use bytemuck::Zeroable;
use oxccl_backend::abi::{Control, Counters, Edge, MAX_RANKS, Program, Ranks, State, edge_offset};
use oxccl_backend::{Device, MemoryKind, Region, Result};
use oxccl_os::Mapping;

use super::{Handle, PeerMemory, copy_and_wait};
use crate::config::log::{Level, log};
use crate::memory::Peers;
use crate::plan::call::Channel;
use crate::plan::device::{InboxLayout, ranks_in};

/// The start of the device area has the controls of all ranks.
const CONTROLS_BYTES: usize = 128 << 10;
const _: () = assert!(MAX_RANKS * size_of::<Control>() <= CONTROLS_BYTES);

/// A peer that does not hand its descriptor over in this time is reached through its pinned inbox.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// The general kernel's pointers: the inboxes in device memory, the pinned ones, the state and the controls.
pub(crate) type Pointers = [*mut u8; 2 * MAX_RANKS + 2];

/// Shared host memory, which kernels can use once it is pinned.
pub(crate) struct HostPages {
    /// Dropped first.
    pin: Option<Region>,
    mapping: Arc<Mapping>,
}

impl HostPages {
    fn pin(&mut self, device: &dyn Device) -> Result<*mut u8> {
        if self.pin.is_none() {
            let gpu = device.gpu().expect("only a GPU pins scratch memory");
            // SAFETY: the mapping is whole pages, is this one's own, and is kept with the pin.
            self.pin = Some(unsafe { gpu.pin(self.mapping.address(), self.mapping.bytes()) }?);
        }
        Ok(self.pin.as_ref().map_or(ptr::null_mut(), Region::address))
    }
}

/// The controls of all ranks, as the host sees them.
#[derive(Clone)]
pub(crate) struct Controls(Arc<Mapping>);

impl Controls {
    pub fn map(segment: &Segment) -> Result<Self> {
        segment.map_device_area(0, CONTROLS_BYTES).map(|mapping| Self(Arc::new(mapping)))
    }

    pub fn of(&self, rank: usize) -> &Control {
        assert!(rank < MAX_RANKS);
        // SAFETY: the mapping is page-aligned and has room for them all, and they are atomics.
        unsafe { &*self.0.address().cast::<Control>().add(rank) }
    }
}

/// What a rank has on its GPU.
struct OnDevice {
    /// Those of peers, which go before this rank's own.
    inboxes: [Option<PeerMemory>; MAX_RANKS],
    _offer: Option<Offer>,
    _inbox: Option<Region>,
    state: Region,
    controls: HostPages,
    device: Arc<dyn Device>,
}

pub(crate) struct Scratch {
    segment: Arc<Segment>,
    peers: Peers,
    layout: InboxLayout,
    /// By rank, the longest last. Transfers need only the start of an inbox.
    pinned: [Vec<HostPages>; MAX_RANKS],
    /// Until the rank has a GPU.
    host_state: Option<Box<State>>,
    on_device: Option<OnDevice>,
    /// What the counters start at.
    origin: u64,
}

impl Scratch {
    pub fn new(segment: Arc<Segment>, peers: Peers, layout: InboxLayout) -> Self {
        Self {
            segment,
            peers,
            layout,
            pinned: Default::default(),
            host_state: None,
            on_device: None,
            origin: 0,
        }
    }

    /// Moves the state to a GPU, and returns the handle of its inbox. No program may be storing its counters.
    pub fn attach(
        &mut self,
        device: &Arc<dyn Device>,
        controls: &Controls,
        service_thread: &ServiceThread,
        maps: bool,
    ) -> Result<Handle> {
        let mut controls = HostPages { pin: None, mapping: Arc::clone(&controls.0) };
        controls.pin(&**device)?;
        let state = device.allocate(MemoryKind::Device, size_of::<State>())?;
        // SAFETY: both have the size of a state.
        unsafe { copy_and_wait(&**device, self.host_state().cast(), state.address(), size_of::<State>())? };

        let explain =
            |cause: &_| log!(Level::Info, "{} will exchange data through the host: {cause}", device.name());
        let inbox = maps.then(|| self.new_inbox(&**device).inspect_err(explain).ok()).flatten();
        let (handle, offer) = match &inbox {
            Some(inbox) => Handle::export(&**device, service_thread, inbox.address(), self.layout.bytes()),
            None => (Handle::empty(&**device, service_thread), None),
        };
        let (rank, mut inboxes) = (self.segment.rank(), <[Option<PeerMemory>; MAX_RANKS]>::default());
        inboxes[rank] = handle.borrow(&handle);
        self.peers.own().mapped.store(u64::from(inbox.is_some()) << rank, Ordering::Release);
        self.peers.own().tried.store(1 << rank, Ordering::Release);
        self.host_state = None;
        self.on_device = Some(OnDevice {
            inboxes,
            _offer: offer,
            _inbox: inbox,
            state,
            controls,
            device: Arc::clone(device),
        });
        Ok(handle)
    }

    fn new_inbox(&self, device: &dyn Device) -> Result<Region> {
        let inbox = device.gpu().expect("only a GPU has an inbox").allocate_scratch(self.layout.bytes())?;
        let short = self.layout.short_start()..self.layout.collective_start();
        let mut image = vec![0u8; short.len().max(InboxLayout::FLAG_BYTES)];
        // SAFETY: the ranges are within the inbox and the image.
        unsafe {
            copy_and_wait(device, image.as_ptr(), inbox.address().add(short.start), short.len())?;
            self.write_credits(image.as_mut_ptr());
            copy_and_wait(device, image.as_ptr(), inbox.address(), InboxLayout::FLAG_BYTES)?;
        }
        Ok(inbox)
    }

    /// Maps the inboxes that those of `ranks` have published since the last call.
    pub fn map_peers(&mut self, ranks: Ranks) {
        let (Some(on_device), own) = (&mut self.on_device, self.peers.own()) else { return };
        for rank in ranks_in(ranks & !(own.tried.load(Ordering::Relaxed) as Ranks)) {
            let Some(gpu) = self.peers.of(rank).gpu() else { continue };
            if on_device.inboxes[self.segment.rank()].is_some() {
                on_device.inboxes[rank] =
                    gpu.inbox.import(&*on_device.device, (rank, rank), &self.segment, FETCH_TIMEOUT);
                own.mapped.fetch_or(u64::from(on_device.inboxes[rank].is_some()) << rank, Ordering::AcqRel);
            }
            own.tried.fetch_or(1 << rank, Ordering::AcqRel);
        }
    }

    /// Chooses the inboxes that `program` writes and reads, and fills in their `pointers`: for kernels, or else for
    /// the host, which reaches the first half and the state through its GPU.
    pub fn route(&mut self, program: &mut Program, for_kernels: bool, pointers: &mut Pointers) -> Result<()> {
        let (rank, channel) = (self.segment.rank(), Channel::from_index(program.channel.into()));
        let (peers, bytes) = match channel {
            Channel::Collective => {
                let all = self.peers.all();
                let pinned =
                    if self.peers.links().is_some_and(|links| links.is_on_devices) { 0 } else { all };
                (program.to_pinned, program.from_pinned, program.from_device) =
                    (pinned, pinned, all & !pinned);
                (all, self.layout.bytes())
            }
            Channel::To(peer) | Channel::From(peer) => {
                let (own, theirs) = (self.peers.own(), self.peers.of(peer));
                let has = |word: &std::sync::atomic::AtomicU64, rank: usize| {
                    word.load(Ordering::Acquire) >> rank & 1 == 1
                };
                let writes_pinned = !has(&own.mapped, peer);
                if writes_pinned && !has(&own.used_pinned, peer) {
                    own.used_pinned.fetch_or(1 << peer, Ordering::AcqRel);
                }
                // In this order: a rank that has mapped the inbox never starts to use the pinned one.
                let reads_pinned = !has(&theirs.mapped, rank) || has(&theirs.used_pinned, rank);
                program.to_pinned = Ranks::from(writes_pinned) << peer;
                program.from_pinned = Ranks::from(reads_pinned) << peer;
                program.from_device = Ranks::from(has(&own.mapped, rank)) << peer;
                (1 << peer, self.layout.short_start())
            }
        };
        for peer in ranks_in(program.to_pinned | Ranks::from(program.from_pinned != 0) << rank) {
            pointers[MAX_RANKS + peer] = self.pinned_inbox(peer, bytes, for_kernels)?;
        }
        let Some(on_device) = &mut self.on_device else {
            pointers[2 * MAX_RANKS] = self.host_state().cast();
            return Ok(());
        };
        for peer in ranks_in(peers | 1 << rank) {
            pointers[peer] = on_device.inboxes[peer].as_ref().map_or(ptr::null_mut(), |inbox| inbox.address);
        }
        pointers[2 * MAX_RANKS] = on_device.state.address();
        pointers[2 * MAX_RANKS + 1] = on_device.controls.pin(&*on_device.device)?;
        Ok(())
    }

    fn pinned_inbox(&mut self, rank: usize, bytes: usize, for_kernels: bool) -> Result<*mut u8> {
        let mappings = &mut self.pinned[rank];
        if mappings.last().is_none_or(|pages| pages.mapping.bytes() < bytes) {
            let mapping =
                self.segment.map_device_area(CONTROLS_BYTES + rank * Layout::DEVICE_BYTES, bytes)?;
            mappings.push(HostPages { pin: None, mapping: Arc::new(mapping) });
        }
        let pages = mappings.last_mut().expect("one has been made");
        match &self.on_device {
            Some(on_device) if for_kernels => pages.pin(&*on_device.device),
            _ => Ok(pages.mapping.address()),
        }
    }

    fn host_state(&mut self) -> *mut State {
        let counters = Counters { calls: self.origin, slots: [[self.origin; MAX_RANKS]; 2] };
        let new = || {
            let mut state = bytemuck::zeroed_box::<State>();
            state.channels.fill(oxccl_backend::abi::ChannelState { counters, ..Zeroable::zeroed() });
            state
        };
        &raw mut **self.host_state.get_or_insert_with(new)
    }

    /// Once no program can run any more.
    pub fn free(&mut self) {
        (self.pinned, self.on_device) = Default::default();
    }

    /// For tests of counters that wrap. It comes before any other use.
    pub fn start_counters_at(&mut self, origin: u64) -> Result<()> {
        self.origin = origin;
        let inbox = self.pinned_inbox(self.segment.rank(), InboxLayout::FLAG_BYTES, false)?;
        // SAFETY: no peer gives credit before this rank has sent it something.
        unsafe { self.write_credits(inbox) };
        Ok(())
    }

    /// # Safety
    /// The flags of an inbox may be written at `inbox`.
    unsafe fn write_credits(&self, inbox: *mut u8) {
        for offset in (0..MAX_RANKS).flat_map(|peer| [edge_offset(true, peer), edge_offset(false, peer)]) {
            // SAFETY: by this function's own condition.
            unsafe {
                inbox.add(offset + offset_of!(Edge, credit)).cast::<u64>().write_unaligned(self.origin)
            };
        }
    }
}
