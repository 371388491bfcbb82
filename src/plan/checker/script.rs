//! Turns a case into each actor's steps, the way that the engine's queues do.

use std::ops::Range;

use crate::config::backends::shm::Layout;

use super::case::{Case, Placement};
use super::content::Run;
use super::definition;
use super::fault::{Verdict, require};
use super::order::Actor;
use crate::MAX_RANKS_PER_HOST;
use crate::plan::call::Span;
use crate::plan::{ALGORITHMS, Algorithm, Kind, Operand, Plan, Route, Step, Steps, Task, network, select};

/// One actor's part in one call.
pub struct Script {
    /// The call's number, which tells its data from that of earlier ones.
    pub call: usize,
    pub task: Task,
    pub algorithm: &'static dyn Algorithm,
    pub plan: Plan,
    pub steps: Vec<Step>,
    pub operands: Vec<Operand>,
    /// The bytes in an element.
    pub width: usize,
    pub input: Range<usize>,
    pub output: Range<usize>,
    pub expected: Vec<Run>,
    pub must_hear_all: bool,
}

impl Script {
    /// The actor that writes what this one's steps call the messages of `rank`.
    pub fn writer(&self, rank: usize) -> Verdict<Actor> {
        let Task { kind, rank: own, peer, size, .. } = self.task;
        let writers = match kind {
            Kind::Send => own..own + 1,
            Kind::Recv => peer..peer + 1,
            _ => 0..size,
        };
        require!(writers.contains(&rank), OutOfBounds, "rank {rank} writes nothing on this channel");
        Ok(rank - writers.start)
    }
}

/// The script of every actor, if they agree.
pub fn write(case: &Case, call: usize) -> Verdict<Vec<Script>> {
    let mut parts: Vec<_> = case.actors().into_iter().map(|actor| Part::of(case, actor)).collect();
    if case.with_call(case.actors()[0], |call| call.has_private_counts()) {
        conclude_negotiation(&mut parts);
    }
    parts.iter_mut().for_each(|part| take_route(case, &mut part.task));
    let agreed = choice(case, &parts[0].task);
    let script = |Part { task, input, output }| {
        let (own, rank) = (choice(case, &task), task.rank);
        require!(own == agreed, Disagreement, "rank {rank} chose {own:?}, but the first chose {agreed:?}");
        let algorithm = algorithm_for(case, &task);
        let plan = algorithm.plan(&task);
        require!(
            task.can_share_input || !plan.shares_input,
            OutOfBounds,
            "rank {rank} shares_input what is in no window"
        );
        let mut steps = Steps::default();
        (0..plan.rounds).for_each(|round| algorithm.round(&task, &plan, round, &mut steps));
        Ok(Script {
            call,
            algorithm,
            plan,
            steps: steps.all,
            operands: steps.operands,
            width: case.data_type.size(),
            input,
            output,
            expected: definition::output(case, (rank, task.kind), call),
            must_hear_all: definition::must_hear_all(case, (rank, task.kind)),
            task,
        })
    };
    parts.into_iter().map(script).collect()
}

/// The algorithm and the plan of the first actor, for a case with equal counts.
pub fn preview(case: &Case) -> (&'static str, Plan) {
    let mut task = Part::of(case, case.actors()[0]).task;
    take_route(case, &mut task);
    let (_, name, plan) = choice(case, &task);
    (name, plan)
}

/// All that actors must agree on: the costs, the algorithm and the plan.
pub fn choice(case: &Case, task: &Task) -> (Vec<Option<usize>>, &'static str, Plan) {
    let choices = if case.topology.is_some() { network::ALGORITHMS } else { ALGORITHMS };
    let costs = choices.iter().map(|algorithm| algorithm.cost(task)).collect();
    let algorithm = algorithm_for(case, task);
    (costs, algorithm.name(), Plan { shares_input: false, ..algorithm.plan(task) })
}

/// The selector's choice, unless the case forces a mutant, which the selector does not know.
fn algorithm_for(case: &Case, task: &Task) -> &'static dyn Algorithm {
    let mut known = ALGORITHMS.iter().chain(network::ALGORITHMS);
    let mutant = case.forced.filter(|forced| known.all(|known| known.name() != forced.name()));
    mutant.unwrap_or_else(|| select(task, case.forced))
}

/// What an actor knows before it plans.
pub struct Part {
    pub task: Task,
    pub input: Range<usize>,
    pub output: Range<usize>,
}

impl Part {
    pub fn of(case: &Case, (rank, kind): (usize, Kind)) -> Self {
        let layout = Layout::new(case.size.min(MAX_RANKS_PER_HOST), case.slot);
        let capacity = layout.outbox();
        let addresses = |span: Span| span.address.addr()..span.address.addr() + span.bytes;
        case.with_call((rank, kind), |call| {
            let can_share_input = case.lenders[rank] && call.input.bytes > 0;
            let mut task = Task { rank, size: case.size, capacity, can_share_input, ..Task::default() };
            if kind.is_collective() {
                (task.machine, task.has_windows) = (case.machine, case.has_windows);
            }
            task.topology = case.topology.clone();
            call.describe(&mut task);
            Self { task, input: addresses(call.input), output: addresses(call.output) }
        })
    }
}

/// Takes the case's route wherever the engine's prelude could.
fn take_route(case: &Case, task: &mut Task) {
    let clobbers = task.kind == Kind::AllToAll && case.placements.contains(&Placement::InPlace);
    if case.route == Route::ZeroCopy && task.gains_if_all_share() && !clobbers {
        (task.route, task.can_share_input) = (Route::ZeroCopy, true);
    }
}

/// Gives each rank what the engine's negotiation would. The negotiation itself is an ordinary all-to-all.
fn conclude_negotiation(parts: &mut [Part]) {
    let longest = parts.iter().map(|part| part.task.longest).max().unwrap_or(0);
    for rank in 0..parts.len() {
        let origins = parts.iter().map(|sender| sender.task.sent.of(rank).0).collect();
        (parts[rank].task.origins, parts[rank].task.longest) = (origins, longest);
    }
}
