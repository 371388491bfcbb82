//! Broken algorithms fail, each for the right reason.

use fastrand::Rng;
use oxccl_backend::ring::{Capacity, Tier};

use super::case::{Case, Placement};
use super::catalogue::{self, LONG};
use super::fault::Rule;
use super::scheduler::{check, check_edited};
use super::script::Script;
use crate::plan::one_shot::OneShot;
use crate::plan::two_shot::TwoShot;
use crate::plan::{Algorithm, Kind, Operand, Plan, Step, Steps, Task};

const SIZE: usize = 3;

/// A call that is long enough to reuse its slots.
fn long(algorithm: &'static dyn Algorithm, kind: Kind) -> Case {
    let case = Case { forced: Some(algorithm), ..Case::plain(kind, SIZE, 0) };
    case.with_count(*case.borders(LONG).last().unwrap())
}

fn lending(case: Case) -> Case {
    Case { lenders: vec![true; SIZE], ..case }
}

fn in_place(case: Case) -> Case {
    Case { placements: vec![Placement::InPlace; SIZE], ..case }
}

/// The calls pass as they are, and break `rule` once the script of `actor` is edited.
#[track_caller]
fn breaks(rule: Rule, cases: &[Case], actor: usize, edit: impl Fn(&mut Script)) {
    check(cases).unwrap();
    let fault = check_edited(cases, |scripts| edit(&mut scripts[actor])).expect_err("the mutant passed");
    assert_eq!(fault.rule, rule, "{}", fault.detail);
}

macro_rules! without {
    ($step:pat) => {
        |script| script.steps.retain(|step| !matches!(step, $step))
    };
}
pub(super) use without;

macro_rules! change {
    ($step:pat => $change:expr) => {
        |script: &mut Script| {
            for step in &mut script.steps {
                if let $step = step {
                    $change
                }
            }
        }
    };
}
pub(super) use change;

#[test]
fn a_dropped_wait() {
    // The root has run ahead, so in this schedule the right data is there all the same.
    let case = long(&OneShot, Kind::Broadcast);
    breaks(Rule::Race, &[case], 1, without!(Step::Wait { message: 1, .. }));
    breaks(Rule::NoGreeting, &[Case::plain(Kind::Barrier, SIZE, 0)], 1, without!(Step::Wait { .. }));
    breaks(Rule::NoGreeting, &[Case::plain(Kind::Send, SIZE, 1)], 1, without!(Step::Wait { .. }));
}

#[test]
fn a_receiver_that_hears_only_the_root() {
    let case = Case::plain(Kind::Broadcast, SIZE, 1);
    breaks(Rule::NoGreeting, &[case], 1, change!(Step::Wait { ranks, .. } => *ranks = 0..1));
}

#[test]
fn a_dropped_claim() {
    for kind in [Kind::Broadcast, Kind::Send] {
        breaks(Rule::Race, &[long(&OneShot, kind)], 0, without!(Step::Claim(_)));
    }
}

#[test]
fn a_dropped_claim_that_only_a_later_call_shows() {
    let calls = vec![Case::plain(Kind::Gather, SIZE, 0); Tier::Line.depth() as usize + 1];
    check_edited(&calls[1..], |scripts| scripts[1].steps.retain(|step| *step != Step::Claim(0))).unwrap();
    breaks(Rule::Race, &calls, 1, without!(Step::Claim(_)));
}

#[test]
fn a_claim_for_the_message_before() {
    let edit: fn(&mut Script) = change!(Step::Claim(message) => *message = message.saturating_sub(1));
    breaks(Rule::Race, &[long(&OneShot, Kind::Broadcast)], 0, edit);
}

#[test]
fn a_dropped_drain() {
    for kind in [Kind::AllGather, Kind::Broadcast, Kind::Send] {
        breaks(Rule::Race, &[lending(long(&OneShot, kind))], 0, without!(Step::Drain(_)));
    }
}

#[test]
fn a_dropped_confirm() {
    for case in [long(&OneShot, Kind::AllGather), long(&TwoShot, Kind::Reduce), long(&OneShot, Kind::Send)] {
        breaks(Rule::Unconfirmed, &[lending(case)], 1, without!(Step::Confirm));
    }
}

#[test]
fn a_confirm_after_the_result_is_signalled() {
    breaks(Rule::Unconfirmed, &[lending(long(&TwoShot, Kind::AllReduce))], 1, |script| {
        script.steps.retain(|step| *step != Step::Confirm);
        script.steps.push(Step::Confirm);
    });
}

#[test]
fn a_dropped_signal() {
    breaks(Rule::Deadlock, &[long(&TwoShot, Kind::AllReduce)], 1, without!(Step::Signal(1)));
    breaks(Rule::NoGreeting, &[Case::plain(Kind::Gather, SIZE, 1)], 0, without!(Step::Signal(0)));
}

#[test]
fn a_signal_before_the_data() {
    breaks(Rule::Race, &[Case::plain(Kind::AllGather, SIZE, 1)], 0, |script| {
        script.steps.sort_by_key(|step| !matches!(step, Step::Claim(_) | Step::Signal(_)));
    });
}

#[test]
fn a_missing_or_early_release() {
    let case = [Case::plain(Kind::AllGather, SIZE, 1)];
    breaks(Rule::BadRelease, &case, 1, without!(Step::Release(_)));
    breaks(Rule::BadRelease, &case, 1, |script| script.steps.insert(0, Step::Release(0)));
    breaks(Rule::BadRelease, &[long(&OneShot, Kind::AllGather)], 1, |s| s.steps.push(Step::Release(0)));
}

#[test]
fn a_shifted_offset() {
    let case = [Case::plain(Kind::Scatter, SIZE, 100)];
    let shift = |by: usize| -> Box<dyn Fn(&mut Script)> {
        Box::new(move |script| {
            let edit = |step: &mut Step| {
                if let Step::Copy { from: Operand::Offer { offset, .. }, .. } = step {
                    *offset += by;
                }
            };
            script.steps.iter_mut().for_each(edit);
        })
    };
    breaks(Rule::WrongContent, &case, 1, shift(4));
    breaks(Rule::SplitElement, &case, 1, shift(1));
    breaks(Rule::OutOfBounds, &case, 1, shift(Capacity::MIN_SLOT));
    breaks(Rule::OutOfBounds, &case, 1, change!(Step::Copy { to: Operand::Output(at), .. } => *at += 4));
    let case = [Case::plain(Kind::ReduceScatter, SIZE, 100)];
    breaks(Rule::WrongContent, &case, 1, change!(Step::Reduce { origin, .. } => *origin += 4));
}

#[test]
fn data_that_an_earlier_call_left_in_the_slot() {
    let calls = vec![Case::plain(Kind::AllGather, SIZE, 1); Tier::Line.depth() as usize + 1];
    breaks(Rule::WrongContent, &calls, 0, |script| {
        if script.call == Tier::Line.depth() as usize {
            script.steps.retain(|step| !matches!(step, Step::Copy { to: Operand::Message { .. }, .. }));
        }
    });
}

#[test]
fn a_write_to_a_peer_or_an_input() {
    let case = [Case::plain(Kind::AllGather, SIZE, 1)];
    breaks(
        Rule::ForeignWrite,
        &case,
        1,
        change!(Step::Copy { to: Operand::Message { rank, .. }, .. } => *rank = 0),
    );
    breaks(Rule::ForeignWrite, &case, 1, change!(Step::Copy { to, .. } => *to = Operand::Input(0)));
}

#[test]
fn aliasing_that_is_overlooked() {
    let case = [in_place(Case::plain(Kind::AllReduce, SIZE, 2))];
    let own_block = Step::Copy { from: Operand::Input(0), to: Operand::Output(0), bytes: 8 };
    breaks(Rule::Overlap, &case, 1, |script| script.steps.insert(0, own_block.clone()));
    breaks(Rule::Race, &case, 1, |script| {
        script.plan.shares_input = true;
        script.steps.push(Step::Drain(0));
    });
}

#[test]
fn a_plan_that_depends_on_the_rank() {
    struct Selfish;
    impl Algorithm for Selfish {
        fn name(&self) -> &'static str {
            "selfish"
        }
        fn cost(&self, task: &Task) -> Option<usize> {
            OneShot.cost(task)
        }
        fn plan(&self, task: &Task) -> Plan {
            Plan { tier: if task.can_share_input { Tier::Line } else { Tier::Slot }, ..OneShot.plan(task) }
        }
        fn round(&self, task: &Task, plan: &Plan, round: usize, steps: &mut Steps) {
            OneShot.round(task, plan, round, steps);
        }
    }
    let case = Case { forced: Some(&Selfish), ..Case::plain(Kind::AllGather, SIZE, 1) };
    check(std::slice::from_ref(&case)).unwrap();
    let mixed = Case { lenders: vec![false, true, false], ..case };
    assert_eq!(check(&[mixed]).unwrap_err().rule, Rule::Disagreement);
}

#[test]
fn no_copy_or_reduction_of_any_algorithm_can_be_dropped() {
    let kinds = [&Kind::COLLECTIVES[..], &[Kind::Send]].concat();
    for subject in catalogue::subjects(&kinds, SIZE, Capacity::MIN_SLOT, &mut Rng::with_seed(0)) {
        let case = [subject.with_count(*subject.borders(3).last().unwrap())];
        for (actor, script) in super::script::write(&case[0], 0).unwrap().iter().enumerate() {
            for (index, step) in script.steps.iter().enumerate() {
                if matches!(step, Step::Copy { .. } | Step::Collect { .. } | Step::Reduce { .. }) {
                    breaks(Rule::WrongContent, &case, actor, |script| _ = script.steps.remove(index));
                }
            }
        }
    }
}
