//! One channel's messages on one host: raising their flags, and waiting for those of peers.

use std::ops::Range;
use std::sync::Arc;
use std::{hint, mem};

use crate::config::backends::shm::{Ring, Segment, Stamp, prefetch_for_writing};
use oxccl_backend::ring::Tier;
use oxccl_backend::{Fold, Result};

use super::Resources;
use super::poll_delay::PollDelay;
use crate::control::history;
use crate::memory::PeerInput;
use crate::plan::call::{Call, Channel};
use crate::plan::{LINE, Plan, Swap, Turns};

/// A wait that has just begun looks this often, some microseconds in all, before the engine moves on.
const EAGER_LOOKS: u32 = 64;

/// Beyond this, the processor's own prefetcher has time to start.
const MAX_PREPARED_BYTES: usize = 16 << 10;

/// About what a receiver has still to read when its sender has finished.
const MAX_RECLAIMED_BYTES: usize = 64 << 10;

struct Peer {
    ring: Ring<'static>,
    input: PeerInput,
}

pub(crate) struct Rings {
    channel: Channel,
    /// Keeps the rings mapped.
    segment: Arc<Segment>,
    /// By rank. A lane has only its other end.
    peers: Vec<Peer>,
    own: Ring<'static>,
    /// The rank of the first of `peers`, and what makes an index of a rank.
    first_rank: usize,
    index_mask: usize,
    /// The index not to wait for. Only on a lane can a rank wait for itself.
    own_index: usize,
    /// By rank: the note on its message 0.
    pub notes: Vec<u64>,
    needs_notes: bool,
    /// The channel's number for the current plan's message 0.
    base: u64,
    tier: Tier,
    swap: Swap,
    swapped_messages: usize,
    turns: Turns,
    poll_delay: PollDelay,
    /// The next wait is the first of a short call.
    holds_back: bool,
    /// The plan is one message that fits a cell.
    is_short: bool,
    /// Every reader is known to have released this many messages.
    credit: u64,
    /// Some peer shares_input its input in this call.
    reads_in_place: bool,
    /// The rank that the last wait was for, while that wait lasts.
    pub awaited: Option<usize>,
    /// Every rank reads every other's message 0 in this call.
    all_hear_all: bool,
}

impl Rings {
    pub fn new(channel: Channel, segment: &Arc<Segment>) -> Self {
        // SAFETY: the segment is kept for as long as the rings, which are never handed out.
        let mapped: &'static Segment = unsafe { &*Arc::as_ptr(segment) };
        let ranks = channel.ranks(segment);
        let is_pair = channel != Channel::Collective;
        // Across hosts, lanes carry transfers, and no mailbox is used.
        let has_ring = |&rank: &usize| rank < segment.ranks();
        let peer = |rank| Peer { ring: mapped.outbox(rank), input: PeerInput::Staged };
        let peers: Vec<_> = ranks.clone().filter(has_ring).map(peer).collect();
        let (index_mask, own_index) = if is_pair { (0, usize::MAX) } else { (!0, segment.rank()) };
        Self {
            channel,
            segment: Arc::clone(segment),
            own: peers.get(own_index & index_mask).map_or(mapped.outbox(segment.rank()), |peer| peer.ring),
            notes: vec![0; peers.len()],
            needs_notes: false,
            peers,
            first_rank: ranks.start,
            index_mask,
            own_index,
            base: 0,
            tier: Tier::Line,
            swap: Swap::Never,
            swapped_messages: 0,
            turns: Turns::default(),
            poll_delay: PollDelay::new(ranks.len()),
            holds_back: false,
            is_short: false,
            credit: 0,
            reads_in_place: false,
            awaited: None,
            all_hear_all: false,
        }
    }

    #[inline(always)]
    pub fn begin(&mut self, call: &Call, plan: &Plan) {
        (self.tier, self.swap, self.is_short) = (plan.tier, plan.swap, plan.is_short());
        (self.reads_in_place, self.all_hear_all) = (false, !call.kind.has_root());
        self.swapped_messages = plan.swapped_messages;
        // A lone receiver's look holds up no other reader.
        let has_rivals = self.all_hear_all || call.kind.only_root_sends() && self.peers.len() > 2;
        self.holds_back = self.is_short && has_rivals && !self.is_pair();
        self.needs_notes = call.fold == Fold::PreMulSum || self.is_pair();
    }

    /// Peers still share the lines of the next message. Taking them back now, while nobody waits for this
    /// rank, saves the next call a round trip. It is likely to write as much as this one has.
    #[inline(always)]
    pub fn end(&mut self, messages: usize, staged: usize) {
        if self.swaps() && messages > 0 {
            self.turns.pass(self.base, self.swapped_messages);
        }
        self.base += messages as u64;
        if !matches!(self.channel, Channel::From(_)) {
            self.own.prepare_to_write(self.base, if self.tier == Tier::Cell { staged } else { 0 });
        }
        if self.tier == Tier::Slot && !self.all_hear_all && !self.swaps() && staged > 0 {
            self.reclaim_slot(staged.min(MAX_RECLAIMED_BYTES));
        }
    }

    /// Takes back the start of the next slot. That is slow, and so is for a rank that has only sent: its receivers are
    /// still reading.
    #[inline(never)]
    fn reclaim_slot(&mut self, bytes: usize) {
        let needed = Tier::Slot.credit_for(self.base);
        if self.credit >= needed || self.renew_credit() >= needed {
            prefetch_lines(self.own.payload(self.base, Tier::Slot), bytes);
        }
    }

    #[inline(always)]
    pub fn is_short(&self) -> bool {
        self.is_short
    }

    #[inline(always)]
    fn is_pair(&self) -> bool {
        self.index_mask == 0
    }

    #[inline(always)]
    fn swaps(&self) -> bool {
        self.swap != Swap::Never
    }

    #[inline(always)]
    pub fn payload(&self, rank: usize, message: usize, offset: usize) -> *mut u8 {
        let number = self.base + message as u64;
        let (holder, offset) = if self.swaps() {
            self.swap.locate(rank, offset, self.turns.is_swapped(self.base, message))
        } else {
            (rank, offset)
        };
        self.peers[holder & self.index_mask].ring.payload(number, self.tier).wrapping_add(offset)
    }

    /// Asks for all the lines of a short part of a slot at once. A copy would wait for a few at a time.
    #[inline(always)]
    pub fn prepare_to_write(&self, part: *mut u8, bytes: usize) {
        if self.tier == Tier::Slot && bytes <= MAX_PREPARED_BYTES {
            prefetch_lines(part, bytes);
        }
    }

    #[inline(always)]
    pub fn input(&self, rank: usize) -> PeerInput {
        if self.reads_in_place { self.peers[rank & self.index_mask].input } else { PeerInput::Staged }
    }

    /// As if so many messages had been written and read.
    #[cfg(test)]
    pub fn skip_to(&mut self, messages: u64) {
        self.base = messages;
        self.own.released().set(messages);
    }

    /// Where each rank's [`Operand::Offer`](crate::plan::Operand::Offer) lies.
    #[inline(always)]
    pub fn find_offers(&self, message: usize, offset: usize, origin: usize, addresses: &mut [*const u8]) {
        let in_ring = self.own.payload_offset(self.base + message as u64, self.tier) + offset;
        for (rank, (address, peer)) in addresses.iter_mut().zip(&self.peers).enumerate() {
            *address = match peer.input {
                PeerInput::Mapped(start) if self.reads_in_place => start.wrapping_add(origin),
                _ if self.swaps() => self.payload(rank, message, offset),
                _ => peer.ring.start().wrapping_add(in_ring),
            };
        }
    }

    #[inline(always)]
    pub fn signal(&self, message: usize, stamp: Stamp) {
        let number = self.base + message as u64;
        self.own.header(number).publish(number, stamp);
        self.segment.wake_watchers();
    }

    #[inline(always)]
    pub fn release(&self, message: usize) {
        self.own.released().set(self.base + message as u64 + 1);
        self.segment.wake_watchers();
    }

    #[inline(always)]
    pub fn confirm(&self) -> Result<()> {
        if self.reads_in_place { self.segment.check_reads() } else { Ok(()) }
    }

    #[inline(always)]
    pub fn claim(&mut self, message: usize, resources: &Resources) -> bool {
        let needed = self.tier.credit_for(self.base + message as u64);
        self.credit >= needed || self.await_credit(needed, resources)
    }

    #[inline(always)]
    pub fn drain(&mut self, message: usize, resources: &Resources) -> bool {
        self.await_credit(self.base + message as u64 + 1, resources)
    }

    fn await_credit(&mut self, needed: u64, resources: &Resources) -> bool {
        self.await_each(0..self.peers.len(), resources, |ring| ring.released().get() >= needed)
            && self.renew_credit() >= needed
    }

    fn renew_credit(&mut self) -> u64 {
        self.credit = u64::MAX;
        for (index, peer) in self.peers.iter().enumerate() {
            if index != self.own_index {
                self.credit = self.credit.min(peer.ring.released().get());
            }
        }
        self.credit
    }

    #[inline(always)]
    pub fn wait(
        &mut self,
        ranks: &Range<usize>,
        message: usize,
        ours: &Stamp,
        resources: &Resources,
    ) -> Result<bool> {
        let (indices, number) =
            (ranks.start - self.first_rank..ranks.end - self.first_rank, self.base + message as u64);
        let holds_back = mem::take(&mut self.holds_back) && resources.spins;
        if holds_back {
            self.poll_delay.hold_back();
        }
        let misses = self.count_misses(indices.clone(), resources, |ring| ring.header(number).holds(number));
        if holds_back {
            self.poll_delay.learn(misses.unwrap_or(EAGER_LOOKS));
        }
        if misses.is_none() {
            return Ok(false);
        }
        if message > 0 {
            return Ok(true);
        }
        if indices.len() == self.peers.len() && !self.is_pair() {
            // A rank opens a call only after it has released everything before it.
            self.credit = self.credit.max(number);
        }
        // Mostly every digest is this rank's own and nobody shares_input, and that is all there is to know.
        let (own, mut unusual) = (self.own_index.wrapping_sub(indices.start), 0);
        for (index, peer) in self.peers[indices.clone()].iter().enumerate() {
            if index != own {
                let stamp = peer.ring.header(number).stamp();
                unusual |= (stamp.digest ^ ours.digest) | stamp.zero_copy;
            }
        }
        if unusual != 0 || self.needs_notes {
            self.read_stamps(indices, ours, resources)?;
        }
        Ok(true)
    }

    #[inline(never)]
    fn read_stamps(&mut self, indices: Range<usize>, ours: &Stamp, resources: &Resources) -> Result<()> {
        // On a lane the note is the count and the type. In a collective it is the rank's own scalar.
        let shared_note = if self.is_pair() { u64::MAX } else { 0 };
        for index in indices {
            let (rank, peer) = (self.first_rank + index, &mut self.peers[index]);
            let stamp = if index == self.own_index {
                Stamp { zero_copy: 0, ..*ours }
            } else {
                peer.ring.header(self.base).stamp()
            };
            if stamp.digest != ours.digest || (stamp.note ^ ours.note) & shared_note != 0 {
                return Err(self.mismatch(resources, rank));
            }
            (peer.input, self.notes[index]) = (PeerInput::Staged, stamp.note);
            if stamp.zero_copy != 0 {
                (peer.input, self.reads_in_place) =
                    (resources.zero_copy.resolve(rank, stamp.zero_copy)?, true);
            }
        }
        Ok(())
    }

    /// Explains why the stamp on a message from `peer` is not the one expected.
    #[cold]
    fn mismatch(&self, resources: &Resources, peer: usize) -> oxccl_backend::Error {
        let history = |rank, index| history::History::of(rank, self.segment.journal(index));
        let (own, other) = (history(resources.rank, self.own_index), history(peer, peer));
        own.first_difference(other).unwrap_or_else(|| own.out_of_step(other))
    }

    /// Whether `is_ready` holds for each of these peers.
    #[inline(always)]
    fn await_each(
        &mut self,
        indices: Range<usize>,
        resources: &Resources,
        is_ready: impl Fn(Ring<'_>) -> bool,
    ) -> bool {
        self.count_misses(indices, resources, is_ready).is_some()
    }

    /// How many looks were in vain before all were ready, or `None` if some still are not.
    #[inline(always)]
    fn count_misses(
        &mut self,
        indices: Range<usize>,
        resources: &Resources,
        is_ready: impl Fn(Ring<'_>) -> bool,
    ) -> Option<u32> {
        let peers = &self.peers[indices.clone()];
        let own = self.own_index.wrapping_sub(indices.start);
        let is_eager = self.awaited.is_none() && resources.spins && !self.is_pair();
        let mut misses = if is_eager { 0 } else { EAGER_LOOKS };
        loop {
            // Every flag is read, not just up to the first that is missing, so that the cache misses overlap.
            let (mut missing, mut index) = (usize::MAX, 0);
            while index < peers.len() {
                if index != own {
                    missing = hint::select_unpredictable(is_ready(peers[index].ring), missing, index);
                }
                index += 1;
            }
            let Some(peer) = peers.get(missing) else {
                self.awaited = None;
                return Some(misses);
            };
            if misses < EAGER_LOOKS {
                misses += 1;
                hint::spin_loop();
                continue;
            }
            let rank = self.first_rank + indices.start + missing;
            self.awaited = Some(rank);
            if !resources.is_about_to_sleep {
                return None;
            }
            // Asks for a wake-up call, and closes the gap in which the peer may have signalled.
            self.segment.watch(rank);
            if !is_ready(peer.ring) {
                return None;
            }
        }
    }
}

#[inline(always)]
fn prefetch_lines(start: *mut u8, bytes: usize) {
    (0..bytes).step_by(LINE).for_each(|offset| prefetch_for_writing(start.wrapping_add(offset)));
}
