//! The layouts of hosts, the ops and the sizes that are worth checking across hosts.

use std::sync::Arc;

use fastrand::Rng;
use oxccl_backend::{Compression, DataType};

use super::case::{Case, Counts};
use super::catalogue::{Ranks, doublings};
use super::script::{Part, preview};
use crate::plan::{Composition, Hosts, Kind, Link, Plan, Topology};
use crate::{Op, Scalar};

/// Enough chunks for every workspace to be used again, and one a third time.
pub const LONG: usize = 2 * Link::SOCKETS.depth + 1;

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
fn ops() -> [(DataType, Op); 16] {
    use DataType::*;
    let scaled = |data_type| (data_type, Op::PreMulSum(Scalar { data_type, bits: 1, is_address: false }));
    [
        (F32, Op::Sum),
        (U8, Op::Xor),
        (F16, Op::Max),
        (Bf16, Op::Sum),
        (F16, Op::Product),
        (F8E4M3, Op::Sum),
        (F64, Op::Average),
        (Bf16, Op::Average),
        (I8, Op::Average),
        (U16, Op::Average),
        (I32, Op::Average),
        (U64, Op::Average),
        (I16, Op::WrappingAverage),
        scaled(F32),
        scaled(F16),
        scaled(I64),
    ]
}

impl Case {
    /// A plain case on ranks with these hosts.
    pub fn across(kind: Kind, labels: &[usize], slot: usize, reproducible: bool) -> Self {
        let hosts = Hosts::new(labels.iter().map(|&label| label as u128));
        let topology = Some(Arc::new(Topology::new(hosts, Link::SOCKETS, slot, reproducible)));
        Self { slot, topology, ..Self::plain(kind, labels.len(), 0) }
    }

    /// One that is long enough to be compressed, on a communicator that is set to.
    pub fn compressed(kind: Kind, labels: &[usize], slot: usize, compression: Compression) -> Self {
        let mut case = Self::across(kind, labels, slot, false);
        case.topology.as_mut().and_then(Arc::get_mut).expect("it has just been made").compression =
            compression;
        Self { counts: Counts::Equal(1 << 22), ..case }
    }

    /// The case with each op, or if it reduces nothing, with each size of element.
    pub fn with_each_op(&self) -> Vec<Self> {
        let mut ops = ops().to_vec();
        if !self.kind.reduces() {
            ops.sort_by_key(|(data_type, _)| data_type.size());
            ops.dedup_by_key(|(data_type, _)| data_type.size());
        }
        ops.into_iter().map(|(data_type, op)| Self { data_type, op, ..self.clone() }).collect()
    }

    /// The case with each composition that can do it.
    pub fn with_each_composition(&self) -> Vec<Self> {
        let topology = self.topology.as_deref().expect("the case has hosts");
        // A short call would not be compressed.
        let (case, mut all) = (
            if topology.compression == Compression::Off { self.with_count(1) } else { self.clone() },
            Vec::new(),
        );
        Composition::for_each(&Part::of(&case, 0).task, topology, self.forced, &mut |_, composition| {
            all.push(Self { composition: Some(composition), ..case.clone() })
        });
        all
    }

    /// A count for which the call has at least so many chunks.
    pub fn count_for(&self, chunks: usize) -> usize {
        let is_enough = |&count: &usize| matches!(preview(&self.with_count(count)), Plan::Composed(plan) if plan.chunks >= chunks);
        doublings(0).find(is_enough).unwrap_or(0)
    }

    /// With blocks of up to `count` elements, and the rest left to chance.
    pub fn shuffled(&self, count: usize, rng: &mut Rng) -> Self {
        let [in_place, in_window] = [(); 2].map(|()| Ranks::EACH[rng.usize(..3)]);
        Self { root: rng.usize(..self.size), ..self.clone() }.vary(
            count,
            rng.bool(),
            in_place,
            in_window,
            rng,
        )
    }

    /// Counts that take one short chunk, a few, and `chunks` or more.
    pub fn counts(&self, chunks: usize, rng: &mut Rng) -> [usize; 3] {
        let long = self.count_for(chunks);
        let below = |limit: usize, rng: &mut Rng| rng.usize(limit.div_ceil(2)..=limit);
        let middling = long >> rng.u32(..=long.max(1).ilog2());
        [rng.usize(1..=3 * self.size), below(middling, rng), long + rng.usize(..=long / 4)]
    }
}
