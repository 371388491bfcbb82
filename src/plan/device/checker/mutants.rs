//! Broken programs fail, each for the right reason.

use oxccl_backend::abi::step_flags::{DIRECT, HEARS};
use oxccl_backend::abi::{Program, SLOTS};

use super::machine::Machine;
use super::proofs::{SEPARATE_GPUS, THREADS, borders};
use super::script::Script;
use crate::plan::Kind;
use crate::plan::checker::case::{Case, Placement};
use crate::plan::checker::fault::{Rule, Verdict};
use crate::plan::device::Links;

const SIZE: usize = 3;

/// A call that is long enough to reuse its slots, and in which every rank offers its buffers.
fn long(kind: Kind) -> Case {
    let case = Case { in_window: vec![true; SIZE], ..Case::plain(kind, SIZE, 0) };
    case.with_count(*borders(&case, SEPARATE_GPUS).last().unwrap())
}

/// A few such calls pass as they are, and break `rule` once every rank's script is edited.
#[track_caller]
fn breaks(rule: Rule, case: &Case, links: Links, edit: impl Fn(&mut Script)) {
    let check = |edit: &dyn Fn(&mut Script)| -> Verdict {
        let mut machine = Machine::new(case, SLOTS as u64 - 1);
        (0..3).try_for_each(|call| {
            let mut scripts = Script::all(case, links, call);
            scripts.iter_mut().for_each(edit);
            machine.check(&scripts)
        })
    };
    check(&|_| ()).unwrap();
    let fault = check(&edit).expect_err("the mutant passed");
    assert_eq!(fault.rule, rule, "{}", fault.detail);
}

fn program(edit: impl Fn(&mut Program)) -> impl Fn(&mut Script) {
    move |script| edit(&mut script.plan.program)
}

#[test]
fn a_loop_that_ends_an_iteration_early() {
    let edit = program(|program| program.length -= u32::from(program.looped));
    breaks(Rule::WrongContent, &long(Kind::AllGather), SEPARATE_GPUS, edit);
}

#[test]
fn a_lag_that_outlasts_the_ring() {
    let edit = program(|program| (program.steps[1].lag, program.length) = (4, program.length + 6));
    breaks(Rule::Deadlock, &long(Kind::AllToAll), SEPARATE_GPUS, edit);
}

#[test]
fn hops_that_share_an_edge_in_another_order() {
    let edit = program(|program| (program.steps[2].lag, program.length) = (3, program.length + 3));
    breaks(Rule::Deadlock, &long(Kind::AllReduce), SEPARATE_GPUS, edit);
}

#[test]
fn a_dropped_empty_message() {
    let case = long(Kind::Gather);
    breaks(Rule::Deadlock, &case, SEPARATE_GPUS, program(|program| program.greeted = 0));
    breaks(Rule::NoGreeting, &case, SEPARATE_GPUS, program(|program| program.heard = 0));
}

#[test]
fn a_direct_step_whose_end_nobody_waits_for() {
    let edit = |script: &mut Script| {
        let direct = script.plan.program.steps.iter().position(|step| step.flags & DIRECT != 0).unwrap();
        script.plan.program.steps[direct + 1].flags &= !HEARS;
    };
    breaks(Rule::Race, &long(Kind::ReduceScatter), THREADS, edit);
}

#[test]
fn a_direct_all_to_all_in_place() {
    let case = Case { placements: vec![Placement::InPlace; SIZE], ..long(Kind::AllToAll) };
    breaks(Rule::Race, &case, THREADS, |script| script.offers = true);
}

#[test]
fn a_ring_or_a_short_buffer_out_of_place() {
    for case in [long(Kind::AllGather), long(Kind::Send), Case::plain(Kind::AllGather, SIZE, 1)] {
        breaks(Rule::OutOfBounds, &case, SEPARATE_GPUS, program(|program| program.ring -= 256));
    }
    let case = Case::plain(Kind::AllGather, SIZE, 100);
    breaks(Rule::OutOfBounds, &case, SEPARATE_GPUS, program(|program| program.slot = 512));
}

#[test]
fn a_slot_that_changes_between_calls() {
    breaks(Rule::Race, &long(Kind::Send), SEPARATE_GPUS, |script| {
        let (program, is_halved) = (&mut script.plan.program, script.call == 1);
        (program.slot, program.length) = (program.slot >> u8::from(is_halved), 2 * program.length);
    });
}

#[test]
fn a_wrong_stride() {
    let case = Case::plain(Kind::AllToAll, SIZE, 100);
    breaks(Rule::WrongContent, &case, SEPARATE_GPUS, program(|program| program.sent_stride -= 4));
    breaks(Rule::SplitElement, &case, SEPARATE_GPUS, program(|program| program.sent_stride -= 1));
    breaks(Rule::OutOfBounds, &case, SEPARATE_GPUS, program(|program| program.received_stride += 4));
}
