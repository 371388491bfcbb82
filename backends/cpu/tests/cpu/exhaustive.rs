//! Spaces small enough to try in full.

use oxccl_backend::{DataType, ReduceOp, Reuse};
use oxccl_testkit::reference::{float_bits, mask};

use crate::case::{Case, operations};
use crate::guarded::Placement;
use crate::values::Values;

#[test]
fn every_short_length() {
    for (data_type, op) in operations() {
        let mut values = Values::new(data_type, 1);
        // Past the point where a block of the widest vectors has to stop early.
        for count in 0..=330 / data_type.size() {
            Case { in_place: Some(count % 2), ..values.case(op, 2, count) }.check();
        }
    }
}

#[test]
fn every_alignment_of_a_streamed_destination() {
    for data_type in [DataType::U8, DataType::Bf16, DataType::F32, DataType::F64] {
        let mut values = Values::new(data_type, 2);
        for gap in 0..64 {
            let case = values.case(ReduceOp::Sum, 2, 4096 / data_type.size() + 5 * gap);
            Case {
                placements: vec![Placement::AfterGuard(gap)],
                in_place: Some(1),
                reuse: Reuse::Late,
                ..case
            }
            .check();
        }
    }
}

#[test]
fn every_16_bit_float() {
    let all: Vec<u64> = (0..1 << 16).collect();
    let shuffled: Vec<_> = all.iter().map(|bits| bits * 40503 % (1 << 16)).collect();
    // Averages with a neighbour are ties, so every rounding boundary is tested.
    let neighbours: Vec<_> = all.iter().map(|bits| (bits + 1) % (1 << 16)).collect();
    let is_16_bit_float = |(data_type, _): &(DataType, _)| data_type.is_float() && data_type.size() == 2;
    for (data_type, op) in operations().into_iter().filter(is_16_bit_float) {
        for sources in [&[&all][..], &[&all, &shuffled], &[&all, &neighbours], &[&all, &all, &neighbours]] {
            let scales = [0.3, 1.7, -1.0].map(|scale| float_bits(data_type, scale)).to_vec();
            let sources = sources.iter().map(|&source| source.clone()).collect();
            Case { scales, ..Case::new(data_type, op, sources) }.check();
        }
    }
}

#[test]
fn every_pair_of_8_bit_floats() {
    let [first, second] =
        [0, 8].map(|shift| (0..1 << 16).map(|pair| pair >> shift & 0xff).collect::<Vec<u64>>());
    let is_8_bit_float = |(data_type, _): &(DataType, _)| data_type.is_float() && data_type.size() == 1;
    for (data_type, op) in operations().into_iter().filter(is_8_bit_float) {
        for sources in [&[&first, &second][..], &[&first, &second, &second]] {
            let scales = [0.3, 1.7, -1.0].map(|scale| float_bits(data_type, scale)).to_vec();
            let sources = sources.iter().map(|&source| source.clone()).collect();
            Case { scales, ..Case::new(data_type, op, sources) }.check();
        }
    }
}

#[test]
fn every_divisor_of_an_integer_average() {
    for &data_type in DataType::ALL.iter().filter(|data_type| !data_type.is_float()) {
        let mask = mask(data_type);
        // Sums on, just under and just over a multiple of the divisor, at the ends of both ranges.
        let edges = [0, 1, mask >> 1, (mask >> 1) + 1, mask - 1, mask, 0xffff_ffff & mask];
        let source = |nudges: [i64; 3]| -> Vec<_> {
            edges.iter().flat_map(|edge| nudges.map(|nudge| edge.wrapping_add_signed(nudge) & mask)).collect()
        };
        for divisor in 1..=256 {
            let mut sources = vec![source([0; 3]); divisor];
            sources[0] = source([-1, 0, 1]);
            Case::new(data_type, ReduceOp::Average, sources).check();
        }
    }
}
