//! Generated reductions and copies, against the reference.

use oxccl_backend::{Queue, Reuse};
use oxccl_cpu::Remote;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::case::{CPUS, Case, operations};
use crate::guarded::{Guarded, Placement};
use crate::values::Values;

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

fn placement() -> impl Strategy<Value = Placement> {
    let gap = || prop_oneof![Just(0), 0..64_usize, (0..8_usize).prop_map(|words| 8 * words)];
    prop_oneof![gap().prop_map(Placement::AfterGuard), gap().prop_map(Placement::BeforeGuard)]
}

fn reuse() -> impl Strategy<Value = Reuse> {
    select(&[Reuse::Soon, Reuse::Late])
}

fn bytes() -> impl Strategy<Value = usize> {
    let around_pages =
        (1..3_usize, 0..140_usize).prop_map(|(groups, rest)| (groups << 14) + rest.saturating_sub(10));
    prop_oneof![10 => 0..80_usize, 10 => 0..700_usize, 9 => 4000..5000_usize, 1 => around_pages]
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn reductions_match_the_reference(
        (data_type, op) in select(operations()),
        sources in prop_oneof![40 => 1..=9_usize, 2 => 10..=256_usize, 1 => Just(256)],
        bytes in bytes(),
        placements in vec(placement(), 1..5),
        in_place in any::<Option<Index>>(),
        reuse in reuse(),
        seed: u64,
    ) {
        let case = Values::new(data_type, seed).case(op, sources, bytes / data_type.size());
        Case { placements, in_place: in_place.map(|index| index.index(sources)), reuse, ..case }.check();
    }

    #[test]
    fn reductions_in_stages_match_the_reference(
        (data_type, op) in select(operations()),
        sources in prop_oneof![100 => 2..=9_usize, 1 => Just(300)],
        bytes in 0..700_usize,
        placements in vec(placement(), 2),
        seed: u64,
    ) {
        let case = Case { placements, ..Values::new(data_type, seed).case(op, sources, bytes / data_type.size()) };
        prop_assert_eq!(case.run_in_stages(&CPUS[CPUS.len() - 1]), case.expected());
    }

    #[test]
    fn copies_keep_every_bit(
        contents in bytes().prop_flat_map(|bytes| vec(any::<u8>(), bytes)),
        (from, to) in (placement(), placement()),
        reuse in reuse(),
    ) {
        for cpu in CPUS.iter() {
            let source = Guarded::new(&contents, from);
            let destination = Guarded::new(&vec![0; contents.len()], to);
            // SAFETY: each buffer has that length, in a mapping of its own.
            unsafe { cpu.copy(source.address(), destination.address(), contents.len(), reuse) }.unwrap();
            prop_assert_eq!(&destination.contents(), &contents);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, ..config() })]

    #[test]
    fn copies_between_cores_keep_every_bit(
        (bytes, seed) in (32_700..70_000_usize, any::<u8>()),
        (from, to) in (placement(), placement()),
        remote in select(&[Remote::Source, Remote::Destination]),
    ) {
        let contents: Vec<u8> = (0..bytes).map(|index| (index % 251) as u8 ^ seed).collect();
        for cpu in CPUS.iter() {
            let (source, destination) = (Guarded::new(&contents, from), Guarded::new(&vec![0; bytes], to));
            // SAFETY: each buffer has that length, in a mapping of its own.
            unsafe { cpu.copy_between_cores(source.address(), destination.address(), bytes, Reuse::Soon, remote) }.unwrap();
            prop_assert!(destination.contents() == contents);
        }
    }
}
