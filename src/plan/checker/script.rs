//! Turns a case into each rank's steps, the way that the runtime does.

use std::ops::Range;

use oxccl_backend::ring::Capacity;

use super::case::{Case, Placement};
use super::content::Run;
use super::definition;
use super::fault::{Verdict, require};
use crate::plan::call::Span;
use crate::plan::{Kind, Operand, Plan, Route, Step, Steps, Task};

/// One rank's part in one call.
pub struct Script {
    /// The call's number, which tells its data from that of earlier ones.
    pub call: usize,
    pub task: Task,
    pub plan: Plan,
    pub steps: Vec<Step>,
    pub operands: Vec<Operand>,
    /// The ranks of its host.
    pub neighbours: Vec<usize>,
    /// The addresses of its buffers.
    pub input: Range<usize>,
    pub output: Range<usize>,
    pub expected: Vec<Run>,
    pub must_hear_all: bool,
}

/// The script of every rank, if they agree.
pub fn write(case: &Case, call: usize) -> Verdict<Vec<Script>> {
    write_with(case, call, &|task| case.plan(task))
}

pub fn write_with(case: &Case, call: usize, planner: &dyn Fn(&Task) -> Plan) -> Verdict<Vec<Script>> {
    let mut parts: Vec<_> = (0..case.size).map(|rank| Part::of(case, rank)).collect();
    if case.with_call((0, case.kind), |call| call.has_private_counts()) {
        conclude_negotiation(&mut parts);
    }
    parts.iter_mut().for_each(|part| take_route(case, &mut part.task));
    let agreed = choice(planner(&parts[0].task));
    let script = |Part { task, input, output }| {
        let (plan, rank) = (planner(&task), task.rank);
        require!(
            choice(plan) == agreed,
            Disagreement,
            "rank {rank} chose {plan:?}, but the first chose {agreed}"
        );
        let mut steps = Steps::default();
        (0..plan.rounds()).for_each(|round| plan.write(&task, round, &mut steps));
        let hosts = case.topology.as_ref().map(|topology| &topology.hosts);
        Ok(Script {
            call,
            plan,
            steps: steps.all,
            operands: steps.operands,
            neighbours: hosts
                .map_or((0..case.size).collect(), |hosts| hosts.members(hosts.place(rank).0).into()),
            input,
            output,
            expected: definition::output(case, (rank, task.kind), call),
            must_hear_all: definition::must_hear_all(case, (rank, task.kind)),
            task,
        })
    };
    parts.into_iter().map(script).collect()
}

/// The plan of the first rank, for a case with equal counts.
pub fn preview(case: &Case) -> Plan {
    let mut task = Part::of(case, 0).task;
    take_route(case, &mut task);
    case.plan(&task)
}

/// All of a plan that ranks must agree on.
pub fn choice(mut plan: Plan) -> String {
    if let Plan::OneHost(plan) = &mut plan {
        plan.shape.shares_input = false;
    }
    format!("{plan:?}")
}

/// What a rank knows before it plans.
pub struct Part {
    pub task: Task,
    pub input: Range<usize>,
    pub output: Range<usize>,
}

impl Part {
    pub fn of(case: &Case, rank: usize) -> Self {
        let addresses = |span: Span| span.address.addr()..span.address.addr() + span.bytes;
        case.with_call((rank, case.kind), |call| {
            let mut task = Task {
                rank,
                size: case.size,
                capacity: Capacity::of_outbox(case.slot),
                can_share_input: case.in_window[rank] && call.input.bytes > 0,
                can_share_output: case.in_window[rank] && call.output.bytes > 0,
                machine: case.machine,
                has_windows: case.has_windows,
                topology: case.topology.clone(),
                ..Task::default()
            };
            call.describe(&mut task);
            task.is_on_device = case.on_device.get(rank) == Some(&true);
            Self { task, input: addresses(call.input), output: addresses(call.output) }
        })
    }
}

/// Takes the case's route wherever the runtime's negotiation could.
fn take_route(case: &Case, task: &mut Task) {
    let clobbers = task.kind == Kind::AllToAll && case.placements.contains(&Placement::InPlace);
    if case.route == Route::ZeroCopy && task.gains_if_all_share() && !clobbers {
        (task.route, task.can_share_input) = (Route::ZeroCopy, true);
    }
}

/// Gives each rank what the runtime's negotiation would. The negotiation itself is an ordinary all-to-all.
fn conclude_negotiation(parts: &mut [Part]) {
    let longest = parts.iter().map(|part| part.task.longest).max().unwrap_or(0);
    for rank in 0..parts.len() {
        let origins = parts.iter().map(|sender| sender.task.sent.of(rank).0).collect();
        (parts[rank].task.origins, parts[rank].task.longest) = (origins, longest);
    }
}
