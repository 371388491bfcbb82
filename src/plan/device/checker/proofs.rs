//! The planner's programs pass.

use fastrand::Rng;
use oxccl_backend::DataType;
use oxccl_backend::abi::{MAX_RANKS, PIECE_SLOTS, SLOTS};
use oxccl_backend::ring::Capacity;

use super::machine::Machine;
use super::script::{Script, planner};
use crate::plan::Kind;
use crate::plan::checker::case::{Case, Counts};
use crate::plan::checker::catalogue::{Ranks, borders_of};
use crate::plan::device::Links;
use crate::{Op, Scalar};

/// The smallest chunk, one that nothing divides evenly, the default and the largest.
const CHUNKS: [usize; 4] = [Capacity::MIN_SLOT, 100_001, 512 << 10, Capacity::MAX_SLOT];

/// Enough pieces for a call to reuse its own slots.
const LONG: usize = SLOTS / PIECE_SLOTS + 2;

pub const SEPARATE_GPUS: Links = Links {
    is_on_devices: true,
    has_wide_kernels: true,
    is_on_one_chip: false,
    shares_addresses: false,
    is_time_sliced: false,
};
pub const THREADS: Links = Links { is_on_one_chip: true, shares_addresses: true, ..SEPARATE_GPUS };

/// All that ranks can agree on.
fn every_links() -> Vec<Links> {
    let new = |bits: u8| {
        let [is_on_devices, has_wide_kernels, is_on_one_chip, shares_addresses, is_time_sliced] =
            std::array::from_fn(|bit| bits >> bit & 1 == 1);
        Links { is_on_devices, has_wide_kernels, is_on_one_chip, shares_addresses, is_time_sliced }
    };
    (0..32)
        .map(new)
        .filter(|links| !links.shares_addresses || links.is_on_devices && links.is_on_one_chip)
        .collect()
}

/// The counts on both sides of each change of algorithm, of the slots in a message, and of the number of pieces.
pub fn borders(subject: &Case, links: Links) -> Vec<usize> {
    let shape = |count| {
        let actor = subject.actors()[0];
        let plan =
            subject.with_count(count).with_call(actor, |call| planner(subject, links, actor.0).plan(call, 0));
        let (program, is_whole) = (plan.program, plan.program.looped < 3 && plan.program.limit != u64::MAX);
        let slots = (if is_whole { program.limit } else { program.bytes }).div_ceil(program.slot) as usize;
        let length = (slots.min(PIECE_SLOTS + 2), slots.div_ceil(PIECE_SLOTS).min(LONG));
        (plan.is_short(), program.prologue, program.looped, length)
    };
    borders_of(shape, |_| true)
}

/// A case with any type, operation and root.
fn subject(kind: Kind, size: usize, slot: usize, has_windows: bool, rng: &mut Rng) -> Case {
    let data_type = DataType::ALL[rng.usize(..DataType::ALL.len())];
    let scalar = Scalar::from_bytes(data_type, &[0; 8][..data_type.size()]).unwrap();
    let op = if rng.u8(..4) == 0 { Op::PreMulSum(scalar) } else { Op::Sum };
    Case { data_type, op, slot, has_windows, root: rng.usize(..size), ..Case::plain(kind, size, 0) }
}

/// With the root, the placements, the offers and the counts left to chance.
fn any_variant(subject: &Case, count: usize, rng: &mut Rng) -> Case {
    let (in_place, offers) = (Ranks::EACH[rng.usize(..3)], if rng.bool() { Ranks::All } else { Ranks::Some });
    Case { root: rng.usize(..subject.size), ..subject.clone() }.vary(
        count,
        rng.u8(..3) == 0,
        in_place,
        offers,
        rng,
    )
}

/// Checks `cases` as consecutive calls, mixed so that each follows calls of other kinds and sizes.
fn prove(mut cases: Vec<Case>, links: Links, origin: u64, rng: &mut Rng) {
    rng.shuffle(&mut cases);
    let mut machine = Machine::new(&cases[0], origin);
    for (call, case) in cases.iter().enumerate() {
        if let Err(fault) = machine.check(&Script::all(case, links, call)) {
            panic!("{:?}: {}\n  in call {call}: {case}, {links:?}", fault.rule, fault.detail);
        }
    }
}

/// Proves the cases that `expand` makes of each collective and its borders.
fn prove_collectives(
    (size, links, has_windows): (usize, Links, bool),
    rng: &mut Rng,
    expand: impl Fn(&Case, Vec<usize>, &mut Rng) -> Vec<Case>,
) {
    let (chunk, mut cases) = (CHUNKS[rng.usize(..CHUNKS.len())], Vec::new());
    for kind in Kind::COLLECTIVES {
        let subject = subject(kind, size, chunk, has_windows, rng);
        cases.extend(expand(&subject, borders(&subject, links), rng));
    }
    prove(cases, links, rng.u64(..SLOTS as u64), rng);
}

#[test]
fn every_variant_on_1_to_3_ranks() {
    let rng = &mut Rng::with_seed(0);
    for (size, links) in (1..=3).flat_map(|size| [(size, SEPARATE_GPUS), (size, THREADS)]) {
        prove_collectives((size, links, false), rng, |subject, borders, rng| {
            let mut cases = Vec::new();
            for root in 0..if subject.kind.has_root() { size } else { 1 } {
                let subject = Case { root, ..subject.clone() };
                for (in_place, &count) in
                    Ranks::EACH.into_iter().flat_map(|a| borders.iter().map(move |b| (a, b)))
                {
                    let mut add =
                        |uneven, offers| cases.push(subject.vary(count, uneven, in_place, offers, rng));
                    add(false, Ranks::All);
                    links.shares_addresses.then(|| add(false, Ranks::Some));
                    subject.can_be_uneven().then(|| add(true, Ranks::All));
                }
            }
            cases
        });
    }
}

#[test]
fn every_border_on_all_links() {
    let rng = &mut Rng::with_seed(1);
    for (links, has_windows) in every_links().into_iter().flat_map(|links| [(links, false), (links, true)]) {
        prove_collectives((rng.usize(2..=5), links, has_windows), rng, |subject, borders, rng| {
            borders.into_iter().map(|count| any_variant(subject, count, rng)).collect()
        });
    }
}

#[test]
fn samples_on_4_to_16_ranks() {
    let (rng, all) = (&mut Rng::with_seed(2), every_links());
    for size in 4..=MAX_RANKS {
        for links in [SEPARATE_GPUS, THREADS, all[rng.usize(..all.len())]] {
            prove_collectives((size, links, rng.bool()), rng, |subject, borders, rng| {
                let mut any = |borders: &[usize]| borders[rng.usize(..borders.len())];
                let counts =
                    [any(&borders[..borders.len().min(8)]), any(&borders), borders[borders.len() - 1]];
                counts.map(|count| any_variant(subject, count, rng)).into()
            });
        }
    }
}

/// Slices are rounded up, so the last ranks have short ones, or none, and may need fewer pieces.
#[test]
fn slices_of_every_length_from_every_slot() {
    let rng = &mut Rng::with_seed(3);
    for origin in 0..SLOTS as u64 {
        let (size, links) = (rng.usize(3..=7), [SEPARATE_GPUS, THREADS][origin as usize % 2]);
        let mut cases = Vec::new();
        for kind in [Kind::AllReduce, Kind::Reduce, Kind::Broadcast] {
            let subject =
                Case { data_type: DataType::U8, slot: Capacity::MIN_SLOT, ..Case::plain(kind, size, 0) };
            let counts = borders(&subject, links).into_iter().chain((0..8).map(|slices| 100 * slices));
            for count in counts.collect::<Vec<_>>() {
                cases.push(any_variant(&subject, count + rng.usize(..128 * size), rng));
            }
        }
        prove(cases, links, origin, rng);
    }
}

#[test]
fn sends_and_receives() {
    let rng = &mut Rng::with_seed(4);
    for (size, chunk) in (1..=MAX_RANKS).flat_map(|size| CHUNKS.map(|chunk| (size, chunk))) {
        let subject = subject(Kind::Send, size, chunk, false, rng);
        let subject =
            Case { receiver: [subject.root, rng.usize(..size), size - 1][rng.usize(..3)], ..subject };
        let cases = borders(&subject, THREADS).into_iter().map(|count| subject.with_count(count)).collect();
        prove(cases, THREADS, rng.u64(..SLOTS as u64), rng);
    }
}

#[test]
fn a_send_of_4_mib_finishes_without_its_receiver() {
    for (size, origin) in (2..=8).flat_map(|size| (0..SLOTS as u64).map(move |origin| (size, origin))) {
        let finishes = |bytes| {
            let case =
                Case { data_type: DataType::U8, slot: CHUNKS[2], ..Case::plain(Kind::Send, size, bytes) };
            let mut scripts = Script::all(&case, SEPARATE_GPUS, 0);
            // A receiver that expects another call takes nothing.
            scripts[1].plan.program.signature ^= 1;
            Machine::new(&case, origin).run(&scripts).unwrap() == [(1, 0)]
        };
        assert!(finishes(4 << 20) && !finishes((4 << 20) + 1), "{size} ranks, from slot {origin}");
    }
}

/// The actors that never finish if the last rank, or the receiver, makes `other` after so many refused calls.
fn blocked_by(case: &Case, other: &Case, refusals: u64, links: Links) -> Vec<usize> {
    let mut scripts = Script::all(case, links, 0);
    *scripts.last_mut().unwrap() = Script::new(other, links, other.actors().pop().unwrap(), 0, refusals);
    Machine::new(case, 0).run(&scripts).unwrap().into_iter().map(|(actor, _)| actor).collect()
}

#[test]
fn no_rank_finishes_a_collective_that_one_disagrees_about() {
    let rng = &mut Rng::with_seed(5);
    for (size, links) in [(2, THREADS), (3, SEPARATE_GPUS), (3, THREADS), (4, Links::default())] {
        for kind in Kind::COLLECTIVES {
            let subject = Case { slot: CHUNKS[2], in_window: vec![true; size], ..Case::plain(kind, size, 0) };
            for count in borders(&subject, links) {
                let case = Case { root: rng.usize(..size), ..subject.with_count(count) };
                let others = Kind::COLLECTIVES.into_iter().filter(|&other| other != kind);
                let mut others: Vec<_> = others.map(|kind| Case { kind, ..case.clone() }).collect();
                if kind != Kind::Barrier {
                    others.extend([
                        case.with_count(count + 1),
                        Case { data_type: DataType::I32, ..case.clone() },
                    ]);
                }
                others.extend(kind.reduces().then(|| Case { op: Op::Max, ..case.clone() }));
                others.extend(kind.has_root().then(|| Case { root: (case.root + 1) % size, ..case.clone() }));
                let uneven = Counts::Uneven(vec![vec![count; size]; size]);
                others.extend(case.can_be_uneven().then(|| Case { counts: uneven, ..case.clone() }));
                for (other, refusals) in others.iter().map(|other| (other, 0)).chain([(&case, 1)]) {
                    assert_eq!(blocked_by(&case, other, refusals, links).len(), size, "{case}\nand {other}");
                }
            }
        }
    }
}

/// Only the two ends know such a count, so only its receiver can notice.
#[test]
fn no_rank_takes_a_block_of_another_length() {
    for kind in [Kind::Send, Kind::Gather, Kind::Scatter, Kind::AllToAll] {
        let subject = Case { root: if kind == Kind::Gather { 2 } else { 0 }, ..Case::plain(kind, 3, 0) };
        let with = |count| {
            let counts = match kind {
                Kind::Send => Counts::Equal(count),
                Kind::Gather => Counts::Uneven(vec![vec![count; 3], vec![1; 3], vec![1; 3]]),
                Kind::Scatter => Counts::Uneven(vec![vec![1, 1, count]; 3]),
                _ => Counts::Uneven(vec![vec![1, 1, count], vec![1; 3], vec![1; 3]]),
            };
            Case { counts, ..subject.clone() }
        };
        let (borders, receiver) = (borders(&subject, SEPARATE_GPUS), subject.actors().len() - 1);
        for (&sent, &expected) in borders.iter().flat_map(|a| borders.iter().map(move |b| (a, b))) {
            let blocked = blocked_by(&with(sent), &with(expected), 0, SEPARATE_GPUS);
            assert_eq!(blocked.contains(&receiver), sent != expected, "{kind:?} of {sent} and {expected}");
        }
    }
}
