//! The documented rules, one element at a time. Elements are their bits, zero-extended.

use half::{bf16, f16};
use oxccl_backend::{DataType, ReduceOp};

/// Reduces `elements`, which has one from each source.
pub fn reduce(data_type: DataType, op: ReduceOp, elements: &[u64], scales: &[u64]) -> u64 {
    if data_type.is_float() {
        reduce_floats(data_type, op, elements, scales)
    } else {
        reduce_integers(data_type, op, elements, scales)
    }
}

/// The bits that an element has.
pub fn mask(data_type: DataType) -> u64 {
    u64::MAX >> (64 - 8 * data_type.size())
}

fn reduce_integers(data_type: DataType, op: ReduceOp, elements: &[u64], scales: &[u64]) -> u64 {
    let value = |&bits: &u64| match data_type {
        DataType::I8 => i128::from(bits as i8),
        DataType::I16 => i128::from(bits as i16),
        DataType::I32 => i128::from(bits as i32),
        DataType::I64 => i128::from(bits as i64),
        _ => i128::from(bits & mask(data_type)),
    };
    let values = elements.iter().map(value);
    let result = match op {
        ReduceOp::Sum => values.reduce(i128::wrapping_add),
        ReduceOp::Product => values.reduce(i128::wrapping_mul),
        ReduceOp::Min => values.min(),
        ReduceOp::Max => values.max(),
        ReduceOp::Average => Some(values.sum::<i128>() / elements.len() as i128),
        ReduceOp::WrappingAverage => Some(value(&(values.sum::<i128>() as u64)) / elements.len() as i128),
        ReduceOp::PreMulSum => {
            values.zip(scales).map(|(x, s)| x.wrapping_mul(value(s))).reduce(i128::wrapping_add)
        }
        ReduceOp::And => values.reduce(|a, b| a & b),
        ReduceOp::Or => values.reduce(|a, b| a | b),
        ReduceOp::Xor => values.reduce(|a, b| a ^ b),
        _ => None,
    };
    result.unwrap() as u64 & mask(data_type)
}

macro_rules! reduce_floats_as {
    ($float:ty, $value:expr, $op:expr, $elements:expr, $scales:expr) => {{
        let values = $elements.iter().map($value);
        let result = match $op {
            ReduceOp::Sum => values.reduce(|a, b| a + b),
            ReduceOp::Product => values.reduce(|a, b| a * b),
            ReduceOp::Min | ReduceOp::Max if values.clone().any(<$float>::is_nan) => Some(<$float>::NAN),
            ReduceOp::Min => values.min_by(<$float>::total_cmp),
            ReduceOp::Max => values.max_by(<$float>::total_cmp),
            ReduceOp::Average => values.reduce(|a, b| a + b).map(|sum| sum / $elements.len() as $float),
            ReduceOp::PreMulSum => values.zip($scales).map(|(x, s)| x * $value(s)).reduce(|a, b| a + b),
            _ => None,
        };
        result.unwrap()
    }};
}

fn reduce_floats(data_type: DataType, op: ReduceOp, elements: &[u64], scales: &[u64]) -> u64 {
    if data_type == DataType::F64 {
        let result = reduce_floats_as!(f64, |&bits: &u64| f64::from_bits(bits), op, elements, scales);
        return if result.is_nan() { 0x7ff8_0000_0000_0000 } else { result.to_bits() };
    }
    let value = |&bits: &u64| match data_type {
        DataType::F8E4M3 | DataType::F8E5M2 => float8_value(data_type, bits) as f32,
        DataType::F16 => f16::from_bits(bits as u16).to_f32(),
        DataType::Bf16 => bf16::from_bits(bits as u16).to_f32(),
        _ => f32::from_bits(bits as u32),
    };
    let result = reduce_floats_as!(f32, value, op, elements, scales);
    match data_type {
        DataType::F16 if result.is_nan() => 0x7e00,
        DataType::Bf16 if result.is_nan() => 0x7fc0,
        DataType::F8E4M3 if result.is_nan() => 0x7f,
        DataType::F8E5M2 if result.is_nan() => 0x7e,
        _ if result.is_nan() => 0x7fc0_0000,
        DataType::F8E5M2 if !matches!(op, ReduceOp::Min | ReduceOp::Max) => {
            float_bits(data_type, result.clamp(f32::MIN, f32::MAX).into())
        }
        _ => float_bits(data_type, result.into()),
    }
}

/// The bits of `value` as a float of `data_type`. The 16-bit types are rounded by way of `f32`, and the 8-bit
/// ones saturate, but for an infinity that the type has.
pub fn float_bits(data_type: DataType, value: f64) -> u64 {
    match data_type {
        DataType::F8E4M3 | DataType::F8E5M2 => nearest_float8(data_type, value),
        DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn float8_value(data_type: DataType, bits: u64) -> f64 {
    let (steps, bias) = if data_type == DataType::F8E4M3 { (8, 7) } else { (4, 15) };
    let (exponent, fraction) = ((bits & 0x7f) / steps, (bits % steps) as f64 / steps as f64);
    let magnitude = match (data_type, bits & 0x7f) {
        (DataType::F8E4M3, 0x7f) | (DataType::F8E5M2, 0x7d..) => f64::NAN,
        (DataType::F8E5M2, 0x7c) => f64::INFINITY,
        _ if exponent == 0 => fraction * 2f64.powi(1 - bias),
        _ => (1.0 + fraction) * 2f64.powi(exponent as i32 - bias),
    };
    if bits & 0x80 == 0 { magnitude } else { -magnitude }
}

fn nearest_float8(data_type: DataType, value: f64) -> u64 {
    let (numbers, magnitude) = (if data_type == DataType::F8E4M3 { 0x7f } else { 0x7c }, value.abs());
    let value_of = |bits| float8_value(data_type, bits);
    // The greatest number that is no greater, found bit by bit.
    let below = (0..7).rev().fold(0, |bits, place| {
        let next = bits | 1 << place;
        if next < numbers && value_of(next) <= magnitude { next } else { bits }
    });
    let middle = (value_of(below) + value_of(below + 1)) / 2.0;
    let rounds_up = magnitude > middle || magnitude == middle && below % 2 == 1;
    (below + u64::from(rounds_up)) | u64::from(value.is_sign_negative()) << 7
}
