//! The inputs of a call, and the results that they must give, worked out without the library.

use oxccl::backend::ReduceOp;
use oxccl::half::{bf16, f16};
use oxccl::{Compression, DataType, F8E4M3, F8E5M2, Op, Scalar};

use super::collective::Content;

/// A block repeats after this many elements, so that filling and checking run at the speed of memory.
/// It is prime, so that data from the wrong chunk does not match.
pub const PERIOD: usize = 1021;

/// The most ranks that contribute to one element. With so few, float results are exact in any order, even in
/// `bf16`.
const MAX_TERMS: usize = 8;

/// The greatest magnitude of a float that is added.
const MAX_ADDEND: u64 = 16;

#[derive(Clone, Copy)]
pub struct Pattern {
    pub data_type: DataType,
    pub op: Option<ReduceOp>,
    pub ranks: usize,
    /// Differs between checks, so that data left from an earlier call does not match.
    pub seed: u64,
}

impl Pattern {
    /// The bytes that repeat through a block of `count` elements.
    pub fn tile(&self, content: Content, count: usize) -> Vec<u8> {
        let element = |index| match (content, self.data_type.is_float()) {
            (Content::Input { rank, block }, _) if self.op.is_none() => self.random(rank, block, index),
            (Content::Input { rank, block }, true) => self.float_bits(self.float(rank, block, index)),
            (Content::Input { rank, block }, false) => self.integer(rank, block, index) as u64,
            (Content::Reduced { block }, true) => self.float_bits(self.reduce_floats(block, index)),
            (Content::Reduced { block }, false) => self.reduce_integers(block, index) as u64,
        };
        let bytes = |bits: u64| bits.to_le_bytes().into_iter().take(self.data_type.size());
        (0..count.min(PERIOD)).map(element).flat_map(bytes).collect()
    }

    /// The op that `rank` calls with.
    pub fn op(&self, rank: usize) -> Op {
        match self.op.unwrap_or(ReduceOp::Sum) {
            ReduceOp::Sum => Op::Sum,
            ReduceOp::Product => Op::Product,
            ReduceOp::Min => Op::Min,
            ReduceOp::Max => Op::Max,
            ReduceOp::Average => Op::Average,
            ReduceOp::WrappingAverage => Op::WrappingAverage,
            ReduceOp::And => Op::And,
            ReduceOp::Or => Op::Or,
            ReduceOp::Xor => Op::Xor,
            ReduceOp::PreMulSum => {
                let scale = self.scale(rank);
                let bits =
                    if self.data_type.is_float() { self.float_bits(scale.into()) } else { scale.into() };
                let scalar = Scalar::from_bytes(self.data_type, &bits.to_le_bytes());
                Op::PreMulSum(scalar.expect("no type has over 8 bytes"))
            }
            other => unreachable!("{other} cannot be chosen"),
        }
    }

    /// Whether an element that is not the one `wanted` is within the bound that the manual gives for `compression`.
    pub fn is_close(&self, compression: Compression, got: &[u8], wanted: &[u8]) -> bool {
        let terms = match self.op {
            _ if !compression.shortens(self.data_type) => return false,
            // These sums fit its digits.
            Some(ReduceOp::Sum | ReduceOp::PreMulSum) if compression == Compression::Bf16 => return false,
            Some(ReduceOp::Sum | ReduceOp::PreMulSum) => {
                (0..self.ranks).map(|rank| f32::from(self.scale(rank))).sum()
            }
            Some(ReduceOp::Average) => 1.0,
            _ => return false,
        };
        let value = |bytes: &[u8]| match (self.data_type, bytes) {
            (DataType::F16, &[low, high]) => f16::from_le_bytes([low, high]).to_f32(),
            (_, &[low, high]) => bf16::from_le_bytes([low, high]).to_f32(),
            _ => f32::from_le_bytes(bytes.try_into().expect("it is an f32")),
        };
        let roundings = if self.data_type.size() == 2 { 3.0 / 256.0 } else { 0.0 };
        (value(got) - value(wanted)).abs() <= terms * MAX_ADDEND as f32 * (1.0 / 125.0 + roundings)
    }

    fn scale(&self, rank: usize) -> u8 {
        if self.op == Some(ReduceOp::PreMulSum) && rank.is_multiple_of(2) { 2 } else { 1 }
    }

    fn random(&self, rank: usize, block: usize, index: usize) -> u64 {
        [rank, block, index].into_iter().fold(self.seed, |state, word| {
            let product = (state.rotate_left(29) ^ !(word as u64)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            product ^ (product >> 32)
        })
    }

    /// Whether `rank` contributes to this element. With many ranks, all but a few give the op's identity, or
    /// rounding would hide errors.
    fn contributes(&self, rank: usize, index: usize) -> bool {
        (rank + index).is_multiple_of(self.ranks.div_ceil(MAX_TERMS))
    }

    fn float(&self, rank: usize, block: usize, index: usize) -> f64 {
        let largest: u64 = match (self.op, self.contributes(rank, index)) {
            (Some(ReduceOp::Min | ReduceOp::Max), _) => 256,
            (Some(ReduceOp::Product), true) => 2,
            (Some(ReduceOp::Product), false) => return 1.0,
            (_, true) => MAX_ADDEND,
            (_, false) => return 0.0,
        };
        // Every 8-bit float has the integers up to 8.
        let largest = if self.data_type.size() == 1 { largest.min(8) } else { largest };
        let random = self.random(rank, block, index);
        ((random % largest + 1) as f64).copysign(random as i64 as f64)
    }

    fn reduce_floats(&self, block: usize, index: usize) -> f64 {
        let terms = (0..self.ranks).map(|rank| self.float(rank, block, index) * f64::from(self.scale(rank)));
        match self.op {
            Some(ReduceOp::Product) => terms.product(),
            Some(ReduceOp::Min) => terms.fold(f64::MAX, f64::min),
            Some(ReduceOp::Max) => terms.fold(f64::MIN, f64::max),
            Some(ReduceOp::Average) => terms.sum::<f64>() / self.ranks as f64,
            _ => terms.sum(),
        }
    }

    fn float_bits(&self, value: f64) -> u64 {
        match self.data_type {
            DataType::F8E4M3 => F8E4M3::from_f32(value as f32).to_bits().into(),
            DataType::F8E5M2 => F8E5M2::from_f32(value as f32).to_bits().into(),
            DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
            DataType::F32 => (value as f32).to_bits().into(),
            _ => value.to_bits(),
        }
    }

    fn integer(&self, rank: usize, block: usize, index: usize) -> i128 {
        self.integer_of(match (self.op, self.contributes(rank, index)) {
            (Some(ReduceOp::And), false) => u64::MAX,
            (Some(ReduceOp::Or), false) => 0,
            // Even factors would soon wrap a product to zero.
            (Some(ReduceOp::Product), _) => self.random(rank, block, index) | 1,
            _ => self.random(rank, block, index),
        })
    }

    /// The element that has the low bits of `bits`.
    fn integer_of(&self, bits: u64) -> i128 {
        use DataType::{I8, I16, I32, I64};
        let spare = 64 - 8 * self.data_type.size();
        match self.data_type {
            I8 | I16 | I32 | I64 => ((bits << spare) as i64 >> spare).into(),
            _ => (bits << spare >> spare).into(),
        }
    }

    fn reduce_integers(&self, block: usize, index: usize) -> i128 {
        let terms =
            (0..self.ranks).map(|rank| self.integer(rank, block, index) * i128::from(self.scale(rank)));
        match self.op {
            Some(ReduceOp::Product) => terms.fold(1, i128::wrapping_mul),
            Some(ReduceOp::Min) => terms.fold(i128::MAX, i128::min),
            Some(ReduceOp::Max) => terms.fold(i128::MIN, i128::max),
            Some(ReduceOp::Average) => terms.sum::<i128>() / self.ranks as i128,
            Some(ReduceOp::WrappingAverage) => {
                self.integer_of(terms.sum::<i128>() as u64) / self.ranks as i128
            }
            Some(ReduceOp::And) => terms.fold(-1, |all, term| all & term),
            Some(ReduceOp::Or) => terms.fold(0, |all, term| all | term),
            Some(ReduceOp::Xor) => terms.fold(0, |all, term| all ^ term),
            _ => terms.sum(),
        }
    }
}
