//! What is simulated: hosts, their links, and a call. Times are in nanoseconds, and speeds in bytes for each.

use std::sync::Arc;

use oxccl_backend::DataType;

use oxccl_backend::ring::Capacity;

use crate::Settings;
use crate::plan::{self, Hosts, Kind, Task, Topology};

/// How fast a rank copies, or reads the operands of a reduction.
pub const MEMORY_SPEED: f64 = 10.0;
/// What a rank spends on a copy or a reduction, however short.
pub const STEP: f64 = 10.0;
/// What each end spends on a transfer inside a host, or on a flag, apart from copying it.
pub const LOCAL_OVERHEAD: f64 = 50.0;
pub const LOCAL_LATENCY: f64 = 200.0;

/// What joins a host to a switch that never blocks.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub name: &'static str,
    pub latency: f64,
    /// What each end spends on a message.
    pub overhead: f64,
    /// Each way, for all the ranks of a host together.
    pub speed: f64,
    /// What the planner takes such a network to be.
    pub costs: plan::Link,
}

impl Link {
    pub const EACH: [Self; 2] = [
        Self {
            name: "Ethernet",
            latency: 15_000.0,
            overhead: 3_000.0,
            speed: 25.0 / 8.0,
            costs: plan::Link::SOCKETS,
        },
        Self {
            name: "InfiniBand",
            latency: 1_500.0,
            overhead: 300.0,
            speed: 200.0 / 8.0,
            costs: plan::Link::RDMA,
        },
    ];
}

/// A collective on `f32` with equal blocks, out of place, with a sum for its op and rank 0 for its root.
#[derive(Clone)]
pub struct Scenario {
    pub topology: Arc<Topology>,
    pub link: Link,
    pub size: usize,
    pub kind: Kind,
    /// The bytes that one rank sends to one other.
    pub block: usize,
    pub forced: Option<&'static str>,
}

impl Scenario {
    /// On hosts with these numbers of ranks, with about `bytes` in the longest buffer.
    pub fn new(hosts: &[usize], link: Link, kind: Kind, bytes: usize) -> Self {
        let labels = hosts.iter().zip(0..).flat_map(|(&ranks, host)| std::iter::repeat_n(host, ranks));
        let topology =
            Arc::new(Topology::new(Hosts::new(labels), link.costs, Settings::default().chunk, false));
        let mut scenario = Self { topology, link, size: hosts.iter().sum(), kind, block: 0, forced: None };
        if kind != Kind::Barrier {
            scenario.block = (bytes / scenario.blocks()).max(1).next_multiple_of(8);
        }
        scenario
    }

    /// The bytes in the longest buffer.
    pub fn bytes(&self) -> usize {
        self.block * self.blocks()
    }

    fn blocks(&self) -> usize {
        if self.kind.deals() || self.kind.collects() { self.size } else { 1 }
    }

    pub fn task(&self, rank: usize) -> Task {
        let Self { kind, size, block, .. } = *self;
        let (topology, data_type) = (Some(self.topology.clone()), DataType::F32);
        let mut task = Task { kind, rank, size, longest: block, topology, data_type, ..Task::default() };
        task.capacity = Capacity::of_outbox(Settings::default().chunk);
        task.sent.set_equal(block, kind.deals());
        task.received.set_equal(block, kind.collects());
        task
    }
}
