//! One channel's jobs, each taken from its number through its rounds to its completion.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};

use oxccl_backend::{Mark, Result, Reuse};
use oxccl_shm::{Journal, Segment};

use super::executor::{Executor, queue_of};
use super::health::{self, Stall};
use super::survey::Survey;
use super::transfers::Transfers;
use super::{Channel, Context, Job, Progress};
use crate::algorithms::{self, Algorithm, Plan, Step, Steps, Task};
use crate::call::{Call, Signature};

/// A rank that only ever sends sees no peer's header, so it looks at their journals this often.
const CALLS_BETWEEN_COMPARISONS: u64 = Journal::DEPTH / 2;

/// A plan being carried out: the job's own, or that of the survey before it.
struct Pass {
    algorithm: &'static dyn Algorithm,
    plan: Plan,
    next_round: usize,
    next_step: usize,
    survey: Option<Call>,
}

pub(super) struct Track {
    pub executor: Executor,
    pub stall: Stall,
    /// How many jobs have started, refused ones included.
    pub calls: u64,
    /// The digest of all the collectives so far.
    history: u64,
    unchecked_calls: u64,
    jobs: VecDeque<Job>,
    pass: Option<Pass>,
    task: Task,
    steps: Steps,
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
            history: 0,
            unchecked_calls: 0,
            jobs: VecDeque::new(),
            pass: None,
            task: channel.blank_task(context),
            steps: Steps::default(),
            survey: Survey::default(),
            abandoned_at: None,
        }
    }

    #[inline]
    pub fn push(&mut self, job: Job) {
        self.jobs.push_back(job);
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Advances the first job until it is blocked, or by a round.
    pub fn poll(&mut self, context: &mut Context) -> Result<Progress> {
        let progress = self.advance(context)?;
        if progress >= Progress::Moved {
            self.stall.end();
        }
        Ok(progress)
    }

    #[inline]
    fn advance(&mut self, context: &mut Context) -> Result<Progress> {
        let mut moved = self.pass.is_none();
        if moved && !self.start(context)? {
            return Ok(self.finish(&context.segment));
        }
        let (Some(pass), Some(own_call)) = (&mut self.pass, self.jobs.front().and_then(Job::call)) else {
            unreachable!("a started job has a pass");
        };
        let call = pass.survey.as_ref().unwrap_or(own_call);
        if let Some(queue) = queue_of(call) {
            moved |= self.executor.raise_deferred(queue, &context.segment)?;
        }
        if pass.next_step == self.steps.all.len() && pass.next_round < pass.plan.rounds {
            self.steps.clear();
            pass.algorithm.round(&self.task, &pass.plan, pass.next_round, &mut self.steps);
            (pass.next_round, pass.next_step) = (pass.next_round + 1, 0);
            if pass.next_round == pass.plan.rounds && call.queue.is_some() {
                // Deferred like any flag, it keeps the job open until the device is idle.
                self.steps.push(Step::Confirm);
            }
        }
        while let Some(step) = self.steps.all.get(pass.next_step)
            && self.executor.run(step, &self.steps.operands, call, context)?
        {
            pass.next_step += 1;
            moved = true;
        }

        let awaits_device = self.executor.has_deferred();
        if awaits_device || pass.next_step < self.steps.all.len() || pass.next_round < pass.plan.rounds {
            let blocked = if awaits_device { Progress::Unheralded } else { Progress::Blocked };
            return Ok(if moved { Progress::Moved } else { blocked });
        }
        self.executor.end(pass.plan.rounds);
        if pass.survey.is_none() {
            return Ok(self.finish(&context.segment));
        }
        let call = *own_call;
        call.describe(&mut self.task);
        self.survey.conclude(&call, &mut self.task)?;
        self.plan(&call, false, context);
        Ok(Progress::Moved)
    }

    /// Numbers the first job and plans it. Returns false if it was refused, and has nothing to do.
    #[inline]
    fn start(&mut self, context: &mut Context) -> Result<bool> {
        context.segment.check()?;
        if let (Some(router), None) = (&mut context.router, &self.executor.transfers) {
            self.executor.transfers =
                Some(Box::new(Transfers::new(self.executor.channel, context.size, router)?));
        }
        let call = self.jobs.front().and_then(Job::call).copied();
        self.calls += 1;
        self.announce(call.as_ref(), context);
        let Some(mut call) = call else { return Ok(false) };

        call.describe(&mut self.task);
        let is_survey = call.needs_survey();
        if is_survey {
            call = self.survey.ask(&call, &self.task);
            call.describe(&mut self.task);
        }
        self.plan(&call, is_survey, context);

        self.unchecked_calls = if call.kind.has_root() { self.unchecked_calls + 1 } else { 0 };
        if self.unchecked_calls == CALLS_BETWEEN_COMPARISONS {
            self.unchecked_calls = 0;
            health::compare_journals(context)?;
        }
        Ok(true)
    }

    /// Decides what this rank's messages will say of the call, and leaves word of it for its peers.
    #[inline]
    fn announce(&mut self, call: Option<&Call>, context: &Context) {
        let segment = &*context.segment;
        let (channel, stamp) = (self.executor.channel, &mut self.executor.stamp);
        match (channel, call) {
            (Channel::Collective, _) => {
                let signature = call.map_or(Signature::REFUSED, Signature::of);
                self.history = signature.after(self.history);
                segment.journal(segment.rank()).start(self.calls, signature.entry(self.history));
                (stamp.digest, stamp.note) = (self.history, call.map_or(0, |call| call.scale));
            }
            (_, Some(call)) => (stamp.digest, stamp.note) = (self.calls, health::lane_note(call)),
            (_, None) if let Some(router) = &context.router => {
                router.control.note_refusal(channel, self.calls)
            }
            (Channel::To(peer), None) => channel.ring(segment, peer).refused_send().set(self.calls),
            (Channel::From(peer), None) => channel.ring(segment, peer).refused_receive().set(self.calls),
        }
    }

    #[inline]
    fn plan(&mut self, call: &Call, is_survey: bool, context: &Context) {
        let loan = if call.queue.is_none() { context.loans.offer(call.input) } else { 0 };
        self.task.may_lend = loan != 0;
        let algorithm = algorithms::select(&self.task, context.forced);
        let plan = algorithm.plan(&self.task);
        let reuse = if call.output.bytes >= context.cache_share { Reuse::Late } else { Reuse::Soon };
        self.executor.begin(plan.tier, reuse, if plan.lends { loan } else { 0 });
        self.steps.clear();
        self.pass =
            Some(Pass { algorithm, plan, next_round: 0, next_step: 0, survey: is_survey.then_some(*call) });
    }

    #[inline]
    fn finish(&mut self, segment: &Segment) -> Progress {
        self.pass = None;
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
        if self.pass.is_some()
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
        self.pass = None;
        self.jobs.drain(..).for_each(|job| job.complete(false));
        Progress::Finished
    }
}
