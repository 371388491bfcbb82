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
        let plain = |kind: Kind| select(calls, move |call| call.kind == kind && !call.is_tagged());
        // Each claim is a memory barrier, which would wait for the stores of the send before it.
        for (call, _) in select(calls, |call| !call.kind.is_collective() && !call.is_tagged()) {
            let (queue, context) = self.queue(Channel::of(call));
            queue.can_run_inline(call, context);
        }
        // Sends go first, so that they are on their way while this rank looks for its peers'.
        for (call, completion) in select(calls, Call::is_send) {
            // SAFETY: the caller guarantees it.
            unsafe { self.start(call, completion, inline.among(calls.len())) };
        }
        if inline == Inline::Blocking && self.context.exec.spins && self.is_idle() {
            // All rings are looked at in each round, so that the cache misses overlap.
            for _ in 0..INLINE_POLLS {
                let is_missing = |(call, _): &(&Call, _)| {
                    self.queue(Channel::From(call.peer)).0.pair().is_some_and(|pair| pair.awaits_neighbour())
                };
                if plain(Kind::Recv).filter(is_missing).count() == 0 {
                    break;
                }
                hint::spin_loop();
            }
        }
        for (call, completion) in select(calls, |call| call.kind == Kind::Recv) {
            // SAFETY: the caller guarantees it.
            unsafe { self.start(call, completion, Inline::NonBlocking) };
        }
        for (call, _) in plain(Kind::Send).filter(|(_, completion)| completion.is_done()) {
            self.prefetch(call);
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
