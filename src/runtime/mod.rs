//! The engine: the state machine that moves a rank's data. It never blocks, and is polled.
//!
//! Collectives run one after another in one [`OpQueue`]. The sends to each peer, and the receives from each, have
//! a queue of their own, so no order of sends and receives can block another. Tagged calls are matched apart from
//! all of those.

mod admission;
mod backoff;
mod completion;
pub(crate) mod gpu;
mod group;
mod health;
mod job;
mod negotiation;
mod plan_cache;
mod program;
pub(crate) mod progress;
mod queue;
mod signal_wait;
mod tagged;
#[cfg(test)]
mod wrap_around;

use std::cell::Cell;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::config::backends::shm::{Entry, Segment};
use oxccl_backend::transport::Stream;
use oxccl_backend::{Error, Result, error};

use crate::config::unwind;
pub(crate) use crate::exec::host::Progress;
use crate::exec::host::Resources;
use crate::exec::p2p::Token;
use crate::memory::{Peers, WindowNumber, ZeroCopy};
use crate::plan::Machine;
use crate::plan::call::{Call, Channel, Signature};
use gpu::GpuRuntime;
use health::Clock;
use queue::{Inline, OpQueue};
use tagged::Tagged;

pub(crate) use crate::exec::{HoldKind, StreamHold};
pub(crate) use backoff::Spin;
pub(crate) use completion::Completion;
pub use completion::Received;
pub(crate) use group::GroupCall;
pub(crate) use health::TICK;
pub(crate) use job::Job;
pub(crate) use queue::Predecessors;
pub(crate) use signal_wait::{SignalWait, poll_until};

/// What all queues share.
pub(crate) struct Context {
    pub rank: usize,
    pub size: usize,
    /// With the ranks of this host, which it numbers from 0.
    pub segment: Arc<Segment>,
    pub exec: Resources,
    pub forced: Option<&'static str>,
    /// The output of a call whose buffers have this many bytes will not stay in the cache.
    pub cache_share: usize,
    pub machine: Machine,
    /// A window has been registered, which changes the plans.
    pub has_windows: Cell<bool>,
    pub gpu: Arc<GpuRuntime>,
    /// The GPU runtime's, if kernels can make this communicator's calls.
    pub peers: Option<Peers>,
    /// A wait this long is worth a warning, even if it is allowed.
    pub warn_after: Duration,
    /// The application's threads that have been waiting here for a while.
    pub waiting_callers: Arc<AtomicU32>,
}

impl Context {
    fn has_waiting_caller(&self) -> bool {
        self.waiting_callers.load(Ordering::Relaxed) > 0
    }

    /// Writes a send or a receive to this rank's journal, where peers and the log of a failure find it.
    #[inline(always)]
    fn log_transfer(&self, signature: Signature) -> Entry {
        let (segment, own) = (&*self.segment, self.segment.rank());
        let (journal, entry) = (segment.transfers(own), signature.entry(segment.journal(own).started()));
        journal.start(journal.started() + 1, entry);
        entry
    }
}

type Visit<'a> = &'a mut dyn FnMut(&mut OpQueue, &mut Context) -> Result<Progress>;

pub(crate) struct Engine {
    /// Dropped before the queues, whose memory its transport may have registered.
    pub context: Context,
    /// Since the last fence. It is the driver's, and kept under the engine's lock.
    pub may_have_signalled: bool,
    collectives: OpQueue,
    /// By [`Channel::pair_index`], each made on first use.
    pairs: Vec<Option<Box<OpQueue>>>,
    busy_pairs: Vec<usize>,
    /// Made on first use.
    tagged: Option<Box<Tagged>>,
    /// A job has been completed outside a poll, which the next poll must report.
    has_completed_job: bool,
    clock: Clock,
    failed: bool,
}

impl Engine {
    pub fn new(mut context: Context, timeout: Duration) -> Self {
        Self {
            collectives: OpQueue::new(Channel::Collective, &mut context),
            pairs: (0..2 * context.size).map(|_| None).collect(),
            busy_pairs: Vec::new(),
            tagged: None,
            has_completed_job: false,
            clock: Clock::new(timeout),
            failed: false,
            may_have_signalled: false,
            context,
        }
    }

    /// Queues a job behind the earlier ones of its channel.
    pub fn submit(&mut self, job: Job) {
        if let Some(&call) = job.call().filter(|call| call.is_tagged()) {
            return self.submit_tagged(job, &call);
        }
        let channel = job.channel;
        let (queue, context) = self.queue(channel);
        let was_idle = queue.is_idle();
        queue.push(job, context);
        self.busy_pairs.extend(channel.pair_index().filter(|_| was_idle));
    }

    /// A short send leaves at once, so that it needs no poll.
    #[inline(never)]
    fn submit_tagged(&mut self, job: Job, call: &Call) {
        let tagged = self.tagged.get_or_insert_with(|| Box::new(Tagged::new(self.context.size)));
        self.has_completed_job |= tagged.submit(job, &mut self.context);
        if call.is_send() && !self.failed {
            (self.may_have_signalled, self.has_completed_job) = (true, true);
            self.guard(|engine| {
                engine.tagged.as_mut().map_or(Ok(()), |tagged| tagged.send_to(call.peer, &mut engine.context))
            });
        }
    }

    /// Withdraws a tagged receive that has not been matched. Returns whether it has.
    pub fn cancel(&mut self, completion: &Completion) -> bool {
        self.tagged.as_mut().is_some_and(|tagged| tagged.cancel(completion, &mut self.context))
    }

    #[inline(always)]
    fn queue(&mut self, channel: Channel) -> (&mut OpQueue, &mut Context) {
        let Some(index) = channel.pair_index() else { return (&mut self.collectives, &mut self.context) };
        (
            self.pairs[index].get_or_insert_with(|| OpQueue::boxed(channel, &mut self.context)),
            &mut self.context,
        )
    }

    pub fn has_call_without_stream(&self, channel: Channel) -> bool {
        let queue =
            channel.pair_index().map_or(Some(&self.collectives), |index| self.pairs[index].as_deref());
        queue.is_some_and(OpQueue::has_call_without_stream)
    }

    /// The number that the next call on `channel` would have in the host's protocol.
    pub fn next_number(&mut self, channel: Channel) -> u64 {
        self.queue(channel).0.next_number()
    }

    /// Notes that kernels are about to make calls on `channel`, with `ticket` unless they are being recorded.
    pub fn note_launch(&mut self, channel: Channel, ticket: Option<u64>) -> Predecessors {
        let (queue, context) = self.queue(channel);
        queue.note_launch(ticket, context)
    }

    /// Makes later replays of graphs wait for all that `channel` has been given.
    pub fn precede_replays(&mut self, channel: Channel) {
        let (queue, context) = self.queue(channel);
        queue.precede_replays(context);
    }

    /// Runs a call on host memory without queueing it, if it is next in its queue: a job would take as long again as
    /// a short call. Returns whether the call has finished.
    ///
    /// # Safety
    /// If this returns false, the next job of that channel is this call's, which goes on where it stopped.
    #[inline(always)]
    unsafe fn run_inline(&mut self, call: &Call, inline: Inline) -> bool {
        if !call.kind.is_collective() {
            // SAFETY: the caller guarantees it.
            return unsafe { self.run_transfer_inline(call, inline) };
        }
        if self.failed || !self.collectives.can_run_inline(call, &self.context) {
            return false;
        }
        self.may_have_signalled = true;
        self.guard(
            #[inline(always)]
            |engine| engine.collectives.run_collective_inline(call, &mut engine.context),
        )
        .unwrap_or(false)
    }

    /// # Safety
    /// As for [`run_inline`](Self::run_inline).
    #[inline(never)]
    unsafe fn run_transfer_inline(&mut self, call: &Call, inline: Inline) -> bool {
        if self.failed || call.is_tagged() {
            return false;
        }
        // A call that spins inline would hold up the others.
        let inline = if inline == Inline::Blocking && self.is_idle() { inline } else { Inline::NonBlocking };
        self.may_have_signalled = true;
        self.guard(
            #[inline(always)]
            |engine| {
                let (queue, context) = engine.queue(Channel::of(call));
                // SAFETY: the caller guarantees it.
                Ok(queue.can_transfer_inline(context)
                    && unsafe { queue.run_transfer_inline(call, inline, context)? })
            },
        )
        .unwrap_or(false)
    }

    /// Prepares the caches for another send like `call`, which has finished.
    #[inline(never)]
    fn prefetch(&mut self, call: &Call) {
        if let Some(pair) = self.queue(Channel::To(call.peer)).0.pair() {
            pair.prefetch();
        }
    }

    /// How long a queue may stand still.
    pub fn timeout(&mut self) -> &mut Duration {
        &mut self.clock.timeout
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.collectives.is_idle()
            && self.busy_pairs.is_empty()
            && self.tagged.as_ref().is_none_or(|tagged| tagged.is_idle())
    }

    /// The windows that this rank has closed, and that no peer is reading a send from. A collective that reads one
    /// ends before the collective that tells the peers of these.
    pub fn take_closed_windows(&mut self) -> Vec<WindowNumber> {
        let mut locators: Vec<_> = self.tagged.iter().flat_map(|tagged| tagged.locators()).collect();
        for &index in &self.busy_pairs {
            locators
                .extend(self.pairs[index].as_mut().and_then(|queue| queue.pair()).map(|pair| pair.locator()));
        }
        let in_use: Vec<_> = locators.into_iter().filter_map(ZeroCopy::window_of).collect();
        self.context.exec.zero_copy.windows.take_closed(&in_use)
    }

    /// Advances each queue by at most a round. After an error, it hands the jobs back as failed.
    #[inline(never)]
    pub fn poll(&mut self) -> Progress {
        let progress = if self.failed { None } else { self.guard(Self::advance) };
        let progress = progress.unwrap_or_else(|| self.abandon());
        if mem::take(&mut self.has_completed_job) { Progress::Finished } else { progress }
    }

    #[cold]
    fn abandon(&mut self) -> Progress {
        let tagged =
            self.busy_tagged().map_or(Progress::Blocked, |(tagged, context)| tagged.abandon(context));
        self.each_busy_queue(&mut |queue, context| Ok(queue.abandon(context)))
            .map_or(tagged, |queues| queues.max(tagged))
    }

    #[inline(always)]
    fn busy_tagged(&mut self) -> Option<(&mut Tagged, &mut Context)> {
        Some((self.tagged.as_deref_mut().filter(|tagged| !tagged.is_idle())?, &mut self.context))
    }

    /// Fails the engine if `work` fails. A panic must not unwind past jobs that point into their callers' stacks.
    #[inline(always)]
    fn guard<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        match unwind::catch(
            #[inline(always)]
            || work(self),
        ) {
            Some(Ok(outcome)) => return Some(outcome),
            Some(Err(error)) => self.fail(&error),
            None => self.fail(&error!(Internal, "rank {} panicked", self.context.rank)),
        }
        None
    }

    #[inline(always)]
    fn advance(&mut self) -> Result<Progress> {
        let mut progress =
            if self.context.exec.router.is_some() { self.poll_router()? } else { Progress::Blocked };
        if !self.collectives.is_idle() {
            progress = progress.max(self.collectives.poll(&mut self.context)?);
        }
        if !self.busy_pairs.is_empty() {
            progress = progress.max(self.each_busy_pair(&mut OpQueue::poll)?);
        }
        if let Some((tagged, context)) = self.busy_tagged() {
            progress = progress.max(tagged.poll(context)?);
        }
        if progress < Progress::Moved {
            self.context.segment.check()?;
        }
        if let Some(tick) = self.clock.tick(self.context.exec.is_about_to_sleep) {
            progress = progress
                .max(self.each_busy_queue(&mut |queue, context| health::examine(queue, context, tick))?);
            if let Some((tagged, context)) = self.busy_tagged() {
                progress = progress.max(tagged.examine(context, tick)?);
            }
        }
        if self.context.exec.is_about_to_sleep
            && progress < Progress::Moved
            && let Some(router) = &mut self.context.exec.router
        {
            progress = progress.max(router.rest()?);
        }
        Ok(progress)
    }

    /// Moves the transports, and tells each queue which of its transfers have finished.
    fn poll_router(&mut self) -> Result<Progress> {
        let Some(router) = &mut self.context.exec.router else { return Ok(Progress::Blocked) };
        let progress = router.poll()?;
        // The first of several faults is the cause.
        router.finished.reverse();
        while let Some(completion) =
            self.context.exec.router.as_mut().and_then(|router| router.finished.pop())
        {
            match Token::of(&completion) {
                None => self.collectives.settle(completion, &self.context),
                Some(token @ Token { stream: Stream::Tagged, .. }) => {
                    self.tagged.as_mut().expect("it has posted one").settle(token, completion, &self.context)
                }
                Some(Token { peer, sends, .. }) => {
                    let (queue, context) =
                        self.queue(if sends { Channel::To(peer) } else { Channel::From(peer) });
                    queue.settle(completion, context);
                }
            }
        }
        Ok(progress)
    }

    #[cold]
    fn fail(&mut self, error: &Error) {
        // Before any buffer goes back to its owner, so that a peer still reading it finds out.
        self.context.segment.poison(error);
        self.failed = true;
        if let Some(router) = &mut self.context.exec.router {
            router.control.spread();
            router.abandon();
        }
        self.context.gpu.abort_kernels();
        health::log_last_calls(&self.context);
    }

    fn each_busy_queue(&mut self, visit: Visit<'_>) -> Result<Progress> {
        let idle = self.collectives.is_idle();
        let progress =
            if idle { Progress::Blocked } else { visit(&mut self.collectives, &mut self.context)? };
        Ok(progress.max(self.each_busy_pair(visit)?))
    }

    fn each_busy_pair(&mut self, visit: Visit<'_>) -> Result<Progress> {
        let mut progress = Progress::Blocked;
        for at in (0..self.busy_pairs.len()).rev() {
            let pair = self.pairs[self.busy_pairs[at]].as_mut().expect("a busy pair exists");
            progress = progress.max(visit(pair, &mut self.context)?);
            if pair.is_idle() {
                self.busy_pairs.swap_remove(at);
            }
        }
        Ok(progress)
    }
}
