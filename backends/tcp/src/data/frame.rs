//! What a data connection carries: pieces of messages, each behind a header.

use bytemuck::{Pod, Zeroable};

use crate::mailbox::ChannelId;

pub(super) const HEADER: usize = size_of::<Header>();

/// A message up to this long is one piece, on the first connection. It is read with its header, and copied. A longer
/// one goes straight to its buffer, at the price of another system call. It is 16 KiB, and room for an envelope.
pub(super) const SHORT: usize = (16 << 10) + 64;

/// What a piece counts against its channel's window, beyond its length. It covers the receiver's bookkeeping.
pub(super) const OVERHEAD: u64 = 256;

/// How many bytes a new channel may send for which no receive has been posted.
pub(super) const FIRST_WINDOW: u64 = 1 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub channel: ChannelId,
    pub tag: u64,
    /// Counts the channel's messages.
    pub sequence: u32,
    /// Of the whole message.
    pub bytes: u32,
    /// Where this piece lies in the message.
    pub offset: u32,
    pub length: u32,
}

impl Header {
    #[inline]
    pub fn cost(&self) -> u64 {
        u64::from(self.length) + OVERHEAD
    }
}
