//! The documented rules, one element at a time. Elements are their bits, zero-extended.

use half::{bf16, f16};
use oxccl_backend::{DataType, Fold};

/// Reduces `elements`, which has one from each source.
pub fn reduce(data_type: DataType, fold: Fold, elements: &[u64], scales: &[u64]) -> u64 {
    if data_type.is_float() {
        reduce_floats(data_type, fold, elements, scales)
    } else {
        reduce_integers(data_type, fold, elements, scales)
    }
}

/// The bits that an element has.
pub fn mask(data_type: DataType) -> u64 {
    u64::MAX >> (64 - 8 * data_type.size())
}

fn reduce_integers(data_type: DataType, fold: Fold, elements: &[u64], scales: &[u64]) -> u64 {
    let value = |&bits: &u64| match data_type {
        DataType::I8 => i128::from(bits as i8),
        DataType::I16 => i128::from(bits as i16),
        DataType::I32 => i128::from(bits as i32),
        DataType::I64 => i128::from(bits as i64),
        _ => i128::from(bits),
    };
    let values = elements.iter().map(value);
    let result = match fold {
        Fold::Sum => values.reduce(i128::wrapping_add),
        Fold::Product => values.reduce(i128::wrapping_mul),
        Fold::Min => values.min(),
        Fold::Max => values.max(),
        Fold::Average => Some(values.sum::<i128>() / elements.len() as i128),
        Fold::PreMulSum => {
            values.zip(scales).map(|(x, s)| x.wrapping_mul(value(s))).reduce(i128::wrapping_add)
        }
        Fold::And => values.reduce(|a, b| a & b),
        Fold::Or => values.reduce(|a, b| a | b),
        Fold::Xor => values.reduce(|a, b| a ^ b),
        _ => None,
    };
    result.unwrap() as u64 & mask(data_type)
}

macro_rules! fold_floats {
    ($float:ty, $value:expr, $fold:expr, $elements:expr, $scales:expr) => {{
        let values = $elements.iter().map($value);
        let result = match $fold {
            Fold::Sum => values.reduce(|a, b| a + b),
            Fold::Product => values.reduce(|a, b| a * b),
            Fold::Min | Fold::Max if values.clone().any(<$float>::is_nan) => Some(<$float>::NAN),
            Fold::Min => values.min_by(<$float>::total_cmp),
            Fold::Max => values.max_by(<$float>::total_cmp),
            Fold::Average => values.reduce(|a, b| a + b).map(|sum| sum / $elements.len() as $float),
            Fold::PreMulSum => values.zip($scales).map(|(x, s)| x * $value(s)).reduce(|a, b| a + b),
            _ => None,
        };
        result.unwrap()
    }};
}

fn reduce_floats(data_type: DataType, fold: Fold, elements: &[u64], scales: &[u64]) -> u64 {
    if data_type == DataType::F64 {
        let result = fold_floats!(f64, |&bits: &u64| f64::from_bits(bits), fold, elements, scales);
        return if result.is_nan() { 0x7ff8_0000_0000_0000 } else { result.to_bits() };
    }
    let value = |&bits: &u64| match data_type {
        DataType::F16 => f16::from_bits(bits as u16).to_f32(),
        DataType::Bf16 => bf16::from_bits(bits as u16).to_f32(),
        _ => f32::from_bits(bits as u32),
    };
    let result = fold_floats!(f32, value, fold, elements, scales);
    match data_type {
        DataType::F16 if result.is_nan() => 0x7e00,
        DataType::Bf16 if result.is_nan() => 0x7fc0,
        _ if result.is_nan() => 0x7fc0_0000,
        _ => float_bits(data_type, result.into()),
    }
}

/// The bits of `value` as a float of `data_type`. The 16-bit types are rounded by way of `f32`.
pub fn float_bits(data_type: DataType, value: f64) -> u64 {
    match data_type {
        DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}
