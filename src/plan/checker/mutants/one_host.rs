//! Faults in the algorithms of one host.

use fastrand::Rng;
use oxccl_backend::ring::{Capacity, Tier};

use oxccl_backend::DataType;

use super::{all_break, breaks, change, without};
use crate::plan::checker::case::{Case, Placement};
use crate::plan::checker::catalogue::{self, LONG};
use crate::plan::checker::fault::Rule;
use crate::plan::checker::scheduler::check_edited;
use crate::plan::checker::script::{self, Script};
use crate::plan::{Buffer, Kind, Operand, Plan, Step, Task};

const SIZE: usize = 3;

/// A call that is long enough to reuse its slots.
fn long(algorithm: &'static str, kind: Kind) -> Case {
    let case = Case { forced: Some(algorithm), ..Case::plain(kind, SIZE, 0) };
    case.with_count(*case.borders(LONG).last().unwrap())
}

fn in_windows(case: Case) -> Case {
    Case { in_window: vec![true; SIZE], ..case }
}

fn in_place(case: Case) -> Case {
    Case { placements: vec![Placement::InPlace; SIZE], ..case }
}

#[test]
fn a_dropped_wait() {
    // The root has run ahead, so in this schedule the right data is there all the same.
    let case = long("one_shot", Kind::Broadcast);
    breaks(Rule::Race, &[case], 1, without!(Step::Wait { message: 1, .. }));
    breaks(Rule::NoGreeting, &[Case::plain(Kind::Barrier, SIZE, 0)], 1, without!(Step::Wait { .. }));
}

#[test]
fn a_receiver_that_hears_only_the_root() {
    let case = Case::plain(Kind::Broadcast, SIZE, 1);
    breaks(Rule::NoGreeting, &[case], 1, change!(Step::Wait { ranks, .. } => *ranks = 0..1));
}

#[test]
fn a_dropped_claim() {
    breaks(Rule::Race, &[long("one_shot", Kind::Broadcast)], 0, without!(Step::Claim(_)));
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
    breaks(Rule::Race, &[long("one_shot", Kind::Broadcast)], 0, edit);
}

#[test]
fn a_dropped_drain() {
    for kind in [Kind::AllGather, Kind::Broadcast] {
        breaks(Rule::Race, &[in_windows(long("one_shot", kind))], 0, without!(Step::Drain(_)));
    }
}

#[test]
fn a_shared_input_that_is_read_after_the_release_that_confirms_it() {
    breaks(Rule::BadRelease, &[in_windows(Case::plain(Kind::AllGather, SIZE, 5000))], 1, |script| {
        let release = script.steps.iter().position(|step| *step == Step::Release(0)).unwrap();
        script.steps.swap(release - 1, release);
    });
}

#[test]
fn an_exchange_that_does_not_begin_or_end() {
    let case = [Case::plain(Kind::AllGather, SIZE, 1)];
    breaks(Rule::OutOfBounds, &case, 1, without!(Step::Begin(_)));
    breaks(Rule::BadRelease, &case, 1, without!(Step::End));
    breaks(Rule::Disagreement, &case, 1, change!(Step::Begin(exchange) => exchange.tier = Tier::Cell));
}

#[test]
fn a_dropped_signal() {
    breaks(Rule::Deadlock, &[long("two_shot", Kind::AllReduce)], 1, without!(Step::Signal(1)));
    breaks(Rule::NoGreeting, &[Case::plain(Kind::Gather, SIZE, 1)], 0, without!(Step::Signal(0)));
}

#[test]
fn a_signal_before_the_data() {
    breaks(Rule::Race, &[Case::plain(Kind::AllGather, SIZE, 1)], 0, |script| {
        script.steps.sort_by_key(|step| !matches!(step, Step::Begin(_) | Step::Claim(_) | Step::Signal(_)));
    });
}

#[test]
fn a_missing_or_early_release() {
    let case = [Case::plain(Kind::AllGather, SIZE, 1)];
    breaks(Rule::BadRelease, &case, 1, without!(Step::Release(_)));
    breaks(Rule::BadRelease, &case, 1, |script| script.steps.insert(1, Step::Release(0)));
    breaks(Rule::BadRelease, &[long("one_shot", Kind::AllGather)], 1, |script| {
        script.steps.insert(script.steps.len() - 1, Step::Release(0))
    });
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
    breaks(Rule::WrongContent, &case, 1, change!(Step::ReduceAll { origin, .. } => *origin += 4));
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
    breaks(Rule::Race, &case.map(in_windows), 1, |script| {
        change!(Step::Begin(exchange) => exchange.shared = Some(Buffer::Input))(script);
        script.steps.insert(script.steps.len() - 1, Step::Drain(0));
    });
}

#[test]
fn a_chain_that_rounds_at_each_rank_or_leaves_rank_order() {
    let chain =
        Case { forced: Some("chain"), data_type: DataType::I16, ..Case::plain(Kind::AllReduce, 6, 100) };
    all_break(Rule::WrongContent, std::slice::from_ref(&chain), |scripts| {
        scripts[0].task.data_type = DataType::Bf16
    });
    breaks(Rule::WrongContent, &[chain], 3, |script| script.operands.swap(0, 1));
}

#[test]
fn a_plan_that_depends_on_the_rank() {
    let selfish = &|task: &Task| Plan::new(task, task.can_share_input.then_some("two_shot"));
    let case = Case::plain(Kind::AllReduce, SIZE, 1);
    assert!(script::write_with(&case, 0, selfish).is_ok());
    let mixed = Case { in_window: vec![false, true, false], ..case };
    assert_eq!(script::write_with(&mixed, 0, selfish).err().unwrap().rule, Rule::Disagreement);
}

#[test]
fn no_copy_or_reduction_of_any_algorithm_can_be_dropped() {
    for subject in catalogue::subjects(&Kind::COLLECTIVES, SIZE, Capacity::MIN_SLOT, &mut Rng::with_seed(0)) {
        let case = [subject.with_count(*subject.borders(3).last().unwrap())];
        for (actor, script) in script::write(&case[0], 0).unwrap().iter().enumerate() {
            for (index, step) in script.steps.iter().enumerate() {
                if matches!(step, Step::Copy { .. } | Step::CopyAll { .. } | Step::ReduceAll { .. }) {
                    breaks(Rule::WrongContent, &case, actor, |script| _ = script.steps.remove(index));
                }
            }
        }
    }
}
