//! The steps of one host: raising flags in shared memory, and waiting for those of peers.

use std::ops::Range;
use std::ptr;

use oxccl_backend::Result;
use oxccl_shm::Segment;

use super::{Awaited, Executor};
use crate::algorithms::Step;
use crate::engine::{Channel, Context, health};

impl Executor {
    #[inline]
    pub(super) fn raise(&self, step: &Step, segment: &Segment) -> Result<()> {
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

    #[inline]
    pub(super) fn await_credit(&mut self, needed: u64, context: &Context) -> bool {
        let (channel, segment) = (self.channel, &*context.segment);
        let released = |rank| channel.ring(segment, rank).released().get();
        while self.credit < needed {
            let readers = channel.peers(segment, channel.ranks(segment));
            let slowest = readers.map(|rank| (released(rank), rank)).min();
            let (credit, slowest) = slowest.unwrap_or((u64::MAX, 0));
            (self.credit, self.awaited) = (credit, Awaited::Rank(slowest));
            if self.credit < needed && !look_again(context, slowest, || released(slowest) >= needed) {
                return false;
            }
        }
        true
    }

    #[inline]
    pub(super) fn await_message(
        &mut self,
        ranks: Range<usize>,
        message: usize,
        context: &Context,
    ) -> Result<bool> {
        let (channel, segment, number) = (self.channel, &*context.segment, self.number(message));
        let header = |rank| channel.ring(segment, rank).header(number);
        let peers = || channel.peers(segment, ranks.clone());
        // Every flag is read, not just up to the first that is missing, so that the cache misses overlap.
        while let Some(missing) = peers().filter(|&rank| !header(rank).holds(number)).last() {
            self.awaited = Awaited::Rank(missing);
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
                return Err(health::mismatch(context, channel, rank, self.stamp, stamp));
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
}

/// Before a sleep, asks `peer` for a wake-up call, and closes the gap in which it may have signalled.
#[inline]
fn look_again(context: &Context, peer: usize, is_ready: impl FnOnce() -> bool) -> bool {
    context.drowsy && {
        context.segment.watch(peer);
        is_ready()
    }
}
