//! What a peer's protocol uses of its channel and its node.

use std::ops::Range;

use oxccl_backend::Result;
use oxccl_backend::transport::{Completion, Fault, Transfer};

use crate::fabric::{Address, Fabric, MemoryId, Place};
use crate::sorted_map::SortedMap;

/// Where more registrations overlap than this, a transfer may be copied although one of them holds it.
const MAX_CANDIDATES: usize = 8;

/// How to reach a rank.
#[derive(Clone, Copy)]
pub struct Remote {
    pub port: Address,
    pub channel: u64,
}

/// Whose an operation of the provider's is. The default is no channel's.
#[derive(Clone, Copy, Default)]
pub struct Owner {
    pub channel: u64,
    pub rank: u32,
    pub operation: Operation,
}

#[derive(Clone, Copy, Default)]
pub enum Operation {
    #[default]
    Control,
    /// With its send's token.
    Eager(u64),
    /// Part of a long send.
    Segment {
        id: u32,
        is_last: bool,
    },
    Write(u32),
    /// It ends a receive of so many bytes, since the receiver may exit after that.
    Acknowledgement {
        token: u64,
        bytes: usize,
    },
    Goodbye,
}

/// The end of a transfer, with the length of a receive's message.
pub struct Finished {
    pub completion: Completion,
    pub bytes: usize,
}

/// This rank's side of a channel.
#[derive(Default)]
pub struct Local {
    pub id: u64,
    pub rank: u32,
    pub finished: Vec<Finished>,
    /// Whether any message has come or gone since the last poll.
    pub has_moved: bool,
    /// Sorted by their start.
    pub registrations: Vec<(Range<usize>, MemoryId)>,
    /// Those of device memory, which a search must never miss.
    pub on_devices: Vec<(Range<usize>, MemoryId)>,
}

impl Local {
    pub fn finish(&mut self, token: u64, bytes: usize, outcome: Result<(), Fault>) {
        self.finished.push(Finished { completion: Completion { token, outcome }, bytes });
    }

    /// `None` if the range is in host memory, or empty.
    pub fn on_device(&self, address: *mut u8, bytes: usize) -> Option<Place> {
        let holds = |range: &Range<usize>| {
            bytes > 0 && range.start <= address.addr() && address.addr() + bytes <= range.end
        };
        self.on_devices.iter().find(|(range, _)| holds(range)).map(|&(_, memory)| (memory, address))
    }

    pub fn registration_of(&self, transfer: &Transfer) -> Option<MemoryId> {
        if let Some((memory, _)) = self.on_device(transfer.address, transfer.bytes) {
            return Some(memory);
        }
        let start = transfer.address.addr();
        let before =
            &self.registrations[..self.registrations.partition_point(|(range, _)| range.start <= start)];
        let mut candidates = before.iter().rev().take(MAX_CANDIDATES);
        candidates.find(|(range, _)| start + transfer.bytes <= range.end).map(|&(_, memory)| memory)
    }
}

/// The channel and the rank from which each signal is expected.
#[derive(Default)]
pub struct Signals {
    last: u32,
    pub expected: SortedMap<(u64, u32)>,
}

impl Signals {
    pub fn add(&mut self, channel: u64, rank: u32) -> u32 {
        loop {
            self.last = self.last.wrapping_add(1);
            if self.expected.get(self.last.into()).is_none() {
                self.expected.get_or_insert_with(self.last.into(), || (channel, rank));
                return self.last;
            }
        }
    }

    pub fn remove(&mut self, signal: u32) {
        self.expected.remove(signal.into());
    }
}

pub struct Context<'a> {
    pub fabric: &'a mut Fabric<Owner>,
    pub signals: &'a mut Signals,
    pub local: &'a mut Local,
    /// Registrations to release, once the writes have been stopped if they must be.
    pub released: &'a mut Vec<MemoryId>,
    /// The writes must be stopped before any caller learns what has finished.
    pub must_stop_writes: bool,
    /// The provider had no room for something, or no connection yet.
    pub is_backlogged: bool,
}

impl Context<'_> {
    /// Up to a message's length of a transfer's memory, where the CPU can read it. Reading device memory also makes the
    /// NIC's writes to it visible to the device.
    ///
    /// # Safety
    /// The range is valid and not empty, and the result is not used after the next call of this or of `store`.
    pub unsafe fn load<'a>(&mut self, address: *mut u8, bytes: usize) -> Result<&'a [u8]> {
        // SAFETY: guaranteed by the caller.
        unsafe {
            match self.local.on_device(address, bytes) {
                None => Ok(std::slice::from_raw_parts(address, bytes)),
                Some(from) => self.fabric.read_device(from, bytes),
            }
        }
    }

    /// Copies up to a message's length into a transfer's memory.
    ///
    /// # Safety
    /// The memory has room. It may be null if there is no data.
    #[inline]
    pub unsafe fn store(&mut self, data: &[u8], address: *mut u8) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        unsafe {
            match self.local.on_device(address, data.len()) {
                None if data.is_empty() => {}
                None => address.copy_from_nonoverlapping(data.as_ptr(), data.len()),
                Some(to) => self.fabric.write_device(data, to)?,
            }
        }
        Ok(())
    }
}
