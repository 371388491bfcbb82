//! Faults in the network algorithms, and in their composition with the hosts'.

use oxccl_backend::ring::Capacity;

use super::{change, without};
use crate::plan::checker::case::{Case, Placement};
use crate::plan::checker::fault::Rule;
use crate::plan::checker::layouts::LONG;
use crate::plan::checker::script::{self, Script};
use crate::plan::{Kind, Operand, Step};
use crate::{DataType, Op, Scalar};

const HOSTS: [usize; 7] = [0, 0, 1, 1, 2, 3, 3];

/// With the algorithm's first composition, which has one rail if it has any.
fn forced(name: &str, case: Case) -> Case {
    let is_it =
        |other: &Case| other.composition.is_some_and(|composition| composition.algorithm.name == name);
    Case { counts: case.counts.clone(), ..case.with_each_composition().into_iter().find(is_it).unwrap() }
}

fn short(name: &str, kind: Kind) -> Case {
    forced(name, Case::across(kind, &HOSTS, Capacity::MIN_SLOT, false).with_count(64))
}

fn long(name: &str, kind: Kind) -> Case {
    let case = short(name, kind);
    case.with_count(case.count_for(LONG))
}

#[track_caller]
fn all_break(rule: Rule, case: &Case, edit: impl Fn(&mut [Script])) {
    super::all_break(rule, std::slice::from_ref(case), edit);
}

#[track_caller]
fn breaks(rule: Rule, case: &Case, rank: usize, edit: impl Fn(&mut Script)) {
    super::breaks(rule, std::slice::from_ref(case), rank, edit);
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
    breaks(Rule::Race, &short("circulant", Kind::ReduceScatter), 0, without!(Step::Await(_)));
    breaks(Rule::Race, &short("pairwise", Kind::Scatter), 0, without!(Step::Await(_)));
}

#[test]
fn a_block_that_is_overwritten_while_it_is_sent() {
    let apart = forced(
        "pairwise",
        Case::across(Kind::AllToAll, &[0, 1, 2], Capacity::MIN_SLOT, false).with_count(64),
    );
    let in_place = Case { placements: vec![Placement::InPlace; 3], ..apart.clone() };
    all_break(Rule::Race, &in_place, |scripts| {
        scripts[0].steps = script::write(&apart, 0).unwrap().swap_remove(0).steps;
        scripts[0].steps.retain(|step| !matches!(step, Step::Copy { .. }));
    });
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
fn a_reduction_onto_part_of_its_source() {
    let shift = change!(Step::Reduce { to: to @ Operand::Scratch(_), .. } => *to = *to + 4);
    breaks(Rule::Overlap, &short("circulant", Kind::AllReduce), 0, shift);
}

#[test]
fn an_input_that_is_left_out_or_counted_twice() {
    let case = short("tree", Kind::Reduce);
    breaks(Rule::WrongContent, &case, 0, change!(Step::Reduce { sources, .. } => sources.end -= 1));
    breaks(Rule::WrongContent, &case, 0, |script| script.operands[1] = script.operands[0]);
}

#[test]
fn padding_in_an_output() {
    let shift = change!(Step::Copy { from, to: Operand::Output(_), .. } => *from = *from + 256);
    breaks(Rule::WrongContent, &short("circulant", Kind::AllGather), 4, shift);
}

#[test]
fn a_rank_that_reduces_in_its_own_order() {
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
            if let Step::Convert { from, to, bytes, .. } = *step {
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
fn stages_in_a_reproducible_reduction() {
    let case = Case::across(Kind::AllReduce, &HOSTS, Capacity::MIN_SLOT, true).with_count(64);
    borrowed_steps_break(Rule::WrongArithmetic, &case, &short("hierarchical", Kind::AllReduce));
    all_break(Rule::WrongArithmetic, &case, |all| {
        all.iter_mut().for_each(|script| script.operands.reverse())
    });
}

#[test]
fn a_barrier_that_leaves_a_rank_out() {
    all_break(Rule::NoGreeting, &short("doubling", Kind::Barrier), |scripts| {
        scripts[0].steps.retain(|step| !matches!(step, Step::Recv { peer: 2, .. }));
        scripts[2].steps.retain(|step| !matches!(step, Step::Send { peer: 0, .. }));
    });
}

#[test]
fn a_barrier_whose_leader_does_not_wait_for_its_host() {
    breaks(Rule::NoGreeting, &short("doubling", Kind::Barrier), 0, without!(Step::Wait { .. }));
}

#[test]
fn a_send_from_inside_an_exchange() {
    breaks(Rule::Unconfirmed, &short("doubling", Kind::AllReduce), 0, |script| {
        let end = script.steps.iter().position(|step| *step == Step::End).unwrap();
        script.steps.swap(end, end + 1);
    });
}

#[test]
fn an_output_that_is_shared_before_it_has_been_received() {
    let case = Case { in_window: vec![true; HOSTS.len()], ..short("tree", Kind::Broadcast).with_count(2000) };
    breaks(Rule::WrongContent, &case, 2, |script| {
        script.steps.sort_by_key(|step| matches!(step, Step::Await(_) | Step::Send { .. }));
    });
}

#[test]
fn rails_that_wait_for_each_other_s_flags_before_they_send() {
    let case = Case::across(Kind::AllGather, &[0, 0, 1, 1], Capacity::MIN_SLOT, false);
    let has_two_rails =
        |case: &Case| case.composition.is_some_and(|composition| composition.rails == Some(2));
    let case = case.with_each_composition().into_iter().find(has_two_rails).unwrap();
    let is_transfer = |step: &Step| matches!(step, Step::Send { .. } | Step::Recv { .. } | Step::Await(_));
    all_break(Rule::Deadlock, &case, |scripts| {
        [0, 3].into_iter().for_each(|rank| scripts[rank].steps.sort_by_key(is_transfer))
    });
}
