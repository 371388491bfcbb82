//! What the benchmark knows of each collective.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    Gather,
    Scatter,
    AllToAll,
    /// Each rank sends to the next, and receives from the one before.
    SendRecv,
    Barrier,
}

use Collective::*;

/// What a block of a buffer holds.
#[derive(Clone, Copy, Debug)]
pub enum Content {
    /// Block `block` of the input of `rank`.
    Input { rank: usize, block: usize },
    /// The reduction of that block of every rank's input.
    Reduced { block: usize },
}

impl Collective {
    pub const ALL: &[Self] = &[
        AllReduce,
        Reduce,
        ReduceScatter,
        AllGather,
        Broadcast,
        Gather,
        Scatter,
        AllToAll,
        SendRecv,
        Barrier,
    ];

    pub fn name(self) -> &'static str {
        match self {
            AllReduce => "all-reduce",
            Reduce => "reduce",
            ReduceScatter => "reduce-scatter",
            AllGather => "all-gather",
            Broadcast => "broadcast",
            Gather => "gather",
            Scatter => "scatter",
            AllToAll => "all-to-all",
            SendRecv => "send-recv",
            Barrier => "barrier",
        }
    }

    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Reduce | Broadcast | Gather | Scatter)
    }

    pub fn works_in_place(self) -> bool {
        !matches!(self, SendRecv | Barrier)
    }

    /// The blocks in the largest buffer of any rank, whose bytes are the size of the call.
    pub fn blocks(self, ranks: usize) -> usize {
        match self {
            AllReduce | Reduce | Broadcast | SendRecv => 1,
            ReduceScatter | AllGather | Gather | Scatter | AllToAll => ranks,
            Barrier => 0,
        }
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * others,
            ReduceScatter | AllGather | Gather | Scatter | AllToAll => others,
            Reduce | Broadcast | SendRecv | Barrier => 1.0,
        }
    }

    pub fn input(self, rank: usize, root: usize, ranks: usize) -> Vec<Content> {
        let blocks = match self {
            Broadcast | Scatter if rank != root => 0,
            AllGather | Gather => 1,
            _ => self.blocks(ranks),
        };
        (0..blocks).map(|block| Content::Input { rank, block }).collect()
    }

    pub fn output(self, rank: usize, root: usize, ranks: usize) -> Vec<Content> {
        let from_all = |block| (0..ranks).map(|rank| Content::Input { rank, block }).collect();
        match self {
            Reduce | Gather if rank != root => vec![],
            AllReduce | Reduce => vec![Content::Reduced { block: 0 }],
            ReduceScatter => vec![Content::Reduced { block: rank }],
            AllGather | Gather => from_all(0),
            AllToAll => from_all(rank),
            Broadcast => vec![Content::Input { rank: root, block: 0 }],
            Scatter => vec![Content::Input { rank: root, block: rank }],
            SendRecv => vec![Content::Input { rank: (rank + ranks - 1) % ranks, block: 0 }],
            Barrier => vec![],
        }
    }
}
