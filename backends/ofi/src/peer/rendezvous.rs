//! Transfers that are longer than a message, or that are sent from device memory.
//!
//! The sender requests, and the receiver answers once it has a receive. If the NIC can write that memory, the sender
//! writes it, and the receiver acknowledges. Otherwise the data follows in segments. Either end can fall back to segments
//! until the acknowledgement, which is how a transfer survives the end of its writes.

use std::ptr;

use oxccl_backend::Result;
use oxccl_backend::transport::{MAX_TRANSFER, Stream, Transfer};

use super::header::{Header, Kind};
use super::wire::Wire;
use super::{Context, Operation, Owner};
use crate::fabric::{Memory, MemoryId, Source, Target};

pub const SEGMENT_WINDOW: usize = Stream::COUNT;

#[derive(Clone, Copy)]
enum Phase {
    Requested,
    Writing(Target),
    Segments,
    Acknowledged,
}

pub struct LongSend {
    pub id: u32,
    pub transfer: Transfer,
    source: Source,
    phase: Phase,
    /// The bytes that this phase has posted.
    posted: usize,
    /// Operations that the provider has not finished.
    pub writes: usize,
    pub segments: usize,
}

impl LongSend {
    /// Sends the request, unless it must wait.
    pub fn request(transfer: Transfer, wire: &mut Wire, context: &mut Context<'_>) -> Option<Self> {
        let source = match context.local.registration_of(&transfer) {
            None if context.fabric.registers() => Source::Staged,
            memory => Source::InPlace(memory),
        };
        let send = Self {
            id: wire.sequence,
            transfer,
            source,
            phase: Phase::Requested,
            posted: 0,
            writes: 0,
            segments: 0,
        };
        let signals = context.fabric.signals(transfer.bytes.div_ceil(send.write_bytes(context)));
        let mut header = Header::new(Kind::RequestToSend);
        (header.tag, header.stream, header.length) =
            (transfer.tag, transfer.stream as u16, transfer.bytes as u32);
        header.offset = if context.fabric.can_write() { signals as u32 } else { 0 };
        if !wire.send(context, (header, &[]), Some(transfer.stream as usize), Operation::Control) {
            return None;
        }
        if let Source::InPlace(Some(memory)) = source {
            context.fabric.memory.retain(memory);
        }
        Some(send)
    }

    fn write_bytes(&self, context: &Context<'_>) -> usize {
        match self.source {
            Source::Staged => context.fabric.quirks().segment_bytes(),
            Source::InPlace(_) => MAX_TRANSFER,
        }
    }

    /// Takes a [`Kind::ClearToSend`].
    pub fn clear(&mut self, target: Option<Target>, context: &mut Context<'_>) {
        match (self.phase, target) {
            (Phase::Requested, Some(target)) => self.phase = Phase::Writing(target),
            (Phase::Requested, None) => self.phase = Phase::Segments,
            _ => self.stop_writing(context),
        }
    }

    pub fn writes_to(&self, port: u64) -> bool {
        matches!(self.phase, Phase::Writing(target) if target.port.id == port)
    }

    /// Starts again, in segments. A write to a port that has closed might never finish.
    pub fn stop_writing(&mut self, context: &mut Context<'_>) {
        if let Phase::Writing(_) = self.phase {
            (self.phase, self.posted) = (Phase::Segments, 0);
            context.must_stop_writes |= self.writes > 0;
        }
    }

    pub fn acknowledge(&mut self) {
        self.phase = Phase::Acknowledged;
    }

    /// Posts what there is room for. It fails if the NIC cannot read device memory.
    pub fn advance(&mut self, wire: &mut Wire, context: &mut Context<'_>) -> Result<()> {
        while self.posted < self.transfer.bytes {
            let (start, rest) =
                (self.transfer.address.wrapping_add(self.posted), self.transfer.bytes - self.posted);
            match self.phase {
                Phase::Requested | Phase::Acknowledged => break,
                Phase::Writing(target) => {
                    let data = ptr::slice_from_raw_parts(start, rest.min(self.write_bytes(context)));
                    let owner = Owner {
                        channel: context.local.id,
                        rank: wire.rank,
                        operation: Operation::Write(self.id),
                    };
                    let (from, to) = ((data, self.source), (&target, self.posted));
                    // SAFETY: the transfer ends only once its writes have finished, or have been stopped.
                    match unsafe { context.fabric.write(from, to, data.len() == rest, owner) } {
                        Some(true) => {
                            (self.posted, self.writes) = (self.posted + data.len(), self.writes + 1)
                        }
                        Some(false) => {
                            context.is_backlogged = true;
                            break;
                        }
                        None => self.stop_writing(context),
                    }
                }
                Phase::Segments => {
                    let bytes = rest.min(context.fabric.quirks().segment_bytes());
                    if !wire.has_room(context, SEGMENT_WINDOW, bytes) {
                        break;
                    }
                    // SAFETY: whoever posted the transfer vouches for its memory, and the send copies the data.
                    let data = unsafe { context.load(start, bytes) }?;
                    let mut header = Header::new(Kind::Segment);
                    (header.transfer, header.offset) = (self.id, self.posted as u32);
                    let operation = Operation::Segment { id: self.id, is_last: bytes == rest };
                    if !wire.send(context, (header, data), Some(SEGMENT_WINDOW), operation) {
                        break;
                    }
                    (self.posted, self.segments) = (self.posted + bytes, self.segments + 1);
                }
            }
        }
        Ok(())
    }

    pub fn is_finished(&self) -> bool {
        let has_all_gone = match self.phase {
            Phase::Segments => self.posted == self.transfer.bytes,
            phase => matches!(phase, Phase::Acknowledged),
        };
        has_all_gone && self.writes + self.segments == 0
    }

    /// Gives the memory back. If it has not finished, that holds once the writes have been stopped.
    pub fn end(self, context: &mut Context<'_>) -> Transfer {
        context.must_stop_writes |= self.writes > 0;
        if let Source::InPlace(Some(memory)) = self.source {
            context.released.push(memory);
        }
        self.transfer
    }
}

/// Memory that the sender may write.
#[derive(Clone, Copy)]
struct Exposure {
    memory: MemoryId,
    signal: u32,
    signals_left: u32,
}

pub struct LongReceive {
    pub id: u32,
    pub token: u64,
    address: *mut u8,
    pub bytes: usize,
    /// The bytes that have come in segments.
    received: usize,
    exposure: Option<Exposure>,
}

impl LongReceive {
    /// Also returns where to write, if the sender is to. The request fits the transfer.
    pub fn new(request: &Header, transfer: Transfer, context: &mut Context<'_>) -> (Self, Option<Target>) {
        let Transfer { token, address, .. } = transfer;
        let bytes = request.length as usize;
        let mut receive = Self { id: request.sequence, token, address, bytes, received: 0, exposure: None };
        let memory = match context.local.registration_of(&transfer) {
            _ if request.offset == 0 => return (receive, None),
            Some(memory) => context.fabric.memory.retain(memory),
            None if !context.fabric.registers_for_free() => return (receive, None),
            // SAFETY: the registration ends with the transfer.
            None => unsafe { context.fabric.memory.add(address..address.wrapping_add(bytes), Memory::Host) },
        };
        let signal = context.signals.add(context.local.id, request.rank);
        let target = context.fabric.target(memory, address, signal);
        receive.exposure = Some(Exposure { memory, signal, signals_left: request.offset });
        if target.is_none() {
            receive.withdraw(context);
        }
        (receive, target)
    }

    /// Counts a signal. Returns whether it was this transfer's last.
    pub fn hear(&mut self, signal: u32, context: &mut Context<'_>) -> bool {
        let Some(exposure) = self.exposure.as_mut().filter(|each| each.signal == signal) else {
            return false;
        };
        exposure.signals_left -= 1;
        exposure.signals_left == 0 && self.withdraw(context)
    }

    /// Makes what has been written visible, if the memory is a device's.
    pub fn flush(&self, context: &mut Context<'_>) -> Result<()> {
        match context.local.on_device(self.address, self.bytes) {
            // SAFETY: whoever posted the transfer vouches for its memory.
            Some(_) => unsafe { context.load(self.address, 1) }.map(drop),
            None => Ok(()),
        }
    }

    /// Takes no more writes. Returns whether it did until now.
    pub fn withdraw(&mut self, context: &mut Context<'_>) -> bool {
        let Some(Exposure { memory, signal, .. }) = self.exposure.take() else { return false };
        context.signals.remove(signal);
        context.released.push(memory);
        true
    }

    /// Takes a segment. Returns the receive's outcome if it has ended.
    pub fn fill(&mut self, offset: usize, data: &[u8], context: &mut Context<'_>) -> Option<Result<()>> {
        // The sender has given up its writes, but some may still be on their way.
        context.must_stop_writes |= self.withdraw(context);
        if offset == self.received && data.len() <= self.bytes - offset {
            // SAFETY: whoever posted the transfer vouches for its memory, which has room.
            if let Err(cause) = unsafe { context.store(data, self.address.wrapping_add(offset)) } {
                return Some(Err(cause));
            }
            self.received += data.len();
        }
        (self.received == self.bytes).then_some(Ok(()))
    }
}
