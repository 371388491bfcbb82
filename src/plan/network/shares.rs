//! Which rank owns which part of a chunk, for the algorithms that scatter a fold and gather its results.

use super::{Shape, cut};
use crate::plan::{Hosts, Kind, Operand, Task, piece_of};

/// One rank's part of one chunk.
#[derive(Clone, Copy)]
pub(super) struct Share {
    /// In the buffer that holds all the shares.
    pub origin: usize,
    pub bytes: usize,
    /// In the owner's buffer, if that holds its own block alone.
    skip: usize,
}

/// A reduce-scatter or an all-gather has its blocks. An all-reduce or a reduce is divided evenly among
/// the hosts, and on each among as many ranks as the smallest has, so that every link carries the same.
pub(super) struct Shares<'a> {
    task: &'a Task,
    hosts: &'a Hosts,
    chunk: usize,
    piece: usize,
}

impl<'a> Shares<'a> {
    pub fn new(task: &'a Task, hosts: &'a Hosts, shape: Shape, chunk: usize) -> Self {
        Self { task, hosts, chunk, piece: shape.piece }
    }

    pub fn are_slices(task: &Task) -> bool {
        matches!(task.kind, Kind::AllReduce | Kind::Reduce)
    }

    /// The most ranks with a share on one host.
    pub fn owners_a_host(task: &Task, hosts: &Hosts) -> usize {
        if Self::are_slices(task) { hosts.smallest } else { hosts.largest }
    }

    /// The longest share, if there is `room` for it, and the number of chunks.
    pub fn cut(task: &Task, hosts: &Hosts, room: usize) -> Option<(usize, usize)> {
        let slices = if Self::are_slices(task) { hosts.count() * hosts.smallest } else { 1 };
        let (piece, _) = cut(task.longest.div_ceil(slices), room)?;
        Some((piece, task.longest.div_ceil(piece * slices)))
    }

    pub fn of(&self, owner: usize) -> Share {
        let Self { task, hosts, chunk, piece } = *self;
        if Self::are_slices(task) {
            let (host, index) = hosts.place(owner);
            let slice = (chunk * hosts.smallest + index) * hosts.count() + host;
            let (origin, bytes) = piece_of(task.longest, piece, slice);
            return Share { origin, bytes: if index < hosts.smallest { bytes } else { 0 }, skip: origin };
        }
        let (start, block) = if task.kind.deals() { task.sent.of(owner) } else { task.received.of(owner) };
        let (skip, bytes) = piece_of(block, piece, chunk);
        Share { origin: start + skip, bytes, skip }
    }

    /// Where this rank's own share lies once it is ready to be gathered, or is the result.
    pub fn own_result(&self) -> Operand {
        let skip = self.of(self.task.rank).skip;
        if self.task.kind.reduces() { Operand::Output(skip) } else { Operand::Input(skip) }
    }

    /// Where an all-gather's own share still has to be copied.
    pub fn own_copy(&self) -> Option<(Operand, Operand, usize)> {
        let own = self.of(self.task.rank);
        (!self.task.kind.reduces() && !self.task.in_place)
            .then(|| (self.own_result(), Operand::Output(own.origin), own.bytes))
    }
}
