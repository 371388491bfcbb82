//! What each step does: the symbolic twin of the host executor.

mod compression;
mod exchanges;
mod transfers;

use std::rc::Rc;

use super::content::{Content, Run, Term};
use super::fault::{Verdict, require};
use super::memory::{Address, Area, Memory};
use super::order::{Actor, Clock, Epoch};
use super::script::Script;
use crate::plan::pairing::Pairing;
use crate::plan::{Kind, Link, Operand, Step};
use exchanges::Outbox;
use transfers::{End, Group};

/// The address of the scratch memory, past both buffers.
const SCRATCH: usize = 1 << 60;

/// One communicator. It lasts from call to call, so each is checked against what earlier ones left behind.
pub struct Machine {
    memory: Memory,
    pairing: Pairing<End>,
    /// The rest is by rank.
    clocks: Vec<Clock>,
    outboxes: Vec<Outbox>,
    groups: Vec<[Group; Link::MAX_DEPTH]>,
    /// When it entered the current call.
    entries: Vec<Epoch>,
}

impl Machine {
    pub fn new(ranks: usize) -> Self {
        let clocks: Vec<_> = (0..ranks).map(|rank| Clock::new(rank, ranks)).collect();
        Self {
            memory: Memory::new(ranks),
            pairing: Pairing::new(ranks),
            outboxes: (0..ranks).map(|_| Outbox::default()).collect(),
            groups: (0..ranks).map(|_| Default::default()).collect(),
            entries: clocks.iter().map(Clock::now).collect(),
            clocks,
        }
    }
}

/// One rank's turn at the machine.
pub struct Turn<'a> {
    pub machine: &'a mut Machine,
    pub scripts: &'a [Script],
    pub rank: Actor,
}

impl<'a> Turn<'a> {
    /// The caller fills its input.
    pub fn enter(&mut self) -> Verdict {
        let Script { call, ref input, .. } = *self.script();
        self.machine.entries[self.rank] = self.machine.clocks[self.rank].now();
        let content = Content::Data { call, origin: 0, term: Term::Input(self.rank) };
        self.store(buffer(self.rank, input.start), [Run { bytes: input.len(), content }])
    }

    /// Returns whether the step is done. If not, it can be tried again.
    pub fn step(&mut self, step: &Step) -> Verdict<bool> {
        let (Script { task, operands, .. }, own) = (self.script(), self.rank);
        match *step {
            Step::Copy { from, to, bytes } => self.copy(from, to, bytes)?,
            Step::Reduce { ref sources, to, bytes, wide } => {
                self.reduce(&operands[sources.clone()], to, bytes, wide)?
            }
            Step::Convert { from, to, bytes, widens } => self.convert(from, to, bytes, widens)?,
            Step::Compress { from, to, bytes, wide, compression } => {
                self.compress((from, to), bytes, wide, compression)?
            }
            Step::Decompress { from, to, bytes, compression } => {
                self.decompress(None, &[from], (to, bytes), compression)?
            }
            Step::ReduceCompressed { ref sources, to, bytes, wide, compression } => {
                let sources = &operands[sources.clone()];
                self.decompress(Some((sources[0], wide)), &sources[1..], (to, bytes), compression)?
            }
            Step::CopyAll { message, offset, origin, bytes } => {
                for rank in (0..task.size).filter(|&rank| rank != own) {
                    self.copy(
                        Operand::Offer { rank, message, offset, origin },
                        Operand::Output(rank * bytes),
                        bytes,
                    )?;
                }
            }
            Step::ReduceAll { message, offset, origin, to, bytes } => {
                let source = |rank| match rank == own {
                    true => Operand::Input(origin),
                    false => Operand::Offer { rank, message, offset, origin },
                };
                self.reduce(&(0..task.size).map(source).collect::<Vec<_>>(), to, bytes, false)?;
            }
            Step::Begin(exchange) => self.begin(exchange)?,
            Step::Claim(message) => return self.claim(message),
            Step::Signal(message) => self.signal(message)?,
            Step::Wait { ref ranks, message } => return self.wait(ranks.clone(), message),
            Step::Release(message) => self.release(message)?,
            Step::Drain(message) => return self.drain(message),
            Step::End => self.end()?,
            Step::Send { peer, from, bytes, group } => self.post(true, peer, from, bytes, group)?,
            Step::Recv { peer, to, bytes, group } => self.post(false, peer, to, bytes, group)?,
            Step::Await(group) => return self.finish(group),
            Step::Flush => {}
        }
        Ok(true)
    }

    /// The call returns: the caller takes its output into `results`, and at once reuses both buffers.
    pub fn leave(&mut self, results: &mut Memory) -> Verdict {
        let (Script { task, output, .. }, clock) = (self.script(), self.machine.clocks[self.rank].clone());
        require!(!self.is_in_exchange(), BadRelease, "an exchange has not ended");
        require!(self.machine.groups[self.rank].iter().all(Group::is_idle), Race, "a transfer is pending");
        let is_last = self.machine.entries.iter().all(|&entry| clock.follows(entry));
        require!(task.kind != Kind::Barrier || is_last, NoGreeting, "the rank may leave too early");

        let mut at = buffer(self.rank, output.start);
        for run in self.load(at, output.len()) {
            at = at.skip(run.bytes);
            results.write(Address { offset: at.offset - run.bytes, ..at }, run, &clock)?;
        }
        self.store(buffer(self.rank, 0), [Run { bytes: usize::MAX, content: Content::Garbage }])
    }

    fn copy(&mut self, from: Operand, to: Operand, bytes: usize) -> Verdict {
        let (source, destination) = (self.source(from, bytes)?, self.destination(to, bytes)?);
        require!(!source.overlaps(destination, bytes), Overlap, "a copy overlaps itself");
        let runs = self.load(source, bytes);
        self.store(destination, runs)
    }

    /// What makes no sense is garbage, as padding may be.
    fn reduce(&mut self, from: &[Operand], to: Operand, bytes: usize, wide: bool) -> Verdict {
        let sources = from.iter().map(|&operand| self.source(operand, bytes)).collect::<Verdict<Vec<_>>>()?;
        let destination = self.destination(to, bytes)?;
        let is_safe = |&source: &Address| source == destination || !source.overlaps(destination, bytes);
        require!(sources.iter().all(is_safe), Overlap, "a source partly overlaps the destination");
        let (mut results, mut done) = (Vec::new(), 0);
        while done < bytes {
            let runs: Vec<_> =
                sources.iter().map(|source| self.machine.memory.peek(source.skip(done))).collect();
            let bytes = runs.iter().fold(bytes - done, |bytes, run| bytes.min(run.bytes));
            let content = Content::reduce(runs.into_iter().map(|run| run.content), wide);
            results.push(Run { bytes, content: content.unwrap_or(Content::Garbage) });
            done += bytes;
        }
        self.store(destination, results)
    }

    fn convert(&mut self, from: Operand, to: Operand, bytes: usize, widens: bool) -> Verdict {
        let growth = self.script().task.partial().growth;
        let (times, over, wrap): (_, _, fn(_) -> _) =
            if widens { (growth, 1, Term::Widened) } else { (1, growth, Term::Narrowed) };
        let (source, destination) = (self.source(from, bytes * over)?, self.destination(to, bytes * times)?);
        let is_apart = are_apart((source, bytes * over), (destination, bytes * times));
        require!(is_apart, Overlap, "a conversion overlaps itself");
        let (mut results, mut start) = (Vec::new(), 0);
        for Run { bytes, content } in self.load(source, bytes * over) {
            let content = match content {
                Content::Data { call, origin, term }
                    if [start, bytes, origin].iter().all(|at| at % over == 0) =>
                {
                    Content::Data { call, origin: origin * times / over, term: wrap(Rc::new(term)) }
                }
                _ => Content::Garbage,
            };
            results.push(Run { bytes: ((start + bytes) / over - start / over) * times, content });
            start += bytes;
        }
        self.store(destination, results)
    }

    /// Finds an operand that is read, and notes the read.
    fn source(&mut self, operand: Operand, bytes: usize) -> Verdict<Address> {
        let address = self.locate(operand, bytes, false)?;
        self.machine.memory.read(address, bytes, &self.machine.clocks[self.rank])?;
        Ok(address)
    }

    fn destination(&mut self, operand: Operand, bytes: usize) -> Verdict<Address> {
        self.locate(operand, bytes, true)
    }

    fn locate(&self, operand: Operand, bytes: usize, writes: bool) -> Verdict<Address> {
        let address = buffer(
            self.rank,
            match operand {
                Operand::Input(offset) => self.script().input.start + offset,
                Operand::Output(offset) => self.script().output.start + offset,
                Operand::Scratch(offset) => SCRATCH + offset,
                Operand::Message { rank, message, offset } => {
                    return self.locate_message(rank, message, offset, bytes, writes);
                }
                Operand::Offer { rank, message, offset, origin } => {
                    return self.locate_offer(rank, message, (offset, origin), bytes);
                }
            },
        );
        let is_free = self.machine.groups[self.rank].iter().all(|group| group.allows(address, bytes, writes));
        require!(is_free, Race, "a pending transfer is using {operand:?}");
        Ok(address)
    }

    fn load(&mut self, at: Address, bytes: usize) -> Vec<Run> {
        let (mut runs, mut done) = (Vec::new(), 0);
        while done < bytes {
            let run = self.machine.memory.peek(at.skip(done));
            let length = run.bytes.min(bytes - done);
            runs.push(Run { bytes: length, ..run });
            done += length;
        }
        runs
    }

    fn store(&mut self, at: Address, runs: impl IntoIterator<Item = Run>) -> Verdict {
        let (Machine { memory, clocks, .. }, mut done) = (&mut *self.machine, 0);
        runs.into_iter().try_for_each(|run| {
            let start = at.skip(done);
            done += run.bytes;
            memory.write_anywhere(start, run, &clocks[self.rank])
        })
    }

    fn script(&self) -> &'a Script {
        &self.scripts[self.rank]
    }
}

/// For two ranges of one rank's buffers.
fn are_apart((first, bytes): (Address, usize), (second, more): (Address, usize)) -> bool {
    first.offset + bytes <= second.offset || second.offset + more <= first.offset
}

pub fn buffer(owner: Actor, offset: usize) -> Address {
    Address { owner, area: Area::Buffers, offset }
}
