//! A call's plan, and the steps of it that have been written so far.

use oxccl_backend::Reuse;

use super::executor::Executor;
use super::loans::ON_DEVICE;
use super::{Channel, Context};
use crate::algorithms::{self, Algorithm, Kind, Plan, Step, Steps, Task};
use crate::call::{Call, Signature};

/// A call this short has its rounds written together, since no other track has to wait long for it.
const SHORT_BYTES: usize = 64 << 10;
const MAX_STEPS_TOGETHER: usize = 256;

/// All that decides the steps of a call with equal counts.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Recipe {
    signature: Signature,
    in_place: bool,
    may_lend: bool,
    on_device: bool,
}

pub(super) struct Program {
    pub task: Task,
    algorithm: &'static dyn Algorithm,
    pub plan: Plan,
    pub steps: Steps,
    next_round: usize,
    pub next_step: usize,
    /// The messages of the plan, until the executor has been told that they are over.
    pub unspent_messages: usize,
    /// If `steps` are all those of a call: its recipe. They name no address, so they can serve again.
    recipe: Option<Recipe>,
}

impl Program {
    pub fn new(channel: Channel, context: &Context) -> Self {
        let task = channel.blank_task(context);
        let (algorithm, plan, steps) = (algorithms::select(&task, None), Plan::default(), Steps::default());
        Self { task, algorithm, plan, steps, next_round: 0, next_step: 0, unspent_messages: 0, recipe: None }
    }

    /// Starts on `call`, with the steps of the last call if they are the same.
    #[inline(always)]
    pub fn load(&mut self, call: &Call, signature: Signature, executor: &mut Executor, context: &Context) {
        let loan = context.loans.offer(call);
        let recipe = Recipe {
            signature,
            in_place: call.in_place,
            may_lend: loan != 0,
            on_device: call.device.is_some(),
        };
        if self.recipe == Some(recipe) {
            self.next_step = 0;
            return self.begin(call, loan, executor, context);
        }
        call.describe(&mut self.task);
        self.load_task(call, loan, executor, context);
        self.recipe = (self.is_written() && !call.uneven).then_some(recipe);
    }

    /// Starts on `call`, which `task` already describes.
    #[inline(never)]
    pub fn load_task(&mut self, call: &Call, loan: u64, executor: &mut Executor, context: &Context) {
        self.task.may_lend = loan != 0;
        self.algorithm = algorithms::select(&self.task, context.forced);
        (self.plan, self.next_round, self.recipe) = (self.algorithm.plan(&self.task), 0, None);
        self.write_on(call);
        self.begin(call, loan, executor, context);
    }

    #[inline(always)]
    fn begin(&mut self, call: &Call, loan: u64, executor: &mut Executor, context: &Context) {
        self.unspent_messages = self.plan.rounds;
        // Between two ranks, the lines to write were just read, and to stream would only evict them first.
        let is_cached =
            context.size == 2 && call.in_place && call.kind == Kind::AllReduce && !self.plan.lends;
        let streams = call.output.bytes >= context.cache_share && !is_cached;
        let reuse = if streams { Reuse::Late } else { Reuse::Soon };
        let unlent = if call.device.is_some() { ON_DEVICE } else { 0 };
        executor.begin(call, &self.plan, reuse, if self.plan.lends { loan } else { unlent });
    }

    /// Replaces the steps with those of the next round, or of several short ones.
    pub fn write_on(&mut self, call: &Call) {
        self.steps.clear();
        self.next_step = 0;
        loop {
            self.algorithm.round(&self.task, &self.plan, self.next_round, &mut self.steps);
            self.next_round += 1;
            if self.is_written()
                || self.task.longest > SHORT_BYTES
                || self.steps.all.len() > MAX_STEPS_TOGETHER
            {
                break;
            }
        }
        if self.is_written() && call.device.is_some() {
            // Deferred like any flag, it keeps the job open until the device is idle.
            self.steps.push(Step::Confirm);
        }
    }

    #[inline(always)]
    pub fn is_written(&self) -> bool {
        self.next_round == self.plan.rounds
    }

    #[inline(always)]
    pub fn has_run_out(&self) -> bool {
        self.next_step == self.steps.all.len()
    }
}
