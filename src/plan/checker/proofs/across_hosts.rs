//! The compositions, with every network algorithm.

use fastrand::Rng;
use oxccl_backend::DataType;
use oxccl_backend::ring::Capacity;

use super::prove;
use crate::Op;
use crate::plan::checker::case::Case;
use crate::plan::checker::catalogue::{Ranks, SLOTS};
use crate::plan::checker::layouts::{LONG, Spread};
use crate::plan::checker::script::{self, Script, preview};
use crate::plan::{Hosts, Kind, Link, Machine, Operand, Step, Steps, Task, Topology, host, network};

/// Every way to put `size` ranks on two hosts or more.
pub fn every_layout(size: usize) -> Vec<Vec<usize>> {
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

/// Each collective on these hosts, with the communicator's settings left to chance.
fn each_kind(labels: &[usize], reproducible: bool, rng: &mut Rng) -> [Case; 9] {
    let case = Case::across(Kind::Barrier, labels, SLOTS[rng.usize(..SLOTS.len())], reproducible);
    let machine = Machine { has_far_caches: rng.bool(), ..Machine::default() };
    let forced = rng.choice(host::ALGORITHMS).filter(|_| rng.u8(..4) == 0).map(|algorithm| algorithm.name());
    Kind::COLLECTIVES.map(|kind| Case { kind, machine, forced, has_windows: rng.bool(), ..case.clone() })
}

fn at_some_count(subject: &Case, rng: &mut Rng) -> Case {
    // A long call on many ranks has too many steps.
    let chunks = [LONG, 5, 2][subject.size.min(20) / 10];
    let count = subject.counts(chunks, rng)[rng.usize(..3)];
    subject.shuffled(count, rng)
}

/// Proves up to `most` compositions of each kind, with the rest left to chance.
fn prove_samples(labels: &[usize], most: usize, rng: &mut Rng) {
    let mut cases = Vec::new();
    for case in each_kind(labels, rng.u8(..4) == 0, rng) {
        let mut subjects = rng.choice(case.with_each_op()).expect("there are ops").with_each_composition();
        rng.shuffle(&mut subjects);
        cases.extend(subjects.iter().take(most).map(|subject| at_some_count(subject, rng)));
    }
    prove(cases, rng);
}

#[test]
fn no_algorithm_and_no_kind_is_left_out() {
    let on = |labels: &[usize], kind| {
        Case::across(kind, labels, Capacity::MIN_SLOT, false).with_each_composition()
    };
    assert!(Kind::COLLECTIVES.into_iter().all(|kind| !on(&[0, 0, 1], kind).is_empty()));
    let subjects = Kind::COLLECTIVES.into_iter().flat_map(|kind| on(&[0, 0, 1, 1], kind));
    let names: Vec<_> = subjects.map(|case| preview(&case).algorithm()).collect();
    for algorithm in network::ALGORITHMS {
        assert!(names.contains(&algorithm.name), "{}", algorithm.name);
    }
}

#[test]
fn every_composition_on_every_layout_of_2_to_5_ranks() {
    let rng = &mut Rng::with_seed(0);
    (2..=5).flat_map(every_layout).for_each(|labels| prove_samples(&labels, usize::MAX, rng));
}

#[test]
fn the_most_chunks_that_are_ever_under_way() {
    let rng = &mut Rng::with_seed(0);
    for labels in [&[0, 1][..], &[0, 1, 0, 2, 1]] {
        let mut cases = Vec::new();
        for mut case in each_kind(labels, false, rng) {
            let hosts = Hosts::new(labels.iter().map(|&label| label as u128));
            case.topology = Some(Topology::new(hosts, Link::ETHERNET, case.slot, false).into());
            for subject in case.with_each_composition() {
                cases.push(subject.shuffled(subject.counts(Link::MAX_DEPTH + 2, rng)[2], rng));
            }
        }
        prove(cases, rng);
    }
}

#[test]
fn every_op_in_every_composition() {
    let rng = &mut Rng::with_seed(0);
    for labels in [&[0, 1][..], &[0, 1, 2, 3], &[0, 1, 0, 1, 1], &[0, 0, 0, 1, 1, 1, 2, 2, 2]] {
        for reproducible in [false, true] {
            let cases = each_kind(labels, reproducible, rng).into_iter().flat_map(|case| case.with_each_op());
            let subjects = cases.flat_map(|case| case.with_each_composition());
            prove(subjects.map(|subject| at_some_count(&subject, rng)).collect(), rng);
        }
    }
}

#[test]
fn every_root_and_placement_on_6_ranks() {
    let rng = &mut Rng::with_seed(0);
    for spread in Spread::EACH {
        let (labels, mut cases) = (spread.labels(6, rng), Vec::new());
        for subject in each_kind(&labels, false, rng).iter().flat_map(Case::with_each_composition) {
            let counts = [&[0, 1][..], &subject.counts(LONG, rng)].concat();
            for root in 0..if subject.kind.has_root() { 6 } else { 1 } {
                for in_place in Ranks::EACH {
                    let (subject, count) =
                        (Case { root, ..subject.clone() }, counts[rng.usize(..counts.len())]);
                    cases.push(subject.vary(count, rng.bool(), in_place, Ranks::Some, rng));
                }
            }
        }
        prove(cases, rng);
    }
}

#[test]
fn every_composition_on_equal_hosts() {
    let rng = &mut Rng::with_seed(0);
    for (hosts, ranks) in [(2, 4), (2, 8), (4, 4), (3, 6), (8, 2), (5, 5)] {
        prove_samples(&(0..hosts * ranks).map(|rank| rank / ranks).collect::<Vec<_>>(), usize::MAX, rng);
    }
}

#[test]
fn every_spread_of_6_to_20_ranks_and_of_64() {
    let rng = &mut Rng::with_seed(0);
    for size in (6..=20).chain([64]) {
        Spread::EACH.into_iter().for_each(|spread| prove_samples(&spread.labels(size, rng), 2, rng));
    }
}

#[test]
fn one_spread_each_of_odd_numbers_to_63_ranks() {
    let rng = &mut Rng::with_seed(0);
    for (size, spread) in (21..=63).step_by(2).zip(Spread::EACH.into_iter().cycle()) {
        prove_samples(&spread.labels(size, rng), 2, rng);
    }
}

#[test]
fn the_planner_s_own_choices() {
    let rng = &mut Rng::with_seed(0);
    for (size, spread) in [8, 16].into_iter().flat_map(|size| Spread::EACH.map(|spread| (size, spread))) {
        let subjects = each_kind(&spread.labels(size, rng), false, rng);
        let counts =
            subjects.iter().flat_map(|subject| (0..20).step_by(3).map(move |power| (subject, 1 << power)));
        prove(counts.map(|(subject, count)| subject.shuffled(count, rng)).collect(), rng);
    }
}

#[test]
fn integer_averages_on_256_and_257_ranks() {
    for size in [256, 257] {
        let labels: Vec<_> = (0..size).map(|rank| rank / 100).collect();
        let case = Case::across(Kind::AllReduce, &labels, Capacity::MIN_SLOT, false);
        let case = Case { data_type: DataType::I8, op: Op::Average, ..case.with_count(100) };
        let forced =
            ["direct", "hierarchical", "node_aware"].map(|name| Case { forced: Some(name), ..case.clone() });
        prove(forced.into(), &mut Rng::with_seed(0));
    }
}

/// A device may then do the stages inside one host, whatever the other hosts do.
#[test]
fn the_network_stage_alone_has_the_same_transfers_and_keeps_to_its_slice() {
    let (rng, mut checked) = (&mut Rng::with_seed(0), 0);
    let case = Case::across(Kind::AllReduce, &[0, 1, 2, 0, 1, 2, 2], Capacity::MIN_SLOT, false);
    for subject in case.with_each_op().iter().flat_map(Case::with_each_composition) {
        checked += check_network_stage_alone(&at_some_count(&subject, rng));
    }
    assert!(checked > 50, "{checked}");
}

/// Returns how many of the ranks can leave the stages inside their hosts to a device.
pub fn check_network_stage_alone(case: &Case) -> usize {
    let mut checked = 0;
    for Script { task, plan, steps: whole, neighbours, .. } in script::write(case, 0).unwrap() {
        let Some(slice) = plan.slice_per_rank(&task) else { continue };
        let (task, mut alone) = (Task { is_network_only: true, ..task }, Steps::default());
        (0..plan.rounds()).for_each(|round| plan.write(&task, round, &mut alone));
        let is_transfer =
            |step: &&Step| matches!(step, Step::Send { .. } | Step::Recv { .. } | Step::Await(_));
        assert!(alone.all.iter().filter(is_transfer).eq(whole.iter().filter(is_transfer)), "{case}");

        let start = slice * neighbours.binary_search(&task.rank).unwrap();
        let is_own = |operand, bytes| match operand {
            Operand::Output(offset) => start <= offset && offset + bytes <= start + slice,
            _ => matches!(operand, Operand::Scratch(_)),
        };
        let keeps_to_slice = |step: &Step| match *step {
            Step::Send { from: operand, bytes, .. } | Step::Recv { to: operand, bytes, .. } => {
                is_own(operand, bytes)
            }
            Step::Copy { from, to, bytes }
            | Step::Convert { from, to, bytes, .. }
            | Step::Compress { from, to, bytes, .. }
            | Step::Decompress { from, to, bytes, .. } => is_own(from, bytes) && is_own(to, bytes),
            Step::Reduce { ref sources, to, bytes, .. }
            | Step::ReduceCompressed { ref sources, to, bytes, .. } => {
                alone.operands[sources.clone()].iter().chain([&to]).all(|&operand| is_own(operand, bytes))
            }
            _ => matches!(step, Step::Await(_) | Step::Flush),
        };
        assert!(alone.all.iter().all(keeps_to_slice), "{case}");
        checked += 1;
    }
    checked
}
