//! One call as all its ranks make it.

use std::ptr;
use std::sync::Arc;

use oxccl_backend::DataType;
use oxccl_backend::ring::Capacity;

use crate::api::buffer::{Description, Extent};
use crate::plan::call::{Call, Span};
use crate::plan::{Composition, Kind, Machine, Plan, Route, Task, Topology};
use crate::{Op, Operation};

/// The elements that each rank sends to each.
#[derive(Clone, Debug)]
pub enum Counts {
    Equal(usize),
    /// By sender, then by receiver.
    Uneven(Vec<Vec<usize>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Apart,
    InPlace,
    /// The root of a broadcast need not have one.
    NoOutput,
}

/// A collective, or with [`Kind::Send`] a GPU's send from `root` and its receive at `receiver`.
#[derive(Clone)]
pub struct Case {
    pub kind: Kind,
    pub size: usize,
    pub root: usize,
    pub receiver: usize,
    pub data_type: DataType,
    pub op: Op,
    pub counts: Counts,
    /// By rank.
    pub placements: Vec<Placement>,
    /// By rank: whether its buffers are in a window.
    pub in_window: Vec<bool>,
    /// By rank: whether its buffers are a device's, whose queue does the host's steps.
    pub on_device: Vec<bool>,
    /// What a negotiation would find, if the call can take it.
    pub route: Route,
    pub slot: usize,
    pub machine: Machine,
    pub has_windows: bool,
    /// If the ranks are on several hosts.
    pub topology: Option<Arc<Topology>>,
    pub forced: Option<&'static str>,
    /// Across hosts: the composition to take if it can do the call, whatever it costs.
    pub composition: Option<Composition>,
}

/// Buffers have addresses, so that the real validation sees how they overlap, but no memory.
const FIRST_BUFFER: usize = 1 << 12;
const SECOND_BUFFER: usize = 1 << 56;

impl Case {
    /// Equal blocks, out of place, with no windows.
    pub fn plain(kind: Kind, size: usize, count: usize) -> Self {
        Self {
            kind,
            size,
            root: 0,
            receiver: size - 1,
            data_type: DataType::F32,
            op: Op::Sum,
            counts: Counts::Equal(count),
            placements: vec![Placement::Apart; size],
            in_window: vec![false; size],
            on_device: vec![false; size],
            route: Route::Staged,
            slot: Capacity::MIN_SLOT,
            machine: Machine::default(),
            has_windows: false,
            topology: None,
            forced: None,
            composition: None,
        }
    }

    /// The rank and the kind of call of each actor.
    pub fn actors(&self) -> Vec<(usize, Kind)> {
        match self.kind {
            Kind::Send => vec![(self.root, Kind::Send), (self.receiver, Kind::Recv)],
            kind => (0..self.size).map(|rank| (rank, kind)).collect(),
        }
    }

    pub fn count(&self, sender: usize, receiver: usize) -> usize {
        match &self.counts {
            Counts::Equal(count) => *count,
            Counts::Uneven(counts) => counts[sender][receiver],
        }
    }

    pub fn plan(&self, task: &Task) -> Plan {
        let chosen = self
            .composition
            .zip(self.topology.as_deref())
            .and_then(|(draft, topology)| draft.cut(task, topology));
        chosen.map_or_else(|| Plan::new(task, self.forced), |(_, composition)| Plan::Composed(composition))
    }

    /// Hands `visit` the checked call of one actor.
    pub fn with_call<T>(&self, (rank, kind): (usize, Kind), visit: impl FnOnce(&Call) -> T) -> T {
        let sent: Vec<_> = (0..self.size).map(|receiver| self.count(rank, receiver)).collect();
        let received: Vec<_> = (0..self.size).map(|sender| self.count(sender, rank)).collect();
        let own_block_at = |counts: &[usize], is_spread: bool| {
            let before = if is_spread { counts[..rank].iter().sum() } else { 0 };
            FIRST_BUFFER + before * self.data_type.size()
        };
        let (input, output) = match self.placements[rank] {
            Placement::Apart => (FIRST_BUFFER, SECOND_BUFFER),
            Placement::InPlace => {
                (own_block_at(&received, kind.collects()), own_block_at(&sent, kind.deals()))
            }
            Placement::NoOutput => (FIRST_BUFFER, 0),
        };
        let span = |address| Span { address: ptr::without_provenance_mut(address), bytes: 0 };
        let buffers = Description {
            input: span(input),
            output: span(output),
            input_type: self.data_type,
            output_type: self.data_type,
            extent: Extent::Counted(self.count(rank, rank)),
            devices: [None; 2],
        };
        let call = Call::new(self.operation(kind, &sent, &received), buffers, rank, self.size);
        visit(&call.expect("a case has valid arguments"))
    }

    fn operation<'a>(&self, kind: Kind, sent: &'a [usize], received: &'a [usize]) -> Operation<'a> {
        let (op, root) = (self.op, self.root);
        match (kind, matches!(self.counts, Counts::Uneven(_))) {
            (Kind::Barrier, _) => Operation::Barrier,
            (Kind::AllReduce, _) => Operation::AllReduce { op },
            (Kind::Reduce, _) => Operation::Reduce { op, root },
            (Kind::ReduceScatter, false) => Operation::ReduceScatter { op },
            (Kind::ReduceScatter, true) => Operation::ReduceScatterV { op, counts: sent },
            (Kind::AllGather, false) => Operation::AllGather,
            (Kind::AllGather, true) => Operation::AllGatherV { counts: received },
            (Kind::Broadcast, _) => Operation::Broadcast { root },
            (Kind::Gather, false) => Operation::Gather { root },
            (Kind::Gather, true) => Operation::GatherV { root, counts: received },
            (Kind::Scatter, false) => Operation::Scatter { root },
            (Kind::Scatter, true) => Operation::ScatterV { root, counts: sent },
            (Kind::AllToAll, false) => Operation::AllToAll,
            (Kind::AllToAll, true) => Operation::AllToAllV { send_counts: sent, recv_counts: received },
            (Kind::Send, _) => Operation::Send { to: self.receiver },
            (Kind::Recv, _) => Operation::Recv { from: root },
        }
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { kind, size, root, data_type, counts, placements, in_window, slot, .. } = self;
        write!(f, "{kind:?} of {data_type} on {size} ranks, root {root}, slot {slot}, {counts:?}, ")?;
        write!(f, "{placements:?}, in_window {in_window:?}, {:?}", self.route)?;
        let Some(Topology { hosts, reproducible, .. }) = self.topology.as_deref() else { return Ok(()) };
        let hosts: Vec<_> = (0..hosts.count()).map(|host| hosts.members(host)).collect();
        write!(f, ", {}, hosts {hosts:?}, reproducible {reproducible}", self.op.kind())
    }
}
