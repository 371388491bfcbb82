//! Runs each actor as far as it can go, in turn, until all have returned or none can move.

use super::case::Case;
use super::etiquette::Etiquette;
use super::fault::{Verdict, require};
use super::machine::{Machine, Turn};
use super::script::{self, Script};

/// Checks consecutive calls on one channel.
pub fn check(cases: &[Case]) -> Verdict {
    check_edited(cases, |_| ())
}

/// Like [`check`], but `edit` may change the scripts of each call first.
///
/// A call has to finish on every rank before the next is looked at, since there may be no next. That
/// orders nothing: a rank that could run ahead still races with those that it would leave behind.
pub fn check_edited(cases: &[Case], edit: impl Fn(&mut [Script])) -> Verdict {
    let mut machine = Machine::new(cases[0].actors().len());
    cases.iter().enumerate().try_for_each(|(call, case)| {
        let verdict = script::write(case, call).and_then(|mut scripts| {
            edit(&mut scripts);
            run(&mut machine, &scripts)
        });
        verdict.map_err(|fault| fault.within(format_args!("call {call}: {case}")))
    })
}

fn run(machine: &mut Machine, scripts: &[Script]) -> Verdict {
    let actors = scripts.len();
    let mut running: Vec<_> = (0..actors).map(|actor| (actor, 0, Etiquette::new(actors))).collect();
    for (actor, _, etiquette) in &mut running {
        Turn { machine, scripts, actor: *actor, etiquette }.enter()?;
    }
    while !running.is_empty() {
        let (mut moved, mut blocked) = (false, Vec::new());
        for (actor, start, mut etiquette) in running {
            let (script, mut next) = (&scripts[actor], start);
            let turn = Turn { machine, scripts, actor, etiquette: &mut etiquette };
            let has_returned = advance(turn, &mut next).map_err(|fault| {
                let (step, name, plan) = (script.steps.get(next), script.algorithm.name(), script.plan);
                fault.within(format_args!("step {next} of actor {actor}, {step:?}, of {name} with {plan:?}"))
            })?;
            moved |= has_returned || next > start;
            blocked.extend((!has_returned).then_some((actor, next, etiquette)));
        }
        let waits = blocked.iter().map(|&(actor, next, _)| (actor, &scripts[actor].steps[next]));
        require!(moved, Deadlock, "these actors wait for ever: {:?}", waits.collect::<Vec<_>>());
        running = blocked;
    }
    machine.end_call(&scripts[0].plan);
    Ok(())
}

/// Takes steps from `next` on until one has to wait. Returns whether the call has returned instead.
fn advance(mut turn: Turn<'_>, next: &mut usize) -> Verdict<bool> {
    while let Some(step) = turn.scripts[turn.actor].steps.get(*next) {
        if !turn.step(step)? {
            return Ok(false);
        }
        *next += 1;
    }
    turn.leave().map(|()| true)
}
