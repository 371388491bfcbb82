//! The algorithms of one host.

use fastrand::Rng;
use oxccl_backend::DataType;
use oxccl_backend::ring::{Capacity, Tier};

use super::prove;
use crate::plan::checker::case::Case;
use crate::plan::checker::catalogue::{self, Ranks, SLOTS};
use crate::plan::host::ALGORITHMS;
use crate::plan::{Kind, Machine, Route};

/// Proves the cases that `expand` makes of each algorithm and collective.
fn prove_collectives(size: usize, slot: usize, expand: impl Fn(&Case, &mut Rng) -> Vec<Case>) {
    let rng = &mut Rng::with_seed((size * slot) as u64);
    let subjects = catalogue::subjects(&Kind::COLLECTIVES, size, slot, rng);
    prove(subjects.iter().flat_map(|subject| expand(subject, rng)).collect(), rng);
}

fn prove_samples(sizes: impl Iterator<Item = usize>) {
    sizes.for_each(|size| prove_collectives(size, SLOTS[size % SLOTS.len()], catalogue::sample));
}

#[test]
fn no_algorithm_and_no_kind_is_left_out() {
    let subjects = catalogue::subjects(&Kind::COLLECTIVES, 6, Capacity::MIN_SLOT, &mut Rng::with_seed(0));
    for name in ALGORITHMS.iter().map(|algorithm| algorithm.name()) {
        assert!(subjects.iter().any(|case| case.forced == Some(name)), "{name}");
    }
    for kind in Kind::COLLECTIVES {
        assert!(subjects.iter().any(|case| case.kind == kind), "{kind:?}");
    }
}

#[test]
fn every_variant_on_1_to_6_ranks() {
    for (size, slot) in (1..=6).flat_map(|size| SLOTS.map(|slot| (size, slot))) {
        prove_collectives(size, slot, catalogue::every_variant);
    }
}

#[test]
fn every_route_on_1_to_5_and_17_ranks() {
    for size in (1..=5).chain([17]) {
        prove_collectives(size, Capacity::MIN_SLOT, |subject, rng| {
            let mut cases = Vec::new();
            for (route, has_helpers) in
                [(Route::Staged, false), (Route::Staged, true), (Route::ZeroCopy, rng.bool())]
            {
                let machine = Machine { has_helpers, has_far_caches: rng.bool() };
                let (root, has_windows) = (rng.usize(..size), rng.bool());
                let subject = Case { route, root, machine, has_windows, ..subject.clone() };
                for count in [subject.borders(catalogue::LONG), vec![17, 1000, 300_001]].concat() {
                    let count = if subject.kind == Kind::Barrier { 0 } else { count };
                    cases.extend(
                        Ranks::EACH
                            .map(|in_place| subject.vary(count, rng.bool(), in_place, Ranks::Some, rng)),
                    );
                }
            }
            cases
        });
    }
}

#[test]
fn all_gathers_that_fan_out_between_other_calls() {
    for (size, slot) in (3..=8).flat_map(|size| SLOTS.map(|slot| (size, slot))) {
        prove_collectives(size, slot, |subject, rng| {
            let machine = Machine { has_far_caches: true, ..Machine::default() };
            let subject = Case { machine, ..subject.clone() };
            if subject.kind != Kind::AllGather {
                return catalogue::sample(&subject, rng);
            }
            assert!(subject.with_count(8192).host_plan().shape.fans_out);
            catalogue::every_variant(&subject, rng)
        });
    }
}

/// Its slots are used again only after many rounds, and then by the calls that follow.
#[test]
fn long_chains_between_other_calls() {
    for size in [6, 7, 16, 33] {
        prove_collectives(size, Capacity::MIN_SLOT, |subject, rng| {
            let chain = Case {
                kind: Kind::AllReduce,
                data_type: DataType::F32,
                forced: Some("chain"),
                ..subject.clone()
            };
            let chain =
                chain.vary(rng.usize(1..100 * Capacity::MIN_SLOT / 4), false, Ranks::Some, Ranks::None, rng);
            [
                vec![Case { kind: Kind::Reduce, root: rng.usize(..size), ..chain.clone() }, chain],
                catalogue::sample(subject, rng),
            ]
            .concat()
        });
    }
}

#[test]
fn samples_on_7_to_50_ranks() {
    prove_samples(7..=50);
}

#[test]
fn samples_on_51_to_64_ranks() {
    prove_samples(51..=64);
}

#[test]
fn two_rounds_on_255_and_256_ranks() {
    for size in [255, 256] {
        prove_collectives(size, Capacity::MIN_SLOT, |subject, rng| {
            let count = *subject.borders(2).last().unwrap();
            vec![subject.vary(count, size == 255, Ranks::Some, Ranks::Some, rng)]
        });
    }
}

#[test]
fn the_planner_s_own_choices() {
    for size in [1, 2, 3, 5, 8, 16] {
        prove_collectives(size, SLOTS[1], |subject, rng| {
            let subject = Case { forced: None, ..subject.clone() };
            let borders = subject.borders(catalogue::LONG).into_iter();
            borders.map(|count| subject.vary(count, false, Ranks::Some, Ranks::Some, rng)).collect()
        });
    }
}

#[test]
fn calls_that_outlast_the_ring_of_headers() {
    for size in [2, 3, 8] {
        prove_collectives(size, Capacity::MIN_SLOT, |subject, rng| {
            let count = *subject.borders(2 * Tier::Line.depth() as usize + 1).last().unwrap();
            Ranks::EACH.map(|in_window| subject.vary(count, true, Ranks::Some, in_window, rng)).into()
        });
    }
}

/// Nothing but credit holds back a rank that only sends.
#[test]
fn a_rank_that_runs_ahead_for_many_calls() {
    let rng = &mut Rng::with_seed(0);
    for subject in catalogue::subjects(&Kind::COLLECTIVES, 4, Capacity::MIN_SLOT, rng) {
        let borders = subject.borders(2);
        let calls = borders.iter().cycle().take(8 * Tier::Line.depth() as usize);
        prove(calls.map(|&count| subject.with_count(count)).collect(), rng);
    }
}
