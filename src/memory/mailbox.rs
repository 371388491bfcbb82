//! The pinned memory through which the application's own kernels and the host talk. `oxccl/device/abi.hpp` has the
//! same layout, and compiled programs depend on it.

use std::slice;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

/// How many commands kernels can be ahead of the proxy.
pub(crate) const COMMANDS: usize = 64;

/// What a kernel asks of the proxy, or has got wrong.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Command {
    pub kind: u32,
    pub peer: i32,
    /// A window's serial number and an offset: at the peer, and here.
    pub theirs: [u64; 2],
    pub ours: [u64; 2],
    pub bytes: u64,
}

impl Command {
    pub const PUT: u32 = 1;
    pub const GET: u32 = 2;
    pub const SIGNAL: u32 = 3;
    pub const FLUSH: u32 = 4;

    pub const BAD_PEER: u32 = 5;
    pub const BAD_SIGNAL: u32 = 6;
    pub const BAD_BARRIER: u32 = 7;
    pub const BAD_RANGE: u32 = 8;
    pub const UNMAPPED: u32 = 9;
    pub const MISALIGNED: u32 = 10;
}

#[repr(C)]
pub(crate) struct Slot {
    /// The command's number, from 1. It is written last.
    pub number: AtomicU32,
    padding: [u32; 3],
    words: [AtomicU64; size_of::<Command>() / 8],
}

impl Slot {
    /// The command, if it has this number.
    pub fn read(&self, number: u32) -> Option<Command> {
        use std::sync::atomic::Ordering::{Acquire, Relaxed};
        let read = || bytemuck::cast(self.words.each_ref().map(|word| word.load(Relaxed)));
        (self.number.load(Acquire) == number).then(read)
    }
}

#[repr(C)]
pub(crate) struct Head {
    /// In milliseconds. It advances at each tick of the watchdog.
    pub clock: AtomicU32,
    /// The communicator has failed, and waits may end.
    pub released: AtomicU32,
    /// How many commands the proxy has carried out.
    pub done: AtomicU32,
    padding: [u32; 13],
    /// The first invalid call of a debug build.
    pub fault: Slot,
    pub commands: [Slot; COMMANDS],
}

const _: () = assert!(size_of::<Head>() == 64 * (2 + COMMANDS));

/// A [`Head`], the [waits](Self::waits), and the flags of signals from other hosts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mailbox {
    address: usize,
    ranks: usize,
}

impl Mailbox {
    /// Where the flags start.
    pub fn flags_offset(ranks: usize) -> usize {
        size_of::<Head>() + (ranks + 1) * size_of::<u64>()
    }

    /// # Safety
    /// The memory up to the flags is aligned and zeroed, and outlives each use of this value or a copy.
    pub unsafe fn new(address: *mut u8, ranks: usize) -> Self {
        Self { address: address.expose_provenance(), ranks }
    }

    pub fn head(&self) -> &Head {
        // SAFETY: by the condition of `new`. All that changes is atomic.
        unsafe { &*std::ptr::with_exposed_provenance(self.address) }
    }

    /// One for each rank, and then one for waits that no rank is to blame for. A kernel that has looked for a flag in
    /// vain writes the clock that it read before, in the high half, and 1 more than the time that it has waited.
    pub fn waits(&self) -> &[AtomicU64] {
        let start = std::ptr::with_exposed_provenance(self.address + size_of::<Head>());
        // SAFETY: as for the head.
        unsafe { slice::from_raw_parts(start, self.ranks + 1) }
    }
}
