//! A call's plan, and the steps of it that have been written so far.

use oxccl_backend::Reuse;

use super::{Channel, Context};
use crate::exec::host::Executor;
use crate::plan::call::{Call, Signature};
use crate::plan::{self, Algorithm, Kind, Machine, Plan, Step, Steps, Task};

/// A call this short has its rounds written together, since no other queue has to wait long for it.
const SHORT_BYTES: usize = 64 << 10;
const MAX_STEPS_TOGETHER: usize = 256;

/// All that decides the steps of a call with equal counts.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Recipe {
    signature: Signature,
    in_place: bool,
    can_share_input: bool,
    on_device: bool,
}

pub(super) struct Program {
    pub task: Task,
    algorithm: &'static dyn Algorithm,
    pub plan: Plan,
    /// Of the output.
    reuse: Reuse,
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
        let task = blank_task(channel, context);
        let (algorithm, plan, steps) = (plan::select(&task, None), Plan::default(), Steps::default());
        Self {
            task,
            algorithm,
            plan,
            reuse: Reuse::Soon,
            steps,
            next_round: 0,
            next_step: 0,
            unspent_messages: 0,
            recipe: None,
        }
    }

    /// Starts on `call`, with the steps of the last call if they are the same.
    #[inline(always)]
    pub fn load(&mut self, call: &Call, signature: Signature, executor: &mut Executor, context: &Context) {
        let locator = context.exec.zero_copy.offer(call);
        let recipe = Recipe {
            signature,
            in_place: call.in_place,
            can_share_input: locator != 0,
            on_device: call.device.is_some(),
        };
        if self.recipe == Some(recipe) {
            self.next_step = 0;
            return self.begin(call, locator, executor);
        }
        self.load_new(call, recipe, locator, executor, context);
    }

    #[inline(never)]
    fn load_new(
        &mut self,
        call: &Call,
        recipe: Recipe,
        locator: u64,
        executor: &mut Executor,
        context: &Context,
    ) {
        call.describe(&mut self.task);
        self.load_task(call, locator, executor, context);
        self.recipe = (self.is_written() && !call.uneven).then_some(recipe);
    }

    /// All ranks call this at the same collective.
    pub fn expect_windows(&mut self) {
        (self.task.has_windows, self.recipe) = (true, None);
    }

    /// Starts on `call`, which `task` already describes.
    #[inline(never)]
    pub fn load_task(&mut self, call: &Call, locator: u64, executor: &mut Executor, context: &Context) {
        self.task.can_share_input = locator != 0;
        self.algorithm = plan::select(&self.task, context.forced);
        (self.plan, self.next_round, self.recipe) = (self.algorithm.plan(&self.task), 0, None);
        self.reuse = output_reuse(call, &self.plan, context);
        self.write_on(call);
        self.begin(call, locator, executor);
    }

    #[inline(always)]
    fn begin(&mut self, call: &Call, locator: u64, executor: &mut Executor) {
        self.unspent_messages = self.plan.rounds;
        executor.begin(call, &self.plan, self.reuse, if self.plan.shares_input { locator } else { 0 });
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

    /// Whether the last step of the last round has run.
    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.has_run_out() && self.is_written()
    }
}

/// What all of this rank's tasks on `channel` have in common.
pub(crate) fn blank_task(channel: Channel, context: &Context) -> Task {
    let (segment, topology) =
        (&context.segment, context.exec.router.as_ref().map(|router| router.topology.clone()));
    let capacity = segment.layout().outbox();
    let machine = if channel == Channel::Collective { context.machine } else { Machine::default() };
    Task { rank: context.rank, size: context.size, capacity, machine, topology, ..Task::default() }
}

fn output_reuse(call: &Call, plan: &Plan, context: &Context) -> Reuse {
    let (input, output) = (call.input.bytes, call.output.bytes);
    let touched = if call.in_place { input.max(output) } else { input + output };
    // Between two ranks, the lines to write were just read, and to stream would only evict them first.
    let is_cached = context.size == 2 && call.in_place && call.kind == Kind::AllReduce && !plan.shares_input;
    if touched >= context.cache_share && !is_cached { Reuse::Late } else { Reuse::Soon }
}
