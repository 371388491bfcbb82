//! An operation queue: the jobs of one channel, which run one at a time and in order.

mod collectives;
mod gpu;
mod pair;
mod proxy;

use std::collections::VecDeque;
use std::{hint, mem};

use oxccl_backend::transport::{Completion, Fault, Stream};
use oxccl_backend::{Mark, Result};

use super::admission::Admission;
use super::health::{Blame, Stall};
use super::{Channel, Context, HoldKind, Job, Progress};
use crate::config::backends::CAN_TRACE;
use crate::config::backends::shm::Counter;
use crate::config::if_built::IfDevices;
use crate::config::trace::Event;
use crate::memory::peers::Claims;
use crate::plan::call::{Call, Purpose, Signature};
use collectives::Collectives;
use gpu::GpuOrder;
use pair::Pair;
use proxy::Proxied;

pub(crate) use gpu::Predecessors;

/// How the host makes the channel's calls.
pub(super) enum Protocol {
    Collectives(Box<Collectives>),
    Pair(Pair),
}

/// What else the thread that makes a call inline has to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Inline {
    /// Nothing: it waits for this call.
    Blocking,
    /// It goes on to other calls, or returns to the application.
    NonBlocking,
}

/// A blocking send or receive is polled inline this often, some microseconds in all, before it gets a job.
pub(super) const INLINE_POLLS: u32 = 256;

pub(super) struct OpQueue {
    pub channel: Channel,
    pub protocol: Protocol,
    pub stall: Stall,
    /// How many calls have started, including those with invalid arguments.
    pub calls: u64,
    /// If kernels could make the channel's calls.
    claims: Option<Claims>,
    /// The last call that is known to have the host's protocol.
    claimed: u64,
    jobs: VecDeque<Job>,
    /// The first job, or an inline call, has its number and is under way in the protocol.
    has_started: bool,
    admission: Admission,
    /// After an error: the end of the work that the device still has.
    abandoned_at: Option<Mark>,
    order: GpuOrder,
    proxied: Option<IfDevices<Box<Proxied>>>,
}

impl OpQueue {
    pub fn new(channel: Channel, context: &mut Context) -> Self {
        Self {
            channel,
            protocol: match channel {
                Channel::Collective => Protocol::Collectives(Box::new(Collectives::new(context))),
                Channel::To(peer) => Protocol::Pair(Pair::sender(peer, context)),
                Channel::From(peer) => Protocol::Pair(Pair::receiver(peer, context)),
            },
            stall: Stall::default(),
            calls: 0,
            claims: context.peers.as_ref().map(|peers| peers.claims(channel)),
            claimed: 0,
            jobs: VecDeque::new(),
            has_started: false,
            admission: Admission::default(),
            abandoned_at: None,
            order: GpuOrder::default(),
            proxied: None,
        }
    }

    #[cold]
    pub fn boxed(channel: Channel, context: &mut Context) -> Box<Self> {
        Box::new(Self::new(channel, context))
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    #[inline(always)]
    pub fn pair(&mut self) -> Option<&mut Pair> {
        if let Protocol::Pair(pair) = &mut self.protocol { Some(pair) } else { None }
    }

    /// Advances the first job until it is blocked, or by a round.
    #[inline(always)]
    pub fn poll(&mut self, context: &mut Context) -> Result<Progress> {
        let progress = self.advance(context)?;
        if progress >= Progress::Moved {
            self.stall.end(&context.segment);
        }
        Ok(progress)
    }

    /// Whether the collective `call` is next, and needs no device and no trace. If so, the host's protocol has been claimed for it.
    #[inline(always)]
    pub fn can_run_inline(&mut self, call: &Call, context: &Context) -> bool {
        let is_plain = call.device.is_none() && !call.scale_is_address;
        is_plain
            && matches!(&self.protocol, Protocol::Collectives(collectives) if collectives.can_run_inline(call, context))
            && self.claim_inline(call.purpose, context)
    }

    /// The same for a send or a receive on host memory.
    #[inline(always)]
    pub fn can_transfer_inline(&mut self, context: &Context) -> bool {
        self.claim_inline(Purpose::User, context)
    }

    #[inline(always)]
    fn claim_inline(&mut self, purpose: Purpose, context: &Context) -> bool {
        if !self.is_idle() || CAN_TRACE && context.exec.recorder.is_some() {
            return false;
        }
        // A claim is a memory barrier, so a batch makes them all before it writes to its peers.
        if !self.is_claimed() && self.claim(purpose) {
            self.claimed = self.calls + 1;
        }
        self.is_claimed()
    }

    /// Whether the next call is known to have the host's protocol.
    #[inline(always)]
    pub fn is_claimed(&self) -> bool {
        self.claimed > self.calls
    }

    /// Starts a collective without a job, and runs it until it has to wait. Returns whether it has finished.
    #[inline(always)]
    pub fn run_collective_inline(&mut self, call: &Call, context: &mut Context) -> Result<bool> {
        let signature = self.open(Some(call), context)?;
        let Protocol::Collectives(collectives) = &mut self.protocol else { return Ok(false) };
        let has_finished = collectives.run_inline(call, signature, context)?;
        if has_finished {
            self.close(context);
        }
        Ok(has_finished)
    }

    /// The same for a send or a receive.
    ///
    /// # Safety
    /// Unless the call finishes or fails, its job is the next that this queue is given.
    #[inline(always)]
    pub unsafe fn run_transfer_inline(
        &mut self,
        call: &Call,
        inline: Inline,
        context: &mut Context,
    ) -> Result<bool> {
        self.take_number(context)?;
        context.log_transfer(Signature::of_transfer(call));
        let Protocol::Pair(pair) = &mut self.protocol else { return Ok(false) };
        pair.start(call, self.calls, inline == Inline::Blocking, context);
        let may_spin = inline == Inline::Blocking && context.exec.spins && !pair.is_remote();
        let mut polls = if may_spin { INLINE_POLLS } else { 0 };
        loop {
            // SAFETY: the caller keeps the buffer during this call, and its job does afterwards.
            match unsafe { pair.poll(call, (self.channel, 0), context)? } {
                Progress::Finished => break,
                Progress::Blocked if polls > 0 => polls -= 1,
                _ => return Ok(false),
            }
            hint::spin_loop();
        }
        self.has_started = false;
        Ok(true)
    }

    fn advance(&mut self, context: &mut Context) -> Result<Progress> {
        let mut progress = Progress::Blocked;
        if !self.has_started {
            if !self.is_ready_for_host()
                && let Some(progress) = self.advance_beside_gpu(context)?
            {
                return Ok(progress);
            }
            self.start(context)?;
            progress = Progress::Moved;
        }
        if self.admission.is_pending()
            && !matches!(&self.protocol, Protocol::Collectives(collectives) if collectives.is_negotiating())
        {
            if !self.admit(context)? {
                return Ok(progress.max(Progress::NeedsPolling));
            }
            progress = Progress::Moved;
        }
        let number = self.trace_number();
        let step = match (self.jobs.front().and_then(Job::call), &mut self.protocol) {
            (None, _) => Progress::Finished,
            (Some(call), Protocol::Collectives(collectives)) => match &mut self.proxied {
                None => collectives.poll(call, number, context)?,
                Some(proxied) => proxied.poll(call, number, collectives, context)?,
            },
            // SAFETY: the job keeps its buffer until it is completed.
            (Some(call), Protocol::Pair(pair)) => unsafe {
                pair.poll(call, (self.channel, number), context)?
            },
        };
        Ok(if step == Progress::Finished { self.finish(context) } else { progress.max(step) })
    }

    /// Gives the first job its number, and starts it unless its arguments were invalid.
    #[inline(always)]
    fn start(&mut self, context: &mut Context) -> Result<()> {
        let call = self.jobs[0].call().copied();
        if !self.jobs[0].is_plain() && self.channel == Channel::Collective {
            self.proxied = Proxied::begin(&self.jobs[0], self.calls + 1, context);
        }
        let signature = self.open(call.as_ref(), context)?;
        let [_, shape, count] = signature.entry(0);
        context.exec.record(Event::Start, self.channel, self.trace_number(), [shape, count]);
        let Some(call) = &call else { return Ok(()) };
        self.admission.begin(&self.jobs[0]);
        match &mut self.protocol {
            Protocol::Collectives(_) if self.proxied.is_some() => {}
            Protocol::Collectives(collectives) => collectives.start(call, signature, context)?,
            Protocol::Pair(pair) => pair.start(call, self.calls, false, context),
        }
        Ok(())
    }

    /// Gives the next call its number, and records it where peers can look. `call` is `None` if its arguments
    /// were invalid.
    #[inline(always)]
    fn open(&mut self, call: Option<&Call>, context: &Context) -> Result<Signature> {
        self.take_number(context)?;
        let signature = if let Some(call) = call { Signature::of(call) } else { Signature::REFUSED };
        match (&mut self.protocol, call) {
            (Protocol::Collectives(collectives), _) => collectives.open(call, self.calls, signature, context),
            (Protocol::Pair(_), Some(_)) => _ = context.log_transfer(signature),
            (Protocol::Pair(_), None) => self.note_refusal(context),
        }
        Ok(signature)
    }

    #[inline(always)]
    fn take_number(&mut self, context: &Context) -> Result<()> {
        context.segment.check()?;
        (self.has_started, self.calls) = (true, self.calls + 1);
        Ok(())
    }

    /// Tells the peer that this send or receive had invalid arguments, so that its own does not wait for it.
    #[cold]
    fn note_refusal(&self, context: &Context) {
        match (&context.exec.router, self.channel) {
            (Some(router), _) => router.control.note_refusal(self.channel, self.calls),
            (None, Channel::From(peer)) => self.refusals(peer, context)[1].set(self.calls),
            (None, Channel::To(peer)) => self.refusals(peer, context)[0].set(self.calls),
            (None, Channel::Collective) => {}
        }
    }

    /// On one host: the numbers of the last send and the last receive between this queue and that of `peer` that
    /// had invalid arguments.
    pub fn refusals<'a>(&self, peer: usize, context: &'a Context) -> &'a [Counter; 2] {
        let (from, to) =
            if self.channel == Channel::To(peer) { (context.rank, peer) } else { (peer, context.rank) };
        context.segment.pair_ring(Stream::PointToPoint, from, to).refused()
    }

    #[inline(always)]
    fn close(&mut self, context: &Context) {
        self.has_started = false;
        if self.channel == Channel::Collective {
            context.segment.journal(context.segment.rank()).finish(self.calls);
        }
    }

    #[inline(always)]
    fn trace_number(&self) -> u64 {
        self.calls + self.order.other_calls
    }

    /// Returns whether the first job may access its buffers.
    #[cold]
    fn admit(&mut self, context: &mut Context) -> Result<bool> {
        let job = &mut self.jobs[0];
        if let (Protocol::Collectives(collectives), Some(call)) = (&mut self.protocol, job.call()) {
            collectives.pin_memory(call, context);
        }
        let is_admitted = self.admission.poll(job)?;
        if let (Protocol::Collectives(collectives), Some(call)) = (&mut self.protocol, job.call()) {
            collectives.executor.stamp.note = call.scale;
        }
        if is_admitted && job.hold().is_some() {
            context.exec.record(Event::AwaitStream, self.channel, self.trace_number(), [0; 2]);
        }
        Ok(is_admitted)
    }

    /// Takes note of a transfer that the transport has finished.
    pub fn settle(&mut self, completion: Completion, context: &Context) {
        self.stall.end(&context.segment);
        match &mut self.protocol {
            Protocol::Collectives(collectives) => {
                collectives.executor.transfers.as_mut().expect("it has posted one").settle(completion)
            }
            Protocol::Pair(pair) => pair.settle(completion),
        }
    }

    /// The rank that the first job waits for.
    pub fn awaited(&self) -> Option<usize> {
        match &self.protocol {
            _ if let Some(proxied) = self.proxied.as_ref().filter(|it| !it.is_in_protocol()) => {
                proxied.neighbour
            }
            Protocol::Collectives(collectives) => collectives.executor.awaited(),
            Protocol::Pair(pair) => self.has_started.then_some(pair.peer),
        }
    }

    /// Whether the first job waits for a rank that will send no wake-up.
    pub fn polls_for_peer(&self) -> bool {
        self.proxied.as_ref().is_some_and(|proxied| proxied.neighbour.is_some())
    }

    /// Whether a collective's transfer with `peer` has not finished.
    pub fn awaits_transfer_with(&self, peer: usize) -> bool {
        let Protocol::Collectives(collectives) = &self.protocol else { return false };
        collectives.executor.transfers.as_ref().is_some_and(|transfers| transfers.awaits(peer))
    }

    /// The first transfer that failed: its peer, and why.
    pub fn fault(&self) -> Option<(usize, &Fault)> {
        match &self.protocol {
            Protocol::Collectives(collectives) => {
                collectives.executor.transfers.as_ref()?.fault.as_ref().map(|(peer, fault)| (*peer, fault))
            }
            Protocol::Pair(pair) => Some((pair.peer, pair.fault()?)),
        }
    }

    /// Whether a stream waits for the first job.
    pub fn holds_stream(&self) -> bool {
        self.jobs.front().is_some_and(|job| job.hold().is_some())
    }

    /// What the first job waits for, if it reports [`Progress::NeedsPolling`].
    pub fn local_obstacle(&self) -> Blame {
        if self.admission.awaits_turn() || self.awaits_proxy() { Blame::Stream } else { Blame::Device }
    }

    #[inline(always)]
    fn finish(&mut self, context: &mut Context) -> Progress {
        context.exec.record(Event::Success, self.channel, self.trace_number(), [0; 2]);
        self.close(context);
        if let Some(job) = self.pop(context) {
            job.complete(true);
        }
        Progress::Finished
    }

    /// Fails every job, once the devices have finished with the buffers.
    #[cold]
    pub fn abandon(&mut self, context: &mut Context) -> Progress {
        if self.is_using_device()
            && let Some(device) = self.jobs.front().and_then(Job::call).and_then(Call::device)
        {
            let is_busy = || -> Result<bool> {
                self.abandoned_at = self.abandoned_at.map_or_else(|| device.mark(), |mark| Ok(Some(mark)))?;
                self.abandoned_at.map_or(Ok(false), |mark| Ok(!device.has_reached(mark)?))
            };
            // A device that has failed has also stopped.
            if let Some(Ok(true)) = crate::config::unwind::catch(is_busy) {
                return Progress::NeedsPolling;
            }
        }
        if self.awaits_kernels(context) {
            return Progress::NeedsPolling;
        }
        if let (true, Err(error)) = (self.jobs.iter().any(Job::is_unattended), context.segment.check()) {
            context.gpu.log_failure(&error);
        }
        if mem::take(&mut self.has_started) || self.has_begun_other() {
            context.exec.record(Event::Failure, self.channel, self.trace_number(), [0; 2]);
        }
        while let Some(job) = self.pop(context) {
            job.place()
                .filter(|place| place.kind != HoldKind::Blocking)
                .inspect(|place| context.gpu.failure.keep(place));
            job.complete(false);
        }
        Progress::Finished
    }
}
