//! The production algorithms for several hosts pass.

use fastrand::Rng;
use oxccl_backend::DataType;
use oxccl_backend::ring::Capacity;

use super::catalogue::{LONG, Spread};
use super::check;
use crate::Op;
use crate::plan::checker::case::Case;
use crate::plan::checker::catalogue::{Ranks, SLOTS};
use crate::plan::{Kind, network};

fn prove(case: &Case) {
    if let Err(fault) = check(case, |_| ()) {
        panic!("{:?}: {}", fault.rule, fault.detail);
    }
}

fn kinds() -> impl Iterator<Item = Kind> {
    Kind::COLLECTIVES.into_iter().chain([Kind::Send])
}

/// Every way to put `size` ranks on two hosts or more.
fn every_layout(size: usize) -> Vec<Vec<usize>> {
    let mut layouts = vec![vec![0]];
    for _ in 1..size {
        let extend = |labels: &Vec<usize>| {
            let unused = labels.iter().max().map_or(0, |host| host + 1);
            (0..=unused).map(|host| [&labels[..], &[host]].concat()).collect::<Vec<_>>()
        };
        layouts = layouts.iter().flat_map(extend).collect();
    }
    layouts.split_off(1)
}

/// Proves each kind and algorithm at one count, with the rest left to chance.
fn prove_samples(size: usize, spread: Spread) {
    let rng = &mut Rng::with_seed((size * Spread::EACH.len()) as u64 + spread as u64);
    let labels = spread.labels(size, rng);
    for kind in kinds() {
        let case = Case::across(kind, &labels, SLOTS[rng.usize(..SLOTS.len())], rng.u8(..4) == 0);
        let case = rng.choice(case.with_each_fold()).expect("there are folds");
        case.with_each_algorithm().iter().for_each(|subject| prove_at_some_count(subject, rng));
    }
}

fn prove_at_some_count(subject: &Case, rng: &mut Rng) {
    let count = subject.counts(LONG, rng)[rng.usize(..3)];
    prove(&subject.shuffled(count, rng));
}

#[test]
fn no_algorithm_and_no_kind_is_left_out() {
    let on =
        |labels: &[usize], kind| Case::across(kind, labels, Capacity::MIN_SLOT, false).with_each_algorithm();
    assert!(kinds().all(|kind| !on(&[0, 0, 1], kind).is_empty()));
    let subjects = |kind| [on(&[0, 0, 1], kind), on(&[0, 1, 2, 3], kind)].concat();
    let names: Vec<_> = kinds().flat_map(subjects).filter_map(|case| Some(case.forced?.name())).collect();
    for algorithm in network::ALGORITHMS {
        assert!(names.contains(&algorithm.name()), "{}", algorithm.name());
    }
}

#[test]
fn every_fold_on_every_layout_of_2_to_5_ranks() {
    let rng = &mut Rng::with_seed(0);
    for labels in (2..=5).flat_map(every_layout) {
        for (kind, reproducible) in kinds().flat_map(|kind| [(kind, false), (kind, true)]) {
            let case = Case::across(kind, &labels, SLOTS[rng.usize(..SLOTS.len())], reproducible);
            for subject in case.with_each_fold().iter().flat_map(Case::with_each_algorithm) {
                prove_at_some_count(&subject, rng);
            }
        }
    }
}

#[test]
fn every_root_and_placement_on_7_ranks() {
    let rng = &mut Rng::with_seed(0);
    for (spread, kind) in Spread::EACH.into_iter().flat_map(|spread| kinds().map(move |kind| (spread, kind)))
    {
        let case = Case::across(kind, &spread.labels(7, rng), Capacity::MIN_SLOT, false);
        for subject in case.with_each_algorithm().into_iter().filter(|_| kind.is_collective()) {
            let counts = [&[0, 1][..], &subject.counts(LONG, rng)].concat();
            for root in 0..if kind.has_root() { 7 } else { 1 } {
                let subject = Case { root, ..subject.clone() };
                for (in_place, uneven) in
                    Ranks::EACH.into_iter().flat_map(|ranks| [(ranks, false), (ranks, true)])
                {
                    for &count in &counts {
                        prove(&subject.vary(count, uneven, in_place, Ranks::None, rng));
                    }
                }
            }
        }
    }
}

#[test]
fn every_spread_of_6_to_20_ranks_and_of_64() {
    for size in (6..=20).chain([64]) {
        Spread::EACH.into_iter().for_each(|spread| prove_samples(size, spread));
    }
}

#[test]
fn one_spread_each_of_21_to_63_ranks() {
    (21..=63).zip(Spread::EACH.into_iter().cycle()).for_each(|(size, spread)| prove_samples(size, spread));
}

/// The trees change their form with the size of a call.
#[test]
fn trees_of_every_form() {
    let rng = &mut Rng::with_seed(0);
    for (size, spread) in
        [13, 32, 45, 64].into_iter().flat_map(|size| Spread::EACH.map(|spread| (size, spread)))
    {
        for kind in [Kind::Broadcast, Kind::Reduce] {
            let case = Case::across(kind, &spread.labels(size, rng), Capacity::MAX_SLOT, false);
            let forced = network::ALGORITHMS.iter().copied().find(|algorithm| algorithm.name() == "tree");
            (0..22).for_each(|power| prove(&Case { forced, ..case.clone() }.shuffled(1 << power, rng)));
        }
    }
}

#[test]
fn streams_on_both_sides_of_each_border() {
    for slot in SLOTS {
        let subject = Case { data_type: DataType::U8, ..Case::across(Kind::Send, &[0, 1], slot, false) };
        subject.borders(LONG).into_iter().for_each(|count| prove(&subject.with_count(count)));
    }
}

#[test]
fn integer_averages_on_256_and_257_ranks() {
    for size in [256, 257] {
        let labels: Vec<_> = (0..size).map(|rank| rank / 100).collect();
        let case = Case::across(Kind::AllReduce, &labels, Capacity::MIN_SLOT, false);
        for subject in (Case { data_type: DataType::I8, op: Op::Average, ..case }).with_each_algorithm() {
            prove(&subject.with_count(100));
        }
    }
}
