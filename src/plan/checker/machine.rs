//! What each step does: the symbolic twin of the engine's executor.

use std::ops::Range;

use oxccl_backend::ring::{Capacity, Tier};

use super::content::{Content, Run, Term};
use super::etiquette::Etiquette;
use super::fault::{Verdict, require};
use super::flags::Flags;
use super::memory::{Address, Area, Memory};
use super::order::{Actor, Clock};
use super::script::Script;
use crate::plan::{Kind, Operand, Plan, Step, Swap, Turns};

/// One channel. It lasts from call to call, so each is checked against what earlier ones left behind.
pub struct Machine {
    memory: Memory,
    /// By actor, as are the flags.
    clocks: Vec<Clock>,
    flags: Vec<Flags>,
    /// The channel's number for the current call's message 0.
    base: u64,
    turns: Turns,
}

impl Machine {
    pub fn new(actors: usize) -> Self {
        Self {
            memory: Memory::new(actors),
            clocks: (0..actors).map(|actor| Clock::new(actor, actors)).collect(),
            flags: (0..actors).map(|_| Flags::default()).collect(),
            base: 0,
            turns: Turns::default(),
        }
    }

    pub fn end_call(&mut self, plan: &Plan) {
        if plan.swap != Swap::Never {
            self.turns.pass(self.base, plan.swapped_messages);
        }
        self.base += plan.rounds as u64;
    }
}

/// One actor's turn at the machine.
pub struct Turn<'a> {
    pub machine: &'a mut Machine,
    pub scripts: &'a [Script],
    pub actor: Actor,
    pub etiquette: &'a mut Etiquette,
}

impl<'a> Turn<'a> {
    /// The caller fills its input.
    pub fn enter(&mut self) -> Verdict {
        let Script { call, ref task, ref input, .. } = *self.script();
        let content = Content::Data { call, origin: 0, term: Term::Input(task.rank) };
        self.write(buffer(self.actor, input.start), Run { bytes: input.len(), content })
    }

    /// Returns whether the step is done. If not, it can be tried again.
    pub fn step(&mut self, step: &Step) -> Verdict<bool> {
        match *step {
            Step::Claim(message) => {
                return Ok(self.await_credit(self.script().plan.tier.credit_for(self.number(message)?)));
            }
            Step::Drain(message) => return Ok(self.await_credit(self.number(message)? + 1)),
            Step::Wait { ref ranks, message } => return self.await_message(ranks.clone(), message),
            Step::Copy { from, to, bytes } => self.copy(from, to, bytes)?,
            Step::Reduce { message, offset, origin, to, bytes } => {
                let task = &self.script().task;
                let source = |rank| match rank == task.rank {
                    true => Operand::Input(origin),
                    false => Operand::Offer { rank, message, offset, origin },
                };
                self.reduce((0..task.size).map(source), to, bytes)?;
            }
            Step::Collect { message, offset, origin, bytes } => {
                for rank in self.others() {
                    self.copy(
                        Operand::Offer { rank, message, offset, origin },
                        Operand::Output(rank * bytes),
                        bytes,
                    )?;
                }
            }
            Step::Signal(message) => self.signal(message)?,
            Step::Confirm => self.etiquette.confirm(),
            Step::Release(message) => self.release(message)?,
            _ => unreachable!("{step:?} is for several hosts"),
        }
        Ok(true)
    }

    /// The call returns: the caller looks at its output, and at once reuses both buffers.
    pub fn leave(&mut self) -> Verdict {
        let script = self.script();
        self.etiquette.leave(script.task.kind != Kind::Recv)?;
        if script.must_hear_all {
            self.others().try_for_each(|writer| self.etiquette.has_heard(writer))?;
        }
        // The executor counts on this when it takes the next call's message 0 as credit.
        let (released, all) = (self.released(), self.machine.base + script.plan.rounds as u64);
        require!(
            released == all || script.task.kind == Kind::Send,
            BadRelease,
            "released {released} of {all}"
        );
        self.machine.memory.compare(
            buffer(self.actor, script.output.start),
            script.output.len(),
            &script.expected,
        )?;
        self.write(buffer(self.actor, 0), Run { bytes: usize::MAX, content: Content::Garbage })
    }

    fn signal(&mut self, message: usize) -> Verdict {
        let number = self.number(message)?;
        require!(self.script().task.kind != Kind::Recv, ForeignWrite, "the lane's headers are the sender's");
        self.etiquette.signal(message)?;
        self.write(header(self.actor, number), Run { bytes: 1, content: Content::Garbage })?;
        self.machine.flags[self.actor].signal(number, &mut self.machine.clocks[self.actor]);
        Ok(())
    }

    fn release(&mut self, message: usize) -> Verdict {
        let count = self.number(message)? + 1;
        require!(self.script().task.kind != Kind::Send, ForeignWrite, "the lane's counter is the receiver's");
        require!(count >= self.released(), BadRelease, "the counter goes back");
        self.machine.flags[self.actor].release(count, &mut self.machine.clocks[self.actor]);
        Ok(())
    }

    fn await_credit(&mut self, credit: u64) -> bool {
        let mut readers = self.others();
        let Machine { flags, clocks, .. } = self.machine;
        let mut learn =
            |reader: Actor| flags[reader].granted(credit).map(|told| clocks[self.actor].acquire(told));
        credit == 0 || readers.all(|reader| learn(reader).is_some())
    }

    fn await_message(&mut self, ranks: Range<usize>, message: usize) -> Verdict<bool> {
        let (number, actor, script) = (self.number(message)?, self.actor, self.script());
        let mut writers = ranks.map(|rank| script.writer(rank)).collect::<Verdict<Vec<_>>>()?;
        writers.retain(|&writer| writer != actor);
        if writers.iter().any(|&writer| self.machine.flags[writer].signalled(number).is_none()) {
            return Ok(false);
        }
        for writer in writers {
            self.is_unreleased(number)?;
            let Machine { flags, clocks, memory, .. } = self.machine;
            clocks[actor].acquire(flags[writer].signalled(number).expect("it was checked above"));
            memory.read(header(writer, number), 1, &clocks[actor])?;
            self.etiquette.hear(writer, message);
        }
        Ok(true)
    }

    fn copy(&mut self, from: Operand, to: Operand, bytes: usize) -> Verdict {
        let (source, destination) = (self.source(from, bytes)?, self.destination(to, bytes)?);
        require!(!source.overlaps(destination, bytes), Overlap, "a copy overlaps itself");
        self.fill(destination, bytes, |memory, done| Ok(memory.peek(source.skip(done))))
    }

    fn reduce(&mut self, from: impl Iterator<Item = Operand>, to: Operand, bytes: usize) -> Verdict {
        let sources = from.map(|place| self.source(place, bytes)).collect::<Verdict<Vec<_>>>()?;
        let destination = self.destination(to, bytes)?;
        let is_safe = |&source: &Address| source == destination || !source.overlaps(destination, bytes);
        require!(sources.iter().all(is_safe), Overlap, "a source partly overlaps the destination");
        self.fill(destination, bytes, |memory, done| {
            let runs: Vec<_> = sources.iter().map(|source| memory.peek(source.skip(done))).collect();
            let bytes = runs.iter().map(|run| run.bytes).min().unwrap_or(usize::MAX);
            Ok(Run { bytes, content: Content::fold(runs.into_iter().map(|run| run.content), false)? })
        })
    }

    /// Writes `bytes`, a run at a time. `next` is told how many are done.
    fn fill(
        &mut self,
        at: Address,
        bytes: usize,
        next: impl Fn(&mut Memory, usize) -> Verdict<Run>,
    ) -> Verdict {
        let mut done = 0;
        while done < bytes {
            let run = next(&mut self.machine.memory, done)?;
            let length = run.bytes.min(bytes - done);
            let Machine { memory, clocks, .. } = self.machine;
            memory.write_anywhere(at.skip(done), Run { bytes: length, ..run }, &clocks[self.actor])?;
            done += length;
        }
        Ok(())
    }

    /// Finds `place`, and notes the read.
    fn source(&mut self, place: Operand, bytes: usize) -> Verdict<Address> {
        let address = self.locate(place, bytes)?;
        if let Operand::Message { rank, message, .. } | Operand::Offer { rank, message, .. } = place
            && self.script().writer(rank)? != self.actor
        {
            self.is_unreleased(self.number(message)?)?;
        }
        if address.area == Area::Buffers && address.owner != self.actor {
            self.etiquette.borrow();
        }
        self.machine.memory.read(address, bytes, &self.machine.clocks[self.actor])?;
        Ok(address)
    }

    fn destination(&mut self, place: Operand, bytes: usize) -> Verdict<Address> {
        match place {
            Operand::Message { rank, message, .. } => {
                require!(
                    self.script().writer(rank)? == self.actor,
                    ForeignWrite,
                    "a peer's message is written"
                );
                self.etiquette.write(message);
            }
            _ => require!(matches!(place, Operand::Output(_)), ForeignWrite, "an input is written"),
        }
        self.locate(place, bytes)
    }

    fn locate(&self, place: Operand, bytes: usize) -> Verdict<Address> {
        let script = self.script();
        let in_buffer =
            |owner, range: &Range<usize>, offset| (buffer(owner, range.start), range.len(), offset);
        let in_message = |owner, message, offset| {
            let (tier, capacity) = (script.plan.tier, script.task.capacity);
            let (number, swap) = (self.number(message)?, script.plan.swap);
            if let Swap::Parts(part) = swap {
                require!(offset % part + bytes <= part, OutOfBounds, "{place:?} spans two parts");
            }
            let (owner, offset) =
                swap.locate(owner, offset, self.machine.turns.is_swapped(self.machine.base, message));
            Ok((
                Address { owner, area: Area::payload(tier, number), offset: 0 },
                room(capacity, tier),
                offset,
            ))
        };
        let (start, room, offset) = match place {
            Operand::Input(offset) => in_buffer(self.actor, &script.input, offset),
            Operand::Output(offset) => in_buffer(self.actor, &script.output, offset),
            Operand::Scratch(_) => unreachable!("scratch memory is for several hosts"),
            Operand::Message { rank, message, offset } => in_message(script.writer(rank)?, message, offset)?,
            Operand::Offer { rank, message, offset, origin } => {
                let writer = script.writer(rank)?;
                self.etiquette.has_heard(writer)?;
                match &self.scripts[writer] {
                    lender if lender.plan.shares_input => in_buffer(writer, &lender.input, origin),
                    _ => in_message(writer, message, offset)?,
                }
            }
        };
        require!(offset + bytes <= room, OutOfBounds, "{place:?} has only {room} bytes");
        let is_whole = offset.is_multiple_of(script.width) && bytes.is_multiple_of(script.width);
        require!(is_whole, SplitElement, "an element has {} bytes", script.width);
        Ok(start.skip(offset))
    }

    fn write(&mut self, at: Address, run: Run) -> Verdict {
        self.machine.memory.write(at, run, &self.machine.clocks[self.actor])
    }

    /// A race would show only if a later call happened to reuse the place.
    fn is_unreleased(&self, number: u64) -> Verdict {
        require!(number >= self.released(), BadRelease, "a message is used after its release");
        Ok(())
    }

    fn released(&self) -> u64 {
        self.machine.flags[self.actor].released()
    }

    fn number(&self, message: usize) -> Verdict<u64> {
        require!(message < self.script().plan.rounds, OutOfBounds, "message {message} is the next call's");
        Ok(self.machine.base + message as u64)
    }

    fn others(&self) -> impl Iterator<Item = Actor> + use<> {
        (0..self.actor).chain(self.actor + 1..self.scripts.len())
    }

    fn script(&self) -> &'a Script {
        &self.scripts[self.actor]
    }
}

pub fn buffer(owner: Actor, offset: usize) -> Address {
    Address { owner, area: Area::Buffers, offset }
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
