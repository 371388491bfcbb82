//! The state machine that moves a rank's bytes. It never blocks: somebody polls it.
//!
//! Collectives run one after another on one [`OpQueue`]. The sends to each peer, and the receives from
//! each, have a queue of their own, so no order of sends and receives can hold another up.

mod admission;
pub(crate) mod gpu;
mod health;
mod job;
mod negotiation;
mod program;
pub(crate) mod progress;
mod queue;
#[cfg(test)]
mod wrap_around;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use crate::config::backends::shm::Segment;
use oxccl_backend::{Error, Result, error};

use crate::config::unwind;
pub(crate) use crate::exec::host::Progress;
use crate::exec::host::{Resources, Transfers};
use crate::memory::{Peers, WindowNumber, ZeroCopy};
use crate::plan::call::{Call, Channel};
use crate::plan::{Algorithm, Machine};
use gpu::GpuRuntime;
use health::Clock;
use queue::OpQueue;

pub(crate) use crate::exec::{HoldKind, StreamHold};
pub(crate) use health::TICK;
pub(crate) use job::{Completion, Job};
pub(crate) use program::blank_task;
pub(crate) use queue::Predecessors;

/// What all queues share.
pub(crate) struct Context {
    pub rank: usize,
    pub size: usize,
    /// With the ranks of this host, which it numbers from 0.
    pub segment: Arc<Segment>,
    pub exec: Resources,
    pub forced: Option<&'static dyn Algorithm>,
    /// The output of a call whose buffers have this many bytes will not stay in the cache.
    pub cache_share: usize,
    pub machine: Machine,
    pub gpu: Arc<GpuRuntime>,
    /// The runtime's, one step nearer.
    pub peers: Option<Peers>,
    /// A wait this long is worth a warning, even if it is allowed.
    pub warn_after: Duration,
    /// The application's threads that have been waiting here for a while.
    pub waiting_callers: Arc<AtomicU32>,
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
    clock: Clock,
    failed: bool,
}

impl Engine {
    pub fn new(context: Context, timeout: Duration) -> Self {
        Self {
            collectives: OpQueue::new(Channel::Collective, &context),
            pairs: (0..2 * context.size).map(|_| None).collect(),
            busy_pairs: Vec::new(),
            clock: Clock::new(timeout),
            failed: false,
            may_have_signalled: false,
            context,
        }
    }

    #[inline(always)]
    pub fn submit(&mut self, job: Job) {
        let Some(index) = job.channel.pair_index() else {
            return self.collectives.push(job, &self.context);
        };
        let pair =
            self.pairs[index].get_or_insert_with(|| Box::new(OpQueue::new(job.channel, &self.context)));
        if pair.is_idle() {
            self.busy_pairs.push(index);
        }
        pair.push(job, &self.context);
    }

    fn queue(&mut self, channel: Channel) -> (&mut OpQueue, &Context) {
        let Some(index) = channel.pair_index() else { return (&mut self.collectives, &self.context) };
        (
            self.pairs[index].get_or_insert_with(|| Box::new(OpQueue::new(channel, &self.context))),
            &self.context,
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

    /// Makes a call on the spot, if it is plain and its peers are ready: a job would take as long again as a
    /// short call. If this returns false, the next job to be submitted must be that call, which then goes on.
    #[inline(always)]
    pub fn run_inline(&mut self, call: &Call) -> bool {
        if self.failed || !self.pairs_are_idle() || !self.collectives.can_run_inline(call, &self.context) {
            return false;
        }
        self.may_have_signalled = true;
        self.guard(
            #[inline(always)]
            |engine| engine.collectives.run_inline(call, &mut engine.context),
        )
        .unwrap_or(false)
    }

    /// Ends every receive that is listening.
    #[cold]
    pub fn stop_listening(&mut self) {
        // Some may not have started.
        self.poll();
        if !self.failed {
            self.guard(|engine| engine.each_busy_pair(&mut |pair, context| Ok(pair.stop_listening(context))));
        }
    }

    /// How long a queue may stand still.
    pub fn timeout(&mut self) -> &mut Duration {
        &mut self.clock.timeout
    }

    pub fn is_idle(&self) -> bool {
        self.collectives.is_idle() && self.pairs_are_idle()
    }

    #[inline(always)]
    pub fn pairs_are_idle(&self) -> bool {
        self.busy_pairs.is_empty()
    }

    /// The windows that this rank has closed, and from which no send is lending. A collective that is lending
    /// ends before the one that tells the peers of these.
    pub fn take_closed_windows(&mut self) -> Vec<WindowNumber> {
        let pairs = self.busy_pairs.iter().filter_map(|&index| self.pairs[index].as_ref());
        let in_use: Vec<_> =
            pairs.filter_map(|pair| ZeroCopy::window_of(pair.executor.stamp.zero_copy)).collect();
        self.context.exec.zero_copy.windows.take_closed(&in_use)
    }

    /// Advances each queue by at most a round. After an error, it hands the jobs back as failed.
    #[inline(always)]
    pub fn poll(&mut self) -> Progress {
        if !self.failed
            && let Some(progress) = self.guard(Self::advance)
        {
            return progress;
        }
        self.each_busy_queue(&mut |queue, context| Ok(queue.abandon(context))).unwrap_or(Progress::Blocked)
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
        if !self.pairs_are_idle() {
            progress = progress.max(self.each_busy_pair(&mut OpQueue::poll)?);
        }
        if progress < Progress::Moved {
            self.context.segment.check()?;
        }
        if let Some(tick) = self.clock.tick(self.context.exec.is_about_to_sleep) {
            progress = progress
                .max(self.each_busy_queue(&mut |queue, context| health::examine(queue, context, tick))?);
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
        for completion in router.finished.drain(..) {
            let queue = match Transfers::pair_of(&completion) {
                None => &mut self.collectives,
                Some(index) => self.pairs[index].as_mut().expect("a pair with transfers exists"),
            };
            queue.stall.end(&self.context.segment);
            queue.executor.transfers.as_mut().expect("it posted one").settle(completion);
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
