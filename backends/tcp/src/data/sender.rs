//! The sends of a session's channels. They are cut into pieces, and the channels take turns.

use std::collections::VecDeque;
use std::slice;

use bytemuck::bytes_of;
use oxccl_backend::table::Table;
use oxccl_backend::transport::{Completion, Fault, Transfer};
use rustix::io::{Errno, Result};

use super::frame::{FIRST_WINDOW, Header, OVERHEAD, SHORT};
use super::sleepers::Sleepers;
use super::striping::Striping;
use super::{Flow, MAX_FLOWS, Owner, Status};
use crate::connection::skip;
use crate::mailbox::ChannelId;

/// The longest that one channel keeps a connection from the others.
const PIECE: usize = 1 << 20;

/// The length of a piece when there are several connections. With its header, the kernel takes it as one packet.
const STRIPE: usize = 63 << 10;

/// A channel that has written this much in a row is not waiting behind another's data, but for its own receiver.
const OWN_SHARE: u64 = 256 << 10;

/// A piece of which a connection has taken a part, and so must take the rest next.
pub(super) struct Piece {
    header: Header,
    /// Of the message.
    address: *const u8,
    /// Header included.
    written: usize,
}

// SAFETY: as for the transfer that it points into.
unsafe impl Send for Piece {}

impl Piece {
    /// What is left of the header and of the payload.
    #[inline]
    fn rest(&self) -> [&[u8]; 2] {
        let Header { offset, length, .. } = self.header;
        let payload = match length {
            0 => &[],
            // SAFETY: the piece lies within a send, and is dropped before that is reported or abandoned.
            _ => unsafe { slice::from_raw_parts(self.address.add(offset as usize), length as usize) },
        };
        skip([bytes_of(&self.header), payload], self.written)
    }
}

struct PendingSend {
    transfer: Transfer,
    /// Another send follows at once.
    has_more: bool,
    /// How many of its pieces connections are in the middle of.
    pieces: u32,
}

pub(super) struct Outbound {
    pub owner: Owner,
    /// The sends that have not been reported, the oldest first.
    queue: VecDeque<PendingSend>,
    /// The sequence number of the oldest.
    first: u32,
    /// Where the next piece starts: an index into `queue`, and an offset into that send.
    next: (usize, usize),
    /// The cost of all pieces so far, and what the receiver allows.
    charged: u64,
    limit: u64,
    is_ready: bool,
    has_moved: bool,
    /// For each connection, its position after this channel's last piece.
    pub marks: [u64; MAX_FLOWS],
    /// Why nothing more can be sent.
    fault: Option<Fault>,
}

impl Outbound {
    /// The next piece, if there is one and credit for it.
    #[inline]
    fn next_piece(&self, channel: ChannelId, longest: usize) -> Option<(Piece, bool)> {
        let (index, offset) = self.next;
        let PendingSend { transfer, has_more, .. } =
            self.queue.get(index).filter(|_| self.fault.is_none())?;
        let credit = (self.limit - self.charged).checked_sub(OVERHEAD)? as usize;
        let left = transfer.bytes - offset;
        let length = left.min(longest).min(credit);
        let header = Header {
            channel,
            tag: transfer.tag,
            sequence: self.first.wrapping_add(index as u32),
            bytes: transfer.bytes as u32,
            offset: offset as u32,
            length: length as u32,
        };
        // The kernel must not hold this piece back for one that has to wait for credit.
        let has_more = *has_more && credit - length > 2 * SHORT;
        (length >= left.min(SHORT))
            .then_some((Piece { header, address: transfer.address, written: 0 }, has_more))
    }

    #[inline]
    fn is_finished(&self, index: usize) -> bool {
        index < self.next.0 && self.queue[index].pieces == 0
    }

    /// The number of sends that have finished, in a row from the channel's first.
    pub fn finished(&self) -> u32 {
        self.first.wrapping_add((0..).take_while(|&index| self.is_finished(index)).count() as u32)
    }

    #[inline]
    pub fn has_completion(&self) -> bool {
        self.is_finished(0) || self.fault.is_some() && !self.queue.is_empty()
    }

    #[inline]
    fn pop(&mut self) -> Option<PendingSend> {
        self.first = self.first.wrapping_add(u32::from(self.is_finished(0)));
        self.next.0 = self.next.0.saturating_sub(1);
        self.queue.pop_front()
    }

    /// Removes the only send, if it has finished.
    #[inline]
    pub fn take_only_send(&mut self) -> bool {
        self.queue.len() == 1 && self.is_finished(0) && self.pop().is_some()
    }

    #[inline]
    pub fn collect(&mut self, finished: &mut Vec<Completion>) -> Status {
        while self.has_completion() {
            let outcome = self.fault.clone().filter(|_| !self.is_finished(0)).map_or(Ok(()), Err);
            finished.extend(self.pop().map(|send| Completion { token: send.transfer.token, outcome }));
        }
        Status { has_moved: std::mem::take(&mut self.has_moved), is_busy: !self.queue.is_empty() }
    }
}

#[derive(Default)]
pub(super) struct Sender {
    pub channels: Table<Outbound>,
    /// The channels that have a piece to write, in the order of their turns.
    ready: VecDeque<ChannelId>,
    /// The channel that wrote last, and how many bytes it has written since another did.
    run: (ChannelId, u64),
    /// The bytes of all pieces that connections have begun, headers included.
    pub position: u64,
    pub striping: Striping,
}

impl Sender {
    pub fn add(&mut self, channel: ChannelId, owner: Owner) {
        let outbound = Outbound {
            owner,
            queue: VecDeque::new(),
            first: 0,
            next: (0, 0),
            charged: 0,
            limit: FIRST_WINDOW,
            is_ready: false,
            has_moved: false,
            marks: [0; MAX_FLOWS],
            fault: None,
        };
        self.channels.insert(channel, outbound);
    }

    #[inline]
    pub fn post(&mut self, channel: ChannelId, transfer: Transfer, has_more: bool) {
        if let Some(outbound) = self.channels.get_mut(channel) {
            outbound.queue.push_back(PendingSend { transfer, has_more, pieces: 0 });
            if !std::mem::replace(&mut outbound.is_ready, true) {
                self.ready.push_back(channel);
            }
        }
    }

    pub fn grant(&mut self, channel: ChannelId, limit: u64, sleepers: &mut Sleepers) {
        let Some(outbound) = self.channels.get_mut(channel) else { return };
        outbound.limit = outbound.limit.max(limit);
        if !outbound.is_ready && outbound.next.0 < outbound.queue.len() {
            outbound.is_ready = true;
            self.ready.push_back(channel);
            sleepers.wake(&outbound.owner.member);
        }
    }

    /// How many connections may take the next piece.
    #[inline]
    fn width(&mut self) -> usize {
        let Some(&channel) = self.ready.front() else { return 0 };
        let is_long = |outbound: &mut Outbound| {
            outbound.queue.get(outbound.next.0).is_some_and(|send| send.transfer.bytes > SHORT)
        };
        if self.striping.width() > 1 && self.channels.get_mut(channel).is_some_and(is_long) {
            self.striping.width()
        } else {
            1
        }
    }

    /// Whether connection `index` has something to write.
    pub fn wants(&mut self, index: usize, flow: &Flow) -> bool {
        flow.is_writing() || index < self.width()
    }

    /// Whether a send may be waiting only because another channel's data fills the kernel's buffers.
    pub fn may_be_blocked_by_another(&self, flows: &[Flow]) -> bool {
        let (last, bytes) = self.run;
        let writing = flows.iter().flat_map(|flow| &flow.piece).map(|piece| &piece.header.channel);
        writing.chain(&self.ready).any(|&channel| channel != last || bytes < OWN_SHARE.min(self.position))
    }

    /// Writes until the connections are full. Returns whether nothing is left that could be written.
    #[inline]
    pub fn flush(&mut self, flows: &mut [Flow], sleepers: &mut Sleepers) -> Result<bool> {
        // A bit for each connection that takes no more.
        let (mut full, mut acknowledged) = (0_u32, None);
        loop {
            let unfinished =
                (0..flows.len()).find(|&index| full >> index & 1 == 0 && flows[index].is_writing());
            let index = match self.width().min(flows.len()) {
                _ if unfinished.is_some() => unfinished,
                0 => None,
                1 => Some(0).filter(|_| full & 1 == 0),
                width => self.choose(&flows[..width], full, &mut acknowledged),
            };
            let Some(index) = index else { return Ok(full == 0) };
            full |= u32::from(!self.write(index, &mut flows[index], sleepers)?) << index;
        }
    }

    /// The connection for the next piece. The kernel is asked about them only once in a flush.
    #[inline(never)]
    fn choose(
        &self,
        flows: &[Flow],
        full: u32,
        acknowledged: &mut Option<[u64; MAX_FLOWS]>,
    ) -> Option<usize> {
        (0..flows.len()).find(|index| full >> index & 1 == 0)?;
        let acknowledged = acknowledged.get_or_insert_with(|| {
            std::array::from_fn(|index| {
                flows.get(index).map_or(0, |flow| flow.connection.wire.acknowledged())
            })
        });
        let mut states = [(0, 0, false); MAX_FLOWS];
        for (index, flow) in flows.iter().enumerate() {
            states[index] =
                (flow.path, flow.connection.wire.written - acknowledged[index], full >> index & 1 == 0);
        }
        self.striping.choose(&states[..flows.len()], STRIPE)
    }

    /// Writes the connection's piece or backlog, or else the next piece. Returns false if the connection is full.
    #[inline(always)]
    fn write(&mut self, index: usize, flow: &mut Flow, sleepers: &mut Sleepers) -> Result<bool> {
        let next_in_turn = self.ready.front().copied().filter(|_| !flow.connection.has_backlog());
        let Some(channel) = flow.piece.as_ref().map(|piece| piece.header.channel).or(next_in_turn) else {
            return flow.connection.flush();
        };
        let outbound = self.channels.get_mut(channel).expect("a channel is stopped before it is removed");
        let (is_new, longest) =
            (flow.piece.is_none(), if self.striping.width() > 1 { STRIPE } else { PIECE });
        let next =
            flow.piece.take().map(|piece| (piece, false)).or_else(|| outbound.next_piece(channel, longest));
        let Some((mut piece, has_more)) = next else {
            outbound.is_ready = false;
            self.ready.pop_front();
            return Ok(true);
        };
        let [header, payload] = piece.rest();
        let (left, written) =
            (header.len() + payload.len(), flow.connection.write(header, payload, has_more)?);
        outbound.has_moved |= written > 0;
        let send = piece.header.sequence.wrapping_sub(outbound.first) as usize;
        if is_new {
            // The piece stays free for whichever connection has room first.
            if written == 0 {
                return Ok(false);
            }
            let end = (piece.header.offset + piece.header.length) as usize;
            outbound.next = if end == piece.header.bytes as usize { (send + 1, 0) } else { (send, end) };
            outbound.charged += piece.header.cost();
            outbound.queue[send].pieces += 1;
            outbound.is_ready = outbound.next.0 < outbound.queue.len();
            self.ready.pop_front();
            if outbound.is_ready {
                self.ready.push_back(channel);
            }
            self.position += left as u64;
            self.run = (channel, left as u64 + if self.run.0 == channel { self.run.1 } else { 0 });
        }
        if written < left {
            piece.written += written;
            flow.piece = Some(piece);
            return Ok(false);
        }
        outbound.marks[index] = flow.connection.wire.written;
        outbound.queue[send].pieces -= 1;
        if outbound.is_finished(0) {
            sleepers.wake(&outbound.owner.member);
        }
        Ok(true)
    }

    /// Fails the channel's unfinished sends, and any later ones. Their memory is not touched again.
    pub fn stop(&mut self, channel: ChannelId, cause: Errno, flows: &mut [Flow], sleepers: &mut Sleepers) {
        let Some(outbound) = self.channels.get_mut(channel) else { return };
        outbound.fault.get_or_insert_with(|| outbound.owner.loss(cause, flows));
        outbound.is_ready = false;
        self.ready.retain(|&ready| ready != channel);
        for flow in flows {
            // Other channels' pieces can only follow a whole one.
            if let Some(piece) = flow.piece.take_if(|piece| piece.header.channel == channel) {
                let [header, payload] = piece.rest();
                flow.connection.queue(header, payload);
            }
        }
        sleepers.wake(&outbound.owner.member);
    }
}
