//! The jobs of a channel that a GPU shares: those that wait for kernels, and those that run as programs on the host.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxccl_backend::Result;

use super::OpQueue;
use crate::config::trace::Event;
use crate::exec::{HostRun, RunContext};
use crate::memory::copy_and_wait;
use crate::plan::Kind;
use crate::plan::call::{Purpose, Signature};
use crate::runtime::gpu::GpuRuntime;
use crate::runtime::{Context, HoldKind, Job, Progress};

/// The proxy takes a send up to this long from the device at once, so that it does not wait for its receiver.
const BUFFERED_SEND_BYTES: usize = 4 << 20;

/// What a launch comes after, on its channel.
#[derive(Clone, Copy, Default)]
pub(crate) struct Predecessors {
    /// The calls that the host has been given, modulo 2^32, and whether it has yet to finish some.
    pub host_calls: u32,
    pub is_host_busy: bool,
    pub refusals: u64,
}

/// The order of a queue's jobs and of the kernels of its channel.
#[derive(Default)]
pub(super) struct GpuOrder {
    ticket: u64,
    refusals: u64,
    /// The calls that the host has been given, and has finished.
    host_calls: [u32; 2],
    /// Kernels have been launched or recorded, and so may wait for the second of those.
    has_kernels: bool,
    /// What a replay comes after: a ticket, and so many of the first jobs.
    before_replays: (u64, usize),
    /// The calls that have not had the host's protocol, which a trace numbers too.
    pub other_calls: u64,
    stage: Stage,
    run: Option<HostRun>,
}

/// How far the first job has got, if it does not have the host's protocol.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unknown,
    AwaitingProxy,
    /// The watchdog looks after the next three.
    AwaitingKernels,
    Observing,
    Running,
    /// It is to be a program, and waits for its stream or its scalar.
    Admitting,
}

/// A send's data, once the stream has gone on.
struct BufferedSend {
    _data: Vec<u8>,
    runtime: Arc<GpuRuntime>,
}

impl Drop for BufferedSend {
    fn drop(&mut self) {
        self.runtime.buffered_sends.fetch_sub(1, Ordering::Release);
    }
}

impl Job {
    /// Whether a launch after it has to wait for it.
    #[inline(always)]
    fn is_host_call(&self) -> bool {
        self.call().is_some() && self.ticket().is_none() && !self.is_replay()
    }

    /// Whether the host makes its call with no kernel to mark its place.
    pub(in crate::runtime) fn is_outside_kernel_queues(&self) -> bool {
        self.is_host_call()
            && !self.call().is_some_and(|call| call.is_tagged())
            && self.place().is_none_or(|place| place.kind != HoldKind::Proxy)
    }
}

impl OpQueue {
    #[inline(always)]
    pub fn push(&mut self, mut job: Job, context: &Context) {
        (job.after, job.refusals) = (self.order.ticket, self.order.refusals);
        self.order.host_calls[0] = self.order.host_calls[0].wrapping_add(job.is_host_call().into());
        if job.is_plain() && job.call().is_some() {
            self.jobs.push_back(job)
        } else {
            self.push_other(job, context)
        }
    }

    #[cold]
    fn push_other(&mut self, mut job: Job, context: &Context) {
        let channel = self.channel;
        if job.call().is_none() {
            self.order.refusals += 1;
            context.gpu.count_refusal(channel, self.order.refusals);
        }
        if !job.is_replay() {
            return self.jobs.push_back(job);
        }
        let (ticket, earlier_jobs) = self.order.before_replays;
        job.after = ticket;
        let is_under_way = self.has_started || matches!(self.order.stage, Stage::Running | Stage::Admitting);
        let awaits_stream = |other: &Job| {
            let is_reached = other.hold().is_none_or(|hold| hold.is_reached() == Ok(true));
            !is_reached || !context.gpu.has_finished(channel, other.ticket().unwrap_or(other.after))
        };
        let first = earlier_jobs.max(is_under_way.into());
        let index = (first..self.jobs.len())
            .find(|&index| awaits_stream(&self.jobs[index]))
            .unwrap_or(self.jobs.len());
        if index == 0 {
            self.order.stage = Stage::Unknown;
        }
        self.jobs.insert(index, job);
    }

    /// The number that the next call would have in the host's protocol.
    pub fn next_number(&self) -> u64 {
        let waiting = self.jobs.iter().skip(self.has_started.into()).filter(|job| job.ticket().is_none());
        self.calls + waiting.count() as u64 + 1
    }

    /// Whether the channel's last call is one that the host has yet to finish, and that was never in a stream.
    pub fn has_call_without_stream(&self) -> bool {
        let last = self.jobs.iter().rfind(|job| job.call().is_some());
        last.is_some_and(|job| job.is_host_call() && job.place().is_none() && !job.is_unattended())
    }

    /// Later jobs wait for `ticket`.
    pub fn note_launch(&mut self, ticket: Option<u64>, context: &Context) -> Predecessors {
        (self.order.ticket, self.order.has_kernels) = (ticket.unwrap_or(self.order.ticket), true);
        self.publish_host_calls(context);
        let [given, finished] = self.order.host_calls;
        Predecessors { host_calls: given, is_host_busy: given != finished, refusals: self.order.refusals }
    }

    /// Makes later replays wait for all the launches and jobs so far.
    pub fn precede_replays(&mut self, context: &Context) {
        self.order.before_replays = (self.order.ticket, self.jobs.len());
        if let Some(report) = context.gpu.report(self.channel) {
            report.replay_ticket.store(self.order.ticket, Ordering::Release);
            report.replay_host_calls.store(self.order.host_calls[0], Ordering::Release);
        }
    }

    /// Takes the first job, which has finished or failed.
    #[inline(always)]
    pub(super) fn pop(&mut self, context: &Context) -> Option<Job> {
        let job = self.jobs.pop_front()?;
        self.order.host_calls[1] = self.order.host_calls[1].wrapping_add(job.is_host_call().into());
        (self.order.stage, self.proxied) = (Stage::Unknown, None);
        self.order.before_replays.1 = self.order.before_replays.1.saturating_sub(1);
        if self.order.has_kernels {
            self.publish_host_calls(context);
        }
        Some(job)
    }

    fn publish_host_calls(&self, context: &Context) {
        let report = context.gpu.report(self.channel);
        report.inspect(|report| report.host_calls.store(self.order.host_calls[1], Ordering::Release));
    }

    /// Says that this rank has come to its next call. Returns whether that has the host's protocol.
    #[inline(always)]
    pub(super) fn claim(&self, purpose: Purpose) -> bool {
        let Some(claims) = &self.claims else { return true };
        // All ranks make the library's own collectives on the host.
        claims.claim(self.calls + 1) || purpose != Purpose::User
    }

    /// Whether the first job can start with the host's protocol at once.
    #[inline(always)]
    pub(super) fn is_ready_for_host(&self) -> bool {
        let job = &self.jobs[0];
        job.is_plain() && self.claim(job.call().map_or(Purpose::User, |call| call.purpose))
    }

    /// Whether the watchdog, and not the queue, finds out why the first job waits.
    pub fn is_watched(&self) -> bool {
        matches!(self.order.stage, Stage::AwaitingKernels | Stage::Observing | Stage::Running)
    }

    pub(super) fn awaits_proxy(&self) -> bool {
        self.order.stage == Stage::AwaitingProxy
    }

    pub(super) fn is_using_device(&self) -> bool {
        self.has_started || self.order.stage == Stage::Admitting
    }

    /// Advances the first job. Returns `None` if it is to start with the host's protocol.
    #[cold]
    pub(super) fn advance_beside_gpu(&mut self, context: &mut Context) -> Result<Option<Progress>> {
        let (channel, job) = (self.channel, &self.jobs[0]);
        if let Some(ticket) = job.ticket() {
            if self.order.stage != Stage::Observing {
                self.begin_other(Stage::Observing, context);
            }
            let has_finished = context.gpu.has_finished(channel, ticket);
            if context.gpu.report(channel).is_some_and(|report| report.stopped.load(Ordering::Acquire) != 0) {
                context.segment.check().and(context.gpu.check_overlap())?;
            }
            return Ok(Some(if has_finished { self.finish_other(context) } else { Progress::NeedsPolling }));
        }
        if !matches!(self.order.stage, Stage::Admitting | Stage::Running) {
            // A replay may yet come before it, so it has no number until its kernel has started.
            let is_proxied = job.place().is_some_and(|place| place.kind == HoldKind::Proxy);
            if is_proxied && !job.hold().map_or(Ok(true), |hold| hold.is_reached())? {
                self.order.stage = Stage::AwaitingProxy;
                return Ok(Some(Progress::NeedsPolling));
            }
            if self.claim(job.call().map_or(Purpose::User, |call| call.purpose)) {
                self.order.stage = Stage::Unknown;
                return if is_proxied { self.buffer_send(context).map(|()| None) } else { Ok(None) };
            }
            if !context.gpu.has_finished(channel, job.after) {
                self.order.stage = Stage::AwaitingKernels;
                return Ok(Some(Progress::NeedsPolling));
            }
            context.segment.check()?;
            self.begin_other(Stage::Admitting, context);
            self.admission.begin(&self.jobs[0]);
        }
        self.run_program(context).map(Some)
    }

    fn begin_other(&mut self, stage: Stage, context: &mut Context) {
        (self.order.stage, self.order.other_calls) = (stage, self.order.other_calls + 1);
        let [_, shape, count] = self.jobs[0].call().map_or(Signature::REFUSED, Signature::of).entry(0);
        context.exec.record(Event::Start, self.channel, self.trace_number(), [shape, count]);
    }

    fn finish_other(&mut self, context: &mut Context) -> Progress {
        context.exec.record(Event::Success, self.channel, self.trace_number(), [0; 2]);
        self.pop(context).into_iter().for_each(|job| job.complete(true));
        Progress::Finished
    }

    /// Whether a trace has the start of the first job.
    pub(super) fn has_begun_other(&self) -> bool {
        matches!(self.order.stage, Stage::Observing | Stage::Admitting | Stage::Running)
    }

    fn run_program(&mut self, context: &mut Context) -> Result<Progress> {
        if self.order.stage == Stage::Admitting {
            if self.admission.is_pending() && !self.admission.poll(&mut self.jobs[0])? {
                return Ok(Progress::NeedsPolling);
            }
            let job = &self.jobs[0];
            let Some(call) = job.call() else {
                let peers = context.peers.as_ref().expect("there has been a cutover");
                peers.own().refusals[self.channel.index()].store(job.refusals + 1, Ordering::Release);
                return Ok(self.finish_other(context));
            };
            let (plan, controls) = (context.gpu.plan(call, job.refusals), context.gpu.controls()?.clone());
            self.order.run = Some(HostRun::new(plan, controls, self.order.run.take()));
            self.order.stage = Stage::Running;
        }
        let (job, run) = (&self.jobs[0], self.order.run.as_mut().expect("the program has started"));
        let device = context.gpu.device().map(|own| match job.place() {
            Some(place) if place.kind == HoldKind::Proxy && place.device.identity() == own.identity() => {
                &*place.device
            }
            _ => &**own,
        });
        let (call, scratch) = (job.call().expect("a program has a call"), context.gpu.scratch());
        let Context { rank, size, ref exec, .. } = *context;
        let run_context = RunContext {
            call,
            scratch,
            device,
            locks_channel: context.gpu.locks_channels(),
            rank,
            size,
            cpu: &exec.cpu,
        };
        // SAFETY: the job keeps its buffers, the kernels before it have ended, and later ones wait for it.
        Ok(match unsafe { run.step(run_context)? } {
            true if run.is_finished() => self.finish_other(context),
            true => Progress::Moved,
            false => Progress::NeedsPolling,
        })
    }

    fn buffer_send(&mut self, context: &Context) -> Result<()> {
        let job = &mut self.jobs[0];
        let Some(call) =
            job.call().filter(|call| call.kind == Kind::Send && call.input.bytes <= BUFFERED_SEND_BYTES)
        else {
            return Ok(());
        };
        let (device, input) = (&job.place().expect("the job is in a stream").device, call.input);
        let mut data = Vec::<u8>::with_capacity(input.bytes);
        // SAFETY: the stream has reached the call, and the vector has room.
        unsafe { copy_and_wait(&**device, input.address, data.as_mut_ptr(), input.bytes)? };
        context.gpu.buffered_sends.fetch_add(1, Ordering::Release);
        job.leave_stream(data.as_mut_ptr(), BufferedSend { _data: data, runtime: Arc::clone(&context.gpu) });
        Ok(())
    }

    /// After an error: whether kernels may still be using the buffers of a job that somebody waits for.
    pub(super) fn awaits_kernels(&self, context: &Context) -> bool {
        let attended = self.jobs.iter().filter(|job| !job.is_unattended());
        let is_in_stage = self.proxied.as_ref().is_some_and(|proxied| proxied.has_running_kernels());
        is_in_stage && context.gpu.check_device().is_ok()
            || attended.filter_map(Job::ticket).any(|ticket| !context.gpu.has_let_go(self.channel, ticket))
    }
}
