//! Ordering a group's calls in their streams, with one [`Turn`] for each stream or set of streams.

use std::ptr;

use oxccl::backend::error;
use oxccl::{Communicator, Result, Turn};

use crate::call::IdentifiedStream;

/// The turns and the streams of a group. Dropping either may wait for the calls, so they are kept until all
/// calls have started, and dropped in the order of the fields.
#[derive(Default)]
pub struct Turns {
    /// The turn in each leader, by the leader's identity. A leader is a stream in which calls run.
    turns: Vec<(usize, Result<Turn>)>,
    /// Each stream's identity, and its leader's.
    leaders: Vec<(usize, usize)>,
    /// Kept because dropping the last copy of a SYCL queue waits for all the work in it.
    streams: Vec<IdentifiedStream>,
}

impl Turns {
    /// Gives all the calls of a stream one turn, so that none waits for another. Streams of one device use
    /// the first one as their leader, if they can wait for each other: a rank's calls must run concurrently,
    /// and a stream that waits for the host may block the next. But ranks that share a GPU each need a stream
    /// of their own for their kernels.
    pub fn take(&mut self, calls: &[(&Communicator, &IdentifiedStream)]) {
        let mut held = Vec::<(&Communicator, &IdentifiedStream)>::new();
        for &(comm, entry) in calls {
            if self.leader_of(entry).is_none() {
                let can_lead = |&(other, first): &(&Communicator, &IdentifiedStream)| {
                    first.stream.device().identity() == entry.stream.device().identity()
                        && (ptr::eq(other, comm) || entry.stream.kernels().is_none())
                };
                let first = held.iter().copied().find(can_lead).map(|(_, first)| first);
                let leader = first.filter(|first| follow(first, entry) == Ok(true)).unwrap_or_else(|| {
                    held.push((comm, entry));
                    entry
                });
                self.leaders.push((entry.identity, leader.identity));
            }
        }
        // Whether a rank's kernels can wait depends on the devices of this thread's other ranks, so prepare
        // all of them first. An error here comes again from the turn.
        calls.iter().for_each(|(comm, entry)| _ = comm.prepare(&*entry.stream));
        for (_, leader) in held {
            let sharers = calls.iter().filter(|(_, entry)| self.leader_of(entry) == Some(leader.identity));
            let mut comms: Vec<_> = sharers.map(|&(comm, _)| comm).collect();
            comms.dedup_by(|one, other| ptr::eq(*one, *other));
            self.turns.push((leader.identity, Turn::take(&*leader.stream, &comms)));
        }
    }

    /// Keeps a call's stream, and returns its turn.
    pub fn give(&mut self, entry: IdentifiedStream) -> Result<Turn> {
        let leader = self.leader_of(&entry);
        self.streams.push(entry);
        self.turns.iter().find(|(held, _)| Some(*held) == leader).expect("every stream has a turn").1.clone()
    }

    /// Launches all the turns, and then ends them, which may block. Every call must have been given its turn.
    pub fn release(&mut self) -> Result<()> {
        let turns: Vec<_> = self.turns.drain(..).filter_map(|(_, turn)| turn.ok()).collect();
        let launched = turns.iter().map(Turn::launch).fold(Ok(()), Result::and);
        turns.into_iter().map(Turn::end).fold(launched, Result::and)
    }

    /// Makes each stream wait for its leader. The calls must have been launched.
    pub fn join(&self) -> Result<()> {
        let find = |identity| self.streams.iter().find(|entry| entry.identity == identity);
        let pairs = self.leaders.iter().filter(|(own, leader)| own != leader);
        pairs.filter_map(|&(own, leader)| find(own).zip(find(leader))).try_for_each(|(own, leader)| {
            match follow(own, leader)? {
                true => Ok(()),
                false => {
                    Err(error!(Device, "a stream of the group cannot wait for the one that has its calls"))
                }
            }
        })
    }

    fn leader_of(&self, entry: &IdentifiedStream) -> Option<usize> {
        self.leaders.iter().find(|(identity, _)| *identity == entry.identity).map(|&(_, leader)| leader)
    }
}

/// Makes later work in `waiter` wait for what `awaited` has now. Returns false if they cannot do that.
fn follow(waiter: &IdentifiedStream, awaited: &IdentifiedStream) -> Result<bool> {
    let Some(marker) = awaited.stream.record()? else { return Ok(false) };
    waiter.stream.wait_for(&marker)
}
