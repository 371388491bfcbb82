//! The receives of a session's channels.
//!
//! A piece stays in the kernel until its receive is posted, and then goes straight to its buffer. Only if another
//! channel needs what lies behind it is it *spilled* to the heap. The channel's window bounds that: the sender gets
//! credit only for pieces that have met their receives.

use std::collections::VecDeque;
use std::{mem, ptr, slice};

use oxccl_backend::table::Table;
use oxccl_backend::transport::{Completion, Fault, MAX_TRANSFER, Transfer};
use rustix::io::{Errno, Result};

use super::frame::{FIRST_WINDOW, HEADER, Header, OVERHEAD, SHORT};
use super::sleepers::Sleepers;
use super::{Flow, Owner, Status};
use crate::connection::Connection;
use crate::control::{ControlConnection, Kind};
use crate::mailbox::ChannelId;

/// A window grows to this as its channel is used. Credit is sent when half of the window is left.
const LARGEST_WINDOW: u64 = 32 << 20;

/// Short messages need less to fill a link, and each that waits takes memory of its own.
const LARGEST_SHORT_WINDOW: u64 = 4 << 20;

/// A message for which there is a receive, a piece, or both.
#[derive(Default)]
struct Message {
    receive: Option<Transfer>,
    /// Its tag and length, once a piece has come.
    envelope: Option<(u64, usize)>,
    /// The bytes that no header has covered yet.
    unannounced: usize,
    /// The bytes that have not been read.
    missing: usize,
    /// The cost of the pieces that came before the receive.
    held: u64,
    /// Parts of those pieces, each with its offset.
    spilled: Vec<(usize, Vec<u8>)>,
}

impl Message {
    #[inline]
    fn fits(&self, receive: &Transfer) -> bool {
        self.envelope.is_none_or(|(tag, bytes)| tag == receive.tag && bytes <= receive.bytes)
    }

    #[inline]
    fn is_received(&self) -> bool {
        self.receive.is_some() && self.envelope.is_some() && self.missing == 0
    }

    #[cold]
    fn spill(&mut self, piece: &Header, connection: &mut Connection) -> Result<usize> {
        let (offset, length) = (piece.offset as usize, piece.length as usize);
        let has_room =
            |(start, part): &(usize, Vec<u8>)| start + part.len() == offset && part.len() < part.capacity();
        let (_, part) = match self.spilled.iter().rposition(has_room) {
            Some(index) => &mut self.spilled[index],
            None => self.spilled.push_mut((offset, Vec::with_capacity(length))),
        };
        let room = length.min(part.capacity() - part.len());
        let bytes = connection.read(&mut part.spare_capacity_mut()[..room])?;
        // SAFETY: these bytes were just written.
        unsafe { part.set_len(part.len() + bytes) };
        Ok(bytes)
    }
}

/// Counts unfinished receives: short ones, and long ones.
#[derive(Clone, Copy, Default, PartialEq)]
struct Demand([usize; 2]);

impl Demand {
    #[inline]
    fn of(&mut self, receive: &Transfer) -> &mut usize {
        &mut self.0[usize::from(receive.bytes > SHORT)]
    }
}

pub(super) struct Inbound {
    pub owner: Owner,
    /// The messages that have not been reported, the oldest first.
    messages: VecDeque<Message>,
    /// The sequence number of the oldest.
    first: u32,
    /// How many of them have a receive.
    posted: usize,
    demand: Demand,
    /// The cost of all pieces so far, the cost of those that have met their receives, and what the sender may send.
    charged: u64,
    consumed: u64,
    limit: u64,
    /// The number of messages that the sender had finished when it closed the channel.
    end: Option<u32>,
    has_moved: bool,
    /// The last probe has found a message.
    was_reported: bool,
    /// Why no more is received. Later pieces are discarded.
    fault: Option<Fault>,
}

impl Inbound {
    #[inline]
    fn message(&mut self, sequence: u32) -> Option<&mut Message> {
        self.messages.get_mut(sequence.wrapping_sub(self.first) as usize).filter(|_| self.fault.is_none())
    }

    #[inline]
    fn is_past_end(&self) -> bool {
        self.end.is_some_and(|end| self.first.wrapping_sub(end) as i32 >= 0)
    }

    #[inline]
    pub fn has_completion(&self) -> bool {
        self.posted > 0 && (self.messages[0].is_received() || self.fault.is_some() || self.is_past_end())
    }

    pub fn is_waiting(&self) -> bool {
        self.posted > 0
    }

    /// Whether a message has begun to arrive, for which the next receive would be.
    pub fn probe(&mut self) -> bool {
        self.was_reported = self.messages.len() > self.posted;
        self.was_reported
    }

    /// Whether a poll, or else a probe, would find something new.
    pub fn has_news(&self, is_probing: bool) -> bool {
        self.has_completion() || is_probing && !self.was_reported && self.messages.len() > self.posted
    }

    #[inline]
    fn consume(&mut self, channel: ChannelId, cost: u64, control: &ControlConnection) {
        self.consumed += cost;
        let largest = if cost > SHORT as u64 + OVERHEAD { LARGEST_WINDOW } else { LARGEST_SHORT_WINDOW };
        let window = (2 * self.consumed).clamp(FIRST_WINDOW, largest);
        if self.limit - self.consumed < window / 2 {
            self.limit = self.consumed + window;
            control.send(Kind::Credit, channel, self.limit, &[]);
        }
    }

    fn fail(&mut self, fault: Fault, total: &mut Demand) {
        let Demand([short, long]) = mem::take(&mut self.demand);
        *total = Demand([total.0[0] - short, total.0[1] - long]);
        self.fault.get_or_insert(fault);
    }

    /// Counts the receive of a message as finished, if it has.
    #[inline]
    fn settle(&mut self, sequence: u32, total: &mut Demand, sleepers: &mut Sleepers) {
        if let Some(receive) =
            self.message(sequence).filter(|message| message.is_received()).and_then(|m| m.receive)
        {
            *self.demand.of(&receive) -= 1;
            *total.of(&receive) -= 1;
            sleepers.wake(&self.owner.member);
        }
    }
}

#[derive(Default)]
pub(super) struct Receiver {
    pub channels: Table<Inbound>,
    /// Of all channels.
    demand: Demand,
    /// The bytes that have been read, headers included.
    position: u64,
    /// The peer has asked for reading up to this position, with receives or without.
    pub drain_until: u64,
}

/// Why a connection is read, other than for the receives that are posted.
#[derive(Clone, Copy, Default)]
pub(super) struct Reasons {
    /// A channel that waits for a message for which it has no receive.
    pub probed: Option<ChannelId>,
    /// A sleeper waits for such a message.
    pub has_prober: bool,
    /// A connection has ended, so a waiting receive must find the ends of the others.
    pub is_ending: bool,
    /// A short receive looks at every connection, since a message that is too long for it may come on any.
    pub is_thorough: bool,
}

impl Receiver {
    pub fn add(&mut self, channel: ChannelId, owner: Owner) {
        let inbound = Inbound {
            owner,
            messages: VecDeque::new(),
            first: 0,
            posted: 0,
            demand: Demand::default(),
            charged: 0,
            consumed: 0,
            limit: FIRST_WINDOW,
            end: None,
            has_moved: false,
            was_reported: false,
            fault: None,
        };
        self.channels.insert(channel, inbound);
    }

    #[inline]
    pub fn post(&mut self, channel: ChannelId, receive: Transfer, control: &ControlConnection) {
        let Some(inbound) = self.channels.get_mut(channel) else { return };
        if inbound.posted == inbound.messages.len() {
            inbound.messages.push_back(Message::default());
        }
        let message = &mut inbound.messages[inbound.posted];
        inbound.posted += 1;
        message.receive = Some(receive);
        if !message.fits(&receive) {
            message.envelope = None;
            return inbound.fail(Fault::Unexpected, &mut self.demand);
        }
        let (held, is_received) = (message.held, message.is_received());
        if held > 0 {
            for (offset, part) in mem::take(&mut message.spilled) {
                // SAFETY: the part lies within the message, which fits the receive.
                unsafe { ptr::copy_nonoverlapping(part.as_ptr(), receive.address.add(offset), part.len()) };
            }
            inbound.consume(channel, held, control);
        }
        if !is_received && inbound.fault.is_none() {
            *inbound.demand.of(&receive) += 1;
            *self.demand.of(&receive) += 1;
        }
    }

    #[inline]
    pub fn collect(&mut self, channel: ChannelId, flows: &[Flow], finished: &mut Vec<Completion>) -> Status {
        let Some(inbound) = self.channels.get_mut(channel) else { return Status::default() };
        while inbound.has_completion() {
            let (is_received, receive) = (inbound.messages[0].is_received(), inbound.messages[0].receive);
            if !is_received && inbound.fault.is_none() {
                inbound.fail(inbound.owner.loss(Errno::PIPE, flows), &mut self.demand);
            }
            let outcome = inbound.fault.as_ref().filter(|_| !is_received).cloned().map_or(Ok(()), Err);
            finished.extend(receive.map(|receive| Completion { token: receive.token, outcome }));
            inbound.messages.pop_front();
            (inbound.first, inbound.posted) = (inbound.first.wrapping_add(1), inbound.posted - 1);
        }
        Status { has_moved: mem::take(&mut inbound.has_moved), is_busy: inbound.posted > 0 }
    }

    /// The sender has closed the channel after `count` messages.
    pub fn end(&mut self, channel: ChannelId, count: u32, sleepers: &mut Sleepers) {
        if let Some(inbound) = self.channels.get_mut(channel) {
            inbound.end.get_or_insert(count);
            sleepers.wake(&inbound.owner.member);
        }
    }

    /// Fails the receives whose messages have not come whole, on every channel.
    pub fn fail_all(&mut self, cause: Errno, flows: &[Flow]) {
        for (_, inbound) in self.channels.iter().filter(|(_, inbound)| inbound.fault.is_none()) {
            inbound.fail(inbound.owner.loss(cause, flows), &mut self.demand);
        }
    }

    /// Forgets the channel's receives and messages, and discards what comes later.
    pub fn abandon(&mut self, channel: ChannelId) {
        if let Some(inbound) = self.channels.get_mut(channel) {
            inbound.fail(Fault::Unexpected, &mut self.demand);
            (inbound.messages, inbound.posted) = (VecDeque::new(), 0);
        }
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.position < self.drain_until
    }

    /// Whether anybody waits for bytes from connection `index`.
    #[inline]
    pub fn wants(&mut self, index: usize, flow: &Flow, reasons: Reasons) -> bool {
        let Demand([short, long]) = self.demand;
        let is_awaited = long > 0 || short > 0 && (index == 0 || reasons.is_thorough);
        let is_probed = reasons.probed.is_some() || reasons.has_prober;
        flow.read_error.is_none()
            && (is_awaited || is_probed || self.is_draining())
            && flow.incoming.is_none_or(|piece| self.may_read(&piece, reasons))
    }

    /// False if the piece is to stay in the kernel until its receive is posted.
    fn may_read(&mut self, piece: &Header, reasons: Reasons) -> bool {
        let is_urgent = self.is_draining() || reasons.has_prober || reasons.is_ending;
        self.channels.get_mut(piece.channel).is_none_or(|inbound| {
            is_urgent
                || inbound.demand != self.demand
                || reasons.probed.is_some_and(|channel| channel != piece.channel)
                || inbound.message(piece.sequence).is_none_or(|message| message.receive.is_some())
        })
    }

    /// Reads for as long as somebody waits and there is data.
    #[inline]
    pub fn read(
        &mut self,
        (index, flow): (usize, &mut Flow),
        reasons: Reasons,
        control: &ControlConnection,
        sleepers: &mut Sleepers,
    ) -> Result<()> {
        while self.wants(index, flow, reasons) {
            let mut piece = match flow.incoming.take() {
                Some(piece) => piece,
                None => {
                    let Demand([short, long]) = self.demand;
                    let read_ahead = if index > 0 || short == 0 && long > 0 { 0 } else { SHORT };
                    let Some(header) = flow.connection.peek(HEADER, read_ahead)?.get(..HEADER) else { break };
                    let piece = bytemuck::pod_read_unaligned(header);
                    flow.connection.consume(HEADER);
                    self.position += HEADER as u64;
                    if !self.announce(&piece, control, sleepers)? && piece.length > 0 {
                        flow.incoming = Some(piece);
                        continue;
                    }
                    piece
                }
            };
            let is_dry = self.read_payload(&mut piece, &mut flow.connection, sleepers)?;
            flow.incoming = (piece.length > 0).then_some(piece);
            if is_dry {
                break;
            }
        }
        Ok(())
    }

    /// Checks a piece's header, and matches it with its receive. Returns whether there is one.
    #[inline]
    fn announce(
        &mut self,
        piece: &Header,
        control: &ControlConnection,
        sleepers: &mut Sleepers,
    ) -> Result<bool> {
        let Some(inbound) = self.channels.get_mut(piece.channel).filter(|inbound| inbound.fault.is_none())
        else {
            return Ok(false);
        };
        let (index, bytes) = (piece.sequence.wrapping_sub(inbound.first) as usize, piece.bytes as usize);
        inbound.charged += piece.cost();
        if inbound.charged > inbound.limit
            || index > inbound.posted + ((inbound.limit - inbound.consumed) / OVERHEAD) as usize
            || bytes > MAX_TRANSFER
            || piece.offset as usize + piece.length as usize > bytes
        {
            return Err(Errno::PROTO);
        }
        if index >= inbound.messages.len() {
            inbound.messages.resize_with(index + 1, Message::default);
        }
        let message = &mut inbound.messages[index];
        match message.envelope {
            None => {
                (message.envelope, message.unannounced, message.missing) =
                    (Some((piece.tag, bytes)), bytes, bytes)
            }
            Some(envelope) if envelope == (piece.tag, bytes) && piece.length > 0 => {}
            Some(_) => return Err(Errno::PROTO),
        }
        message.unannounced = message.unannounced.checked_sub(piece.length as usize).ok_or(Errno::PROTO)?;
        inbound.has_moved = true;
        match &message.receive {
            Some(receive) if message.fits(receive) => {
                inbound.consume(piece.channel, piece.cost(), control);
                return Ok(true);
            }
            Some(_) => {
                message.envelope = None;
                inbound.fail(Fault::Unexpected, &mut self.demand);
                sleepers.wake(&inbound.owner.member);
            }
            None => {
                message.held += piece.cost();
                if sleepers.any_probes() {
                    sleepers.wake(&inbound.owner.member);
                }
            }
        }
        Ok(false)
    }

    /// Reads the front of the piece, and leaves the rest in it. Returns whether the connection has no more for now.
    #[inline]
    fn read_payload(
        &mut self,
        piece: &mut Header,
        connection: &mut Connection,
        sleepers: &mut Sleepers,
    ) -> Result<bool> {
        let (mut inbound, length) = (self.channels.get_mut(piece.channel), piece.length as usize);
        let mut message = inbound.as_mut().and_then(|inbound| inbound.message(piece.sequence));
        let (bytes, is_direct) = match &mut message {
            _ if length == 0 => (0, true),
            Some(Message { receive: Some(receive), .. }) => {
                // SAFETY: the piece lies within its message, which fits the receive, whose memory is valid until it is
                // reported or abandoned.
                let place = unsafe {
                    slice::from_raw_parts_mut(receive.address.add(piece.offset as usize).cast(), length)
                };
                (connection.read(place)?, true)
            }
            Some(message) => (message.spill(piece, connection)?, false),
            None => {
                let bytes = connection.peek(1, length.min(SHORT) - 1)?.len().min(length);
                connection.consume(bytes);
                (bytes, false)
            }
        };
        message.into_iter().for_each(|message| message.missing -= bytes);
        (piece.offset, piece.length) = (piece.offset.wrapping_add(bytes as u32), piece.length - bytes as u32);
        self.position += bytes as u64;
        if let Some(inbound) = inbound {
            inbound.has_moved |= bytes > 0;
            if piece.length == 0 {
                inbound.settle(piece.sequence, &mut self.demand, sleepers);
            }
        }
        Ok(piece.length > 0 && (bytes == 0 || is_direct && !connection.has_buffered(1)))
    }
}
