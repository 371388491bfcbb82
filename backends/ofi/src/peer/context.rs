//! What a peer's protocol uses of its channel and its node.

use std::ops::Range;

use oxccl_backend::transport::{Completion, Fault, Transfer};

use crate::fabric::{Address, Fabric, MemoryId};
use crate::sorted_map::SortedMap;

/// Where more registrations overlap than this, a transfer may be copied although one of them holds it.
const MAX_CANDIDATES: usize = 8;

/// How to reach a rank.
#[derive(Clone, Copy)]
pub struct Remote {
    pub port: Address,
    pub channel: u64,
}

/// Whose an operation of the provider's is.
#[derive(Clone, Copy)]
pub struct Owner {
    pub channel: u64,
    pub rank: u32,
    pub operation: Operation,
}

#[derive(Clone, Copy)]
pub enum Operation {
    Control,
    /// With its send's token.
    Eager(u64),
    /// Part of a long send.
    Segment {
        id: u32,
        is_last: bool,
    },
    Write(u32),
    /// It ends a receive of so many bytes, since the receiver may exit after that.
    Acknowledgement {
        token: u64,
        bytes: usize,
    },
    Goodbye,
}

/// The end of a transfer, with the length of a receive's message.
pub struct Finished {
    pub completion: Completion,
    pub bytes: usize,
}

/// This rank's side of a channel.
#[derive(Default)]
pub struct Local {
    pub id: u64,
    pub rank: u32,
    pub finished: Vec<Finished>,
    /// Whether any message has come or gone since the last poll.
    pub has_moved: bool,
    /// Sorted by their start.
    pub registrations: Vec<(Range<usize>, MemoryId)>,
}

impl Local {
    pub fn finish(&mut self, token: u64, bytes: usize, outcome: Result<(), Fault>) {
        self.finished.push(Finished { completion: Completion { token, outcome }, bytes });
    }

    pub fn registration_of(&self, transfer: &Transfer) -> Option<MemoryId> {
        let start = transfer.address.addr();
        let before =
            &self.registrations[..self.registrations.partition_point(|(range, _)| range.start <= start)];
        let mut candidates = before.iter().rev().take(MAX_CANDIDATES);
        candidates.find(|(range, _)| start + transfer.bytes <= range.end).map(|&(_, memory)| memory)
    }
}

/// The channel and the rank from which each signal is expected.
#[derive(Default)]
pub struct Signals {
    last: u32,
    pub expected: SortedMap<(u64, u32)>,
}

impl Signals {
    pub fn add(&mut self, channel: u64, rank: u32) -> u32 {
        loop {
            self.last = self.last.wrapping_add(1);
            if self.expected.get(self.last.into()).is_none() {
                self.expected.get_or_insert_with(self.last.into(), || (channel, rank));
                return self.last;
            }
        }
    }

    pub fn remove(&mut self, signal: u32) {
        self.expected.remove(signal.into());
    }
}

pub struct Context<'a> {
    pub fabric: &'a mut Fabric<Owner>,
    pub signals: &'a mut Signals,
    pub local: &'a mut Local,
    /// Registrations to release, once the writes have been stopped if they must be.
    pub released: &'a mut Vec<MemoryId>,
    /// The writes must be stopped before any caller learns what has finished.
    pub must_stop_writes: bool,
    /// The provider had no room for something, or no connection yet.
    pub is_backlogged: bool,
}
