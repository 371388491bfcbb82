//! One rank's view of one chunk: who is on which rail, and which piece of each block is the chunk's.

use super::{Composition, kind_of};
use crate::plan::network::Block;
use crate::plan::{Buffer, Hosts, Kind, Task};

/// The ranks of a host have *positions*, which are their indices there counted from the root, if the host has it.
/// Those at the first positions are on the rails, and rail `r` also serves the positions that are `r` modulo `rails`.
#[derive(Clone, Copy)]
pub(super) struct Chunk<'a> {
    pub task: &'a Task,
    pub plan: &'a Composition,
    pub kind: Kind,
    pub number: usize,
    pub hosts: &'a Hosts,
    /// This rank's host, and its index there.
    pub host: usize,
    pub index: usize,
    /// The same of the root. Both are 0 if there is none.
    pub root_host: usize,
    pub root_index: usize,
    pub rails: usize,
    /// How many times longer than elements the operands of a reduction are.
    pub growth: usize,
}

impl<'a> Chunk<'a> {
    pub fn new(plan: &'a Composition, task: &'a Task, hosts: &'a Hosts, number: usize) -> Self {
        let (kind, (host, index)) = (kind_of(task), hosts.place(task.rank));
        let (root_host, root_index) = if kind.has_root() { hosts.place(task.peer) } else { (0, 0) };
        let (rails, growth) = (plan.rails.unwrap_or(1), task.grown(1, plan.wide));
        Self { task, plan, kind, number, hosts, host, index, root_host, root_index, rails, growth }
    }

    /// Whether there are stages inside the hosts.
    pub fn has_hosts(&self) -> bool {
        self.plan.rails.is_some()
    }

    pub fn is_on_root_host(&self) -> bool {
        self.host == self.root_host
    }

    /// Whether the reduction of all inputs must be converted before it is a result.
    pub fn narrows(&self) -> bool {
        self.plan.wide && self.task.partial().narrows
    }

    /// The ranks of this host.
    pub fn members(&self) -> &'a [usize] {
        self.hosts.members(self.host)
    }

    /// The index of the rank at position 0 of `host`.
    pub fn leader(&self, host: usize) -> usize {
        if host == self.root_host { self.root_index } else { 0 }
    }

    /// The position of the rank with this index on this host.
    pub fn position(&self, index: usize) -> usize {
        (index + self.members().len() - self.leader(self.host)) % self.members().len()
    }

    /// This rank's position. It is on that rail, if there are so many.
    pub fn rail(&self) -> usize {
        self.position(self.index)
    }

    pub fn rank_at(&self, host: usize, position: usize) -> Option<usize> {
        let members = self.hosts.members(host);
        (position < members.len()).then(|| members[(self.leader(host) + position) % members.len()])
    }

    /// The length of this chunk's piece of the longest block.
    pub fn piece(&self) -> usize {
        // A draft has one chunk of any length, to find how much scratch memory each byte takes.
        if self.plan.chunks == 1 {
            self.plan.piece
        } else {
            self.piece_of(Buffer::Input, (0, self.task.longest)).bytes
        }
    }

    /// Where `sender` has its piece for `receiver`. If the counts are private, one of them is this rank.
    pub fn input(&self, sender: usize, receiver: usize) -> Block {
        let task = self.task;
        let is_as_here = sender == task.rank || !task.uneven || !task.kind.collects();
        let block = if is_as_here {
            task.sent.of(receiver)
        } else {
            (task.origin(sender), task.received.of(sender).1)
        };
        self.piece_of(Buffer::Input, block)
    }

    /// Where the piece from `sender` belongs.
    pub fn output(&self, sender: usize) -> Block {
        if self.has_output() {
            self.piece_of(Buffer::Output, self.task.received.of(sender))
        } else {
            Block::NONE
        }
    }

    /// A root that sends in place has its result already, and may have no buffer to write to.
    pub fn has_output(&self) -> bool {
        !(self.kind.only_root_sends() && self.task.sends() && self.task.in_place)
    }

    fn piece_of(&self, buffer: Buffer, (offset, bytes): (usize, usize)) -> Block {
        Block { buffer, offset, bytes }.piece(self.number, self.plan.piece)
    }
}
