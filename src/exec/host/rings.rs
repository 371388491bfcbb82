//! The messages of collectives inside a host: raising their flags, and waiting for those of peers.
//!
//! Ranks are named by their indices on the host.

use std::ops::Range;
use std::sync::Arc;
use std::{hint, mem};

use oxccl_backend::ring::Tier;
use oxccl_backend::{Error, Result};

use super::Resources;
use super::poll_delay::PollDelay;
use crate::config::backends::shm::{Outboxes, Ring, Segment, Stamp, prefetch_for_writing};
use crate::control::history::History;
use crate::memory::PeerInput;
use crate::plan::{Exchange, Kind, LINE, Location, Swap, Turns};

/// A new wait polls this often, some microseconds in all, before the engine moves on to other work.
const EAGER_POLLS: u32 = 64;

/// Beyond this, the processor's own prefetcher has time to start.
const MAX_PREPARED_BYTES: usize = 16 << 10;

/// About what a receiver has still to read when its sender has finished.
const MAX_RECLAIMED_BYTES: usize = 64 << 10;

/// A flag with all that raising it takes, so that it can wait for a device while later exchanges begin.
#[derive(Clone, Copy)]
pub(super) struct Flag {
    /// The ring's number for the message.
    number: u64,
    /// With a stamp it publishes the message, and with none it releases the peers' messages.
    stamp: Option<Stamp>,
    follows_reads_in_place: bool,
}

pub(crate) struct Rings {
    /// Keeps the rings mapped.
    segment: Arc<Segment>,
    outboxes: Outboxes<'static>,
    /// Where each rank's input is, if some rank shares a buffer.
    inputs: Vec<PeerInput>,
    own: Ring<'static>,
    own_index: usize,
    /// Each rank's scalar for a pre-multiplied sum, from its message 0.
    pub scales: Vec<u64>,
    pub needs_scales: bool,
    exchange: Exchange,
    /// The ring's number for the exchange's message 0.
    base: u64,
    turns: Turns,
    poll_delay: PollDelay,
    /// The next wait is the first of a short exchange.
    delays_poll: bool,
    /// Every reader is known to have released this many messages.
    credit: u64,
    /// Some peer shares a buffer in this exchange.
    reads_in_place: bool,
    /// The communicator's rank that the current wait is for.
    pub awaited: Option<usize>,
}

impl Rings {
    pub fn new(segment: &Arc<Segment>) -> Self {
        // SAFETY: the segment is kept for as long as the rings, which are never handed out.
        let mapped: &'static Segment = unsafe { &*Arc::as_ptr(segment) };
        Self {
            segment: Arc::clone(segment),
            outboxes: mapped.outboxes(),
            inputs: vec![PeerInput::Staged; segment.ranks()],
            own: mapped.outbox(segment.rank()),
            own_index: segment.rank(),
            scales: vec![0; segment.ranks()],
            needs_scales: false,
            exchange: Exchange::default(),
            base: 0,
            turns: Turns::default(),
            poll_delay: PollDelay::new(segment.ranks()),
            delays_poll: false,
            credit: 0,
            reads_in_place: false,
            awaited: None,
        }
    }

    #[inline(always)]
    pub fn begin(&mut self, exchange: &Exchange) {
        (self.exchange, self.reads_in_place) = (*exchange, false);
        // A lone receiver's poll holds up no other reader.
        let has_rivals =
            !exchange.kind.has_root() || exchange.kind.only_root_sends() && self.inputs.len() > 2;
        self.delays_poll = exchange.is_short && has_rivals;
    }

    /// Before the wait for the operands of a reduction: takes back the lines of the message that will hold its result.
    #[inline(never)]
    pub fn prepare_result(&self, rank: usize, message: usize, offset: usize, bytes: usize) {
        if self.awaited.is_none() && bytes <= MAX_PREPARED_BYTES {
            self.own.prepare_to_write(self.base + message as u64, 0);
            prefetch_lines(self.payload(rank, message, offset), bytes);
        }
    }

    /// Peers still share the lines of the next message. Taking them back now, while nobody waits for this
    /// rank, saves the next exchange a round trip. It is likely to write as much as this one has.
    #[inline(always)]
    pub fn end(&mut self, staged: usize) {
        let Exchange { kind, messages, tier, swapped_messages, .. } = self.exchange;
        if self.swaps() {
            self.turns.pass(self.base, swapped_messages);
        }
        self.base += messages as u64;
        self.exchange.is_short = false;
        self.own.prepare_to_write(self.base, if tier == Tier::Cell { staged } else { 0 });
        if tier == Tier::Slot && kind.has_root() && !self.swaps() && staged > 0 {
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

    /// Whether all the peers read the whole of this rank's messages, as the root of a broadcast writes them.
    #[inline(always)]
    pub fn has_many_readers(&self) -> bool {
        self.exchange.kind == Kind::Broadcast && self.inputs.len() > 2
    }

    #[inline(always)]
    pub fn is_short(&self) -> bool {
        self.exchange.is_short
    }

    #[inline(always)]
    fn swaps(&self) -> bool {
        self.exchange.swap != Swap::Never
    }

    #[inline(always)]
    pub fn payload(&self, rank: usize, message: usize, offset: usize) -> *mut u8 {
        let Location { holder, tier, number, offset } =
            self.exchange.locate(self.turns, self.base, rank, message, offset);
        self.outboxes.of(holder).payload(number, tier).wrapping_add(offset)
    }

    /// Asks for all the lines of a short part of a slot at once. A copy would wait for a few at a time.
    #[inline(always)]
    pub fn prepare_to_write(&self, part: *mut u8, bytes: usize) {
        if self.exchange.tier == Tier::Slot && bytes <= MAX_PREPARED_BYTES {
            prefetch_lines(part, bytes);
        }
    }

    #[inline(always)]
    pub fn input(&self, rank: usize) -> PeerInput {
        if self.reads_in_place { self.inputs[rank] } else { PeerInput::Staged }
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
        if self.reads_in_place || self.swaps() {
            return self.find_moved_offers(message, offset, origin, addresses);
        }
        let in_ring = self.own.payload_offset(self.base + message as u64, self.exchange.tier) + offset;
        for (rank, ring) in self.outboxes.each(0..addresses.len()) {
            addresses[rank] = ring.start().wrapping_add(in_ring);
        }
    }

    #[inline(never)]
    fn find_moved_offers(&self, message: usize, offset: usize, origin: usize, addresses: &mut [*const u8]) {
        for (rank, address) in addresses.iter_mut().enumerate() {
            *address = match self.input(rank) {
                PeerInput::Mapped(start) => start.wrapping_add(origin),
                _ => self.payload(rank, message, offset),
            };
        }
    }

    #[inline(always)]
    pub(super) fn signal(&self, message: usize, stamp: Stamp) -> Flag {
        Flag { stamp: Some(stamp), ..self.release(message) }
    }

    #[inline(always)]
    pub(super) fn release(&self, message: usize) -> Flag {
        Flag { number: self.base + message as u64, stamp: None, follows_reads_in_place: self.reads_in_place }
    }

    #[inline(always)]
    pub(super) fn raise(&self, Flag { number, stamp, follows_reads_in_place }: Flag) -> Result<()> {
        if follows_reads_in_place {
            self.segment.check_reads()?;
        }
        match stamp {
            Some(stamp) => self.own.header(number).publish(number, stamp),
            None => self.own.released().set(number + 1),
        }
        self.segment.wake_watchers();
        Ok(())
    }

    #[inline(always)]
    pub fn claim(&mut self, message: usize, resources: &Resources) -> bool {
        let needed = self.exchange.tier.credit_for(self.base + message as u64);
        self.credit >= needed || self.await_credit(needed, resources)
    }

    #[inline(always)]
    pub fn drain(&mut self, message: usize, resources: &Resources) -> bool {
        self.await_credit(self.base + message as u64 + 1, resources)
    }

    fn await_credit(&mut self, needed: u64, resources: &Resources) -> bool {
        self.await_each(0..self.inputs.len(), resources, |ring| ring.released().get() >= needed)
            && self.renew_credit() >= needed
    }

    fn renew_credit(&mut self) -> u64 {
        self.credit = u64::MAX;
        for (index, ring) in self.outboxes.each(0..self.inputs.len()) {
            if index != self.own_index {
                self.credit = self.credit.min(ring.released().get());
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
        let (indices, number) = (ranks.clone(), self.base + message as u64);
        let delays_poll = mem::take(&mut self.delays_poll) && resources.spins;
        if delays_poll {
            self.poll_delay.wait();
        }
        let misses = self.count_misses(indices.clone(), resources, |ring| ring.header(number).holds(number));
        if delays_poll {
            self.poll_delay.learn(misses.unwrap_or(EAGER_POLLS));
        }
        if misses.is_none() {
            return Ok(false);
        }
        if message > 0 {
            return Ok(true);
        }
        if indices.len() == self.inputs.len() {
            // A rank begins an exchange only after it has released everything before it.
            self.credit = self.credit.max(number);
        }
        // Mostly every digest is this rank's own and no rank shares a buffer.
        let (own, digest, mut unusual) = (self.own_index, ours.digest, 0);
        for (index, ring) in self.outboxes.each(indices.clone()) {
            if index != own {
                let header = ring.header(number);
                unusual |= (header.digest() ^ digest) | header.zero_copy();
            }
        }
        if unusual != 0 || self.needs_scales {
            self.read_stamps(indices, ours, resources)?;
        }
        Ok(true)
    }

    #[inline(never)]
    fn read_stamps(&mut self, indices: Range<usize>, ours: &Stamp, resources: &Resources) -> Result<()> {
        for index in indices {
            let stamp = if index == self.own_index {
                Stamp { zero_copy: 0, ..*ours }
            } else {
                self.outboxes.of(index).header(self.base).stamp()
            };
            if stamp.digest != ours.digest {
                return Err(self.mismatch(index, resources));
            }
            (self.inputs[index], self.scales[index]) = (PeerInput::Staged, stamp.note);
            if stamp.zero_copy != 0 {
                self.inputs[index] =
                    resources.zero_copy.resolve(resources.rank_at(index), stamp.zero_copy)?;
                self.reads_in_place = true;
                self.exchange.is_short &= matches!(self.inputs[index], PeerInput::Mapped(_));
            }
        }
        Ok(())
    }

    /// Explains why the digest on a peer's message is not this rank's.
    #[cold]
    fn mismatch(&self, peer: usize, resources: &Resources) -> Error {
        let [own, other] = [self.own_index, peer]
            .map(|index| History::of(resources.rank_at(index), self.segment.journal(index)));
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

    /// How many polls were in vain before all were ready, or `None` if some still are not.
    #[inline(always)]
    fn count_misses(
        &mut self,
        indices: Range<usize>,
        resources: &Resources,
        is_ready: impl Fn(Ring<'_>) -> bool,
    ) -> Option<u32> {
        let (outboxes, own) = (self.outboxes, self.own_index);
        let is_eager = self.awaited.is_none() && resources.spins;
        let mut misses = if is_eager { 0 } else { EAGER_POLLS };
        loop {
            // Every flag is read, not just up to the first that is missing, so that the cache misses overlap.
            let mut missing = own;
            for (index, ring) in outboxes.each(indices.clone()) {
                if index != own {
                    missing = hint::select_unpredictable(is_ready(ring), missing, index);
                }
            }
            if missing == own {
                self.awaited = None;
                return Some(misses);
            }
            if misses < EAGER_POLLS {
                misses += 1;
                hint::spin_loop();
                continue;
            }
            self.awaited = Some(resources.rank_at(missing));
            if !resources.is_about_to_sleep {
                return None;
            }
            // Asks for a wake-up call, and closes the gap in which the peer may have signalled.
            self.segment.watch(missing);
            if !is_ready(outboxes.of(missing)) {
                return None;
            }
        }
    }
}

#[inline(always)]
fn prefetch_lines(start: *mut u8, bytes: usize) {
    (0..bytes).step_by(LINE).for_each(|offset| prefetch_for_writing(start.wrapping_add(offset)));
}
