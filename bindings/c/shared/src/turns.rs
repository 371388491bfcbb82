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
    /// Gives all the calls of a stream one turn, so that none waits for another. The streams of one device
    /// share the first one's, if they can wait for each other: to hold one may be to stop the next.
    pub fn take(&mut self, calls: &[(&Communicator, &Named)]) {
        let mut held = Vec::<&Named>::new();
        for &(_, named) in calls {
            if self.leader_of(named).is_none() {
                let shares_device =
                    |it: &&Named| it.stream.device().identity() == named.stream.device().identity();
                let first = held.iter().copied().find(shares_device);
                let leader = first.filter(|first| follow(first, named) == Ok(true)).unwrap_or_else(|| {
                    held.push(named);
                    named
                });
                self.leaders.push((named.identity, leader.identity));
            }
        }
        for leader in held {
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

    /// Once every call has its turn. It may wait for the calls.
    pub fn release(&mut self) {
        self.turns.clear();
    }

    /// Once the calls have started: makes the streams that were not held wait for those that were.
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
