//! Carries out steps: turns places into addresses, hands work to a queue, and raises and reads flags.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr;

use oxccl_backend::{Fold, Mark, Queue, Reduction, Result, Reuse};
use oxccl_shm::{Segment, Stamp, Tier};

use super::{Channel, Context, health};
use crate::algorithms::{Place, Step};
use crate::call::Call;

pub(super) struct Executor {
    pub channel: Channel,
    /// On this rank's messages. The peers' must have the same digest.
    pub stamp: Stamp,
    /// The rank that the last wait was for.
    pub awaited: usize,
    /// The channel's number for the current plan's message 0.
    base: u64,
    tier: Tier,
    reuse: Reuse,
    /// Every reader is known to have released this many messages.
    credit: u64,
    /// Flags that wait for the device to reach a mark.
    deferred: VecDeque<(Option<Mark>, Step)>,
    /// By rank: its lent input, or null.
    lent: Vec<*const u8>,
    borrows: bool,
    /// By rank: the note on its message 0.
    scales: Vec<u64>,
    sources: Vec<*const u8>,
}

// SAFETY: the pointers are to shared mappings and to a call's buffers, which any thread may use.
unsafe impl Send for Executor {}

impl Executor {
    pub fn new(channel: Channel, segment: &Segment) -> Self {
        let ranks = channel.ranks(segment).len();
        Self {
            channel,
            stamp: Stamp::default(),
            awaited: 0,
            base: 0,
            tier: Tier::Line,
            reuse: Reuse::Soon,
            credit: 0,
            deferred: VecDeque::new(),
            lent: vec![ptr::null(); ranks],
            borrows: false,
            scales: vec![0; ranks],
            sources: vec![ptr::null(); ranks],
        }
    }

    #[inline]
    pub fn begin(&mut self, tier: Tier, reuse: Reuse, loan: u64) {
        (self.tier, self.reuse, self.stamp.loan, self.borrows) = (tier, reuse, loan, false);
    }

    #[inline]
    pub fn end(&mut self, messages: usize) {
        self.base += messages as u64;
    }

    /// Returns whether the step is done. If not, it can be tried again.
    #[inline]
    pub fn run(&mut self, step: &Step, call: &Call, context: &Context) -> Result<bool> {
        let segment = &*context.segment;
        match *step {
            Step::Claim(message) => {
                return Ok(self.await_credit(self.tier.credit_for(self.number(message)), context));
            }
            Step::Drain(message) => return Ok(self.await_credit(self.number(message) + 1, context)),
            Step::Wait { ref ranks, message } => return self.await_message(ranks.clone(), message, context),
            Step::Copy { from, to, bytes } => {
                let (source, destination) =
                    (self.address(from, call, segment), self.address(to, call, segment));
                let reuse = self.reuse_of(to);
                // SAFETY: the algorithms keep within the buffers and the messages that they have claimed
                // or awaited, and the job is not finished until the queue is.
                unsafe {
                    match call.queue {
                        None => context.host.copy(source, destination, bytes, reuse)?,
                        Some(queue) => queue.as_ref().copy(source, destination, bytes, reuse)?,
                    }
                }
            }
            Step::Reduce { message, offset, origin, to, bytes } => {
                for rank in 0..self.sources.len() {
                    let offer = Place::Offer { rank, message, offset, origin };
                    let place = if rank == segment.rank() { Place::Input(origin) } else { offer };
                    self.sources[rank] = self.address(place, call, segment);
                }
                if call.fold == Fold::PreMulSum {
                    self.scales[segment.rank()] = call.scale;
                }
                let reduction = Reduction {
                    data_type: call.data_type,
                    fold: call.fold,
                    sources: &self.sources,
                    scales: &self.scales,
                    destination: self.address(to, call, segment),
                    count: bytes >> call.data_type.size().trailing_zeros(),
                    reuse: self.reuse_of(to),
                };
                // SAFETY: as for a copy.
                unsafe {
                    match call.queue {
                        None => context.host.reduce(&reduction)?,
                        Some(queue) => queue.as_ref().reduce(&reduction)?,
                    }
                }
            }
            Step::Signal(_) | Step::Release(_) | Step::Confirm => match queue_of(call) {
                None => self.raise(step, segment)?,
                Some(queue) => self.defer(step.clone(), queue, segment)?,
            },
        }
        Ok(true)
    }

    #[inline]
    fn raise(&self, step: &Step, segment: &Segment) -> Result<()> {
        let ring = self.channel.ring(segment, segment.rank());
        match *step {
            Step::Signal(message) => {
                ring.header(self.number(message)).publish(self.number(message), self.stamp)
            }
            Step::Release(message) => ring.released().set(self.number(message) + 1),
            _ if self.borrows => return segment.check_reads(),
            _ => return Ok(()),
        }
        segment.wake_watchers();
        Ok(())
    }

    #[cold]
    fn defer(&mut self, step: Step, queue: &dyn Queue, segment: &Segment) -> Result<()> {
        self.deferred.push_back((queue.mark()?, step));
        self.raise_deferred(queue, segment).map(drop)
    }

    /// Raises the flags whose work the device has finished. Returns whether there were any.
    pub fn raise_deferred(&mut self, queue: &dyn Queue, segment: &Segment) -> Result<bool> {
        let before = self.deferred.len();
        while let Some((mark, step)) = self.deferred.front()
            && mark.map_or(Ok(true), |mark| queue.has_reached(mark))?
        {
            self.raise(step, segment)?;
            self.deferred.pop_front();
        }
        Ok(self.deferred.len() < before)
    }

    #[inline]
    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    #[inline]
    fn await_credit(&mut self, needed: u64, context: &Context) -> bool {
        let (channel, segment) = (self.channel, &*context.segment);
        let released = |rank| channel.ring(segment, rank).released().get();
        while self.credit < needed {
            let readers = channel.peers(segment, channel.ranks(segment));
            let slowest = readers.map(|rank| (released(rank), rank)).min();
            (self.credit, self.awaited) = slowest.unwrap_or((u64::MAX, 0));
            if self.credit < needed && !look_again(context, self.awaited, || released(self.awaited) >= needed)
            {
                return false;
            }
        }
        true
    }

    #[inline]
    fn await_message(&mut self, ranks: Range<usize>, message: usize, context: &Context) -> Result<bool> {
        let (channel, segment, number) = (self.channel, &*context.segment, self.number(message));
        let header = |rank| channel.ring(segment, rank).header(number);
        let peers = || channel.peers(segment, ranks.clone());
        // Every flag is read, not just up to the first that is missing, so that the cache misses overlap.
        while let Some(missing) = peers().filter(|&rank| !header(rank).holds(number)).last() {
            self.awaited = missing;
            if !look_again(context, missing, || header(missing).holds(number)) {
                return Ok(false);
            }
        }
        if message > 0 {
            return Ok(true);
        }
        for rank in peers() {
            let stamp = header(rank).stamp();
            if stamp.digest != self.stamp.digest
                || channel != Channel::Collective && stamp.note != self.stamp.note
            {
                return Err(health::mismatch(segment, channel, rank, self.stamp, stamp));
            }
            let lent = if stamp.loan == 0 { ptr::null() } else { context.loans.resolve(rank, stamp.loan)? };
            self.borrows |= stamp.loan != 0;
            let index = self.index(rank);
            (self.lent[index], self.scales[index]) = (lent, stamp.note);
        }
        if channel == Channel::Collective && ranks.len() == segment.ranks() {
            // A rank opens a call only after it has released everything before it.
            self.credit = self.credit.max(number);
        }
        Ok(true)
    }

    #[inline]
    fn address(&self, place: Place, call: &Call, segment: &Segment) -> *mut u8 {
        let (start, offset) = match place {
            Place::Input(offset) => (call.input.address, offset),
            Place::Output(offset) => (call.output.address, offset),
            Place::Offer { rank, origin, .. } if !self.lent[self.index(rank)].is_null() => {
                (self.lent[self.index(rank)].cast_mut(), origin)
            }
            Place::Message { rank, message, offset } | Place::Offer { rank, message, offset, .. } => {
                (self.channel.ring(segment, rank).payload(self.number(message), self.tier), offset)
            }
        };
        start.wrapping_add(offset)
    }

    #[inline]
    fn reuse_of(&self, destination: Place) -> Reuse {
        if matches!(destination, Place::Output(_)) { self.reuse } else { Reuse::Soon }
    }

    #[inline]
    fn number(&self, message: usize) -> u64 {
        self.base + message as u64
    }

    /// A lane keeps facts about one rank only.
    #[inline]
    fn index(&self, rank: usize) -> usize {
        if self.channel == Channel::Collective { rank } else { 0 }
    }
}

#[inline]
pub(super) fn queue_of(call: &Call) -> Option<&dyn Queue> {
    // SAFETY: the maker of the call keeps the queue.
    call.queue.map(|queue| unsafe { queue.as_ref() })
}

/// Before a sleep, asks `peer` for a wake-up call, and closes the gap in which it may have signalled.
#[inline]
fn look_again(context: &Context, peer: usize, is_ready: impl FnOnce() -> bool) -> bool {
    context.drowsy && {
        context.segment.watch(peer);
        is_ready()
    }
}
