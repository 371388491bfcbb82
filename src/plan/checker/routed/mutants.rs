//! Broken algorithms for several hosts fail, each for the right reason.

use oxccl_backend::ring::Capacity;

use super::catalogue::LONG;
use super::check;
use crate::plan::checker::case::{Case, Placement};
use crate::plan::checker::fault::Rule;
use crate::plan::checker::mutants::{change, without};
use crate::plan::checker::script::{self, Script};
use crate::plan::{Kind, Operand, Step, network};
use crate::{DataType, Op, Scalar};

const HOSTS: [usize; 7] = [0, 0, 1, 1, 2, 3, 3];

fn forced(name: &str, case: Case) -> Case {
    let forced = network::ALGORITHMS.iter().copied().find(|algorithm| algorithm.name() == name);
    Case { forced: Some(forced.expect("there is such an algorithm")), ..case }
}

fn short(name: &str, kind: Kind) -> Case {
    forced(name, Case::across(kind, &HOSTS, Capacity::MIN_SLOT, false).with_count(64))
}

fn long(name: &str, kind: Kind) -> Case {
    let case = short(name, kind);
    case.with_count(case.count_for(LONG))
}

/// The call passes as it is, and breaks `rule` once the scripts are edited.
#[track_caller]
fn all_break(rule: Rule, case: &Case, edit: impl FnOnce(&mut [Script])) {
    check(case, |_| ()).unwrap();
    let fault = check(case, edit).expect_err("the mutant passed");
    assert_eq!(fault.rule, rule, "{}", fault.detail);
}

#[track_caller]
fn breaks(rule: Rule, case: &Case, actor: usize, edit: impl Fn(&mut Script)) {
    all_break(rule, case, |scripts| edit(&mut scripts[actor]));
}

/// The steps that are right for `other` break `rule` in `case`.
#[track_caller]
fn borrowed_steps_break(rule: Rule, case: &Case, other: &Case) {
    all_break(rule, case, |scripts| {
        for (script, other) in scripts.iter_mut().zip(script::write(other, 0).unwrap()) {
            (script.steps, script.operands) = (other.steps, other.operands);
        }
    });
}

#[test]
fn a_dropped_wait() {
    breaks(Rule::Race, &short("circulant", Kind::AllReduce), 0, without!(Step::Await(_)));
    breaks(Rule::Race, &short("pairwise", Kind::Scatter), 0, without!(Step::Await(_)));
}

#[test]
fn a_block_that_is_overwritten_while_it_is_sent() {
    let apart = short("pairwise", Kind::AllToAll);
    let in_place = Case { placements: vec![Placement::InPlace; HOSTS.len()], ..apart.clone() };
    borrowed_steps_break(Rule::Race, &in_place, &apart);
}

#[test]
fn a_dropped_transfer() {
    breaks(Rule::Deadlock, &long("tree", Kind::Broadcast), 0, without!(Step::Send { .. }));
    breaks(Rule::Deadlock, &short("pairwise", Kind::Gather), 0, without!(Step::Recv { .. }));
}

#[test]
fn sends_that_count_on_being_buffered() {
    let wait_after_each_send = |script: &mut Script| {
        let waited = |step: Step| match step {
            Step::Send { group, .. } => vec![step, Step::Await(group)],
            _ => vec![step],
        };
        script.steps = script.steps.drain(..).flat_map(waited).collect();
    };
    all_break(Rule::Deadlock, &short("bruck", Kind::AllToAll), |all| {
        all.iter_mut().for_each(wait_after_each_send)
    });
}

#[test]
fn a_short_send() {
    breaks(
        Rule::Unpaired,
        &short("tree", Kind::Broadcast),
        0,
        change!(Step::Send { bytes, .. } => *bytes -= 4),
    );
}

#[test]
fn receives_out_of_order() {
    breaks(Rule::WrongContent, &long("pairwise", Kind::Broadcast), 1, |script| {
        let mut places = script.steps.iter_mut().filter_map(|step| match step {
            Step::Recv { to, .. } => Some(to),
            _ => None,
        });
        std::mem::swap(places.next().unwrap(), places.next().unwrap());
    });
}

#[test]
fn steps_out_of_bounds() {
    let case = long("bruck", Kind::AllToAll);
    let other_workspace = change!(Step::Recv { to, .. } => *to = Operand::Scratch(0));
    breaks(Rule::OutOfBounds, &case, 0, other_workspace);
    breaks(Rule::OutOfBounds, &case, 0, change!(Step::Send { peer, .. } => *peer = 0));
    breaks(Rule::SplitElement, &case, 0, change!(Step::Send { from, .. } => *from = *from + 1));
    breaks(Rule::ForeignWrite, &case, 0, change!(Step::Recv { to, .. } => *to = Operand::Input(0)));
    let case = short("pairwise", Kind::Broadcast).with_count(1 << 20);
    let at_once = change!(Step::Send { from, bytes, .. } => (*from, *bytes) = (Operand::Input(0), 4 << 20));
    breaks(Rule::OutOfBounds, &case, 0, at_once);
}

#[test]
fn a_fold_onto_part_of_its_source() {
    let shift = change!(Step::Fold { to: to @ Operand::Scratch(_), .. } => *to = *to + 4);
    breaks(Rule::Overlap, &short("doubling", Kind::AllReduce), 0, shift);
}

#[test]
fn an_input_that_is_left_out_or_counted_twice() {
    let case = short("tree", Kind::Reduce);
    breaks(Rule::WrongContent, &case, 0, change!(Step::Fold { operands, .. } => operands.end -= 1));
    breaks(Rule::WrongContent, &case, 0, |script| script.operands[1] = script.operands[0]);
}

#[test]
fn padding_in_an_output() {
    let shift = change!(Step::Copy { from, to: Operand::Output(_), .. } => *from = *from + 256);
    breaks(Rule::WrongContent, &short("circulant", Kind::AllGather), 4, shift);
}

#[test]
fn a_rank_that_folds_in_its_own_order() {
    breaks(Rule::WrongArithmetic, &short("doubling", Kind::AllReduce), 4, |script| {
        script.operands.swap(0, 1)
    });
}

#[test]
fn elements_where_partials_are_needed() {
    let scaled = Op::PreMulSum(Scalar::from(2f32));
    for (data_type, op) in [(DataType::I32, Op::Average), (DataType::F32, scaled), (DataType::F16, Op::Sum)] {
        let plain = Case { data_type, op: Op::Max, ..short("circulant", Kind::AllReduce) };
        borrowed_steps_break(Rule::WrongArithmetic, &Case { op, ..plain.clone() }, &plain);
    }
}

#[test]
fn a_lost_conversion() {
    let copy_instead = |script: &mut Script| {
        for step in &mut script.steps {
            if let Step::Widen { from, to, bytes } | Step::Narrow { from, to, bytes } = *step {
                *step = Step::Copy { from, to, bytes };
            }
        }
    };
    for (op, rank) in [(Op::PreMulSum(Scalar::from(2f32)), 3), (Op::Average, 0)] {
        breaks(Rule::WrongArithmetic, &Case { op, ..short("tree", Kind::Reduce) }, rank, copy_instead);
    }
}

#[test]
fn too_many_integers_in_one_average() {
    let labels: Vec<_> = (0..257).collect();
    let case = forced("direct", Case::across(Kind::Reduce, &labels, Capacity::MIN_SLOT, false).with_count(1));
    let sum = Case { data_type: DataType::I32, ..case };
    borrowed_steps_break(Rule::WrongArithmetic, &Case { op: Op::Average, ..sum.clone() }, &sum);
}

#[test]
fn stages_in_a_reproducible_fold() {
    let case = Case::across(Kind::AllReduce, &HOSTS, Capacity::MIN_SLOT, true).with_count(64);
    borrowed_steps_break(Rule::WrongArithmetic, &case, &short("hierarchical", Kind::AllReduce));
    all_break(Rule::WrongArithmetic, &case, |all| {
        all.iter_mut().for_each(|script| script.operands.reverse())
    });
}

#[test]
fn a_barrier_that_leaves_a_rank_out() {
    all_break(Rule::NoGreeting, &short("doubling", Kind::Barrier), |scripts| {
        scripts[0].steps.retain(|step| !matches!(step, Step::Recv { peer: 1, .. }));
        scripts[1].steps.retain(|step| !matches!(step, Step::Send { .. }));
    });
}

#[test]
fn an_envelope_with_no_seal() {
    breaks(Rule::WrongContent, &short("stream", Kind::Send), 0, without!(Step::Seal(_)));
}
