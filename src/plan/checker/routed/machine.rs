//! What each step does across hosts, on a transport that buffers nothing.

use std::ops::Range;
use std::rc::Rc;

use super::bounds::{Access, accesses};
use crate::plan::checker::content::{Content, Run, Term};
use crate::plan::checker::fault::{Verdict, require};
use crate::plan::checker::machine::buffer;
use crate::plan::checker::memory::Memory;
use crate::plan::checker::order::{Actor, Clock};
use crate::plan::checker::script::Script;
use crate::plan::pairing::Pairing;
use crate::plan::{Kind, Operand, Step, Topology};

/// The address of the scratch memory, past both buffers.
const SCRATCH: usize = 1 << 60;

/// One end of a message.
struct End {
    actor: Actor,
    group: usize,
    range: Range<usize>,
    /// What a send tells of the actors that have started. Only a barrier keeps queue.
    news: Option<Clock>,
}

/// Transfers that have not been awaited.
#[derive(Default)]
struct Group {
    /// Their memory, and whether they write it.
    claims: Vec<(Range<usize>, bool)>,
    unpaired: usize,
    news: Vec<Clock>,
}

struct Machine<'a> {
    scripts: &'a [Script],
    memory: Memory,
    pairing: Pairing<End>,
    /// By actor, as are the clocks.
    groups: Vec<[Group; Topology::DEPTH]>,
    clocks: Vec<Clock>,
}

/// Runs scripts that keep their bounds, and returns what they leave behind.
pub fn run(scripts: &[Script]) -> Verdict<Memory> {
    let actors = scripts.len();
    let mut machine = Machine {
        scripts,
        memory: Memory::new(actors),
        pairing: Pairing::new(actors),
        groups: scripts.iter().map(|_| Default::default()).collect(),
        clocks: (0..actors).map(|actor| Clock::new(actor, actors)).collect(),
    };
    for (actor, Script { call, task, input, .. }) in scripts.iter().enumerate() {
        let content = Content::Data { call: *call, origin: 0, term: Term::Input(task.rank) };
        machine.store(actor, input.start, [Run { bytes: input.len(), content }])?;
    }
    let starts: Vec<_> = machine.clocks.iter().map(Clock::now).collect();

    let (mut next, mut moved) = (vec![0; actors], true);
    while std::mem::take(&mut moved) {
        for (actor, next) in next.iter_mut().enumerate() {
            while let Some(step) = scripts[actor].steps.get(*next)
                && machine
                    .step(actor, step)
                    .map_err(|fault| fault.within(format_args!("step {next} of actor {actor}, {step:?}")))?
            {
                (*next, moved) = (*next + 1, true);
            }
        }
    }
    for (actor, Script { steps, task, .. }) in scripts.iter().enumerate() {
        require!(next[actor] == steps.len(), Deadlock, "actor {actor} stays at step {}", next[actor]);
        let is_idle = machine.groups[actor].iter().all(|group| group.claims.is_empty());
        require!(is_idle, Race, "actor {actor} returns while a transfer is pending");
        let is_last = || starts.iter().all(|&start| machine.clocks[actor].follows(start));
        require!(task.kind != Kind::Barrier || is_last(), NoGreeting, "actor {actor} may leave too early");
    }
    Ok(machine.memory)
}

impl Machine<'_> {
    /// Returns whether the step is done. If not, it can be tried again.
    fn step(&mut self, actor: Actor, step: &Step) -> Verdict<bool> {
        let Script { call, ref task, ref operands, .. } = self.scripts[actor];
        let accesses = accesses(task, step, operands).into_iter();
        let ranges = accesses.map(|access| self.reach(actor, access)).collect::<Verdict<Vec<_>>>()?;
        match *step {
            Step::Await(group) => return Ok(self.finish(actor, group)),
            Step::Send { peer, group, .. } => self.post(actor, peer, true, group, &ranges[0])?,
            Step::Recv { peer, group, .. } => self.post(actor, peer, false, group, &ranges[0])?,
            Step::Seal(_) => self.store(actor, ranges[0].start, [seal(call, ranges[0].len())])?,
            Step::Verify(_) => {
                let (found, wanted) = (self.load(actor, &ranges[0]), seal(call, ranges[0].len()));
                let is_seal = found.len() == 1 && found[0].content == wanted.content;
                require!(is_seal, WrongContent, "{found:?} is no seal");
            }
            _ => {
                let (to, from) = ranges.split_last().expect("the step has a destination");
                self.compute(actor, step, from, to)?;
            }
        }
        Ok(true)
    }

    /// Finds the addresses of `access`, which no pending transfer may mind.
    fn reach(&self, actor: Actor, Access { place, bytes, writes, .. }: Access) -> Verdict<Range<usize>> {
        let start = match place {
            Operand::Input(offset) => self.scripts[actor].input.start + offset,
            Operand::Output(offset) => self.scripts[actor].output.start + offset,
            Operand::Scratch(offset) => SCRATCH + offset,
            _ => unreachable!("the bounds were checked"),
        };
        let range = start..start + bytes;
        let mut claims = self.groups[actor].iter().flat_map(|group| &group.claims);
        let is_free =
            claims.all(|(claimed, is_written)| !((writes || *is_written) && overlap(claimed, &range)));
        require!(is_free, Race, "a pending transfer is using {place:?}");
        Ok(range)
    }

    fn post(
        &mut self,
        actor: Actor,
        peer: usize,
        sends: bool,
        group: usize,
        range: &Range<usize>,
    ) -> Verdict {
        let kind = self.scripts[actor].task.kind;
        let pending = &mut self.groups[actor][group];
        pending.claims.push((range.clone(), !sends));
        pending.unpaired += 1;
        let news = (sends && kind == Kind::Barrier).then(|| self.clocks[actor].release());
        let other = if kind.is_collective() { peer } else { 1 - actor };
        let end = End { actor, group, range: range.clone(), news };
        let Some((send, receive)) = self.pairing.post(actor, other, sends, end) else { return Ok(()) };

        let (sent, room) = (send.range.len(), receive.range.len());
        let is_envelope = !kind.is_collective() && receive.range.start == SCRATCH;
        require!(
            sent == room || is_envelope && sent < room,
            Unpaired,
            "{sent} bytes meet a receive of {room}"
        );
        let runs = self.load(send.actor, &send.range);
        self.groups[send.actor][send.group].unpaired -= 1;
        let received = &mut self.groups[receive.actor][receive.group];
        received.unpaired -= 1;
        received.news.extend(send.news);
        self.store(receive.actor, receive.range.start, runs)
    }

    fn finish(&mut self, actor: Actor, group: usize) -> bool {
        let group = &mut self.groups[actor][group];
        if group.unpaired == 0 {
            std::mem::take(group).news.iter().for_each(|news| self.clocks[actor].acquire(news));
        }
        group.unpaired == 0
    }

    /// A copy, a conversion or a fold. What makes no sense is garbage, as padding may be.
    fn compute(&mut self, actor: Actor, step: &Step, from: &[Range<usize>], to: &Range<usize>) -> Verdict {
        let is_safe = |from| !overlap(from, to) || from == to && matches!(step, Step::Fold { .. });
        require!(from.iter().all(is_safe), Overlap, "a source overlaps the destination");
        let (partial, mut runs, mut done) = (self.scripts[actor].task.partial(), Vec::new(), 0);
        while done < from[0].len() {
            let sources: Vec<_> =
                from.iter().map(|from| self.memory.peek(buffer(actor, from.start + done))).collect();
            let bytes = sources.iter().fold(from[0].len() - done, |bytes, source| bytes.min(source.bytes));
            let mut contents = sources.into_iter().map(|source| source.content);
            runs.push(match *step {
                Step::Fold { wide, .. } => {
                    Run { bytes, content: Content::fold(contents, wide).unwrap_or(Content::Garbage) }
                }
                _ => convert(
                    step,
                    partial.growth,
                    Run { bytes, content: contents.next().expect("it has one") },
                )?,
            });
            done += bytes;
        }
        self.store(actor, to.start, runs)
    }

    fn load(&mut self, actor: Actor, range: &Range<usize>) -> Vec<Run> {
        let (mut runs, mut at) = (Vec::new(), range.start);
        while at < range.end {
            let Run { bytes, content } = self.memory.peek(buffer(actor, at));
            let bytes = bytes.min(range.end - at);
            runs.push(Run { bytes, content });
            at += bytes;
        }
        runs
    }

    fn store(&mut self, actor: Actor, mut at: usize, runs: impl IntoIterator<Item = Run>) -> Verdict {
        runs.into_iter().try_for_each(|run| {
            at += run.bytes;
            self.memory.write(buffer(actor, at - run.bytes), run, &self.clocks[actor])
        })
    }
}

/// What a copy or a conversion makes of `run`.
fn convert(step: &Step, growth: usize, run: Run) -> Verdict<Run> {
    let (times, over, wrap): (_, _, fn(_) -> _) = match step {
        Step::Widen { .. } => (growth, 1, Term::Widened),
        Step::Narrow { .. } => (1, growth, Term::Narrowed),
        _ => return Ok(run),
    };
    require!(run.bytes.is_multiple_of(over), SplitElement, "a partial is made of different things");
    let content = match run.content {
        Content::Data { call, origin, term } if origin.is_multiple_of(over) => {
            Content::Data { call, origin: origin * times / over, term: wrap(Rc::new(term)) }
        }
        _ => Content::Garbage,
    };
    Ok(Run { bytes: run.bytes * times / over, content })
}

fn seal(call: usize, bytes: usize) -> Run {
    Run { bytes, content: Content::Data { call, origin: 0, term: Term::Seal } }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
