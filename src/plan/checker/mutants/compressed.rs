//! Faults in compressed sums and averages.

use oxccl_backend::ring::Capacity;

use super::{change, without};
use crate::plan::checker::case::Case;
use crate::plan::checker::fault::Rule;
use crate::plan::checker::script::{self, Script};
use crate::plan::{Kind, Operand, Step};
use crate::{Compression, Op};

const HOSTS: [usize; 5] = [0, 0, 1, 2, 2];

/// On one rail, in one chunk.
fn short(kind: Kind) -> Case {
    Case::compressed(kind, &HOSTS, Capacity::MIN_SLOT, Compression::Int8).with_each_composition()[0]
        .with_count(500)
}

#[track_caller]
fn breaks(rule: Rule, case: &Case, edit: impl Fn(&mut Script)) {
    super::breaks(rule, std::slice::from_ref(case), 0, edit);
}

#[test]
fn an_owner_that_keeps_its_uncompressed_sum() {
    breaks(Rule::WrongArithmetic, &short(Kind::AllReduce), |script| {
        let sum = script.steps.iter().find_map(|step| match *step {
            Step::ReduceCompressed { to, .. } => Some(to),
            _ => None,
        });
        change!(step @ Step::Decompress { to: Operand::Output(0), .. } => {
            let Step::Decompress { to, bytes, .. } = *step else { unreachable!() };
            *step = Step::Copy { from: sum.unwrap(), to, bytes };
        })(script);
    });
}

#[test]
fn a_host_that_is_left_out() {
    let without_the_last = change!(Step::ReduceCompressed { sources, .. } => sources.end -= 1);
    breaks(Rule::WrongContent, &short(Kind::ReduceScatter), without_the_last);
}

#[test]
fn padding_in_a_block() {
    breaks(
        Rule::WrongContent,
        &short(Kind::ReduceScatter),
        change!(Step::Compress { bytes, .. } => *bytes += 4),
    );
}

#[test]
fn a_block_that_starts_elsewhere() {
    let shift = change!(Step::Compress { from, bytes, .. } => (*from, *bytes) = (*from + 64, *bytes - 64));
    breaks(Rule::SplitElement, &short(Kind::AllReduce), shift);
}

#[test]
fn bytes_that_are_read_in_another_form() {
    let case = Case { op: Op::CompressedSum(Compression::Bf16), ..short(Kind::Reduce) };
    let case = case.with_count(1 << 20).with_each_composition()[0].with_count(500);
    breaks(
        Rule::WrongContent,
        &case,
        change!(Step::Decompress { compression, .. } => *compression = Compression::Int8),
    );
}

#[test]
fn bytes_that_are_read_before_they_have_come() {
    breaks(Rule::Race, &short(Kind::AllReduce), without!(Step::Await(_)));
}

#[test]
fn compression_that_was_not_asked_for() {
    let compressed = short(Kind::AllReduce);
    let reproducible = Case::across(Kind::AllReduce, &HOSTS, Capacity::MIN_SLOT, true).with_count(500);
    let refused = Case { composition: None, op: Op::CompressedSum(Compression::Off), ..compressed.clone() };
    for case in [refused, Case { op: Op::CompressedSum(Compression::Int8), ..reproducible }] {
        super::all_break(Rule::WrongArithmetic, &[case], |scripts| {
            for (script, other) in scripts.iter_mut().zip(script::write(&compressed, 0).unwrap()) {
                (script.steps, script.operands) = (other.steps, other.operands);
            }
        });
    }
}

#[test]
fn a_cpu_that_does_not_wait_for_its_device_or_uses_its_memory() {
    let case = Case { on_device: vec![true; HOSTS.len()], ..short(Kind::AllReduce) };
    breaks(Rule::Race, &case, without!(Step::Flush));
    breaks(Rule::OutOfBounds, &case, change!(Step::Decompress { to, .. } => *to = Operand::Output(0)));
}
