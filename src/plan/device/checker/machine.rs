//! What each step does: the symbolic twin of the kernels and of the host's executor.

use std::ops::Range;

use oxccl_backend::abi::action::{COMBINE, GATHER, SCATTER};
use oxccl_backend::abi::step_flags::{DIRECT, REDUCES};
use oxccl_backend::abi::{self, Header, ITEM_BYTES, RING_SLOTS, SHORT_BUFFERS, SLOTS, edge_offset};

use super::script::Script;
use crate::plan::checker::case::Case;
use crate::plan::checker::content::{Content, Run, Term};
use crate::plan::checker::fault::{Verdict, require};
use crate::plan::checker::flags::Flags;
use crate::plan::checker::machine::buffer;
use crate::plan::checker::memory::{Address, Area, Memory};
use crate::plan::checker::order::{Actor, Clock};
use crate::plan::device::{InboxLayout, Message, Plan, Position, ranks_in};

/// A message that has been signalled, and not yet read.
struct Posted {
    tag: u64,
    bytes: usize,
    offers: bool,
    told: Clock,
}

/// One direction between two actors.
#[derive(Default)]
struct Edge {
    /// The slots that have been received, and sent.
    slots: [u64; 2],
    /// By slot of the ring, and then by short buffer and hop.
    posted: [Option<Posted>; SLOTS + 2 * SHORT_BUFFERS],
    credit: Flags,
}

/// One channel. It lasts from call to call, so each is checked against what earlier ones left behind.
pub struct Machine {
    layout: InboxLayout,
    memory: Memory,
    clocks: Vec<Clock>,
    /// By writer, then by reader.
    edges: Vec<Vec<Edge>>,
    /// What the counters started at.
    origin: u64,
    calls: u64,
}

/// How far an actor has got in a call.
#[derive(Default)]
struct Cursor {
    step: u32,
    was_direct: bool,
    /// A bit for each actor from which it has had a message.
    heard: u32,
}

impl Machine {
    pub fn new(case: &Case, origin: u64) -> Self {
        let (actors, edge) = (case.actors().len(), |_| Edge { slots: [origin; 2], ..Edge::default() });
        Self {
            layout: InboxLayout::new(case.size, case.slot),
            memory: Memory::new(actors),
            clocks: (0..actors).map(|actor| Clock::new(actor, actors)).collect(),
            edges: (0..actors).map(|_| (0..actors).map(edge).collect()).collect(),
            origin,
            calls: origin,
        }
    }

    /// Runs a call that all must finish. That orders nothing: an actor that could run ahead into the next call still
    /// races with those that it would leave behind.
    pub fn check(&mut self, scripts: &[Script]) -> Verdict {
        let blocked = self.run(scripts)?;
        require!(blocked.is_empty(), Deadlock, "these actors wait for ever, at these steps: {blocked:?}");
        let is_empty =
            |edge: &Edge| edge.slots[0] == edge.slots[1] && edge.posted.iter().all(Option::is_none);
        require!(self.edges.iter().flatten().all(is_empty), Unpaired, "a message is never read");
        self.calls += 1;
        Ok(())
    }

    /// Runs each actor as far as it can go, in turn. Returns those that never finish, each with its step.
    pub fn run(&mut self, scripts: &[Script]) -> Verdict<Vec<(Actor, u32)>> {
        let mut running: Vec<_> = (0..scripts.len()).map(|actor| (actor, Cursor::default())).collect();
        for (actor, cursor) in &mut running {
            Turn { machine: self, scripts, actor: *actor, cursor }.enter()?;
        }
        loop {
            let (mut moved, mut blocked) = (false, Vec::new());
            for (actor, mut cursor) in running {
                let start = cursor.step;
                let has_returned = Turn { machine: self, scripts, actor, cursor: &mut cursor }.advance();
                let has_returned = has_returned.map_err(|fault| {
                    let (step, program) = (cursor.step, scripts[actor].plan.program);
                    fault.within(format_args!("step {step} of actor {actor}, of {program:?}"))
                })?;
                moved |= has_returned || cursor.step > start;
                blocked.extend((!has_returned).then_some((actor, cursor)));
            }
            if !moved {
                return Ok(blocked.into_iter().map(|(actor, cursor)| (actor, cursor.step)).collect());
            }
            running = blocked;
        }
    }
}

/// A message of the current step, as one of its ends sees it.
#[derive(Clone, Copy)]
struct End {
    sends: bool,
    peer: Actor,
    message: Message,
    tag: u64,
    /// Its index in [`Edge::posted`].
    place: usize,
    /// The word that says that it has come, and its data.
    flag: Address,
    payload: Address,
}

/// A copy or a reduction.
struct Move {
    sources: Vec<Address>,
    destinations: Vec<Address>,
    bytes: usize,
}

/// One actor's turn at the machine.
struct Turn<'a> {
    machine: &'a mut Machine,
    scripts: &'a [Script],
    actor: Actor,
    cursor: &'a mut Cursor,
}

impl<'a> Turn<'a> {
    /// The caller fills its input.
    fn enter(&mut self) -> Verdict {
        let Script { call, rank, ref input, ref plan, .. } = *self.script();
        if plan.is_short() {
            // The short kernel does not interpret steps: it reads a few of their fields.
            let steps = plan.program.steps[..plan.program.length as usize].iter();
            let actions: Vec<_> = steps.map(|step| step.action).collect();
            let is_known = matches!(actions[..], [SCATTER, GATHER | COMBINE] | [SCATTER, COMBINE, GATHER]);
            require!(is_known && !plan.has_table(), Disagreement, "the short kernel cannot run {actions:?}");
        }
        let content = Content::Data { call, origin: 0, term: Term::Input(rank) };
        self.write(buffer(self.actor, input.start), input.len(), content)
    }

    /// Takes steps until one has to wait. Returns whether the call has returned instead.
    fn advance(&mut self) -> Verdict<bool> {
        let (plan, program) = (self.plan(), &self.plan().program);
        while self.cursor.step < if self.cursor.was_direct { program.prologue.into() } else { program.length }
        {
            if let Some(position) = plan.position(self.cursor.step)
                && !self.step(position)?
            {
                return Ok(false);
            }
            self.cursor.step += 1;
        }
        self.leave().map(|()| true)
    }

    /// The call returns: the caller looks at its output, and at once reuses both buffers.
    fn leave(&mut self) -> Verdict {
        let Script { output, expected, .. } = self.script();
        let has_heard_all = (self.cursor.heard | 1 << self.actor).count_ones() as usize == self.scripts.len();
        require!(has_heard_all || !self.is_collective(), NoGreeting, "it has heard {:b}", self.cursor.heard);
        self.machine.memory.compare(buffer(self.actor, output.start), output.len(), expected)?;
        self.write(buffer(self.actor, 0), usize::MAX, Content::Garbage)
    }

    /// Returns whether the step has run. If not, it can be tried again.
    fn step(&mut self, position: Position) -> Verdict<bool> {
        let mut ends = Vec::new();
        for peer in (0..self.scripts.len()).filter(|&peer| peer != self.actor) {
            for sends in [false, true] {
                match self.end(position, sends, peer)? {
                    Some(end) if self.awaited(&end).is_none() => return Ok(false),
                    end => ends.extend(end),
                }
            }
        }
        let mut all_offer = self.script().offers;
        for end in &ends {
            let told = self.awaited(end).flatten().cloned();
            told.inspect(|told| self.machine.clocks[self.actor].acquire(told));
            all_offer &= end.sends || self.receive(end)?;
        }
        let is_direct = position.step.flags & DIRECT != 0;
        self.cursor.was_direct |= is_direct && all_offer;
        if !is_direct || all_offer {
            let moves = self.moves(position, &ends)?;
            self.perform(&moves, position.step.flags & REDUCES != 0)?;
        }
        ends.iter().try_for_each(|end| self.signal(end, is_direct))?;
        Ok(true)
    }

    /// The step's message to `peer`, or from it.
    fn end(&self, position: Position, sends: bool, peer: Actor) -> Verdict<Option<End>> {
        let (plan, program, layout) = (self.plan(), &self.plan().program, self.machine.layout);
        let message = plan.message(position, sends, self.script().rank, self.scripts[peer].rank);
        let (writer, reader) = if sends { (self.actor, peer) } else { (peer, self.actor) };
        let [from, to] = [writer, reader].map(|actor| self.scripts[actor].rank);
        let (ring, calls) = (from - usize::from(self.is_collective() && from > to), self.machine.calls);
        let (start, slot) = (program.ring as usize, program.slot as usize);
        let in_inbox = |offset| Address { owner: reader, area: Area::Inbox, offset };

        if plan.is_short() {
            // Each hop has a message on every edge.
            let hop =
                (self.cursor.step + u32::from(sends)).checked_sub(1).filter(|&hop| hop + 1 < program.length);
            let Some(hop) = hop else { return Ok(None) };
            let message = message.unwrap_or(Message { slots: 0, note: 0, bytes: 0 });
            let index = calls as usize % 2 * 2 + hop as usize;
            let buffer = start + (ring * SHORT_BUFFERS + index / 2) * slot;
            let (at, room) = (buffer + hop as usize * slot / 4, slot / (program.length as usize - 1));
            within(buffer, slot, layout.short_start()..layout.collective_start())?;
            within(0, 2 * message.bytes.max(1).next_multiple_of(ITEM_BYTES), 0..room)?;
            let (tag, place) = (abi::short_tag(program.signature, calls).into(), SLOTS + index);
            let (flag, payload) = (in_inbox(at + slot / 2), in_inbox(at));
            return Ok(Some(End { sends, peer, message, tag, place, flag, payload }));
        }

        // The two ends of a transfer are two actors, even if they are one rank.
        let Some(message) = message.filter(|_| self.is_collective() || writer == 0) else { return Ok(None) };
        let slots = self.machine.edges[writer][reader].slots[usize::from(sends)];
        let (place, start) = (slots as usize % SLOTS, start + ring * RING_SLOTS * slot);
        let rings = match self.is_collective() {
            true => layout.collective_start()..layout.bytes(),
            false => InboxLayout::FLAG_BYTES..layout.short_start(),
        };
        within(start, RING_SLOTS * slot, rings)?;
        within(place, message.slots as usize, 0..RING_SLOTS)?;
        within(0, message.bytes, 0..message.slots as usize * slot)?;
        let tag = abi::tag(program.signature, calls, message.note, slots);
        let flag = in_inbox(edge_offset(self.is_collective(), from) + place * size_of::<Header>());
        Ok(Some(End { sends, peer, message, tag, place, flag, payload: in_inbox(start + place * slot) }))
    }

    /// `None` while the message, or the credit for it, has not come. Then what that tells, if anything.
    fn awaited(&self, end: &End) -> Option<Option<&Clock>> {
        if !end.sends {
            let posted = self.machine.edges[end.peer][self.actor].posted[end.place].as_ref();
            return posted.filter(|posted| posted.tag == end.tag).map(|posted| Some(&posted.told));
        }
        let edge = &self.machine.edges[self.actor][end.peer];
        match (edge.slots[1] + end.message.slots).saturating_sub(SLOTS as u64) {
            credit if credit <= self.machine.origin || self.plan().is_short() => Some(None),
            credit => edge.credit.granted(credit).map(Some),
        }
    }

    /// Returns whether the sender offers its buffers.
    fn receive(&mut self, end: &End) -> Verdict<bool> {
        let Machine { edges, memory, clocks, .. } = self.machine;
        let Posted { bytes, offers, .. } =
            edges[end.peer][self.actor].posted[end.place].take().expect("it has come");
        require!(bytes == end.message.bytes, Unpaired, "actor {} has sent {bytes} bytes", end.peer);
        self.cursor.heard |= 1 << end.peer;
        memory.read(end.flag, 1, &clocks[self.actor]).map(|()| offers)
    }

    fn moves(&self, position: Position, ends: &[End]) -> Verdict<Vec<Move>> {
        let (step, own) = (position.step, self.script().rank);
        let piece = |is_sent, rank| self.plan().piece(position, is_sent, rank);
        // Where the data of `rank` is, or where that for it goes: at `offset` of its buffer, or else in a message.
        let locate = |rank: usize, sends: bool, offset: usize, bytes: usize| {
            if self.is_collective() && (rank == own || step.flags & DIRECT != 0) {
                return self.in_buffer(rank, sends, offset, bytes);
            }
            let end = ends.iter().find(|end| end.sends == sends && self.scripts[end.peer].rank == rank);
            let end = end.filter(|end| end.message.bytes == bytes);
            require!(end.is_some(), Unpaired, "no message of {bytes} bytes is for rank {rank}");
            Ok(end.expect("it was checked above").payload)
        };
        let owners = if step.action == COMBINE { 1 << own } else { step.from | step.to };
        let pieces = ranks_in(owners).map(|rank| (rank, piece(step.action != GATHER, rank)));
        let new_move = |(rank, (offset, bytes))| {
            let deliver = |to| locate(to, true, piece(false, own).0, bytes);
            let (sources, destinations) = match step.action {
                SCATTER => (vec![self.in_buffer(self.actor, false, offset, bytes)?], vec![deliver(rank)?]),
                GATHER => (
                    vec![locate(rank, false, 0, bytes)?],
                    vec![self.in_buffer(self.actor, true, offset, bytes)?],
                ),
                _ => (
                    ranks_in(step.from)
                        .map(|from| locate(from, false, offset, bytes))
                        .collect::<Verdict<_>>()?,
                    ranks_in(step.to).map(deliver).collect::<Verdict<_>>()?,
                ),
            };
            Ok(Move { sources, destinations, bytes })
        };
        pieces.filter(|&(_, (_, bytes))| bytes > 0).map(new_move).collect()
    }

    fn in_buffer(&self, owner: Actor, is_output: bool, offset: usize, bytes: usize) -> Verdict<Address> {
        let Script { input, output, .. } = &self.scripts[owner];
        let width = oxccl_backend::DataType::ALL[usize::from(self.plan().program.data_type)].size();
        require!((offset | bytes).is_multiple_of(width), SplitElement, "an element has {width} bytes");
        let range = if is_output { output } else { input };
        within(offset, bytes, 0..range.len()).map(|()| buffer(owner, range.start + offset))
    }

    /// A kernel does the moves of a step at once, so only one in place may write what any of them reads.
    fn perform(&mut self, moves: &[Move], reduces: bool) -> Verdict {
        let Machine { memory, clocks, .. } = self.machine;
        for (index, Move { sources, destinations, bytes }) in moves.iter().enumerate() {
            for (other, to) in
                moves.iter().enumerate().flat_map(|(i, it)| it.destinations.iter().map(move |to| (i, to)))
            {
                let is_safe = |from: &Address| {
                    let is_apart =
                        from.offset + bytes <= to.offset || to.offset + moves[other].bytes <= from.offset;
                    is_apart || (from.owner, from.area) != (to.owner, to.area) || from == to && other == index
                };
                require!(sources.iter().all(is_safe), Overlap, "{to:?} overlaps a source");
            }
            require!(reduces || sources.len() == 1, WrongContent, "a copy has {} sources", sources.len());
            sources.iter().try_for_each(|&source| memory.read(source, *bytes, &clocks[self.actor]))?;
            let mut done = 0;
            while done < *bytes {
                let runs: Vec<_> = sources.iter().map(|source| memory.peek(source.skip(done))).collect();
                let bytes = runs.iter().map(|run| run.bytes).fold(bytes - done, usize::min);
                let content = match reduces {
                    true => Content::reduce(runs.into_iter().map(|run| run.content), false)?,
                    false => runs[0].content.clone(),
                };
                for to in destinations {
                    memory.write_anywhere(
                        to.skip(done),
                        Run { bytes, content: content.clone() },
                        &clocks[self.actor],
                    )?;
                }
                done += bytes;
            }
        }
        Ok(())
    }

    fn signal(&mut self, end: &End, is_direct: bool) -> Verdict {
        let (is_short, offers) = (self.plan().is_short(), self.script().offers);
        if end.sends || is_short {
            // The receiver of a short message clears it.
            self.write(end.flag, 1, Content::Garbage)?;
        }
        let Machine { edges, clocks, .. } = self.machine;
        let edge =
            if end.sends { &mut edges[self.actor][end.peer] } else { &mut edges[end.peer][self.actor] };
        edge.slots[usize::from(end.sends)] += if is_short { 0 } else { end.message.slots };
        if end.sends {
            let posted =
                Posted { tag: end.tag, bytes: end.message.bytes, offers, told: clocks[self.actor].release() };
            require!(
                edge.posted[end.place].replace(posted).is_none(),
                Race,
                "an unread message is overwritten"
            );
        } else if !is_short && !is_direct {
            // The kernels leave a direct step's credit to the next step.
            edge.credit.release(edge.slots[0], &mut clocks[self.actor]);
        }
        Ok(())
    }

    fn write(&mut self, at: Address, bytes: usize, content: Content) -> Verdict {
        self.machine.memory.write_anywhere(at, Run { bytes, content }, &self.machine.clocks[self.actor])
    }

    fn is_collective(&self) -> bool {
        self.plan().program.channel == 0
    }

    fn plan(&self) -> &'a Plan {
        &self.script().plan
    }

    fn script(&self) -> &'a Script {
        &self.scripts[self.actor]
    }
}

fn within(start: usize, length: usize, room: Range<usize>) -> Verdict {
    require!(
        room.start <= start && start + length <= room.end,
        OutOfBounds,
        "{length} at {start} is not in {room:?}"
    );
    Ok(())
}
