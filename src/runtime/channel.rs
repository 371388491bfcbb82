//! The rings that a queue reads and writes.

use std::ops::Range;

use oxccl_shm::{Ring, Segment};

use super::Context;
use crate::plan::call::Channel;
use crate::plan::{Machine, Task};

impl Channel {
    #[inline(always)]
    pub(super) fn lane_index(self) -> Option<usize> {
        self.index().checked_sub(1)
    }

    /// What all of this rank's tasks on this channel have in common.
    pub fn blank_task(self, context: &Context) -> Task {
        let (segment, topology) =
            (&context.segment, context.router.as_ref().map(|router| router.topology.clone()));
        let capacity =
            if self == Self::Collective { segment.layout().outbox() } else { segment.layout().pair_ring() };
        let machine = if self == Self::Collective { context.machine } else { Machine::default() };
        Task { rank: context.rank, size: context.size, capacity, machine, topology, ..Task::default() }
    }

    /// The ring with the messages and the release counter of `rank`. A lane has both ends in one.
    #[inline(always)]
    pub(super) fn ring(self, segment: &Segment, rank: usize) -> Ring<'_> {
        match self {
            Self::Collective => segment.outbox(rank),
            Self::To(peer) => segment.pair_ring(segment.rank(), peer),
            Self::From(peer) => segment.pair_ring(peer, segment.rank()),
        }
    }

    /// The ranks on this channel.
    #[inline(always)]
    pub(super) fn ranks(self, segment: &Segment) -> Range<usize> {
        match self {
            Self::Collective => 0..segment.ranks(),
            Self::To(peer) | Self::From(peer) => peer..peer + 1,
        }
    }

    /// Those of `ranks` to wait for. Only on a lane can a rank wait for itself.
    #[inline(always)]
    pub(super) fn peers(self, segment: &Segment, ranks: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let own = if self == Self::Collective { segment.rank() } else { usize::MAX };
        ranks.filter(move |&rank| rank != own)
    }
}
