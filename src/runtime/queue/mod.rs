//! One channel's jobs, each taken from its number through its rounds to its completion.

mod gpu;

use std::collections::VecDeque;
use std::mem;

use crate::config::backends::shm::{Journal, Stamp};
use oxccl_backend::{Mark, Result};

use super::admission::Admission;
use super::health::{self, Blame, Stall};
use super::negotiation::Negotiation;
use super::program::Program;
use super::{Channel, Context, HoldKind, Job, Progress};
use crate::config::backends::CAN_TRACE;
use crate::config::trace::Event;
use crate::exec::host::{Executor, Transfers};
use crate::plan::Task;
use crate::plan::call::{Call, Purpose, Signature};
use gpu::GpuOrder;

pub(crate) use gpu::Predecessors;

/// A rank that only ever sends sees no peer's header, so it looks at their journals this often.
const CALLS_BETWEEN_COMPARISONS: u64 = Journal::DEPTH / 2;

pub(super) struct OpQueue {
    pub executor: Executor,
    pub stall: Stall,
    /// How many calls have started, refused ones included.
    pub calls: u64,
    unchecked_calls: u64,
    jobs: VecDeque<Job>,
    /// The first job, or a sprint, has its number and its program.
    has_started: bool,
    program: Program,
    negotiation: Negotiation,
    admission: Admission,
    /// After an error: the end of the work that the device still has.
    abandoned_at: Option<Mark>,
    order: GpuOrder,
}

impl OpQueue {
    pub fn new(channel: Channel, context: &Context) -> Self {
        Self {
            executor: Executor::new(channel, &context.segment),
            stall: Stall::default(),
            calls: 0,
            unchecked_calls: 0,
            jobs: VecDeque::new(),
            has_started: false,
            program: Program::new(channel, context),
            negotiation: Negotiation::default(),
            admission: Admission::default(),
            abandoned_at: None,
            order: GpuOrder::default(),
        }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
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

    /// Whether `call` is next, and has no need of a stream, a device, a transport, a trace or a negotiation.
    #[inline(always)]
    pub fn can_run_inline(&self, call: &Call, context: &Context) -> bool {
        let is_plain = call.kind.is_collective() && call.device.is_none() && !call.scale_is_address;
        let is_alone = self.is_idle()
            && context.exec.router.is_none()
            && !(CAN_TRACE && context.exec.recorder.is_some());
        is_plain && is_alone && !self.needs_negotiation(call, context) && self.claim(call.purpose, context)
    }

    /// Starts `call` before it has a job, and goes as far as it can. Returns whether it has finished.
    #[inline(always)]
    pub fn run_inline(&mut self, call: &Call, context: &mut Context) -> Result<bool> {
        let signature = self.open(Channel::Collective, Some(call), context)?;
        self.program.load(call, signature, &mut self.executor, context);
        let program = &mut self.program;
        program.next_step =
            self.executor.run(&program.steps.all, &program.steps.operands, call, &mut context.exec)?;
        self.count_unchecked(call, context)?;
        if !self.program.is_over() {
            return Ok(false);
        }
        self.executor.end(mem::take(&mut self.program.unspent_messages));
        self.close(Channel::Collective, context);
        Ok(true)
    }

    fn advance(&mut self, context: &mut Context) -> Result<Progress> {
        let mut moved = !self.has_started;
        if moved {
            if !self.is_ready_for_host(context)
                && let Some(progress) = self.advance_beside_gpu(context)?
            {
                return Ok(progress);
            }
            self.start(context)?;
        }
        if self.admission.is_pending() && self.negotiation.call.is_none() {
            if !self.admit(context)? {
                return Ok(if moved { Progress::Moved } else { Progress::NeedsPolling });
            }
            moved = true;
        }
        let Some(own_call) = self.jobs.front().and_then(Job::call) else {
            return Ok(self.finish(context));
        };
        let (call, program) = (self.negotiation.call.as_ref().unwrap_or(own_call), &mut self.program);
        if let Some(device) = call.device() {
            moved |= self.executor.catch_up(device, &mut context.exec)?;
        }
        if program.has_run_out() && !program.is_written() {
            program.write_on(call);
            moved = true;
        }
        let (steps, operands) = (&program.steps.all[program.next_step..], &program.steps.operands);
        let done = match context.exec.recorder {
            Some(_) if CAN_TRACE => self.executor.run_traced(
                steps,
                operands,
                (call, self.calls + self.order.other_calls),
                &mut context.exec,
            )?,
            _ => self.executor.run(steps, operands, call, &mut context.exec)?,
        };
        program.next_step += done;
        moved |= done > 0;

        if self.executor.has_deferred() || !program.is_over() {
            return Ok(self.pause(moved));
        }
        self.executor.end(mem::take(&mut program.unspent_messages));
        if self.negotiation.call.is_none() {
            return Ok(self.finish(context));
        }
        self.negotiation.end(own_call, program, &mut self.executor, context)?;
        Ok(Progress::Moved)
    }

    /// What to report of a program that has to wait.
    #[inline(always)]
    fn pause(&self, moved: bool) -> Progress {
        match self.executor.awaits_device() {
            _ if moved => Progress::Moved,
            true => Progress::NeedsPolling,
            false => Progress::Blocked,
        }
    }

    /// Numbers the first job and, unless it was refused, plans it.
    #[inline(always)]
    fn start(&mut self, context: &mut Context) -> Result<()> {
        let (channel, call) = (self.executor.channel, self.jobs[0].call().copied());
        let signature = self.open(channel, call.as_ref(), context)?;
        if let (Some(router), None) = (&mut context.exec.router, &self.executor.transfers) {
            self.executor.transfers = Some(Box::new(Transfers::new(channel, context.size, router)?));
        }
        let [_, shape, count] = signature.entry(0);
        context.exec.record(Event::Start, channel, self.trace_number(), [shape, count]);
        let Some(call) = &call else { return Ok(()) };
        self.admission.begin(&self.jobs[0]);

        if self.needs_negotiation(call, context) {
            self.negotiation.begin(call, &mut self.program, &mut self.executor, context);
            return Ok(());
        }
        self.program.load(call, signature, &mut self.executor, context);
        self.count_unchecked(call, context)
    }

    /// Gives the next call, which is `None` if it was refused, its number.
    #[inline(always)]
    fn open(&mut self, channel: Channel, call: Option<&Call>, context: &Context) -> Result<Signature> {
        context.segment.check()?;
        self.has_started = true;
        self.calls += 1;
        let signature = if let Some(call) = call { Signature::of(call) } else { Signature::REFUSED };
        self.executor.stamp = self.announce(channel, call, signature, context);
        if call.is_some_and(|call| call.purpose == Purpose::OpenWindow) {
            self.program.expect_windows();
        }
        Ok(signature)
    }

    #[inline(always)]
    fn close(&mut self, channel: Channel, context: &Context) {
        self.has_started = false;
        if channel == Channel::Collective {
            context.segment.journal(context.segment.rank()).finish(self.calls);
        }
    }

    #[inline(always)]
    fn count_unchecked(&mut self, call: &Call, context: &Context) -> Result<()> {
        self.unchecked_calls = if call.kind.has_root() { self.unchecked_calls + 1 } else { 0 };
        if self.unchecked_calls == CALLS_BETWEEN_COMPARISONS {
            self.unchecked_calls = 0;
            health::compare_journals(context)?;
        }
        Ok(())
    }

    /// It reads only what all ranks share. They look for zero_copy where all might give one.
    #[inline(always)]
    fn needs_negotiation(&self, call: &Call, context: &Context) -> bool {
        // The count of an uneven call is this rank's alone.
        let block = if call.uneven { 0 } else { call.count * call.data_type.size() };
        let may_be_zero_copy = Task::may_gain(call.kind, context.size, block)
            && (context.exec.zero_copy.reach_anywhere() || self.program.task.has_windows);
        call.has_private_counts() || may_be_zero_copy && context.exec.router.is_none()
    }

    #[inline(always)]
    fn trace_number(&self) -> u64 {
        self.calls + self.order.other_calls
    }

    /// Returns whether the first job may touch its buffers. If so, it readies the host memory for that.
    #[cold]
    fn admit(&mut self, context: &mut Context) -> Result<bool> {
        let job = &mut self.jobs[0];
        if let Some(device) = job.call().and_then(Call::device) {
            // Pinning can wait for the device, so the less of the stream is held up, the better.
            context.exec.staging.pin_segment(device, &context.segment);
            self.executor.transfers.iter_mut().for_each(|transfers| transfers.pin_scratch(device));
        }
        let is_admitted = self.admission.poll(job)?;
        if let (Channel::Collective, Some(call)) = (self.executor.channel, job.call()) {
            self.executor.stamp.note = call.scale;
        }
        if is_admitted && job.hold().is_some() {
            context.exec.record(Event::AwaitStream, self.executor.channel, self.trace_number(), [0; 2]);
        }
        Ok(is_admitted)
    }

    /// Whether the first job is a receive that waits for the network, and may end with no message.
    pub fn is_listening(&self) -> bool {
        self.has_started
            && self.executor.transfers.is_some()
            && self.jobs.front().is_some_and(Job::is_listener)
    }

    /// Ends the first job with no message, if it is listening.
    #[cold]
    pub fn stop_listening(&mut self, context: &mut Context) -> Progress {
        if !self.is_listening() {
            return Progress::Blocked;
        }
        self.stall.end(&context.segment);
        self.finish(context)
    }

    /// Whether a stream waits for the first job.
    pub fn holds_stream(&self) -> bool {
        self.jobs.front().is_some_and(|job| job.hold().is_some())
    }

    /// What holds the first job up, if it is [`Progress::NeedsPolling`].
    pub fn local_obstacle(&self) -> Blame {
        if self.admission.awaits_turn() || self.awaits_proxy() { Blame::Stream } else { Blame::Device }
    }

    /// Leaves word of the call for the peers, and decides what this rank's messages will say of it.
    #[inline(always)]
    fn announce(
        &self,
        channel: Channel,
        call: Option<&Call>,
        signature: Signature,
        context: &Context,
    ) -> Stamp {
        let segment = &*context.segment;
        match (channel, call) {
            (Channel::Collective, _) => {
                // The digest of all the collectives so far.
                let history = signature.after(self.executor.stamp.digest);
                segment.journal(segment.rank()).start(self.calls, signature.entry(history));
                return Stamp { digest: history, zero_copy: 0, note: call.map_or(0, |call| call.scale) };
            }
            (_, Some(_)) => {
                let (journal, collectives) =
                    (segment.transfers(segment.rank()), segment.journal(segment.rank()).started());
                journal.start(journal.started() + 1, signature.entry(collectives));
            }
            (_, None) if let Some(router) = &context.exec.router => {
                router.control.note_refusal(channel, self.calls)
            }
            (Channel::To(peer), None) => channel.ring(segment, peer).refused_send().set(self.calls),
            (Channel::From(peer), None) => channel.ring(segment, peer).refused_receive().set(self.calls),
        }
        Stamp { digest: self.calls, zero_copy: 0, note: call.map_or(0, crate::control::history::pair_note) }
    }

    #[inline(always)]
    fn finish(&mut self, context: &mut Context) -> Progress {
        context.exec.record(Event::Success, self.executor.channel, self.trace_number(), [0; 2]);
        self.close(self.executor.channel, context);
        // While the job is still queued: if the device's code panics, the job must be failed, not lost.
        if self.jobs.front().and_then(Job::call).is_some_and(|call| call.device.is_some()) {
            self.clear_up_after_device(context);
        }
        if let Some(job) = self.pop(context) {
            job.complete(true);
        }
        Progress::Finished
    }

    #[cold]
    fn clear_up_after_device(&mut self, context: &mut Context) {
        if let Some(transfers) = &mut self.executor.transfers {
            transfers.give_back_bounces(&mut context.exec.staging);
        }
    }

    /// Fails every job, once the devices have let go of the buffers.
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
            context.exec.record(Event::Failure, self.executor.channel, self.trace_number(), [0; 2]);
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
