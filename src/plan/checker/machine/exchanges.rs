//! The steps and operands of an exchange between the ranks of a host.

use std::collections::BTreeMap;
use std::ops::Range;

use oxccl_backend::ring::{Capacity, Tier};

use super::{Machine, Turn, buffer};
use crate::plan::checker::content::{Content, Run};
use crate::plan::checker::fault::{Verdict, require};
use crate::plan::checker::flags::Flags;
use crate::plan::checker::memory::{Address, Area};
use crate::plan::checker::order::Actor;
use crate::plan::{Buffer, Exchange, Location, Swap, Turns};

/// One rank's ring of messages, and what it knows of its neighbours'.
#[derive(Default)]
pub struct Outbox {
    flags: Flags,
    /// Every exchange so far, by the ring's number for its message 0.
    exchanges: BTreeMap<u64, Exchange>,
    /// That number for the current exchange, or else for the next.
    base: u64,
    turns: Turns,
    /// The neighbours whose message 0, which says what they share, has been awaited in this exchange.
    heard: Vec<Actor>,
}

impl Turn<'_> {
    pub(super) fn is_in_exchange(&self) -> bool {
        self.exchange_of(self.rank).is_some()
    }

    pub(super) fn begin(&mut self, exchange: Exchange) -> Verdict {
        require!(!self.is_in_exchange(), BadRelease, "the last exchange has not ended");
        let outbox = &mut self.machine.outboxes[self.rank];
        outbox.exchanges.insert(outbox.base, exchange);
        outbox.heard = vec![self.rank];
        Ok(())
    }

    pub(super) fn end(&mut self) -> Verdict {
        let (exchange, script) = (self.exchange()?, self.script());
        let Outbox { flags, base, turns, heard, .. } = &mut self.machine.outboxes[self.rank];
        require!(flags.signalled(*base).is_some(), NoGreeting, "message 0 was not signalled");
        let has_heard_all = script.neighbours.iter().all(|rank| heard.contains(rank));
        let must_hear_all = script.must_hear_all && script.task.topology.is_none();
        require!(has_heard_all || !must_hear_all, NoGreeting, "only {heard:?} were heard");
        // The executor counts on this when it takes the next exchange's message 0 as credit.
        let (released, all) = (flags.released(), *base + exchange.messages as u64);
        require!(released == all, BadRelease, "released {released} of {all}");
        if exchange.swap != Swap::Never {
            turns.pass(*base, exchange.swapped_messages);
        }
        *base = all;
        Ok(())
    }

    pub(super) fn claim(&mut self, message: usize) -> Verdict<bool> {
        Ok(self.await_credit(self.exchange()?.tier.credit_for(self.number(message)?)))
    }

    pub(super) fn drain(&mut self, message: usize) -> Verdict<bool> {
        Ok(self.await_credit(self.number(message)? + 1))
    }

    pub(super) fn signal(&mut self, message: usize) -> Verdict {
        let number = self.number(message)?;
        self.store(header(self.rank, number), [Run { bytes: 1, content: Content::Garbage }])?;
        self.machine.outboxes[self.rank].flags.signal(number, &mut self.machine.clocks[self.rank]);
        Ok(())
    }

    pub(super) fn release(&mut self, message: usize) -> Verdict {
        let count = self.number(message)? + 1;
        let flags = &mut self.machine.outboxes[self.rank].flags;
        require!(count >= flags.released(), BadRelease, "the counter goes back");
        flags.release(count, &mut self.machine.clocks[self.rank]);
        Ok(())
    }

    pub(super) fn wait(&mut self, indices: Range<usize>, message: usize) -> Verdict<bool> {
        let (number, own, exchange) = (self.number(message)?, self.rank, self.exchange()?);
        let mut writers = indices.map(|index| self.neighbour(index)).collect::<Verdict<Vec<_>>>()?;
        writers.retain(|&writer| writer != own);
        if writers.iter().any(|&writer| self.machine.outboxes[writer].flags.signalled(number).is_none()) {
            return Ok(false);
        }
        for writer in writers {
            self.is_unreleased(number)?;
            let theirs =
                self.exchange_of(writer).map(|theirs| Exchange { shared: exchange.shared, ..theirs });
            require!(
                theirs == Some(exchange),
                Disagreement,
                "rank {writer} is in {theirs:?}, not {exchange:?}"
            );
            let Machine { outboxes, clocks, memory, .. } = self.machine;
            clocks[own].acquire(outboxes[writer].flags.signalled(number).expect("it was checked above"));
            memory.read(header(writer, number), 1, &clocks[own])?;
            outboxes[own].heard.extend((message == 0).then_some(writer));
        }
        Ok(true)
    }

    pub(super) fn locate_message(
        &self,
        index: usize,
        message: usize,
        offset: usize,
        bytes: usize,
        writes: bool,
    ) -> Verdict<Address> {
        let (exchange, number) = (self.exchange()?, self.number(message)?);
        if self.neighbour(index)? != self.rank {
            require!(!writes, ForeignWrite, "a peer's message is written");
            self.is_unreleased(number)?;
        }
        if let Swap::Parts(part) = exchange.swap {
            require!(offset % part + bytes <= part, OutOfBounds, "the range spans two parts");
        }
        let Outbox { turns, base, .. } = self.machine.outboxes[self.rank];
        let Location { holder, tier, number, offset } = exchange.locate(turns, base, index, message, offset);
        let room = room(self.script().task.capacity, tier);
        require!(offset + bytes <= room, OutOfBounds, "a message has only {room} bytes");
        Ok(Address { owner: self.neighbour(holder)?, area: Area::payload(tier, number), offset })
    }

    pub(super) fn locate_offer(
        &self,
        index: usize,
        message: usize,
        (offset, origin): (usize, usize),
        bytes: usize,
    ) -> Verdict<Address> {
        let writer = self.neighbour(index)?;
        let is_heard = self.machine.outboxes[self.rank].heard.contains(&writer);
        require!(is_heard, NoGreeting, "message 0 of rank {writer} was not awaited");
        let shared = match self.exchange_of(writer).and_then(|theirs| theirs.shared) {
            None => return self.locate_message(index, message, offset, bytes, false),
            Some(Buffer::Input) => &self.scripts[writer].input,
            Some(_) => &self.scripts[writer].output,
        };
        // Only the release confirms that the buffer was still its owner's.
        self.is_unreleased(self.number(message)?)?;
        require!(origin + bytes <= shared.len(), OutOfBounds, "rank {writer} shares {} bytes", shared.len());
        Ok(buffer(writer, shared.start + origin))
    }

    fn await_credit(&mut self, credit: u64) -> bool {
        let (mut readers, own) = (self.script().neighbours.iter(), self.rank);
        let Machine { outboxes, clocks, .. } = self.machine;
        let mut learn =
            |reader: Actor| outboxes[reader].flags.granted(credit).map(|told| clocks[own].acquire(told));
        credit == 0 || readers.all(|&reader| reader == own || learn(reader).is_some())
    }

    /// A race would show only if a later call happened to reuse the slot.
    fn is_unreleased(&self, number: u64) -> Verdict {
        let released = self.machine.outboxes[self.rank].flags.released();
        require!(number >= released, BadRelease, "a message is used after its release");
        Ok(())
    }

    /// What `rank` has begun at the number of this rank's current exchange.
    fn exchange_of(&self, rank: Actor) -> Option<Exchange> {
        self.machine.outboxes[rank].exchanges.get(&self.machine.outboxes[self.rank].base).copied()
    }

    fn exchange(&self) -> Verdict<Exchange> {
        require!(self.is_in_exchange(), OutOfBounds, "no exchange has begun");
        Ok(self.exchange_of(self.rank).expect("it was checked above"))
    }

    fn number(&self, message: usize) -> Verdict<u64> {
        require!(
            message < self.exchange()?.messages,
            OutOfBounds,
            "message {message} is the next exchange's"
        );
        Ok(self.machine.outboxes[self.rank].base + message as u64)
    }

    fn neighbour(&self, index: usize) -> Verdict<Actor> {
        let neighbours = &self.script().neighbours;
        require!(index < neighbours.len(), OutOfBounds, "the host has no rank {index}");
        Ok(neighbours[index])
    }
}

fn header(owner: Actor, number: u64) -> Address {
    Address { owner, area: Area::header(number), offset: 0 }
}

fn room(capacity: Capacity, tier: Tier) -> usize {
    match tier {
        Tier::Line => Capacity::LINE,
        Tier::Cell => capacity.cell,
        Tier::Slot => capacity.slot,
        Tier::Bulk => capacity.bulk(),
    }
}
