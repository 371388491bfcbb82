//! One channel's jobs, each taken from its number through its rounds to its completion.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};

use oxccl_backend::{Mark, Result};
use oxccl_shm::{Journal, Segment, Stamp};

use super::executor::{Executor, queue_of};
use super::health::{self, Stall};
use super::program::Program;
use super::survey::Survey;
use super::transfers::Transfers;
use super::{Channel, Context, Job, Progress};
use crate::algorithms::Task;
use crate::call::{Call, Signature};

/// A rank that only ever sends sees no peer's header, so it looks at their journals this often.
const CALLS_BETWEEN_COMPARISONS: u64 = Journal::DEPTH / 2;

pub(super) struct Track {
    pub executor: Executor,
    pub stall: Stall,
    /// How many jobs have started, refused ones included.
    pub calls: u64,
    unchecked_calls: u64,
    jobs: VecDeque<Job>,
    /// The first job has its number and its program.
    has_started: bool,
    program: Program,
    survey: Survey,
    /// After an error: the end of the work that the device still has.
    abandoned_at: Option<Mark>,
}

impl Track {
    pub fn new(channel: Channel, context: &Context) -> Self {
        Self {
            executor: Executor::new(channel, &context.segment),
            stall: Stall::default(),
            calls: 0,
            unchecked_calls: 0,
            jobs: VecDeque::new(),
            has_started: false,
            program: Program::new(channel, context),
            survey: Survey::default(),
            abandoned_at: None,
        }
    }

    #[inline(always)]
    pub fn push(&mut self, job: Job) {
        self.jobs.push_back(job);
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
            self.stall.end();
        }
        Ok(progress)
    }

    fn advance(&mut self, context: &mut Context) -> Result<Progress> {
        let mut moved = !self.has_started;
        if moved {
            self.start(context)?;
        }
        let Some(own_call) = self.jobs.front().and_then(Job::call) else {
            return Ok(self.finish(&context.segment));
        };
        let (call, program) = (self.survey.call.as_ref().unwrap_or(own_call), &mut self.program);
        if let Some(queue) = queue_of(call) {
            moved |= self.executor.raise_deferred(queue)?;
        }
        if program.has_run_out() && !program.is_written() {
            program.write_on(call);
            moved = true;
        }
        let done = self.executor.run(
            &program.steps.all[program.next_step..],
            &program.steps.operands,
            call,
            context,
        )?;
        program.next_step += done;

        let awaits_device = self.executor.has_deferred();
        if awaits_device || !program.has_run_out() || !program.is_written() {
            let blocked = if awaits_device { Progress::Unheralded } else { Progress::Blocked };
            return Ok(if moved || done > 0 { Progress::Moved } else { blocked });
        }
        self.executor.end(program.plan.rounds);
        if self.survey.call.is_none() {
            return Ok(self.finish(&context.segment));
        }
        self.conclude_survey(context).map(|()| Progress::Moved)
    }

    /// Numbers the first job and, unless it was refused, plans it.
    #[inline(always)]
    fn start(&mut self, context: &mut Context) -> Result<()> {
        context.segment.check()?;
        if let (Some(router), None) = (&mut context.router, &self.executor.transfers) {
            self.executor.transfers =
                Some(Box::new(Transfers::new(self.executor.channel, context.size, router)?));
        }
        self.has_started = true;
        self.calls += 1;
        let call = self.jobs.front().and_then(Job::call);
        let signature = match call {
            Some(call) => Signature::of(call),
            None => Signature::REFUSED,
        };
        self.executor.stamp = self.announce(call, signature, context);
        let Some(call) = call else { return Ok(()) };

        let block = call.count * call.data_type.size();
        if call.needs_survey()
            || context.loans.reach_anywhere() && Task::may_gain(call.kind, context.size, block)
        {
            self.start_survey(context);
            return Ok(());
        }
        self.program.load(call, signature, &mut self.executor, context);
        self.unchecked_calls = if call.kind.has_root() { self.unchecked_calls + 1 } else { 0 };
        if self.unchecked_calls == CALLS_BETWEEN_COMPARISONS {
            self.unchecked_calls = 0;
            health::compare_journals(context)?;
        }
        Ok(())
    }

    #[cold]
    fn start_survey(&mut self, context: &Context) {
        let call = self.jobs.front().and_then(Job::call).expect("the job has started");
        call.describe(&mut self.program.task);
        let loan = if call.in_place { 0 } else { context.loans.offer_anywhere(call) };
        let survey = self.survey.ask(call, &self.program.task, loan);
        self.program.load(survey, Signature::of(survey), &mut self.executor, context);
    }

    #[cold]
    fn conclude_survey(&mut self, context: &Context) -> Result<()> {
        let (call, task) =
            (self.jobs.front().and_then(Job::call).expect("the job has started"), &mut self.program.task);
        call.describe(task);
        self.survey.conclude(call, task)?;
        let loan = if task.all_lend { self.survey.loan } else { context.loans.offer(call) };
        self.program.load_task(call, loan, &mut self.executor, context);
        Ok(())
    }

    /// Leaves word of the call for the peers, and decides what this rank's messages will say of it.
    #[inline(always)]
    fn announce(&self, call: Option<&Call>, signature: Signature, context: &Context) -> Stamp {
        let (segment, channel) = (&*context.segment, self.executor.channel);
        match (channel, call) {
            (Channel::Collective, _) => {
                // The digest of all the collectives so far.
                let history = signature.after(self.executor.stamp.digest);
                segment.journal(segment.rank()).start(self.calls, signature.entry(history));
                return Stamp { digest: history, loan: 0, note: call.map_or(0, |call| call.scale) };
            }
            (_, Some(_)) => {}
            (_, None) if let Some(router) = &context.router => {
                router.control.note_refusal(channel, self.calls)
            }
            (Channel::To(peer), None) => channel.ring(segment, peer).refused_send().set(self.calls),
            (Channel::From(peer), None) => channel.ring(segment, peer).refused_receive().set(self.calls),
        }
        Stamp { digest: self.calls, loan: 0, note: call.map_or(0, health::lane_note) }
    }

    #[inline(always)]
    fn finish(&mut self, segment: &Segment) -> Progress {
        self.has_started = false;
        if self.executor.channel == Channel::Collective {
            segment.journal(segment.rank()).finish(self.calls);
        }
        if let Some(job) = self.jobs.pop_front() {
            job.complete(true);
        }
        Progress::Finished
    }

    /// Fails every job, once the device has let go of the buffers.
    #[cold]
    pub fn abandon(&mut self) -> Progress {
        if self.has_started
            && let Some(queue) = self.jobs.front().and_then(Job::call).and_then(queue_of)
        {
            let is_busy = || -> Result<bool> {
                self.abandoned_at = self.abandoned_at.map_or_else(|| queue.mark(), |mark| Ok(Some(mark)))?;
                self.abandoned_at.map_or(Ok(false), |mark| Ok(!queue.has_reached(mark)?))
            };
            // A queue that has failed has also stopped.
            if let Ok(Ok(true)) = panic::catch_unwind(AssertUnwindSafe(is_busy)) {
                return Progress::Unheralded;
            }
        }
        self.has_started = false;
        self.jobs.drain(..).for_each(|job| job.complete(false));
        Progress::Finished
    }
}
