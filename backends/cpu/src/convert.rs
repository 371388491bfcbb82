//! Conversions between elements and partial results.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use oxccl_backend::{Conversion, DataType, Direction, Float8Format, ReduceOp};

/// How many elements are converted at a time, in aligned arrays on the stack.
const RUN: usize = 64;

/// # Safety
/// As for `Queue::convert`. A widening makes the elements longer, and the thread is in the default floating-point mode.
#[inline(never)]
pub unsafe fn convert(conversion: &Conversion) {
    let buffers = Buffers(conversion);
    match (conversion.direction, conversion.op) {
        (Direction::Widen { scale }, ReduceOp::PreMulSum) => widen(buffers, Some(scale)),
        (Direction::Widen { .. }, _) => widen(buffers, None),
        (Direction::Narrow { ranks }, ReduceOp::Average) => narrow(buffers, ranks),
        (Direction::Narrow { ranks }, ReduceOp::WrappingAverage) => divide(buffers, ranks as i64),
        (Direction::Narrow { .. }, _) => narrow(buffers, 1),
    }
}

fn widen(buffers: Buffers<'_>, scale: Option<u64>) {
    match buffers.0.data_type {
        DataType::F16 => {
            let scale = scale.map_or(1.0, |bits| f16::from_bits(bits as u16).to_f32());
            buffers.map_runs(|halves: &[f16; RUN], wide: &mut [f32; RUN]| {
                halves.convert_to_f32_slice(wide);
                wide.iter_mut().for_each(|value| *value *= scale);
            });
        }
        DataType::Bf16 => {
            let to_f32 = |bits: u16| f32::from_bits(u32::from(bits) << 16);
            let scale = scale.map_or(1.0, |bits| to_f32(bits as u16));
            buffers.map(|bits| to_f32(bits) * scale);
        }
        DataType::F8E4M3 | DataType::F8E5M2 => {
            let format = Float8Format::of(buffers.0.data_type);
            let scale = scale.map_or(1.0, |bits| format.widen(bits as u32));
            buffers.map(|bits: u8| format.widen(bits.into()) * scale);
        }
        DataType::I8 => buffers.map(|value: i8| i32::from(value)),
        DataType::U8 => buffers.map(|value: u8| i32::from(value)),
        DataType::I16 => buffers.map(|value: i16| i32::from(value)),
        DataType::U16 => buffers.map(|value: u16| i32::from(value)),
        DataType::I32 => buffers.map(|value: i32| i64::from(value)),
        DataType::U32 => buffers.map(|value: u32| i64::from(value)),
        DataType::I64 => buffers.map(|value: i64| [value & 0xffff_ffff, value >> 32]),
        DataType::U64 => buffers.map(|value: u64| [value & 0xffff_ffff, value >> 32]),
        _ => unreachable!("the other types are their own partials"),
    }
}

fn narrow(buffers: Buffers<'_>, divisor: usize) {
    let quotient = |sum: f32| {
        let quotient = sum / divisor as f32;
        if quotient.is_nan() { f32::from_bits(0x7fc0_0000) } else { quotient }
    };
    // The sums have at most 47 bits, so a quotient in `f64` never rounds across a whole number.
    let truncated = |sum: f64| (sum / divisor as f64) as i64;
    match buffers.0.data_type {
        DataType::F16 => buffers.map_runs(|wide: &[f32; RUN], halves: &mut [f16; RUN]| {
            halves.convert_from_f32_slice(&wide.map(quotient));
        }),
        DataType::Bf16 => buffers.map(|sum| bf16::from_f32(quotient(sum))),
        DataType::F8E4M3 | DataType::F8E5M2 => {
            let format = Float8Format::of(buffers.0.data_type);
            buffers.map(|sum| format.narrow(quotient(sum)) as u8);
        }
        DataType::F32 => buffers.map(quotient),
        DataType::F64 => buffers.map(|sum: f64| {
            let quotient = sum / divisor as f64;
            if quotient.is_nan() { f64::from_bits(0x7ff8 << 48) } else { quotient }
        }),
        DataType::I8 | DataType::U8 => buffers.map(|sum: i32| truncated(sum.into()) as u8),
        DataType::I16 | DataType::U16 => buffers.map(|sum: i32| truncated(sum.into()) as u16),
        DataType::I32 | DataType::U32 => buffers.map(|sum: i64| truncated(sum as f64) as u32),
        DataType::I64 | DataType::U64 => {
            buffers.map(|[low, high]: [i64; 2]| {
                (((i128::from(high) << 32) + i128::from(low)) / divisor as i128) as u64
            });
        }
        _ => unreachable!("every type is listed"),
    }
}

/// For sums that are as wide as their elements.
fn divide(buffers: Buffers<'_>, divisor: i64) {
    match buffers.0.data_type {
        DataType::I8 => buffers.map(|sum: i8| (i64::from(sum) / divisor) as i8),
        DataType::U8 => buffers.map(|sum: u8| (i64::from(sum) / divisor) as u8),
        DataType::I16 => buffers.map(|sum: i16| (i64::from(sum) / divisor) as i16),
        DataType::U16 => buffers.map(|sum: u16| (i64::from(sum) / divisor) as u16),
        DataType::I32 => buffers.map(|sum: i32| (i64::from(sum) / divisor) as i32),
        DataType::U32 => buffers.map(|sum: u32| (i64::from(sum) / divisor) as u32),
        DataType::I64 => buffers.map(|sum: i64| sum / divisor),
        DataType::U64 => buffers.map(|sum: u64| sum / divisor as u64),
        _ => unreachable!("floats do not wrap"),
    }
}

/// A conversion whose buffers are valid. `A` and `B` below must be the types of its two sides.
#[derive(Clone, Copy)]
struct Buffers<'a>(&'a Conversion);

impl Buffers<'_> {
    #[inline(always)]
    fn map<A: Pod, B: Pod>(self, convert: impl Fn(A) -> B) {
        let (source, destination) = (self.0.source.cast::<A>(), self.0.destination.cast::<B>());
        for index in 0..self.0.count {
            // SAFETY: each buffer has `count` of its type.
            unsafe { destination.add(index).write_unaligned(convert(source.add(index).read_unaligned())) };
        }
    }

    #[inline(always)]
    fn map_runs<A: Pod, B: Pod>(self, convert: impl Fn(&[A; RUN], &mut [B; RUN])) {
        let (mut from, mut to) = ([A::zeroed(); RUN], [B::zeroed(); RUN]);
        for start in (0..self.0.count).step_by(RUN) {
            let run = RUN.min(self.0.count - start);
            // SAFETY: each buffer has `count` of its type, and each array at least `run`.
            unsafe {
                let (source, destination) = (self.0.source, self.0.destination);
                source.add(start * size_of::<A>()).copy_to(from.as_mut_ptr().cast(), run * size_of::<A>());
                convert(&from, &mut to);
                destination.add(start * size_of::<B>()).copy_from(to.as_ptr().cast(), run * size_of::<B>());
            }
        }
    }
}
