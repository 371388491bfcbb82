//! Random elements that are likely to find a mistake.

use oxccl_backend::{DataType, ReduceOp};
use oxccl_testkit::reference::{float_bits, mask};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::case::Case;

pub struct Values {
    data_type: DataType,
    rng: TestRng,
}

impl Values {
    pub fn new(data_type: DataType, seed: u64) -> Self {
        Self { data_type, rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)) }
    }

    /// A reduction of `sources` with `count` elements each.
    pub fn case(&mut self, op: ReduceOp, sources: usize, count: usize) -> Case {
        // A position keeps to one kind of value, or with many sources nearly every result would be NaN.
        let kinds: Vec<_> = (0..count).map(|_| self.rng.next_u32()).collect();
        let elements = (0..sources).map(|_| kinds.iter().map(|&kind| self.of_kind(kind)).collect()).collect();
        let scale_kind = self.rng.next_u32();
        let scales = (0..sources).map(|_| self.of_kind(scale_kind)).collect();
        Case { scales, ..Case::new(self.data_type, op, elements) }
    }

    fn of_kind(&mut self, kind: u32) -> u64 {
        let bits = match kind % 8 {
            0 => self.rng.next_u64(),
            1 => self.special(),
            2 => self.tiny(),
            3 => {
                let kind = self.rng.next_u32();
                self.of_kind(kind)
            }
            _ => self.ordinary(),
        };
        bits & mask(self.data_type)
    }

    /// Floats near one, whose sums and products depend on the order. Odd integers, whose products last.
    fn ordinary(&mut self) -> u64 {
        if !self.data_type.is_float() {
            return self.rng.next_u64() | 1;
        }
        let exponent = self.rng.next_u64() as f64 / u64::MAX as f64 * 6.0 - 3.0;
        float_bits(self.data_type, exponent.exp2()) | self.sign()
    }

    /// Subnormals and zeros, or integers around zero.
    fn tiny(&mut self) -> u64 {
        let magnitude = self.rng.next_u64() % 4;
        if self.data_type.is_float() { magnitude | self.sign() } else { magnitude.wrapping_sub(2) }
    }

    /// The extremes of integers, and the edges of each class of float.
    fn special(&mut self) -> u64 {
        let max = mask(self.data_type) >> 1;
        let mut edges = vec![0, 1, max - 1, max];
        if self.data_type.is_float() {
            let infinity = float_bits(self.data_type, f64::INFINITY);
            let fraction = max ^ infinity;
            edges.extend([fraction, fraction + 1, infinity - 1, infinity, infinity + 1]);
        }
        edges[self.rng.next_u32() as usize % edges.len()] | self.sign()
    }

    fn sign(&mut self) -> u64 {
        (self.rng.next_u64() & 1) << (8 * self.data_type.size() - 1)
    }
}
