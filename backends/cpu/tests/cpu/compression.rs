//! Compression keeps its bound, infinities and NaNs, and gives the same bits on every instruction set.

use half::{bf16, f16};
use oxccl_backend::{Compression, DataType};
use oxccl_cpu::{Cpu, Decompression, Elements, Isa};
use proptest::prelude::*;

use crate::guarded::{Guarded, Placement};

pub const FORMS: [(Compression, DataType); 4] = [
    (Compression::Bf16, DataType::F32),
    (Compression::Int8, DataType::F32),
    (Compression::Int8, DataType::Bf16),
    (Compression::Int8, DataType::F16),
];

fn bytes_of(data_type: DataType, values: &[f32]) -> Vec<u8> {
    let element = |&value: &f32| match data_type {
        DataType::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        DataType::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    values.iter().flat_map(element).collect()
}

fn values_of(data_type: DataType, bytes: &[u8]) -> Vec<f32> {
    let value = |bytes: &[u8]| match data_type {
        DataType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
        DataType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
        _ => bytemuck::pod_read_unaligned(bytes),
    };
    bytes.chunks(data_type.size()).map(value).collect()
}

/// Runs `write` on each instruction set, against each guard page, and gives the bytes that all have written.
fn everywhere(initial: &[u8], write: impl Fn(&Cpu, Placement, *mut u8)) -> Vec<u8> {
    let mut results = Vec::new();
    for &isa in Isa::ALL {
        for placement in [Placement::AfterGuard(0), Placement::BeforeGuard(0), Placement::AfterGuard(1)] {
            let destination = Guarded::new(initial, placement);
            write(&Cpu::new(Some(isa)), placement, destination.address());
            results.push(destination.contents());
        }
    }
    results.dedup();
    assert_eq!(results.len(), 1, "the instruction sets differ");
    results.remove(0)
}

pub fn compress((compression, data_type): (Compression, DataType), elements: &[u8]) -> Vec<u8> {
    let count = elements.len() / data_type.size();
    everywhere(&vec![0x5a; compression.bytes_for(count)], |cpu, placement, destination| {
        let source = Guarded::new(elements, placement);
        // SAFETY: both have their full lengths.
        unsafe {
            cpu.compress(compression, Elements { data_type, address: source.address() }, destination, count)
        }
    })
}

/// The mean of `sources`, and of what is in the destination if it `adds` that.
pub fn average(
    (compression, data_type): (Compression, DataType),
    initial: &[u8],
    adds: bool,
    sources: &[&[u8]],
) -> Vec<u8> {
    everywhere(initial, |cpu, placement, address| {
        let guarded: Vec<_> = sources.iter().map(|source| Guarded::new(source, placement)).collect();
        let sources: Vec<_> = guarded.iter().map(|source| source.address().cast_const()).collect();
        let destination = Elements { data_type, address };
        // SAFETY: each has its full length.
        unsafe {
            cpu.decompress(&Decompression {
                compression,
                addend: adds.then_some(destination),
                sources: &sources,
                divisor: sources.len() + usize::from(adds),
                destination,
                count: initial.len() / data_type.size(),
            })
        }
    })
}

fn round_trip(form: (Compression, DataType), elements: &[u8]) -> Vec<f32> {
    values_of(form.1, &average(form, &vec![0x5a; elements.len()], false, &[&compress(form, elements)]))
}

fn assert_keeps_its_bound(form @ (compression, data_type): (Compression, DataType), elements: &[u8]) {
    let (values, restored) = (values_of(data_type, elements), round_trip(form, elements));
    // The last rounding, in proportion, and what underflow may lose.
    let (rounding, underflow) = match (compression, data_type) {
        (Compression::Bf16, _) => (0.0, 2f64.powi(-134)),
        (_, DataType::Bf16) => (2f64.powi(-8), 2f64.powi(-134)),
        (_, DataType::F16) => (2f64.powi(-11), 2f64.powi(-25)),
        _ => (0.0, 2f64.powi(-150)),
    };
    for (block, restored) in values.chunks(Compression::BLOCK).zip(restored.chunks(Compression::BLOCK)) {
        let greatest =
            block.iter().filter(|value| value.is_finite()).fold(0f32, |most, value| most.max(value.abs()));
        for (&value, &restored) in block.iter().zip(restored) {
            let bound = match compression {
                Compression::Bf16 => f64::from(value).abs() / 256.0,
                _ => f64::from(greatest) * (1.0 / 251.9 + rounding),
            };
            let is_right = match value {
                _ if value.is_nan() => restored.to_bits() == 0x7fc0_0000,
                _ if value.is_infinite() || value == 0.0 => restored == value,
                _ => (f64::from(restored) - f64::from(value)).abs() <= bound + underflow,
            };
            assert!(is_right, "{form:?}: {value:e} became {restored:e}, beside {greatest:e}");
        }
    }
}

#[test]
fn every_16_bit_float_keeps_the_bound() {
    for step in [1u16, 257] {
        let elements: Vec<_> =
            (0..=u16::MAX).flat_map(|index| index.wrapping_mul(step).to_le_bytes()).collect();
        FORMS[2..].iter().for_each(|&form| assert_keeps_its_bound(form, &elements));
    }
}

#[test]
fn extremes_keep_the_bound_in_a_block_of_any_length() {
    let (inf, tiny, nan) = (f32::INFINITY, f32::from_bits(1), f32::from_bits(0xff80_0001));
    for pattern in [
        &[f32::MAX, -f32::MAX, 1.0, inf, 3.39e38][..],
        &[tiny, -300.0 * tiny, f32::MIN_POSITIVE, nan],
        &[inf, 1e-3, -inf, f32::NAN, -2e-3, 0.0, 7e-4],
        &[-inf, nan],
        &[0.0, -0.0],
    ] {
        for count in (0..=5).chain(61..=68).chain([200]) {
            let values: Vec<_> = pattern.iter().copied().cycle().take(count).collect();
            FORMS.iter().for_each(|&form| assert_keeps_its_bound(form, &bytes_of(form.1, &values)));
        }
    }
}

#[test]
fn ties_go_to_even() {
    let values = [126.0, 31.5, -94.5];
    assert_eq!(round_trip(FORMS[2], &bytes_of(DataType::Bf16, &values)), [126.0, 32.0, -94.0]);
    assert_eq!(round_trip(FORMS[0], &bytes_of(DataType::F32, &[257.0, 259.0])), [256.0, 260.0]);
}

#[test]
fn an_average_is_accumulated_in_f32_and_rounded_once() {
    let inf = f32::INFINITY;
    for form @ (_, data_type) in FORMS {
        let [own, first, second] =
            [[49152.0, 1.0, inf, 1.0], [49152.0, -inf, -inf, 0.0], [49152.0, 0.0, 0.0, 0.0]]
                .map(|values| bytes_of(data_type, &values));
        let result = average(form, &own, true, &[&compress(form, &first), &compress(form, &second)]);
        assert_eq!(
            result,
            bytes_of(data_type, &[49152.0, -inf, f32::from_bits(0x7fc0_0000), 1.0 / 3.0]),
            "{form:?}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, failure_persistence: None, ..ProptestConfig::default() })]

    /// The mask decides how far apart the exponents in a block are.
    #[test]
    fn any_f32_keeps_the_bound(base: u32, spread in 0..9u32, bits in prop::collection::vec(any::<u32>(), 0..300)) {
        let mask = 1 << 31 | u32::MAX >> (9 - spread);
        let elements: Vec<_> = bits.iter().flat_map(|bits| (base & !mask | bits & mask).to_le_bytes()).collect();
        FORMS[..2].iter().for_each(|&form| assert_keeps_its_bound(form, &elements));
    }
}
