//! What the buffers hold. Elements are their bits, zero-extended.

use fastrand::Rng;
use oxccl_testkit::reference::{self, float_bits, mask};

use super::case::Case;

/// A block repeats after this many elements, so that the scalar reference has little to do. It is a
/// prime, and so divides no distance by which a piece is likely to be misplaced.
const PERIOD: usize = 509;

/// The floats that are reduced.
#[derive(Clone, Copy, Debug)]
pub enum Floats {
    /// Only a reduction in rank order gives the reference's bits.
    OrderSensitive,
    /// Every partial result is exact, so any order does.
    Exact,
}

pub struct Values<'a> {
    pub case: &'a Case,
    pub floats: Floats,
}

impl Values<'_> {
    /// The bytes that one rank sends to another.
    pub fn block(&self, from: usize, to: usize) -> Vec<u8> {
        self.repeat(&self.period(from, to), self.case.block(from, to))
    }

    /// The reduction of all ranks' blocks for `to`.
    pub fn reduction(&self, to: usize) -> Vec<u8> {
        self.repeat(&self.reduce(0..self.case.size, to), self.case.block(0, to))
    }

    /// A rank's scalar in a pre-multiplied sum.
    pub fn scale(&self, rank: usize) -> u64 {
        self.ordinary(&mut self.case.rng(("scale", rank)))
    }

    fn reduce(&self, ranks: impl Iterator<Item = usize>, to: usize) -> Vec<u64> {
        let (periods, scales): (Vec<_>, Vec<_>) =
            ranks.map(|from| (self.period(from, to), self.scale(from))).unzip();
        let mut column = Vec::new();
        let reduce = |index: usize| {
            column.clear();
            column.extend(periods.iter().map(|period| period[index]));
            reference::reduce(self.case.data_type, self.case.op, &column, &scales)
        };
        (0..periods[0].len()).map(reduce).collect()
    }

    fn period(&self, from: usize, to: usize) -> Vec<u64> {
        let mut rng = self.case.rng(("block", from, self.case.shape.deals().then_some(to)));
        (0..self.case.block(from, to).min(PERIOD)).map(|index| self.element(index, &mut rng)).collect()
    }

    fn repeat(&self, period: &[u64], count: usize) -> Vec<u8> {
        let width = self.case.data_type.size();
        let mut bytes = Vec::with_capacity(count * width);
        period.iter().for_each(|bits| bytes.extend_from_slice(&bits.to_le_bytes()[..width]));
        while bytes.len() < count * width {
            bytes.extend_from_within(..bytes.len().min(count * width - bytes.len()));
        }
        bytes
    }

    /// A position keeps to one kind of value on all ranks, or nearly every result would be NaN.
    fn element(&self, index: usize, rng: &mut Rng) -> u64 {
        let data_type = self.case.data_type;
        let any = rng.u64(..) & mask(data_type);
        let nan = || any | float_bits(data_type, f64::INFINITY) | 1;
        match (data_type.is_float(), self.case.shape.reduces(), self.floats, index % 8) {
            (true, false, _, 0 | 4) => nan(),
            (_, false, ..) | (false, .., 1..4) => any,
            (true, true, Floats::OrderSensitive, 1 | 2) => self.cancelling(rng),
            (true, true, Floats::OrderSensitive, 3) if rng.u8(..16) == 0 => nan(),
            (true, true, Floats::OrderSensitive, 3) => any,
            _ => self.ordinary(rng),
        }
    }

    /// Floats near one, and odd integers: their products last.
    fn ordinary(&self, rng: &mut Rng) -> u64 {
        let magnitude = match self.floats {
            _ if !self.case.data_type.is_float() => return rng.u64(..) & mask(self.case.data_type) | 1,
            Floats::OrderSensitive => 0.25 + 2.0 * rng.f64(),
            Floats::Exact => [0.5, 1.0, 2.0][rng.usize(..3)],
        };
        self.with_any_sign(magnitude, rng)
    }

    /// Large floats that cancel, and swallow the small ones between them even in an `f32` accumulator.
    fn cancelling(&self, rng: &mut Rng) -> u64 {
        self.with_any_sign(if rng.bool() { 32768.0 } else { rng.f64() / 256.0 }, rng)
    }

    fn with_any_sign(&self, magnitude: f64, rng: &mut Rng) -> u64 {
        float_bits(self.case.data_type, if rng.bool() { magnitude } else { -magnitude })
    }
}

#[cfg(test)]
mod tests {
    use oxccl::DataType;
    use oxccl::backend::ReduceOp;

    use super::*;
    use crate::conformance::case::{Shape, seeded};

    #[test]
    fn the_order_of_ranks_shows_only_where_it_should() {
        for &data_type in DataType::ALL.iter().filter(|data_type| data_type.is_float()) {
            let any =
                Case { data_type, count: PERIOD, ..Case::any(Shape::AllReduce, 3, &mut seeded("order")) };
            let order_shows = |op, floats| {
                let values = Values { case: &Case { op, ..any }, floats };
                values.reduce(0..3, 0) != values.reduce((0..3).rev(), 0)
            };
            // An `f32` holds any sum of a few of these exactly.
            let is_exact = data_type == DataType::F8E4M3;
            assert_eq!(order_shows(ReduceOp::Sum, Floats::OrderSensitive), !is_exact, "{data_type}");
            for &op in ReduceOp::ALL.iter().filter(|op| op.supports(data_type)) {
                assert!(!order_shows(op, Floats::Exact), "{data_type} {op}");
            }
        }
    }
}
