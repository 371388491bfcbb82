//! One track's sends and receives over the router: their tags, their groups, and their scratch memory.

use oxccl_backend::transport::{Completion, Fault, Posted, Stream, TAG_MASK, Transfer};
use oxccl_backend::{Queue, Result, Reuse};

use super::Channel;
use super::router::Router;
use crate::algorithms::{self, Topology};
use crate::call::mix;

const LINE: usize = 64;

/// In place of the peer of a transfer that has finished.
const SETTLED: usize = usize::MAX;

/// Transfers that are awaited together.
#[derive(Default)]
struct Group {
    peers: Vec<usize>,
    pending: usize,
    /// Host copies of a device's data, with the place that a received one is for.
    bounces: Vec<(Vec<u8>, Option<*mut u8>)>,
}

/// What a step asks for.
#[derive(Clone, Copy)]
pub(super) struct Order {
    pub sends: bool,
    pub peer: usize,
    pub address: *mut u8,
    pub bytes: usize,
    pub group: usize,
    /// Transfers pair up only if both sides give the same.
    pub digest: u64,
}

pub(super) struct Transfers {
    channel: Channel,
    groups: [Group; Topology::DEPTH],
    /// By peer: the receives and the sends so far.
    counts: Vec<[u64; 2]>,
    /// Reached only through `scratch`.
    _memory: Vec<u8>,
    scratch: *mut u8,
    /// The bounce for the transfer that is about to be posted.
    staged: Option<Vec<u8>>,
    /// Bounces that the device may still be reading.
    retired: Vec<Vec<u8>>,
    /// The first transfer that failed. It stays pending, so that the cause can be found out.
    pub fault: Option<(usize, Fault)>,
}

impl Transfers {
    pub fn new(channel: Channel, ranks: usize, router: &mut Router) -> Result<Self> {
        let (peers, bytes) = match channel {
            Channel::Collective => (ranks, Topology::DEPTH * router.topology.workspace),
            _ => (1, algorithms::STREAM_SCRATCH),
        };
        let (groups, retired) = Default::default();
        let mut memory = vec![0; bytes + LINE];
        let scratch = memory.as_mut_ptr().wrapping_add(memory.as_ptr().align_offset(LINE));
        if channel == Channel::Collective {
            // SAFETY: the engine drops its router before its tracks.
            unsafe { router.register(scratch, bytes)? };
        }
        Ok(Self {
            channel,
            groups,
            counts: vec![[0; 2]; peers],
            _memory: memory,
            scratch,
            staged: None,
            retired,
            fault: None,
        })
    }

    pub fn scratch(&self) -> *mut u8 {
        self.scratch
    }

    /// The track that a completion belongs to, as its [`Channel::lane_index`].
    pub fn lane_of(completion: &Completion) -> Option<usize> {
        ((completion.token >> 32) as usize).checked_sub(1)
    }

    /// Returns false if the transport has no room yet.
    ///
    /// # Safety
    /// The memory is the host's, and is left alone until the group has been awaited.
    pub unsafe fn post(&mut self, order: Order, router: &mut Router) -> Result<bool> {
        let Order { sends, peer, address, bytes, digest, .. } = order;
        let (group, lane) = (&mut self.groups[order.group], self.channel.lane_index());
        let count = &mut self.counts[if lane.is_none() { peer } else { 0 }][usize::from(sends)];
        let slot = group.peers.len() * Topology::DEPTH + order.group;
        let transfer = Transfer {
            peer,
            stream: if lane.is_none() { Stream::Collective } else { Stream::PointToPoint },
            tag: mix(mix(digest, *count), 0) & TAG_MASK,
            address,
            bytes,
            token: (lane.map_or(0, |lane| lane as u64 + 1) << 32) | slot as u64,
        };
        // SAFETY: by this function's own condition.
        match unsafe { router.post(transfer, sends)? } {
            Posted::Busy => return Ok(false),
            Posted::Done => {}
            Posted::Pending => {
                group.peers.push(peer);
                group.pending += 1;
            }
        }
        *count += 1;
        Ok(true)
    }

    /// Starts to copy out what a device is to send. It does so once for each transfer.
    ///
    /// # Safety
    /// The memory is the queue's, and valid until the queue is idle.
    pub unsafe fn stage(&mut self, order: Order, queue: &dyn Queue) -> Result<()> {
        if self.staged.is_some() {
            return Ok(());
        }
        let bounce = self.staged.insert(vec![0; order.bytes]);
        if order.sends && order.bytes > 0 {
            // SAFETY: by this function's own condition; the bounce is kept for as long.
            unsafe { queue.copy(order.address, bounce.as_mut_ptr(), order.bytes, Reuse::Soon)? };
        }
        Ok(())
    }

    /// Like [`post`](Self::post) for a device's memory, once it is staged and the queue is idle.
    pub fn post_bounced(&mut self, order: Order, router: &mut Router) -> Result<bool> {
        self.retired.clear();
        let address = self.staged.as_mut().expect("it was staged").as_mut_ptr();
        // SAFETY: the group keeps the bounce until it has been awaited.
        let posted = unsafe { self.post(Order { address, ..order }, router)? };
        if let Some(bounce) = self.staged.take_if(|_| posted) {
            self.groups[order.group].bounces.push((bounce, (!order.sends).then_some(order.address)));
        }
        Ok(posted)
    }

    pub fn settle(&mut self, completion: Completion) {
        let slot = completion.token as u32 as usize;
        let group = &mut self.groups[slot % Topology::DEPTH];
        let peer = &mut group.peers[slot / Topology::DEPTH];
        match completion.outcome {
            Ok(()) => (*peer, group.pending) = (SETTLED, group.pending - 1),
            Err(fault) => _ = self.fault.get_or_insert((*peer, fault)),
        }
    }

    pub fn is_pending(&self, group: usize) -> bool {
        self.groups[group].pending > 0
    }

    /// The peer of the group's first transfer that has not finished.
    pub fn awaited(&self, group: usize) -> Option<usize> {
        self.groups[group].peers.iter().copied().find(|&peer| peer != SETTLED)
    }

    /// Whether any transfer with `peer` has not finished.
    pub fn awaits(&self, peer: usize) -> bool {
        self.groups.iter().any(|group| group.peers.contains(&peer))
    }

    /// Readies a group that is not pending for more, and hands a device what was received for it.
    ///
    /// # Safety
    /// The places that the group's receives named are still valid for `queue`.
    pub unsafe fn conclude(&mut self, group: usize, queue: Option<&dyn Queue>) -> Result<()> {
        let group = &mut self.groups[group];
        group.peers.clear();
        while let Some(queue) = queue
            && let Some((bounce, destination)) = group.bounces.pop()
        {
            if let Some(destination) = destination.filter(|_| !bounce.is_empty()) {
                let (source, bytes) = (bounce.as_ptr(), bounce.len());
                self.retired.push(bounce);
                // SAFETY: by this function's own condition; the bounce is kept until the queue is idle.
                unsafe { queue.copy(source, destination, bytes, Reuse::Soon)? };
            }
        }
        Ok(())
    }
}
