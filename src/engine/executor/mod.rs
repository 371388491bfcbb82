//! Carries out steps: turns places into addresses, and hands work to a queue.

mod flags;
mod routed;

use std::collections::VecDeque;
use std::ptr;

use oxccl_backend::{Fold, Mark, Queue, Reduction, Result, Reuse};
use oxccl_shm::{Segment, Stamp, Tier};

use super::transfers::Transfers;
use super::{Channel, Context};
use crate::algorithms::{Place, Step};
use crate::call::Call;

/// What the last wait was for.
#[derive(Clone, Copy)]
enum Awaited {
    Rank(usize),
    Group(usize),
}

pub(super) struct Executor {
    pub channel: Channel,
    /// On this rank's messages. The peers' must have the same digest.
    pub stamp: Stamp,
    /// Across hosts, from the first call on.
    pub transfers: Option<Box<Transfers>>,
    awaited: Awaited,
    /// The channel's number for the current plan's message 0.
    base: u64,
    tier: Tier,
    reuse: Reuse,
    /// Every reader is known to have released this many messages.
    credit: u64,
    /// Flags that wait for the device to reach a mark.
    deferred: VecDeque<(Option<Mark>, Step)>,
    /// The current step has asked for the device to be idle.
    fenced: bool,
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
            transfers: None,
            awaited: Awaited::Rank(0),
            base: 0,
            tier: Tier::Line,
            reuse: Reuse::Soon,
            credit: 0,
            deferred: VecDeque::new(),
            fenced: false,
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
    pub fn run(
        &mut self,
        step: &Step,
        operands: &[Place],
        call: &Call,
        context: &mut Context,
    ) -> Result<bool> {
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
            _ => return self.run_routed(step, operands, call, context),
        }
        Ok(true)
    }

    /// The rank that the last wait was for.
    pub fn awaited(&self) -> Option<usize> {
        match self.awaited {
            Awaited::Rank(rank) => Some(rank),
            Awaited::Group(group) => self.transfers.as_ref()?.awaited(group),
        }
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
    fn address(&self, place: Place, call: &Call, segment: &Segment) -> *mut u8 {
        let (start, offset) = match place {
            Place::Input(offset) => (call.input.address, offset),
            Place::Output(offset) => (call.output.address, offset),
            Place::Scratch(offset) => {
                (self.transfers.as_ref().map_or(ptr::null_mut(), |all| all.scratch()), offset)
            }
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
