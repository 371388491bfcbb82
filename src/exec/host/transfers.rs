//! The transfers of collectives: their tags, their groups, and their scratch memory.

use oxccl_backend::transport::{Completion, Fault, Posted, Stream, TAG_MASK, Transfer};
use oxccl_backend::{Device, Result, mix};

use super::{Resources, Router};
use crate::config::backends::shm::Segment;
use crate::memory::{Block, Bounces, Staging};
use crate::plan::Link;

/// In place of the peer of a transfer that has finished.
const SETTLED: usize = usize::MAX;

/// Transfers that are awaited together.
#[derive(Default)]
struct Group {
    peers: Vec<usize>,
    pending: usize,
    bounces: Bounces,
}

/// What a step asks for.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub sends: bool,
    pub peer: usize,
    pub address: *mut u8,
    pub bytes: usize,
    pub group: usize,
}

pub(crate) struct Transfers {
    groups: [Group; Link::MAX_DEPTH],
    /// By peer: the receives and the sends so far.
    counts: Vec<[u64; 2]>,
    scratch: Block,
    /// The first transfer that failed. It stays pending, so that the cause can be found out.
    pub fault: Option<(usize, Fault)>,
}

impl Transfers {
    pub fn new(ranks: usize, router: &mut Router, segment: &Segment) -> Self {
        let bytes = router.topology.scratch();
        let scratch = Block::new(bytes);
        for (address, bytes) in [(scratch.start(), bytes), segment.own_outbox_pages()] {
            // SAFETY: the engine drops its router before its queues and its segment.
            unsafe { router.register(address, bytes) };
        }
        Self { groups: Default::default(), counts: vec![[0; 2]; ranks], scratch, fault: None }
    }

    #[cfg(test)]
    pub fn skip_to(&mut self, count: u64) {
        self.counts.fill([count; 2]);
    }

    pub fn scratch(&self) -> *mut u8 {
        self.scratch.start()
    }

    pub fn pin_scratch(&mut self, device: &dyn Device) {
        self.scratch.pin(device);
    }

    /// Transfers pair up only if both sides give the same `digest`. Returns false if the transport has no room yet.
    ///
    /// # Safety
    /// The memory is the host's, and is left alone until the group has been awaited.
    pub unsafe fn post(&mut self, order: Order, digest: u64, router: &mut Router) -> Result<bool> {
        let Order { sends, peer, address, bytes, .. } = order;
        let (group, count) = (&mut self.groups[order.group], &mut self.counts[peer][usize::from(sends)]);
        let slot = group.peers.len() * Link::MAX_DEPTH + order.group;
        let transfer = Transfer {
            peer,
            stream: Stream::Collective,
            tag: mix(mix(digest, *count), 0) & TAG_MASK,
            address,
            bytes,
            token: slot as u64,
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

    /// Says where on the host a transfer of the device's memory is to go or come from.
    ///
    /// # Safety
    /// The memory is valid until the device is idle.
    pub unsafe fn bounce(
        &mut self,
        order: Order,
        device: &dyn Device,
        resources: &mut Resources,
    ) -> Result<*mut u8> {
        let (bounces, take_block) =
            (&mut self.groups[order.group].bounces, &mut |bytes| resources.take_block(bytes, device));
        // SAFETY: by this function's own condition.
        unsafe { bounces.add((order.address, order.bytes), order.sends, device, take_block) }
    }

    /// Once the device is idle.
    pub fn give_back_bounces(&mut self, staging: &mut Staging) {
        self.groups.iter_mut().for_each(|group| group.bounces.give_back(&mut staging.spare_blocks));
    }

    pub fn settle(&mut self, completion: Completion) {
        let slot = completion.token as u32 as usize;
        let group = &mut self.groups[slot % Link::MAX_DEPTH];
        let peer = &mut group.peers[slot / Link::MAX_DEPTH];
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
    /// The ranges that the group's receives named are still valid for `device`.
    pub unsafe fn conclude(&mut self, group: usize, device: Option<&dyn Device>) -> Result<()> {
        let group = &mut self.groups[group];
        group.peers.clear();
        // SAFETY: by this function's own condition.
        device.map_or(Ok(()), |device| unsafe { group.bounces.deliver(device) })
    }
}
