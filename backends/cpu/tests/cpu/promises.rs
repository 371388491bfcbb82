//! Each documented rule, with expected values that do not come from the reference implementation.

use oxccl_backend::DataType::{self, *};
use oxccl_backend::Queue;
use oxccl_backend::ReduceOp::{self, *};
use oxccl_cpu::{Caches, Cpu, Isa};
use oxccl_testkit::reference::{float_bits, mask};

use crate::case::Case;

const FLOATS: [DataType; 4] = [F16, Bf16, F32, F64];

/// Checks one element of each source, alone and repeated through a block and its remainder.
fn check_bits(data_type: DataType, op: ReduceOp, elements: &[u64], scales: &[u64], expected: u64) {
    for count in [1, 301] {
        let sources = elements.iter().map(|&bits| vec![bits; count]).collect();
        let case = Case { scales: scales.to_vec(), ..Case::new(data_type, op, sources) };
        case.check_against(&vec![expected; count]);
    }
}

fn check_floats(data_type: DataType, op: ReduceOp, elements: &[f64], scales: &[f64], expected: f64) {
    let bits = |values: &[f64]| values.iter().map(|&value| float_bits(data_type, value)).collect::<Vec<_>>();
    check_bits(data_type, op, &bits(elements), &bits(scales), float_bits(data_type, expected));
}

fn check_integers(data_type: DataType, op: ReduceOp, elements: &[i128], scales: &[i128], expected: i128) {
    let bits =
        |values: &[i128]| values.iter().map(|&value| value as u64 & mask(data_type)).collect::<Vec<_>>();
    check_bits(data_type, op, &bits(elements), &bits(scales), expected as u64 & mask(data_type));
}

#[test]
fn sources_are_reduced_in_order() {
    check_floats(F32, Sum, &[1e8, 1.0, -1e8], &[], 0.0);
    check_floats(F32, Sum, &[1e8, -1e8, 1.0], &[], 1.0);
    check_floats(F64, Product, &[1e300, 1e300, 1e-300], &[], f64::INFINITY);
}

#[test]
fn integers_wrap() {
    check_integers(U8, Sum, &[200, 100], &[], 44);
    check_integers(I8, Sum, &[127, 1], &[], -128);
    check_integers(I16, Product, &[300, 300], &[], 24464);
    check_integers(U64, Product, &[1 << 63, 3], &[], 1 << 63);
    check_integers(I8, PreMulSum, &[100, 3], &[2, -1], -59);
}

#[test]
fn integer_extremes_respect_the_sign() {
    check_integers(I32, Min, &[1, -1], &[], -1);
    check_integers(I32, Max, &[1, -1], &[], 1);
    check_integers(U32, Min, &[1, 0xffff_ffff], &[], 1);
    check_integers(U32, Max, &[1, 0xffff_ffff], &[], 0xffff_ffff);
}

#[test]
fn bitwise_reductions() {
    check_integers(U16, And, &[0b1100, 0b1010], &[], 0b1000);
    check_integers(U16, Or, &[0b1100, 0b1010], &[], 0b1110);
    check_integers(U16, Xor, &[0b1100, 0b1010], &[], 0b0110);
}

#[test]
fn an_integer_average_is_exact_and_truncates_toward_zero() {
    check_integers(I32, Average, &[-3, -4], &[], -3);
    check_integers(I32, Average, &[3, 4], &[], 3);
    check_integers(U8, Average, &[255; 256], &[], 255);
    check_integers(U8, WrappingAverage, &[200, 100], &[], 22);
    check_integers(I8, WrappingAverage, &[100, 100, 1], &[], -18);
    check_integers(I8, WrappingAverage, &[127; 256], &[], 0);
    check_integers(I64, Average, &[i64::MIN.into(); 256], &[], i64::MIN.into());
    let max = u64::MAX.into();
    check_integers(U64, Average, &[max, max, max - 1], &[], max - 1);
}

#[test]
#[should_panic(expected = "too many sources")]
fn an_integer_average_that_could_overflow_is_refused() {
    check_integers(U8, Average, &[255; 300], &[], 255);
}

#[test]
fn short_floats_round_once() {
    check_floats(F16, Sum, &[2048.0, 1.0, 1.0], &[], 2050.0);
    check_floats(Bf16, Sum, &[256.0, 1.0, 1.0], &[], 258.0);
    check_floats(F16, Average, &[65504.0, 65504.0], &[], 65504.0);
    check_floats(F16, PreMulSum, &[1024.0, 1023.0], &[1024.0, -1024.0], 1024.0);
    check_floats(DataType::F8E4M3, Sum, &[16.0, 1.0, 1.0], &[], 18.0);
}

#[test]
fn floats_of_8_bits_saturate_at_the_end() {
    check_floats(DataType::F8E4M3, Sum, &[448.0, 448.0], &[], 448.0);
    check_floats(DataType::F8E4M3, Sum, &[448.0, 448.0, -448.0], &[], 448.0);
    check_floats(DataType::F8E5M2, Product, &[57344.0, -2.0], &[], -57344.0);
    check_floats(DataType::F8E5M2, Sum, &[f64::INFINITY, 1.0], &[], 57344.0);
    check_floats(DataType::F8E5M2, Max, &[f64::INFINITY, 1.0], &[], f64::INFINITY);
}

#[test]
fn ties_round_to_even() {
    check_floats(F16, Sum, &[2048.0, 1.0], &[], 2048.0);
    check_floats(F16, Sum, &[2050.0, 1.0], &[], 2052.0);
    check_floats(F16, Sum, &[65504.0, 15.0], &[], 65504.0);
    check_floats(F16, Sum, &[65504.0, 16.0], &[], f64::INFINITY);
    check_floats(Bf16, Sum, &[256.0, 1.0], &[], 256.0);
    check_floats(Bf16, Sum, &[258.0, 1.0], &[], 260.0);
}

#[test]
fn an_average_divides() {
    // Five times the reciprocal of three gives 0x3fd5_5556.
    check_bits(F32, Average, &[5.0_f32.to_bits().into(), 0, 0], &[], 0x3fd5_5555);
}

#[test]
fn products_are_rounded_before_they_are_added() {
    // Fused, these would leave the square of `small`.
    for (data_type, small) in [(F32, 1.0 / 8192.0), (F64, 1.0 / 134_217_728.0)] {
        check_floats(data_type, PreMulSum, &[-1.0 - 2.0 * small, 1.0 + small], &[1.0, 1.0 + small], 0.0);
    }
}

#[test]
fn subnormals_are_kept() {
    for data_type in FLOATS {
        check_bits(data_type, Sum, &[1, 2], &[], 3);
        check_bits(data_type, Average, &[1, 2], &[], 2);
        check_bits(data_type, Min, &[2, 1], &[], 1);
    }
}

#[test]
fn zeros_keep_their_sign() {
    for data_type in FLOATS {
        check_floats(data_type, Sum, &[-0.0, -0.0], &[], -0.0);
        check_floats(data_type, Average, &[-0.0], &[], -0.0);
        check_floats(data_type, PreMulSum, &[0.0], &[-1.0], -0.0);
        for zeros in [[0.0, -0.0], [-0.0, 0.0]] {
            check_floats(data_type, Min, &zeros, &[], -0.0);
            check_floats(data_type, Max, &zeros, &[], 0.0);
        }
    }
}

#[test]
fn nans_win_and_are_canonical() {
    for (data_type, canonical) in FLOATS.into_iter().zip([0x7e00, 0x7fc0, 0x7fc0_0000, 0x7ff8 << 48]) {
        let [one, high, low] = [1.0, f64::INFINITY, f64::NEG_INFINITY].map(|x| float_bits(data_type, x));
        check_bits(data_type, Sum, &[high, low], &[], canonical);
        for op in [Sum, Product, Min, Max, Average, PreMulSum] {
            for nan in [high + 1, low + 1, mask(data_type), mask(data_type) >> 1] {
                for elements in [&[nan][..], &[nan, high], &[low, nan, one]] {
                    check_bits(data_type, op, elements, &[one; 3], canonical);
                }
            }
        }
    }
}

#[test]
fn a_limit_caps_the_instruction_set() {
    assert_eq!(Cpu::new(None).isa(), Isa::detect());
    assert_eq!(Cpu::new(Some(Isa::Avx512)).isa(), Isa::detect());
    assert_eq!(Cpu::new(Some(Isa::Portable)).isa(), Isa::Portable);
    assert_eq!(Isa::ALL.iter().map(|isa| isa.name()).collect::<Vec<_>>(), ["portable", "avx2", "avx512"]);
}

#[test]
fn work_is_never_left_pending() {
    assert_eq!(Cpu::new(None).mark(), Ok(None));
}

#[test]
fn the_cache_size_is_in_bytes() {
    let Caches { own, last } = Caches::detect();
    assert!(16 << 10 <= own && own <= last && last < 4 << 30);
}

#[test]
fn a_rank_s_share_is_of_the_caches_that_are_near() {
    let (chiplet, mesh) = (Caches { own: 1 << 20, last: 96 << 20 }, Caches { own: 2 << 20, last: 105 << 20 });
    assert_eq!([2, 16].map(|ranks| chiplet.share(ranks)), [16 << 20, 2 << 20]);
    assert_eq!([2, 16].map(|ranks| mesh.share(ranks)), [4 << 20, 2 << 20]);
}
