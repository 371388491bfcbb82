//! The turns of a group's calls.

use std::ptr;

use oxccl::backend::error;
use oxccl::{Communicator, Result, Turn};

use crate::call::Named;

/// What must outlive the start of the calls, since dropping it may wait for them. In that order.
#[derive(Default)]
pub struct Turns {
    /// By the identity of the stream that is held.
    turns: Vec<(usize, Result<Turn>)>,
    /// Each stream's identity, and that of the one that is held for it.
    leaders: Vec<(usize, usize)>,
    /// If a program has let go of a SYCL queue, dropping the last copy waits for all that is in it.
    streams: Vec<Named>,
}

impl Turns {
    /// Gives all the calls of a stream one turn, so that none waits for another. Streams of one device share the first
    /// one's, if they can wait for each other: the calls of a rank must run side by side, and a stream that waits for
    /// the host may stop the next. But ranks that are on one GPU each need a stream for their kernels.
    pub fn take(&mut self, calls: &[(&Communicator, &Named)]) {
        let mut held = Vec::<(&Communicator, &Named)>::new();
        for &(comm, named) in calls {
            if self.leader_of(named).is_none() {
                let can_lead = |&(other, first): &(&Communicator, &Named)| {
                    first.stream.device().identity() == named.stream.device().identity()
                        && (ptr::eq(other, comm) || named.stream.kernels().is_none())
                };
                let first = held.iter().copied().find(can_lead).map(|(_, first)| first);
                let leader = first.filter(|first| follow(first, named) == Ok(true)).unwrap_or_else(|| {
                    held.push((comm, named));
                    named
                });
                self.leaders.push((named.identity, leader.identity));
            }
        }
        // Whether a rank's kernels can wait depends on where the other ranks of this thread are. A turn repeats any error.
        calls.iter().for_each(|(comm, named)| _ = comm.prepare(&*named.stream));
        for (_, leader) in held {
            let sharers = calls.iter().filter(|(_, named)| self.leader_of(named) == Some(leader.identity));
            let mut comms: Vec<_> = sharers.map(|&(comm, _)| comm).collect();
            comms.dedup_by(|one, other| ptr::eq(*one, *other));
            self.turns.push((leader.identity, Turn::take(&*leader.stream, &comms)));
        }
    }

    /// Swaps a call's stream for its turn.
    pub fn give(&mut self, named: Named) -> Result<Turn> {
        let leader = self.leader_of(&named);
        self.streams.push(named);
        self.turns.iter().find(|(held, _)| Some(*held) == leader).expect("every stream has a turn").1.clone()
    }

    /// Once every call has its turn: launches them all, and then waits for those that its thread must wait for.
    pub fn release(&mut self) -> Result<()> {
        let turns: Vec<_> = self.turns.drain(..).filter_map(|(_, turn)| turn.ok()).collect();
        let launched = turns.iter().map(Turn::launch).fold(Ok(()), Result::and);
        turns.into_iter().map(Turn::end).fold(launched, Result::and)
    }

    /// Once the calls have been launched: makes the streams that were not held wait for those that were.
    pub fn join(&self) -> Result<()> {
        let find = |identity| self.streams.iter().find(|named| named.identity == identity);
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

    fn leader_of(&self, named: &Named) -> Option<usize> {
        self.leaders.iter().find(|(identity, _)| *identity == named.identity).map(|&(_, leader)| leader)
    }
}

/// Makes later work in `waiter` wait for what `awaited` has now. Returns false if they cannot do that.
fn follow(waiter: &Named, awaited: &Named) -> Result<bool> {
    let Some(marker) = awaited.stream.record()? else { return Ok(false) };
    waiter.stream.wait_for(&marker)
}
