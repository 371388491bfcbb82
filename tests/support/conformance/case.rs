//! One call, as all ranks together see it.

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use oxccl::DataType;
use oxccl::backend::ReduceOp;

/// Who sends what to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    AllReduce,
    Reduce,
    ReduceScatter,
    ReduceScatterV,
    AllGather,
    AllGatherV,
    Broadcast,
    Gather,
    GatherV,
    Scatter,
    ScatterV,
    AllToAll,
    AllToAllV,
    Barrier,
    /// A send from the root, and its receive.
    Transfer,
}

use Shape::*;

impl Shape {
    pub const ALL: [Self; 15] = [
        AllReduce,
        Reduce,
        ReduceScatter,
        ReduceScatterV,
        AllGather,
        AllGatherV,
        Broadcast,
        Gather,
        GatherV,
        Scatter,
        ScatterV,
        AllToAll,
        AllToAllV,
        Barrier,
        Transfer,
    ];

    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter | ReduceScatterV)
    }

    /// An input has a block for each rank.
    pub fn deals(self) -> bool {
        matches!(self, ReduceScatter | ReduceScatterV | Scatter | ScatterV | AllToAll | AllToAllV)
    }

    /// An output has a block from each rank.
    pub fn collects(self) -> bool {
        matches!(self, AllGather | AllGatherV | Gather | GatherV | AllToAll | AllToAllV)
    }

    pub fn only_root_sends(self) -> bool {
        matches!(self, Broadcast | Scatter | ScatterV | Transfer)
    }

    pub fn only_root_receives(self) -> bool {
        matches!(self, Reduce | Gather | GatherV)
    }

    pub fn has_root(self) -> bool {
        self.only_root_sends() || self.only_root_receives()
    }
}

/// Which ranks use one buffer as both input and output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InPlace {
    Nowhere,
    Everywhere,
    OnSomeRanks,
}

impl InPlace {
    pub const ALL: [Self; 3] = [Self::Nowhere, Self::Everywhere, Self::OnSomeRanks];
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub shape: Shape,
    pub size: usize,
    pub data_type: DataType,
    pub op: ReduceOp,
    /// The elements in the longest block.
    pub count: usize,
    pub root: usize,
    /// Of a transfer.
    pub receiver: usize,
    pub in_place: InPlace,
    /// Every buffer starts on a page. Otherwise any may be anywhere.
    pub is_aligned: bool,
    /// Decides everything else: values, uneven counts and alignments.
    pub seed: u64,
}

impl Case {
    /// A scenario sets the fields that it covers in full, and leaves the others to chance.
    pub fn any(shape: Shape, size: usize, rng: &mut Rng) -> Self {
        // Aligned sums of these types are what models use, and have loops of their own.
        let (is_aligned, usual) =
            (rng.u8(..4) == 0, [DataType::F32, DataType::Bf16].map(|it| (it, ReduceOp::Sum)));
        let (data_type, op) =
            rng.choice(if is_aligned { usual.into() } else { types_and_reductions() }).unwrap();
        Self {
            shape,
            size,
            data_type,
            op,
            count: rng.usize(1..100),
            root: rng.usize(..size),
            receiver: rng.usize(..size),
            in_place: rng.choice(InPlace::ALL).unwrap(),
            is_aligned,
            seed: rng.u64(..),
        }
    }

    /// With as many elements as fit in `bytes`.
    pub fn of_bytes(self, bytes: usize) -> Self {
        Self { count: bytes / self.data_type.size(), ..self }
    }

    /// Random numbers that any rank can repeat.
    pub fn rng(&self, purpose: impl Hash) -> Rng {
        seeded((self.seed, purpose))
    }

    pub fn sends(&self, rank: usize) -> bool {
        self.shape != Barrier && (!self.shape.only_root_sends() || rank == self.root)
    }

    pub fn receives(&self, rank: usize) -> bool {
        match self.shape {
            Barrier => false,
            Transfer => rank == self.receiver,
            shape => !shape.only_root_receives() || rank == self.root,
        }
    }

    pub fn is_in_place(&self, rank: usize) -> bool {
        self.shape != Transfer
            && match self.in_place {
                InPlace::Nowhere => false,
                InPlace::Everywhere => true,
                InPlace::OnSomeRanks => (rank as u64 ^ self.seed).is_multiple_of(2),
            }
    }

    /// The elements that go from one rank to another.
    pub fn block(&self, from: usize, to: usize) -> usize {
        let (a, b) = match self.shape {
            ReduceScatterV | ScatterV => (to, to),
            AllGatherV | GatherV => (from, from),
            AllToAllV if self.in_place == InPlace::Nowhere => (from, to),
            // In place, each pair must swap equal counts.
            AllToAllV => (from.min(to), from.max(to)),
            _ => return self.count,
        };
        let mut rng = self.rng(("count", a, b));
        match rng.u8(..4) {
            _ if (a, b) == (self.receiver, self.receiver) => self.count,
            0 => 0,
            1 => self.count,
            _ => rng.usize(..=self.count),
        }
    }

    /// The most bytes in any buffer.
    pub fn room(&self) -> usize {
        let blocks = if self.shape.deals() || self.shape.collects() { self.size } else { 1 };
        blocks * self.count * self.data_type.size()
    }
}

/// Every type, with every reduction that it supports.
pub fn types_and_reductions() -> Vec<(DataType, ReduceOp)> {
    let ops_of = |&data_type| {
        ReduceOp::ALL.iter().filter(move |op| op.supports(data_type)).map(move |&op| (data_type, op))
    };
    DataType::ALL.iter().flat_map(ops_of).collect()
}

/// The same numbers in every process that gives the same `key`.
pub fn seeded(key: impl Hash) -> Rng {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    Rng::with_seed(hasher.finish())
}
