//! Numbers the messages to one peer, and limits how much of them it may have to keep.

use super::header::{Header, WINDOWS};
use super::{Context, Operation, Owner, Remote};

/// A window holds so many of the longest messages.
const WINDOW_SEGMENTS: usize = 8;

/// What a message costs beside its data. It bounds how many short ones can wait.
const MESSAGE_COST: usize = 256;

/// All counts are modulo 2^32.
#[derive(Default)]
pub struct Wire {
    pub rank: u32,
    /// `None` if the peer has sent something before this rank has its address.
    pub remote: Option<Remote>,
    /// That of the next message.
    pub sequence: u32,
    /// Messages that the provider has not finished.
    pub pending: usize,
    /// By window: the cost that was sent to the peer, and how much of that it has consumed.
    sent: [u32; WINDOWS],
    released: [u32; WINDOWS],
    /// By window: the cost that came from the peer and has been consumed, and how much of that it has been told.
    consumed: [u32; WINDOWS],
    reported: [u32; WINDOWS],
}

fn window_cost(context: &Context<'_>) -> u32 {
    (WINDOW_SEGMENTS * (context.fabric.quirks().segment_bytes() + MESSAGE_COST)) as u32
}

impl Wire {
    pub fn new(rank: u32, remote: Option<Remote>) -> Self {
        Self { rank, remote, ..Self::default() }
    }

    pub fn has_room(&self, context: &Context<'_>, window: usize, bytes: usize) -> bool {
        self.sent[window].wrapping_sub(self.released[window]) + (bytes + MESSAGE_COST) as u32
            <= window_cost(context)
    }

    /// Returns false if the message must wait: for room in its `window`, or for the provider.
    pub fn send(
        &mut self,
        context: &mut Context<'_>,
        (header, data): (Header, &[u8]),
        window: Option<usize>,
        operation: Operation,
    ) -> bool {
        let (Some(remote), cost) = (&self.remote, (data.len() + MESSAGE_COST) as u32) else { return false };
        if window.is_some_and(|window| !self.has_room(context, window, data.len())) {
            return false;
        }
        let mut header = header;
        (header.channel, header.rank) = (remote.channel, context.local.rank);
        (header.sequence, header.consumed) = (self.sequence, self.consumed);
        let owner = Owner { channel: context.local.id, rank: self.rank, operation };
        // A socket that closes with data still in it can lose that.
        let is_confirmed = matches!(operation, Operation::Goodbye | Operation::Segment { is_last: true, .. });
        let parts = [bytemuck::bytes_of(&header), data];
        if !context.fabric.send(&remote.port, parts, is_confirmed, owner) {
            context.is_backlogged = true;
            return false;
        }
        if let Some(at) = window {
            self.sent[at] = self.sent[at].wrapping_add(cost);
        }
        (self.sequence, self.reported) = (self.sequence.wrapping_add(1), self.consumed);
        self.pending += 1;
        context.local.has_moved = true;
        true
    }

    /// Takes the credit in a header. Headers come in order.
    pub fn release(&mut self, header: &Header) {
        self.released = header.consumed;
    }

    pub fn consume(&mut self, window: usize, bytes: usize) {
        self.consumed[window] = self.consumed[window].wrapping_add((bytes + MESSAGE_COST) as u32);
    }

    /// Whether so much credit has gathered that the peer may be waiting for it.
    pub fn owes_credit(&self, context: &Context<'_>) -> bool {
        let half = window_cost(context) / 2;
        self.consumed
            .iter()
            .zip(self.reported)
            .any(|(consumed, reported)| consumed.wrapping_sub(reported) >= half)
    }
}
