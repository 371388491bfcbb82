//! What starts every message.

use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::Stream;

/// One for each stream, and one for the segments of transfers that have been matched.
pub const WINDOWS: usize = Stream::COUNT + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A whole transfer, with its `tag`.
    Eager,
    /// Announces a transfer with that `tag` and `length`. `offset` is how many signals its writes would give, or 0 if
    /// it cannot be written.
    RequestToSend,
    /// Asks for `transfer`: by writes to the target that follows, or else in segments.
    ClearToSend,
    /// The part of `transfer` at `offset`.
    Segment,
    /// All the writes of `transfer` have arrived.
    Acknowledgement,
    /// It carries only what every header does.
    Credit,
    /// The sender's last message.
    Goodbye,
}

impl Kind {
    const ALL: [Self; 7] = [
        Self::Eager,
        Self::RequestToSend,
        Self::ClearToSend,
        Self::Segment,
        Self::Acknowledgement,
        Self::Credit,
        Self::Goodbye,
    ];
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The receiver's. It is random, so a stranger's message is dropped.
    pub channel: u64,
    pub tag: u64,
    /// The sender's.
    pub rank: u32,
    /// Counts the messages from that rank, since not all providers finish them in order.
    pub sequence: u32,
    /// By window: the cost of all that the sender has consumed, modulo 2^32.
    pub consumed: [u32; WINDOWS],
    /// The `sequence` of a long transfer's request.
    pub transfer: u32,
    pub length: u32,
    pub offset: u32,
    kind: u16,
    pub stream: u16,
}

impl Header {
    pub fn new(kind: Kind) -> Self {
        Self { kind: kind as u16, ..Self::zeroed() }
    }

    pub fn kind(&self) -> Option<Kind> {
        Kind::ALL.get(usize::from(self.kind)).copied()
    }

    /// The header, and the data that follows it.
    pub fn parse(message: &[u8]) -> Option<(Self, &[u8])> {
        let (header, data) = message.split_at_checked(size_of::<Self>())?;
        Some((bytemuck::pod_read_unaligned(header), data))
    }
}
