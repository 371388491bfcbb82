//! What each rank gives and must get, worked out from the documentation of [`Operation`] alone.

use oxccl::backend::ReduceOp;
use oxccl::{Op, Operation, Scalar};

use super::case::{Case, Shape};
use super::values::{Floats, Values};

/// A stream of calls that must keep their order. Calls of different streams need not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stream {
    Collectives,
    To(usize),
    From(usize),
}

/// One rank's call in a case.
pub struct Role<'a> {
    pub case: &'a Case,
    pub rank: usize,
    pub stream: Stream,
    values: Values<'a>,
    /// Of the blocks of an input that has one for each rank, or else empty.
    sent_counts: Vec<usize>,
    /// Likewise for the output.
    received_counts: Vec<usize>,
}

impl<'a> Role<'a> {
    /// One call for a collective. A transfer has none, one or, from a rank to itself, two.
    pub fn all(case: &'a Case, rank: usize, floats: Floats) -> Vec<Self> {
        let streams = match case.shape {
            Shape::Transfer => [
                case.sends(rank).then_some(Stream::To(case.receiver)),
                case.receives(rank).then_some(Stream::From(case.root)),
            ],
            _ => [Some(Stream::Collectives), None],
        };
        let peers = |is_spread| 0..if is_spread { case.size } else { 0 };
        let role = |stream| Self {
            case,
            rank,
            stream,
            values: Values { case, floats },
            sent_counts: peers(case.shape.deals() && case.sends(rank))
                .map(|to| case.block(rank, to))
                .collect(),
            received_counts: peers(case.shape.collects() && case.receives(rank))
                .map(|from| case.block(from, rank))
                .collect(),
        };
        streams.into_iter().flatten().map(role).collect()
    }

    pub fn operation(&self) -> Operation<'_> {
        let (op, root) = (self.op(), self.case.root);
        let (sent, received) = (&self.sent_counts[..], &self.received_counts[..]);
        match self.case.shape {
            Shape::AllReduce => Operation::AllReduce { op },
            Shape::Reduce => Operation::Reduce { op, root },
            Shape::ReduceScatter => Operation::ReduceScatter { op },
            Shape::ReduceScatterV => Operation::ReduceScatterV { op, counts: sent },
            Shape::AllGather => Operation::AllGather,
            Shape::AllGatherV => Operation::AllGatherV { counts: received },
            Shape::Broadcast => Operation::Broadcast { root },
            Shape::Gather => Operation::Gather { root },
            Shape::GatherV => Operation::GatherV { root, counts: received },
            Shape::Scatter => Operation::Scatter { root },
            Shape::ScatterV => Operation::ScatterV { root, counts: sent },
            Shape::AllToAll => Operation::AllToAll,
            Shape::AllToAllV => Operation::AllToAllV { send_counts: sent, recv_counts: received },
            Shape::Barrier => Operation::Barrier,
            Shape::Transfer if self.stream == Stream::From(root) => Operation::Recv { from: root },
            Shape::Transfer => Operation::Send { to: self.case.receiver },
        }
    }

    /// The elements in this rank's own block.
    pub fn count(&self) -> usize {
        self.case.block(self.rank, self.rank)
    }

    /// `None` if this rank has no use for one.
    pub fn input(&self) -> Option<Vec<u8>> {
        if !self.case.sends(self.rank) || matches!(self.stream, Stream::From(_)) {
            return None;
        }
        let blocks = if self.case.shape.deals() { self.case.size } else { 1 };
        Some((0..blocks).map(|to| self.values.block(self.rank, to)).collect::<Vec<_>>().concat())
    }

    /// What the output must hold afterwards, or `None` if this rank has no use for one.
    pub fn output(&self) -> Option<Vec<u8>> {
        let Self { case, rank, values, .. } = self;
        let declines = case.shape == Shape::Broadcast && *rank == case.root && case.rng("decline").bool();
        if !case.receives(*rank) || matches!(self.stream, Stream::To(_)) || declines {
            return None;
        }
        let senders = (0..case.size).filter(|&from| case.sends(from));
        Some(match case.shape.reduces() {
            true => values.reduction(*rank),
            false => senders.map(|from| values.block(from, *rank)).collect::<Vec<_>>().concat(),
        })
    }

    /// In place: the bytes of the one buffer before the input, and before the output.
    pub fn offsets(&self) -> (usize, usize) {
        let before_own =
            |counts: &[usize]| counts.iter().take(self.rank).sum::<usize>() * self.case.data_type.size();
        match self.case.shape {
            Shape::AllToAll | Shape::AllToAllV => (0, 0),
            _ => (before_own(&self.received_counts), before_own(&self.sent_counts)),
        }
    }

    fn op(&self) -> Op {
        let scale = self.values.scale(self.rank).to_le_bytes();
        match self.case.op {
            ReduceOp::Sum => Op::Sum,
            ReduceOp::Product => Op::Product,
            ReduceOp::Min => Op::Min,
            ReduceOp::Max => Op::Max,
            ReduceOp::Average => Op::Average,
            ReduceOp::WrappingAverage => Op::WrappingAverage,
            ReduceOp::PreMulSum => Op::PreMulSum(Scalar::from_bytes(self.case.data_type, &scale).unwrap()),
            ReduceOp::And => Op::And,
            ReduceOp::Or => Op::Or,
            ReduceOp::Xor => Op::Xor,
            other => panic!("the model has no {other}"),
        }
    }
}
