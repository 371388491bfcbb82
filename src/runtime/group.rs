//! Starts the calls of a batch together, inline wherever they can be.

use std::hint;

use super::queue::{INLINE_POLLS, Inline};
use super::{Completion, Engine, Job};
use crate::plan::Kind;
use crate::plan::call::{Call, Channel};

/// One call of a batch.
pub(crate) struct GroupCall {
    /// A call with invalid arguments has only the channel in which it takes a sequence number, if any.
    pub call: Result<Call, Option<Channel>>,
    pub completion: Completion,
}

/// The calls that `is_wanted` selects, each with its completion.
#[inline(always)]
pub(super) fn select(
    calls: &[GroupCall],
    is_wanted: impl Fn(&Call) -> bool,
) -> impl Iterator<Item = (&Call, &Completion)> {
    calls.iter().filter_map(move |each| {
        Some((each.call.as_ref().ok().filter(|call| is_wanted(call))?, &each.completion))
    })
}

impl Engine {
    /// Starts the sends and the receives among `calls`, which are valid and on host memory.
    ///
    /// # Safety
    /// `calls` and their buffers stay in place until their completions are done.
    pub(super) unsafe fn start_transfers(&mut self, calls: &[GroupCall], inline: Inline) {
        let first_receive = self.claim_all(calls);
        self.context.exec.batch_bytes = select(calls, Call::is_send).map(|(call, _)| call.input.bytes).sum();
        // Sends go first, so that they are on their way while this rank looks for its peers'.
        for (call, completion) in select(calls, Call::is_send) {
            // SAFETY: the caller guarantees it.
            unsafe { self.start(call, completion, inline.among(calls.len())) };
        }
        self.context.exec.batch_bytes = 0;
        if inline == Inline::Blocking && self.context.exec.spins && self.is_idle() {
            self.await_neighbours(calls);
        }
        let (before, rest) = calls.split_at(first_receive);
        for part in [rest, before] {
            for (call, completion) in select(part, |call| call.kind == Kind::Recv) {
                // SAFETY: the caller guarantees it.
                unsafe { self.start(call, completion, Inline::NonBlocking) };
            }
        }
        for (call, _) in select(calls, |call| call.is_send() && !call.is_tagged()) {
            self.prefetch(call);
        }
    }

    /// Claims the host's protocol for the plain sends and receives. A claim is a memory barrier, which would wait for
    /// the stores of a send before it.
    ///
    /// Returns the index from which to start the receives. If their order is free, that is the one from the next
    /// rank up, so that ranks which list their peers alike do not all read from the same one at once.
    #[inline(always)]
    fn claim_all(&mut self, calls: &[GroupCall]) -> usize {
        let (mut nearest, mut first_receive, mut is_order_free) = (usize::MAX, 0, true);
        for (index, GroupCall { call, .. }) in calls.iter().enumerate() {
            let Ok(call) = call else { continue };
            is_order_free &= !call.is_tagged();
            if call.is_tagged() || call.kind.is_collective() {
                continue;
            }
            let (queue, context) = self.queue(Channel::of(call));
            is_order_free &= !queue.is_claimed() & queue.can_transfer_inline(context);
            let distance = call.peer.wrapping_sub(context.rank + 1);
            if call.kind == Kind::Recv && distance < nearest {
                (nearest, first_receive) = (distance, index);
            }
        }
        if is_order_free { first_receive } else { 0 }
    }

    /// Waits briefly for the messages from this host. Each round looks at all rings, so that the cache misses overlap.
    #[inline(always)]
    fn await_neighbours(&mut self, calls: &[GroupCall]) {
        for _ in 0..INLINE_POLLS {
            let mut is_any_missing = false;
            for (call, _) in select(calls, |call| call.kind == Kind::Recv && !call.is_tagged()) {
                let (queue, context) = self.queue(Channel::From(call.peer));
                is_any_missing |= matches!(queue.pair(), Some(pair) if pair.awaits_neighbour(context));
            }
            if !is_any_missing {
                return;
            }
            hint::spin_loop();
        }
    }

    /// Runs `call` inline as far as it goes, and gives it a job if it has not finished.
    ///
    /// # Safety
    /// `completion` and the call's buffers stay in place until the completion is done.
    #[inline(never)]
    pub(super) unsafe fn start(&mut self, call: &Call, completion: &Completion, inline: Inline) {
        // SAFETY: the caller guarantees it, and the job follows at once.
        unsafe {
            if self.run_inline(call, inline) {
                Completion::set(completion, true);
            } else {
                self.submit(Job::new(*call, completion));
            }
        }
    }
}

impl Inline {
    /// A call may spin inline only if it holds up no other of its batch.
    fn among(self, calls: usize) -> Self {
        if calls == 1 { self } else { Self::NonBlocking }
    }
}
