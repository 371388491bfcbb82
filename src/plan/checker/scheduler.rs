//! Runs each rank as far as it can go, in turn, until all have returned or none can move.

use super::bounds::Bounds;
use super::case::Case;
use super::fault::{Verdict, require};
use super::machine::{Machine, Turn};
use super::memory::Memory;
use super::outputs;
use super::script::{self, Script};

/// Checks consecutive calls of one communicator.
pub fn check(cases: &[Case]) -> Verdict {
    check_edited(cases, |_| ())
}

/// Like [`check`], but `edit` may change the scripts of each call first.
///
/// A call has to finish on every rank before the next is looked at, since there may be no next. That
/// orders nothing: a rank that could run ahead still races with those that it would leave behind.
pub fn check_edited(cases: &[Case], edit: impl Fn(&mut [Script])) -> Verdict {
    let mut machine = Machine::new(cases.first().map_or(0, |case| case.size));
    cases.iter().enumerate().try_for_each(|(call, case)| {
        let verdict = script::write(case, call).and_then(|mut scripts| {
            edit(&mut scripts);
            run(&mut machine, &scripts).map_err(|fault| fault.within(format_args!("{:?}", scripts[0].plan)))
        });
        verdict.map_err(|fault| fault.within(format_args!("call {call}: {case}")))
    })
}

fn run(machine: &mut Machine, scripts: &[Script]) -> Verdict {
    for (rank, Script { task, input, output, steps, operands, .. }) in scripts.iter().enumerate() {
        Bounds { task, input: input.len(), output: output.len() }.check(steps, operands)?;
        Turn { machine, scripts, rank }.enter()?;
    }
    let mut results = Memory::new(scripts.len());
    let mut running: Vec<_> = (0..scripts.len()).map(|rank| (rank, 0)).collect();
    while !running.is_empty() {
        let (mut moved, mut blocked) = (false, Vec::new());
        for (rank, start) in running {
            let mut next = start;
            let has_returned =
                advance(Turn { machine, scripts, rank }, &mut next, &mut results).map_err(|fault| {
                    fault.within(format_args!(
                        "step {next} of rank {rank}, {:?}",
                        scripts[rank].steps.get(next)
                    ))
                })?;
            moved |= has_returned || next > start;
            blocked.extend((!has_returned).then_some((rank, next)));
        }
        let waits = blocked.iter().map(|&(rank, next)| (rank, &scripts[rank].steps[next]));
        require!(moved, Deadlock, "these ranks wait for ever: {:?}", waits.collect::<Vec<_>>());
        running = blocked;
    }
    outputs::check(scripts, &mut results)
}

/// Takes steps from `next` on until one has to wait. Returns whether the call has returned instead.
fn advance(mut turn: Turn<'_>, next: &mut usize, results: &mut Memory) -> Verdict<bool> {
    while let Some(step) = turn.scripts[turn.rank].steps.get(*next) {
        if !turn.step(step)? {
            return Ok(false);
        }
        *next += 1;
    }
    turn.leave(results).map(|()| true)
}
