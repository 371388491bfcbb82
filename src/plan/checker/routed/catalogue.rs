//! The layouts, folds and sizes worth checking.

use std::sync::Arc;

use fastrand::Rng;
use oxccl_backend::DataType;

use crate::plan::checker::case::Case;
use crate::plan::checker::catalogue::{Ranks, doublings};
use crate::plan::checker::script::preview;
use crate::plan::{Hosts, Kind, Topology, network};
use crate::{Op, Scalar};

/// Enough chunks for every workspace to be used again, and one a third time.
pub const LONG: usize = 2 * Topology::DEPTH + 1;

/// How ranks lie on hosts.
#[derive(Clone, Copy, Debug)]
pub enum Spread {
    /// One on each.
    Flat,
    /// The same number on each, in blocks.
    Even,
    /// Dealt round the hosts.
    Interleaved,
    /// Any numbers, in any order.
    Uneven,
    /// One big host, and the rest alone.
    Lopsided,
}

impl Spread {
    pub const EACH: [Self; 5] = [Self::Flat, Self::Even, Self::Interleaved, Self::Uneven, Self::Lopsided];

    /// The host of each of `size` ranks. There are at least two hosts.
    pub fn labels(self, size: usize, rng: &mut Rng) -> Vec<usize> {
        let divisors: Vec<_> = (1..size).filter(|&ranks| size.is_multiple_of(ranks)).collect();
        let block = rng.choice(&divisors[1..]).map_or(1, |&ranks| ranks);
        let hosts = rng.usize(2..=(size / 2).max(2));
        let mut labels: Vec<_> = (0..size)
            .map(|rank| match self {
                Self::Flat => rank,
                Self::Even => rank / block,
                Self::Interleaved => rank % hosts,
                Self::Uneven | Self::Lopsided if rank < hosts => rank,
                Self::Uneven => rng.usize(..hosts),
                Self::Lopsided => 0,
            })
            .collect();
        if matches!(self, Self::Uneven | Self::Lopsided) {
            rng.shuffle(&mut labels);
        }
        labels
    }
}

/// One of each way that a type and an op make partials, round or depend on order.
fn reduces() -> [(DataType, Op); 14] {
    use DataType::*;
    let scaled = |data_type| (data_type, Op::PreMulSum(Scalar { data_type, bits: 1, is_address: false }));
    [
        (F32, Op::Sum),
        (U8, Op::Xor),
        (F16, Op::Max),
        (Bf16, Op::Sum),
        (F16, Op::Product),
        (F64, Op::Average),
        (Bf16, Op::Average),
        (I8, Op::Average),
        (U16, Op::Average),
        (I32, Op::Average),
        (U64, Op::Average),
        scaled(F32),
        scaled(F16),
        scaled(I64),
    ]
}

impl Case {
    /// A plain case on ranks with these hosts.
    pub fn across(kind: Kind, labels: &[usize], slot: usize, reproducible: bool) -> Self {
        let hosts = Hosts::new(labels.iter().map(|&label| label as u128));
        let topology = Some(Arc::new(Topology::new(hosts, slot, reproducible)));
        Self { slot, topology, ..Self::plain(kind, labels.len(), 0) }
    }

    /// The case with each fold, or if it folds nothing, with each size of element.
    pub fn with_each_fold(&self) -> Vec<Self> {
        let mut reduces = reduces().to_vec();
        if !self.kind.reduces() {
            reduces.sort_by_key(|(data_type, _)| data_type.size());
            reduces.dedup_by_key(|(data_type, _)| data_type.size());
        }
        reduces.into_iter().map(|(data_type, op)| Self { data_type, op, ..self.clone() }).collect()
    }

    /// The case with each algorithm that can do it, forced.
    pub fn with_each_algorithm(&self) -> Vec<Self> {
        let forced =
            network::ALGORITHMS.iter().map(|&forced| Self { forced: Some(forced), ..self.with_count(1) });
        forced.filter(|case| case.forced.is_some_and(|forced| forced.name() == preview(case).0)).collect()
    }

    /// A count for which the call has at least so many chunks, or its stream so many pieces.
    pub fn count_for(&self, chunks: usize) -> usize {
        let least = preview(&self.with_count(1)).1.shape.chunks;
        let is_enough = |&count: &usize| {
            let (_, plan) = preview(&self.with_count(count));
            if self.kind.is_collective() {
                plan.shape.chunks >= chunks + least - 1
            } else {
                plan.rounds > chunks
            }
        };
        doublings(0).find(is_enough).unwrap_or(0)
    }

    /// With blocks of up to `count` elements, and the rest left to chance.
    pub fn shuffled(&self, count: usize, rng: &mut Rng) -> Self {
        let (root, receiver) = (rng.usize(..self.size), rng.usize(..self.size));
        let in_place = Ranks::EACH[rng.usize(..if self.kind.is_collective() { 3 } else { 1 })];
        Self { root, receiver, ..self.clone() }.vary(count, rng.bool(), in_place, Ranks::None, rng)
    }

    /// Counts that take one short chunk, a few, and `chunks` or more.
    pub fn counts(&self, chunks: usize, rng: &mut Rng) -> [usize; 3] {
        let long = self.count_for(chunks);
        let below = |limit: usize, rng: &mut Rng| rng.usize(limit.div_ceil(2)..=limit);
        let middling = long >> rng.u32(..=long.max(1).ilog2());
        [rng.usize(1..=3 * self.size), below(middling, rng), long + rng.usize(..=long / 4)]
    }
}
