//! The current collective's plan, and those of its steps that have been written.

use std::mem;

use oxccl_backend::Reuse;

use super::Context;
use super::plan_cache::{Key, PlanCache};
use crate::config::backends::HAS_NETWORK;
use crate::exec::host::Executor;
use crate::plan::call::{Call, Signature};
use crate::plan::{Kind, Plan, Step, Steps, Task};

/// A call this short has its rounds written together, since no other queue has to wait long for it.
const SHORT_BYTES: usize = 1 << 20;
const MAX_STEPS_TOGETHER: usize = 256;

pub(super) struct Program {
    pub task: Task,
    plan: Plan,
    /// Of the output.
    reuse: Reuse,
    pub steps: Steps,
    pub next_step: usize,
    next_round: usize,
    rounds: usize,
    /// If `steps` are all those of a call: its key.
    key: Option<Key>,
    cache: PlanCache,
    /// The cache's entry with which `steps` have been swapped.
    swapped: Option<usize>,
}

impl Program {
    pub fn new(context: &Context) -> Self {
        let task = context.blank_task();
        Self {
            plan: choose_plan(&task, None),
            task,
            reuse: Reuse::Soon,
            steps: Steps::default(),
            next_step: 0,
            next_round: 0,
            rounds: 0,
            key: None,
            cache: PlanCache::default(),
            swapped: None,
        }
    }

    /// Starts on `call`, whose counts all ranks know.
    #[inline(always)]
    pub fn load(&mut self, call: &Call, signature: Signature, executor: &mut Executor, context: &Context) {
        let zero_copy = &context.exec.zero_copy;
        let locators = match self.task.topology {
            None => [zero_copy.offer(call), 0],
            // Only what has crossed the network is passed on from an output.
            Some(_) => {
                [zero_copy.offer_across_hosts(call, context.size), zero_copy.locate(call, call.output)]
            }
        };
        let key = Key {
            signature,
            in_place: call.in_place,
            is_shared: [locators[0] != 0, locators[1] != 0],
            is_on_device: call.device.is_some(),
            is_network_only: call.is_network_only,
        };
        if self.key != Some(key) {
            self.switch_to(call, key, context);
        }
        self.next_step = 0;
        executor.start(call, self.reuse, locators);
    }

    #[inline(never)]
    fn switch_to(&mut self, call: &Call, key: Key, context: &Context) {
        self.forget_steps();
        let found = self.cache.find(key);
        if let Some(entry) = found.map(|index| &mut self.cache.entries[index]) {
            (self.plan, self.reuse) = (entry.plan, entry.reuse);
            if let Some(steps) = &mut entry.steps {
                mem::swap(steps, &mut self.steps);
                (self.key, self.swapped, self.next_round) = (Some(key), found, self.rounds);
                return;
            }
        }
        call.describe(&mut self.task);
        [self.task.can_share_input, self.task.can_share_output] = key.is_shared;
        if found.is_none() {
            self.plan_task(call, context);
        }
        self.write_first(call);
        self.key = self.is_written().then_some(key);
        if found.is_none() {
            self.cache.insert(key, self.plan, self.reuse, self.key.and(Some(&self.steps)));
        }
    }

    /// Starts on `call`, which `task` describes with what the ranks have negotiated.
    pub fn load_negotiated(&mut self, call: &Call, locator: u64, executor: &mut Executor, context: &Context) {
        self.forget_steps();
        (self.task.can_share_input, self.task.can_share_output) = (locator != 0, false);
        self.plan_task(call, context);
        self.write_first(call);
        executor.start(call, self.reuse, [locator, 0]);
    }

    /// All ranks call this at the same collective, since it changes their plans.
    pub fn expect_windows(&mut self, context: &Context) {
        if !context.has_windows.replace(true) {
            self.task.has_windows = true;
            self.forget_steps();
            self.cache = PlanCache::default();
        }
    }

    fn forget_steps(&mut self) {
        if let Some(steps) = self.swapped.take().and_then(|index| self.cache.entries[index].steps.as_mut()) {
            mem::swap(steps, &mut self.steps);
        }
        self.key = None;
    }

    fn plan_task(&mut self, call: &Call, context: &Context) {
        self.plan = choose_plan(&self.task, context.forced);
        let (input, output) = (call.input.bytes, call.output.bytes);
        let touched = if call.in_place { input.max(output) } else { input + output };
        // Between two ranks, the lines to write were just read, and to stream would only evict them first.
        let is_cached = call.kind == Kind::AllReduce
            && call.in_place
            && context.size == 2
            && matches!(self.plan, Plan::OneHost(plan) if !plan.shape.shares_input);
        self.reuse = if touched >= context.cache_share && !is_cached { Reuse::Late } else { Reuse::Soon };
    }

    fn write_first(&mut self, call: &Call) {
        (self.next_round, self.rounds) = (0, self.plan.rounds());
        self.write_on(call);
    }

    /// Replaces the steps with those of the next round, or of several short ones.
    pub fn write_on(&mut self, call: &Call) {
        self.steps.clear();
        self.next_step = 0;
        let is_short = call.input.bytes.max(call.output.bytes).max(self.task.longest) <= SHORT_BYTES;
        loop {
            // See `choose_plan`.
            assert!(HAS_NETWORK || matches!(self.plan, Plan::OneHost(_)));
            self.plan.write(&self.task, self.next_round, &mut self.steps);
            self.next_round += 1;
            if self.is_written() || !is_short || self.steps.all.len() > MAX_STEPS_TOGETHER {
                break;
            }
        }
        if self.is_written() && call.device.is_some() {
            self.steps.push(Step::Flush);
        }
    }

    #[inline(always)]
    pub fn is_written(&self) -> bool {
        self.next_round == self.rounds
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

/// The assertion lets a build for one host drop the network's algorithms.
fn choose_plan(task: &Task, forced: Option<&'static str>) -> Plan {
    assert!(HAS_NETWORK || task.topology.is_none());
    Plan::new(task, forced)
}

impl Context {
    /// What all of this rank's tasks have in common.
    fn blank_task(&self) -> Task {
        let topology = self.exec.router.as_ref().map(|router| router.topology.clone());
        let capacity = self.segment.layout().outbox();
        Task {
            rank: self.rank,
            size: self.size,
            capacity,
            machine: self.machine,
            has_windows: self.has_windows.get(),
            topology,
            ..Task::default()
        }
    }

    /// How the host would make a collective whose counts all ranks know.
    pub fn plan(&self, call: &Call) -> (Plan, Task) {
        let mut task = self.blank_task();
        call.describe(&mut task);
        (choose_plan(&task, self.forced), task)
    }
}
