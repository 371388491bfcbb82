//! Runs a program on the CPU: for a rank with no GPU, and for calls that kernels cannot make.
//!
//! It speaks the protocol of `kernels/steps.h` and `kernels/short.h`, and never blocks on a peer.

use std::mem::offset_of;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{Ordering, fence};

use oxccl_backend::abi::{
    self, ChannelState, Counters, Edge, Gate, Header, ITEM_BYTES, MAX_RANKS, RING_SLOTS, SHORT_BUFFERS,
    SLOTS, State, action, edge_offset, step_flags,
};
use oxccl_backend::{Device, Error, Queue, ReduceOp, Reduction, Result, Reuse, error};
use oxccl_os::process::lock;

use super::location::Location;
use crate::memory::{Controls, Pointers, Scratch};
use crate::plan::call::Call;
use crate::plan::device::{Message, Plan, Position, ranks_in};

/// What the host needs to run a program.
#[derive(Clone, Copy)]
pub(crate) struct RunContext<'a> {
    pub call: &'a Call,
    pub scratch: &'a Mutex<Scratch>,
    /// For the inboxes and the state that are in device memory.
    pub device: Option<&'a dyn Device>,
    /// Whether a replay may start while the program runs.
    pub locks_channel: bool,
    pub rank: usize,
    pub size: usize,
    pub cpu: &'a dyn Queue,
}

/// A program that has started. It keeps its memory from call to call.
pub(crate) struct HostRun {
    plan: Plan,
    next_step: u32,
    counters: Option<Counters>,
    controls: Controls,
    /// For each source that the CPU cannot read where it lies, and then for a result.
    buffers: [Vec<u8>; MAX_RANKS + 1],
    /// A short message with its tags, and without.
    words: Vec<u64>,
    payload: Vec<u32>,
}

/// One attempt at a step.
struct Attempt<'a> {
    run: &'a mut HostRun,
    context: RunContext<'a>,
    pointers: Pointers,
    position: Position,
    counters: Counters,
    rank: usize,
    /// By peer: where its message is, and its scalar.
    received: [(Location<'a>, u64); MAX_RANKS],
}

/// For a program that finds its channel locked.
pub(crate) fn overlap_error(rank: usize) -> Error {
    error!(
        InvalidUsage,
        "rank {rank} replayed a graph while another call of the same communicator was running: use one queue for both, \
         or make one wait for the other"
    )
}

impl HostRun {
    pub fn new(plan: Plan, controls: Controls, previous: Option<Self>) -> Self {
        let (buffers, words, payload) =
            previous.map(|run| (run.buffers, run.words, run.payload)).unwrap_or_default();
        Self { plan, next_step: 0, counters: None, controls, buffers, words, payload }
    }

    pub fn is_finished(&self) -> bool {
        self.next_step == self.plan.program.length
    }

    /// Runs the next step, unless it has to wait. Returns whether it has run.
    ///
    /// # Safety
    /// The call is that of the plan, its buffers are valid, and no kernel is running on its channel.
    pub unsafe fn step(&mut self, context: RunContext<'_>) -> Result<bool> {
        // The rank may have got a GPU since the last step, or mapped a peer's.
        let mut pointers = [ptr::null_mut(); _];
        lock(context.scratch).route(&mut self.plan.program, false, &mut pointers)?;
        let channel =
            offset_of!(State, channels) + usize::from(self.plan.program.channel) * size_of::<ChannelState>();
        let state = Location { address: pointers[2 * MAX_RANKS], device: context.device }.at(channel);
        let mut counters = self.counters.unwrap_or_default();
        let has_host = state.at(offset_of!(ChannelState, has_host));
        if self.counters.is_none() {
            if context.locks_channel {
                let mut has_kernel = [0];
                // SAFETY: both words are in the state. Either this sees a kernel's flag, or that sees this one.
                unsafe {
                    has_host.store(&[1])?;
                    state.at(offset_of!(ChannelState, has_kernel)).load(&mut has_kernel)?;
                }
                let report = &self.controls.of(context.rank).reports[usize::from(self.plan.program.channel)];
                if has_kernel != [0] || report.overlapped.load(Ordering::Acquire) != 0 {
                    return Err(overlap_error(context.rank));
                }
            }
            // SAFETY: a channel's state starts with its counters.
            unsafe { state.load(bytemuck::cast_slice_mut(std::slice::from_mut(&mut counters)))? };
            self.counters = Some(counters);
        }
        if let Some(position) = self.plan.position(self.next_step) {
            let received = [(Location::on_host(ptr::null_mut()), context.call.scale); _];
            let mut attempt =
                Attempt { run: self, context, pointers, position, counters, rank: context.rank, received };
            // SAFETY: the plan keeps within the call's buffers and the inboxes, and the flags say whose turn it is.
            unsafe {
                if !attempt.is_ready(context.size)? {
                    return Ok(false);
                }
                attempt.move_data()?;
                attempt.signal(context.size)?;
            }
            counters = attempt.counters;
        }
        (self.counters, self.next_step) = (Some(counters), self.next_step + 1);
        if self.is_finished() {
            counters.calls = counters.calls.wrapping_add(1);
            // SAFETY: as for the load.
            unsafe { state.store(bytemuck::cast_slice(std::slice::from_ref(&counters)))? };
            if context.locks_channel {
                // SAFETY: as for the first store.
                unsafe { has_host.store(&[0])? };
            }
        }
        Ok(true)
    }
}

// The safety condition of each method is that of `HostRun::step`.
impl<'a> Attempt<'a> {
    fn plan(&self) -> &Plan {
        &self.run.plan
    }

    fn message(&self, sends: bool, peer: usize) -> Option<Message> {
        let step = self.position.step;
        if !self.plan().is_short() {
            return self.plan().message(self.position, sends, self.rank, peer);
        }
        // Each hop of the short protocol has a message on every edge.
        let is_hop = match step.action {
            action::SCATTER => sends,
            action::GATHER => !sends,
            _ => !sends || step.to != 1 << self.rank,
        };
        let empty = Message { slots: 0, note: 0, bytes: 0 };
        let bytes =
            self.plan().message(self.position, sends, self.rank, peer).map_or(0, |message| message.bytes);
        (is_hop && peer != self.rank).then_some(Message { bytes, ..empty })
    }

    fn inbox(&self, rank: usize, is_pinned: bool) -> Location<'a> {
        match is_pinned {
            true => Location::on_host(self.pointers[MAX_RANKS + rank]),
            false => Location { address: self.pointers[rank], device: self.context.device },
        }
    }

    fn inbox_of(&self, peer: usize) -> Location<'a> {
        self.inbox(peer, self.plan().program.to_pinned >> peer & 1 == 1)
    }

    fn slots(&self, sends: bool, peer: usize) -> u64 {
        self.counters.slots[usize::from(sends)][peer]
    }

    fn edge(&self, inbox: Location<'a>, writer: usize) -> Location<'a> {
        inbox.at(edge_offset(self.plan().program.channel == 0, writer))
    }

    /// The header and the payload of the next message to or from `peer`.
    fn slot(&self, inbox: Location<'a>, sends: bool, peer: usize) -> (Location<'a>, Location<'a>) {
        let (program, slot) = (&self.plan().program, self.slots(sends, peer) as usize % SLOTS);
        let (writer, reader) = if sends { (self.rank, peer) } else { (peer, self.rank) };
        let ring = writer - usize::from(program.channel == 0 && writer > reader);
        let payload = program.ring as usize + (ring * RING_SLOTS + slot) * program.slot as usize;
        (self.edge(inbox, writer).at(slot * size_of::<Header>()), inbox.at(payload))
    }

    fn tag(&self, message: Message, sends: bool, peer: usize) -> u64 {
        abi::tag(self.plan().program.signature, self.counters.calls, message.note, self.slots(sends, peer))
    }

    fn gate(&self, rank: usize, is_for_credit: bool, peer: usize) -> &Gate {
        &self.run.controls.of(rank).gates[usize::from(self.plan().program.channel != 0)]
            [usize::from(is_for_credit)][peer]
    }

    /// Looks at every edge, so that the watchdog hears of each that is not ready.
    unsafe fn is_ready(&mut self, size: usize) -> Result<bool> {
        let mut are_ready = true;
        for (sends, peer) in (0..size).flat_map(|peer| [(false, peer), (true, peer)]) {
            let Some(message) = self.message(sends, peer) else { continue };
            // SAFETY: the condition is the same.
            let is_ready = unsafe {
                match self.plan().is_short() {
                    true => sends || self.poll_short(message, peer)?,
                    false => self.poll(message, sends, peer)?,
                }
            };
            if !is_ready {
                let (program, control) = (&self.plan().program, self.run.controls.of(self.rank));
                let report = &control.reports[usize::from(program.channel)];
                report.step.store(self.run.next_step.into(), Ordering::Relaxed);
                report.signature.store(program.signature, Ordering::Relaxed);
                (0..2).for_each(|word| {
                    report.description[word].store(program.description[word], Ordering::Relaxed)
                });
                // Last, or a peer could take the previous call's signature for a disagreement.
                report.call.store(self.counters.calls.wrapping_add(1), Ordering::Release);
            }
            self.gate(self.rank, sends, peer).closed.store((!is_ready).into(), Ordering::Release);
            are_ready &= is_ready;
        }
        Ok(are_ready)
    }

    unsafe fn poll(&mut self, message: Message, sends: bool, peer: usize) -> Result<bool> {
        let (program, slots) = (self.plan().program, self.slots(sends, peer));
        let mut differs = false;
        for (is_pinned, writers) in [(true, program.from_pinned), (false, program.from_device)] {
            if writers >> peer & 1 == 0 {
                continue;
            }
            let inbox = self.inbox(self.rank, is_pinned);
            if sends {
                let mut credit = [0];
                // SAFETY: the word is in the inbox's flags.
                unsafe { self.edge(inbox, peer).at(offset_of!(Edge, credit)).load(&mut credit)? };
                if (credit[0].wrapping_sub(slots) as i64) + SLOTS as i64 >= message.slots as i64 {
                    return Ok(true);
                }
                continue;
            }
            let (at, payload) = self.slot(inbox, false, peer);
            let read = || -> Result<Header> {
                let mut words = [0; size_of::<Header>() / 8];
                // SAFETY: the header is in the inbox's flags.
                unsafe { at.load(&mut words) }.map(|()| bytemuck::cast(words))
            };
            let header = read()?;
            if header.tag == self.tag(message, false, peer) {
                // The other words may have been read before the tag was set.
                let scale = if self.context.call.op == ReduceOp::PreMulSum { read()?.scale } else { 0 };
                self.received[peer] = (payload, scale);
                return Ok(true);
            }
            if header.number == slots.wrapping_add(1) {
                differs = (header.note, header.signature) != (message.note, program.signature);
                let notes = &self.gate(self.rank, false, peer).notes;
                notes[0].store(message.note, Ordering::Relaxed);
                notes[1].store(header.note, Ordering::Relaxed);
            }
        }
        self.gate(self.rank, sends, peer).differs.store(differs.into(), Ordering::Relaxed);
        Ok(false)
    }

    /// The halves of the short buffer to or from `peer`, and how many words of each the message takes.
    fn short_buffer(&self, message: Message, sends: bool, peer: usize) -> ([Location<'a>; 2], usize) {
        let program = &self.plan().program;
        let (writer, reader) = if sends { (self.rank, peer) } else { (peer, self.rank) };
        let hop = self.run.next_step as usize - usize::from(!sends);
        let buffer =
            (writer - usize::from(writer > reader)) * SHORT_BUFFERS + self.counters.calls as usize % 2;
        let slot = program.slot as usize;
        let start = self.inbox_of(reader).at(program.ring as usize + buffer * slot + hop * slot / 4);
        ([start, start.at(slot / 2)], 2 * message.bytes.div_ceil(ITEM_BYTES).max(1))
    }

    fn short_tag(&self) -> u64 {
        abi::short_tag(self.plan().program.signature, self.counters.calls).into()
    }

    /// Decodes the message into the peer's buffer, if all of it has come.
    unsafe fn poll_short(&mut self, message: Message, peer: usize) -> Result<bool> {
        let ((halves, count), tag) = (self.short_buffer(message, false, peer), self.short_tag());
        let HostRun { buffers, words, .. } = &mut *self.run;
        words.resize(count, 0);
        buffers[peer].resize(count / 2 * ITEM_BYTES, 0);
        for (half, location) in halves.into_iter().enumerate() {
            // SAFETY: the planner keeps a short message within its buffer.
            unsafe { location.load(words)? };
            if words.iter().any(|word| word >> 32 != tag) {
                return Ok(false);
            }
            for (index, &word) in words.iter().enumerate() {
                buffers[peer][index / 2 * ITEM_BYTES + half * 8 + index % 2 * 4..][..4]
                    .copy_from_slice(&(word as u32).to_ne_bytes());
            }
        }
        self.received[peer].0 = Location::on_host(buffers[peer].as_mut_ptr());
        Ok(true)
    }

    unsafe fn send_short(&mut self, message: Message, peer: usize, source: Location<'a>) -> Result<()> {
        let ((halves, count), tag) = (self.short_buffer(message, true, peer), self.short_tag());
        let HostRun { words, payload, .. } = &mut *self.run;
        payload.clear();
        payload.resize(2 * count, 0);
        // SAFETY: the source has the message's bytes, the payload has room for them, and so has the short buffer.
        unsafe {
            source.copy_to(Location::on_host(payload.as_mut_ptr().cast()), message.bytes)?;
            for (half, location) in halves.into_iter().enumerate() {
                let word =
                    |index: usize| tag << 32 | u64::from(payload[index / 2 * 4 + half * 2 + index % 2]);
                words.clear();
                words.extend((0..count).map(word));
                location.store(words)?;
            }
        }
        Ok(())
    }

    /// A piece of the input, or else of the output, and its length.
    fn own_piece(&self, is_sent: bool, rank: usize) -> (Location<'a>, usize) {
        let (call, (offset, bytes)) = (self.context.call, self.plan().piece(self.position, is_sent, rank));
        let address = if is_sent { call.input.address } else { call.output.address };
        let device = call.device().filter(|device| bytes > 0 && !device.is_host_memory(address));
        (Location { address, device }.at(offset), bytes)
    }

    fn is_own(&self, rank: usize) -> bool {
        rank == self.rank && self.plan().program.channel == 0
    }

    unsafe fn move_data(&mut self) -> Result<()> {
        let step = self.position.step;
        // This executor offers no buffers, so no rank moves data in a direct step.
        if step.flags & step_flags::DIRECT != 0 {
            return Ok(());
        }
        // SAFETY: the condition is the same.
        unsafe {
            match step.action {
                action::GATHER => ranks_in(step.from).try_for_each(|peer| {
                    let (output, bytes) = self.own_piece(false, peer);
                    self.received[peer].0.copy_to(output, bytes)
                }),
                action::SCATTER => {
                    ranks_in(step.to).try_for_each(|peer| self.deliver(self.own_piece(true, peer), peer))
                }
                _ => {
                    let combined = self.combine()?;
                    ranks_in(step.to).try_for_each(|peer| self.deliver(combined, peer))
                }
            }
        }
    }

    unsafe fn combine(&mut self) -> Result<(Location<'a>, usize)> {
        let (step, (own, bytes), call) =
            (self.position.step, self.own_piece(true, self.rank), self.context.call);
        let mut sources = [ptr::null(); MAX_RANKS];
        for rank in ranks_in(step.from) {
            let mut source = if rank == self.rank { own } else { self.received[rank].0 };
            if step.flags & step_flags::REDUCES == 0 || bytes == 0 {
                return Ok((source, bytes));
            }
            if source.device.is_some() {
                self.run.buffers[rank].resize(bytes, 0);
                let buffer = Location::on_host(self.run.buffers[rank].as_mut_ptr());
                // SAFETY: both have the piece's bytes.
                unsafe { std::mem::replace(&mut source, buffer).copy_to(buffer, bytes)? };
            }
            sources[rank] = source.address.cast_const();
        }
        self.run.buffers[MAX_RANKS].resize(bytes, 0);
        let destination = self.run.buffers[MAX_RANKS].as_mut_ptr();
        let reduction = Reduction {
            data_type: call.data_type,
            op: call.op,
            sources: &sources[..step.from.count_ones() as usize],
            scales: &self.received.map(|(_, scale)| scale)[..step.from.count_ones() as usize],
            destination,
            count: bytes / call.data_type.size(),
            reuse: Reuse::Soon,
        };
        // SAFETY: a step that reduces has a source from every rank, and all are host memory of `bytes` now.
        unsafe { self.context.cpu.reduce(&reduction) }.map(|()| (Location::on_host(destination), bytes))
    }

    unsafe fn deliver(&mut self, (source, bytes): (Location<'a>, usize), peer: usize) -> Result<()> {
        // SAFETY: the output has this piece, and a ring has room for any that has credit.
        unsafe {
            match self.message(true, peer) {
                _ if self.is_own(peer) => source.copy_to(self.own_piece(false, peer).0, bytes),
                Some(message) if self.plan().is_short() => self.send_short(message, peer, source),
                Some(_) => source.copy_to(self.slot(self.inbox_of(peer), true, peer).1, bytes),
                None => Ok(()),
            }
        }
    }

    unsafe fn signal(&mut self, size: usize) -> Result<()> {
        for (sends, peer) in (0..size).flat_map(|peer| [(false, peer), (true, peer)]) {
            let Some(message) = self.message(sends, peer) else { continue };
            // SAFETY: the condition is the same.
            unsafe {
                match self.plan().is_short() {
                    true => self.end_short(message, sends, peer)?,
                    false => self.signal_edge(message, sends, peer)?,
                }
            }
        }
        Ok(())
    }

    /// Clears a message that has been read, or sends the empty one to a peer that has had no data.
    unsafe fn end_short(&mut self, message: Message, sends: bool, peer: usize) -> Result<()> {
        let (halves, count) = self.short_buffer(message, sends, peer);
        // SAFETY: the words are those that were read, and an empty message has no source.
        unsafe {
            if !sends {
                self.run.words.clear();
                self.run.words.resize(count, 0);
                halves.into_iter().try_for_each(|half| half.store(&self.run.words))?;
            } else if self.position.step.to >> peer & 1 == 0 {
                self.send_short(message, peer, Location::on_host(ptr::null_mut()))?;
            }
        }
        Ok(())
    }

    unsafe fn signal_edge(&mut self, message: Message, sends: bool, peer: usize) -> Result<()> {
        let (inbox, slots) = (self.inbox_of(peer), self.slots(sends, peer));
        let after = slots.wrapping_add(message.slots);
        // SAFETY: the words are in the inbox's flags.
        unsafe {
            if sends {
                let (at, _) = self.slot(inbox, true, peer);
                let (signature, scale) = (self.plan().program.signature, self.context.call.scale);
                let header = Header {
                    number: slots.wrapping_add(1),
                    signature,
                    note: message.note,
                    scale,
                    ..Header::default()
                };
                at.at(size_of::<u64>()).store(&bytemuck::cast::<_, [u64; 8]>(header)[1..])?;
                at.store(&[self.tag(message, true, peer)])?;
            } else {
                self.edge(inbox, self.rank).at(offset_of!(Edge, credit)).store(&[after])?;
            }
        }
        // Either a peer that waits with no kernel sees the flag after it has closed its gate, or this sees what it wants.
        fence(Ordering::SeqCst);
        let gate = self.gate(peer, !sends, self.rank);
        if after.wrapping_sub(gate.wanted.load(Ordering::Relaxed)) as i64 >= 0 {
            gate.closed.store(0, Ordering::Release);
        }
        self.counters.slots[usize::from(sends)][peer] = after;
        Ok(())
    }
}
