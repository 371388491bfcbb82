//! Compressed sums and averages.

use fastrand::Rng;
use oxccl_backend::ring::Capacity;

use super::across_hosts::{check_network_stage_alone, every_layout};
use super::prove;
use crate::plan::checker::bounds::Bounds;
use crate::plan::checker::case::Case;
use crate::plan::checker::catalogue::{Ranks, SLOTS};
use crate::plan::checker::layouts::{LONG, Spread};
use crate::plan::checker::script::{Part, preview};
use crate::plan::{Kind, Plan, Steps};
use crate::{Compression, DataType, MAX_RANKS_PER_HOST, Op, Scalar};

const KINDS: [Kind; 3] = [Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter];

/// Every type and op that can be compressed, in every form, on these hosts.
fn subjects(kind: Kind, labels: &[usize], slot: usize) -> Vec<Case> {
    use {Compression::*, DataType as Type};
    let mut subjects = Vec::new();
    for (compression, data_type) in
        [(Bf16, Type::F32), (Int8, Type::F32), (Int8, Type::Bf16), (Int8, Type::F16)]
    {
        for op in [Op::Sum, Op::Average, Op::PreMulSum(Scalar { data_type, bits: 1, is_address: false })] {
            subjects.push(Case { data_type, op, ..Case::compressed(kind, labels, slot, compression) });
        }
    }
    subjects
}

fn compression_of(case: &Case) -> Compression {
    let Plan::Composed(plan) = preview(case) else { panic!("the case spans hosts") };
    plan.compression
}

/// A composition that has been chosen takes any count, so short ones are checked too.
fn at_some_count(subject: &Case, rng: &mut Rng) -> Case {
    let count = subject.counts([LONG, 2][subject.size.min(10) / 10], rng)[rng.usize(..3)];
    let case = subject.shuffled(count, rng);
    assert_ne!(compression_of(&case.with_count(count)), Compression::Off, "{case}");
    Case { on_device: Ranks::EACH[rng.usize(..3)].pick(case.size, rng), ..case }
}

/// Proves every composition of so many of the subjects of each kind.
fn prove_samples(labels: &[usize], most: usize, rng: &mut Rng) {
    let (slot, mut cases) = (SLOTS[rng.usize(..SLOTS.len())], Vec::new());
    for kind in KINDS {
        for subject in rng.choose_multiple(subjects(kind, labels, slot), most) {
            cases.extend(subject.with_each_composition().iter().map(|subject| at_some_count(subject, rng)));
        }
    }
    prove(cases, rng);
}

#[test]
fn every_layout_of_2_to_5_ranks() {
    let rng = &mut Rng::with_seed(0);
    (2..=5).flat_map(every_layout).for_each(|labels| prove_samples(&labels, 4, rng));
}

#[test]
fn every_type_and_op() {
    let rng = &mut Rng::with_seed(0);
    for labels in [&[0, 1][..], &[0, 1, 2, 3], &[0, 1, 0, 1, 1], &[0, 0, 0, 1, 1, 1, 2, 2, 2]] {
        prove_samples(labels, 12, rng);
    }
}

/// Beyond 16 hosts, a stage takes several hops.
#[test]
fn every_spread_of_more_ranks() {
    let rng = &mut Rng::with_seed(0);
    for size in [8, 12, 19] {
        Spread::EACH.into_iter().for_each(|spread| prove_samples(&spread.labels(size, rng), 1, rng));
    }
}

#[test]
fn the_network_stage_alone_has_the_same_transfers_and_keeps_to_its_slice() {
    let rng = &mut Rng::with_seed(0);
    let subjects = subjects(Kind::AllReduce, &[0, 1, 2, 0, 1, 2, 2], Capacity::MIN_SLOT);
    let cases =
        subjects.iter().flat_map(Case::with_each_composition).map(|subject| at_some_count(&subject, rng));
    assert!(cases.map(|case| check_network_stage_alone(&case)).sum::<usize>() >= 16);
}

#[test]
fn only_what_the_manual_lists_is_compressed() {
    use Compression::{Bf16, Int8, Off};
    let on = |kind, labels: &[usize], compression| Case::compressed(kind, labels, 512 << 10, compression);
    for (kind, least) in [(Kind::AllReduce, 3 << 12), (Kind::Reduce, 3 << 12), (Kind::ReduceScatter, 3 << 10)]
    {
        let case = on(kind, &[0, 1, 1, 2], Int8);
        assert_eq!([least - 1, least].map(|count| compression_of(&case.with_count(count))), [Off, Int8]);
    }
    let long = on(Kind::AllReduce, &[0, 1], Bf16);
    let exact = Case::across(Kind::AllReduce, &[0, 1], 512 << 10, false).with_count(1 << 20);
    let reproducible = Case::across(Kind::AllReduce, &[0, 1], 512 << 10, true).with_count(1 << 20);
    let hosts: Vec<_> = (0..257).collect();
    for (case, expected) in [
        (Case { forced: Some("tree"), ..long.clone() }, Bf16),
        (Case { op: Op::CompressedSum(Off), ..long.clone() }, Off),
        (Case { op: Op::CompressedAverage(Int8), ..long.clone() }, Int8),
        (Case { op: Op::Max, ..long.clone() }, Off),
        (Case { op: Op::Product, ..long.clone() }, Off),
        (Case { kind: Kind::AllGather, ..long.clone() }, Off),
        (Case { op: Op::CompressedSum(Int8), ..exact.clone() }, Int8),
        (exact, Off),
        (Case { op: Op::CompressedSum(Int8), ..reproducible }, Off),
        (on(Kind::AllReduce, &hosts[..256], Bf16), Bf16),
        (on(Kind::AllReduce, &hosts, Bf16), Off),
    ] {
        assert_eq!(compression_of(&case), expected, "{case}");
    }
    for &data_type in DataType::ALL {
        let is_shortened = |compression| {
            compression_of(&Case { data_type, op: Op::CompressedSum(compression), ..long.clone() }) != Off
        };
        let is_half = matches!(data_type, DataType::Bf16 | DataType::F16);
        assert_eq!(
            [Bf16, Int8].map(is_shortened),
            [data_type == DataType::F32, data_type == DataType::F32 || is_half]
        );
    }
}

/// Where a workspace has no room for a block from each host, the call is exact.
#[test]
fn rounds_on_the_most_ranks_keep_their_bounds() {
    let (mut steps, mut forms) = (Steps::default(), Vec::new());
    for (hosts, ranks) in [(256, 1), (256, 4), (2, MAX_RANKS_PER_HOST)] {
        let labels: Vec<_> = (0..hosts * ranks).map(|rank| rank / ranks).collect();
        for (kind, slot) in KINDS.into_iter().flat_map(|kind| [(kind, Capacity::MIN_SLOT), (kind, 512 << 10)])
        {
            for case in subjects(kind, &labels, slot).into_iter().step_by(5) {
                let Part { task, input, output } = Part::of(&case.with_count(1 << 30), 0);
                let plan @ Plan::Composed(composition) = case.plan(&task) else {
                    panic!("the case spans hosts")
                };
                forms.push(composition.compression);
                assert!(
                    composition.compression != Compression::Off || slot == Capacity::MIN_SLOT,
                    "{kind:?}"
                );
                steps.clear();
                let rounds = if composition.compression == Compression::Off { 0 } else { 2 };
                (0..rounds).for_each(|round| plan.write(&task, plan.rounds() / 2 + round, &mut steps));
                let bounds = Bounds { task: &task, input: input.len(), output: output.len() };
                bounds.check(&steps.all, &steps.operands).unwrap();
            }
        }
    }
    assert!(Compression::ALL.iter().all(|form| forms.contains(form)));
}
