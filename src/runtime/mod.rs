//! The state machine that moves a rank's bytes. It never blocks: somebody polls it.
//!
//! Collectives run one after another on one [`OpQueue`]. The sends to each peer, and the receives from
//! each, have a queue of their own, so no order of sends and receives can hold another up.

mod admission;
mod channel;
mod devices;
mod executor;
pub(crate) mod gpu;
mod health;
mod job;
mod loans;
mod negotiation;
mod program;
pub(crate) mod progress;
mod queue;
mod router;
mod slow_links;
mod transfers;
mod windows;
#[cfg(test)]
mod wrap_around;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use oxccl_backend::{Error, Result, error};
use oxccl_shm::Segment;

use crate::config::backends::{CAN_TRACE, Host};
use crate::config::trace::{Event, Recorder};
use crate::config::unwind;
use crate::memory::Peers;
use crate::plan::call::{Call, Channel};
use crate::plan::{Algorithm, Machine};
use gpu::GpuRuntime;
use health::Clock;
use queue::OpQueue;
use transfers::Transfers;

pub(crate) use crate::exec::{HoldKind, StreamHold};
pub(crate) use devices::Devices;
pub(crate) use health::TICK;
pub(crate) use job::{Completion, Job};
pub(crate) use loans::Loans;
pub(crate) use queue::Predecessors;
pub(crate) use router::Router;
pub(crate) use windows::{Number as WindowNumber, Views};

/// What all queues share.
pub(crate) struct Context {
    pub rank: usize,
    pub size: usize,
    /// With the ranks of this host, which it numbers from 0.
    pub segment: Arc<Segment>,
    /// If the communicator spans hosts.
    pub router: Option<Router>,
    pub host: Host,
    pub forced: Option<&'static dyn Algorithm>,
    /// The output of a call whose buffers have this many bytes will not stay in the cache.
    pub cache_share: usize,
    pub machine: Machine,
    pub loans: Loans,
    pub devices: Devices,
    pub gpu: Arc<GpuRuntime>,
    /// The runtime's, one step nearer.
    pub peers: Option<Peers>,
    /// Each rank has a core, and so waits may spin.
    pub spins: bool,
    /// The poller is about to sleep, so whoever it waits for must wake it.
    pub is_about_to_sleep: bool,
    /// A wait this long is worth a warning, even if it is allowed.
    pub warn_after: Duration,
    pub recorder: Option<Recorder>,
    /// The application's threads that have been waiting here for a while.
    pub waiting_callers: Arc<AtomicU32>,
}

impl Context {
    #[inline(always)]
    fn record(&mut self, event: Event, channel: Channel, number: u64, details: [u64; 2]) {
        if CAN_TRACE && let Some(recorder) = &mut self.recorder {
            recorder.record(event, channel.index(), number, details);
        }
    }
}

/// What a poll achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Progress {
    /// Nothing, and nothing will happen until a peer acts.
    Blocked,
    /// Nothing, and what is awaited, such as a device, will ring no notifier.
    NeedsPolling,
    Moved,
    /// A job has finished.
    Finished,
}

type Visit<'a> = &'a mut dyn FnMut(&mut OpQueue, &mut Context) -> Result<Progress>;

pub(crate) struct Engine {
    /// Dropped before the queues, whose memory its transport may have registered.
    pub context: Context,
    /// Since the last fence. It is the driver's, and kept under the engine's lock.
    pub may_have_signalled: bool,
    collectives: OpQueue,
    /// By [`Channel::lane_index`], each made on first use.
    lanes: Vec<Option<Box<OpQueue>>>,
    busy_lanes: Vec<usize>,
    clock: Clock,
    failed: bool,
}

impl Engine {
    pub fn new(context: Context, timeout: Duration) -> Self {
        Self {
            collectives: OpQueue::new(Channel::Collective, &context),
            lanes: (0..2 * context.size).map(|_| None).collect(),
            busy_lanes: Vec::new(),
            clock: Clock::new(timeout),
            failed: false,
            may_have_signalled: false,
            context,
        }
    }

    #[inline(always)]
    pub fn submit(&mut self, job: Job) {
        let Some(index) = job.channel.lane_index() else {
            return self.collectives.push(job, &self.context);
        };
        let lane =
            self.lanes[index].get_or_insert_with(|| Box::new(OpQueue::new(job.channel, &self.context)));
        if lane.is_idle() {
            self.busy_lanes.push(index);
        }
        lane.push(job, &self.context);
    }

    fn queue(&mut self, channel: Channel) -> (&mut OpQueue, &Context) {
        let Some(index) = channel.lane_index() else { return (&mut self.collectives, &self.context) };
        (
            self.lanes[index].get_or_insert_with(|| Box::new(OpQueue::new(channel, &self.context))),
            &self.context,
        )
    }

    pub fn has_call_without_stream(&self, channel: Channel) -> bool {
        let queue =
            channel.lane_index().map_or(Some(&self.collectives), |index| self.lanes[index].as_deref());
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

    /// Makes a call on the spot, if it is plain and its peers are ready: a job would take as long again as a
    /// short call. If this returns false, the next job to be submitted must be that call, which then goes on.
    #[inline(always)]
    pub fn run_inline(&mut self, call: &Call) -> bool {
        if self.failed || !self.lanes_are_idle() || !self.collectives.can_run_inline(call, &self.context) {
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
            self.guard(|engine| engine.each_busy_lane(&mut |lane, context| Ok(lane.stop_listening(context))));
        }
    }

    /// How long a queue may stand still.
    pub fn timeout(&mut self) -> &mut Duration {
        &mut self.clock.timeout
    }

    pub fn is_idle(&self) -> bool {
        self.collectives.is_idle() && self.lanes_are_idle()
    }

    #[inline(always)]
    pub fn lanes_are_idle(&self) -> bool {
        self.busy_lanes.is_empty()
    }

    /// The windows that this rank has closed, and from which no send is lending. A collective that is lending
    /// ends before the one that tells the peers of these.
    pub fn take_closed_windows(&mut self) -> Vec<WindowNumber> {
        let lanes = self.busy_lanes.iter().filter_map(|&index| self.lanes[index].as_ref());
        let in_use: Vec<_> =
            lanes.filter_map(|lane| Loans::window_of(lane.executor.stamp.zero_copy)).collect();
        self.context.loans.windows.take_closed(&in_use)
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
            if self.context.router.is_some() { self.poll_router()? } else { Progress::Blocked };
        if !self.collectives.is_idle() {
            progress = progress.max(self.collectives.poll(&mut self.context)?);
        }
        if !self.lanes_are_idle() {
            progress = progress.max(self.each_busy_lane(&mut OpQueue::poll)?);
        }
        if progress < Progress::Moved {
            self.context.segment.check()?;
        }
        if let Some(tick) = self.clock.tick(self.context.is_about_to_sleep) {
            progress = progress
                .max(self.each_busy_queue(&mut |queue, context| health::examine(queue, context, tick))?);
        }
        if self.context.is_about_to_sleep
            && progress < Progress::Moved
            && let Some(router) = &mut self.context.router
        {
            progress = progress.max(router.rest()?);
        }
        Ok(progress)
    }

    /// Moves the transports, and tells each queue which of its transfers have finished.
    fn poll_router(&mut self) -> Result<Progress> {
        let Some(router) = &mut self.context.router else { return Ok(Progress::Blocked) };
        let progress = router.poll()?;
        for completion in router.finished.drain(..) {
            let queue = match Transfers::lane_of(&completion) {
                None => &mut self.collectives,
                Some(index) => self.lanes[index].as_mut().expect("a lane with transfers exists"),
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
        if let Some(router) = &mut self.context.router {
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
        Ok(progress.max(self.each_busy_lane(visit)?))
    }

    fn each_busy_lane(&mut self, visit: Visit<'_>) -> Result<Progress> {
        let mut progress = Progress::Blocked;
        for at in (0..self.busy_lanes.len()).rev() {
            let lane = self.lanes[self.busy_lanes[at]].as_mut().expect("a busy lane exists");
            progress = progress.max(visit(lane, &mut self.context)?);
            if lane.is_idle() {
                self.busy_lanes.swap_remove(at);
            }
        }
        Ok(progress)
    }
}
