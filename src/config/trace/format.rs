//! Version 1 of the file: a header, and then a ring of records. All numbers are little-endian.

use bytemuck::{Pod, Zeroable};

/// How the names of trace files end.
pub const EXTENSION: &str = "oxtrace";

/// The longest file.
pub const MAX_BYTES: usize = 1 << 30;
pub(crate) const MIN_BYTES: usize = 4 << 10;

pub(super) const MAGIC: [u8; 8] = *b"OXCCLTRC";
pub(super) const VERSION: u32 = 1;

/// Calls are numbered modulo two to this power.
pub(super) const NUMBER_BITS: u32 = 40;

/// The queue of all tagged sends and receives. Unlike those of the others, its calls may overlap.
pub(crate) const TAGGED_QUEUE: usize = u16::MAX as usize;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub magic: [u8; 8],
    pub version: u32,
    pub process: u32,
    pub communicator: u64,
    pub rank: u32,
    pub size: u32,
    /// The offset that turns a record's monotonic time into nanoseconds since 1970.
    pub to_wall_clock: i64,
    /// The records that the ring holds.
    pub capacity: u64,
    /// How many records have been written. Number `n` is at index `n % capacity`.
    pub written: u64,
    /// 1 once the rank has left.
    pub is_closed: u64,
    /// The kernel's boot id. This and `host` are text, padded with zeros.
    pub boot: [u8; 64],
    pub host: [u8; 128],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Record {
    /// In nanoseconds. For a step, this is its end: it began at the previous record of its call.
    pub time: u64,
    /// From the lowest bits: the [`Event`] in 8, the queue in 16, and the call's number on that queue. Queue
    /// 0 has the collectives, `2 * peer + 1` the sends to a peer, and `2 * peer + 2` the receives from it.
    pub key: u64,
    /// For a start, the call's signature. For a step, its bytes, and its peer plus one.
    pub details: [u64; 2],
}

/// The numbers are part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Event {
    Start = 1,
    Success = 2,
    Failure = 3,
    Wait = 4,
    Copy = 5,
    Reduce = 6,
    Send = 7,
    Receive = 8,
    Convert = 9,
    AwaitReaders = 10,
    AwaitTransfers = 11,
    AwaitStream = 12,
}
