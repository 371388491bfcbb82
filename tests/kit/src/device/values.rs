//! Elements on which a GPU is likely to differ from the CPU.

use fastrand::Rng;
use oxccl_backend::DataType;

/// Makes buffers in which each position keeps to one kind of value, or nearly every result would be NaN.
pub struct Values {
    data_type: DataType,
    kinds: Vec<u8>,
    rng: Rng,
}

impl Values {
    pub fn new(data_type: DataType, count: usize, mut rng: Rng) -> Self {
        Self { data_type, kinds: (0..count).map(|_| rng.u8(..8)).collect(), rng }
    }

    pub fn buffer(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for index in 0..self.kinds.len() {
            let bits = self.of_kind(self.kinds[index]);
            bytes.extend_from_slice(&bits.to_le_bytes()[..self.data_type.size()]);
        }
        bytes
    }

    /// Near one, so that a fused multiply-add would show.
    pub fn scale(&mut self) -> u64 {
        self.of_kind(u8::MAX)
    }

    fn of_kind(&mut self, kind: u8) -> u64 {
        let rng = &mut self.rng;
        let max = u64::MAX >> (65 - 8 * self.data_type.size());
        let fraction_bits = match self.data_type {
            DataType::F8E4M3 => 3,
            DataType::F8E5M2 => 2,
            DataType::F16 => 10,
            DataType::Bf16 => 7,
            DataType::F32 => 23,
            DataType::F64 => 52,
            _ => 0,
        };
        let unit = 1 << fraction_bits;
        let (infinity, one) = (max - (unit - 1), (max >> 1) - (unit - 1));
        let edges = [0, 1, unit - 1, unit, one, infinity - 1, infinity, max.min(infinity + 1), max];
        let magnitude = match kind {
            0 => rng.u64(..=max),
            1 => *rng.choice(&edges).unwrap(),
            // Subnormals, with ties for a division.
            2 => rng.u64(..8),
            3 => rng.u64(..2 * unit),
            4 => infinity - rng.u64(1..=unit),
            // Odd integers, whose products last.
            _ if fraction_bits == 0 => rng.u64(..=max) | 1,
            _ => rng.u64(one - 2 * unit..one + 2 * unit),
        };
        magnitude | if rng.bool() { max + 1 } else { 0 }
    }
}
