//! The two flags of the data path: "this message is ready" and "I have read that far".

use crate::sync::{AtomicU64, Ordering};

/// A message's metadata, which is opaque to the transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// Identifies the call that the message belongs to.
    pub digest: u64,
    /// The location of the writer's input, if readers are to read it in place.
    pub zero_copy: u64,
    /// One more word about the call.
    pub note: u64,
}

/// The first half of a message's first cache line.
#[derive(Default)]
#[repr(C)]
pub struct Header {
    /// The number of the message, plus one so that zeroed memory holds none.
    flag: AtomicU64,
    digest: AtomicU64,
    zero_copy: AtomicU64,
    note: AtomicU64,
}

impl Header {
    /// Hands `message`, and everything written before, to the readers.
    #[inline(always)]
    pub fn publish(&self, message: u64, stamp: Stamp) {
        self.digest.store(stamp.digest, Ordering::Relaxed);
        self.zero_copy.store(stamp.zero_copy, Ordering::Relaxed);
        self.note.store(stamp.note, Ordering::Relaxed);
        self.flag.store(message + 1, Ordering::Release);
    }

    /// Whether `message` has been published.
    #[inline(always)]
    pub fn holds(&self, message: u64) -> bool {
        self.flag.load(Ordering::Acquire) == message + 1
    }

    /// The stamp of a message that the header [`holds`](Self::holds) and this reader has not released.
    #[inline(always)]
    pub fn stamp(&self) -> Stamp {
        Stamp { digest: self.digest(), zero_copy: self.zero_copy(), note: self.note.load(Ordering::Relaxed) }
    }

    /// That of the [`stamp`](Self::stamp). An atomic load is never left out, even if its value is not used.
    #[inline(always)]
    pub fn digest(&self) -> u64 {
        self.digest.load(Ordering::Relaxed)
    }

    /// That of the [`stamp`](Self::stamp).
    #[inline(always)]
    pub fn zero_copy(&self) -> u64 {
        self.zero_copy.load(Ordering::Relaxed)
    }
}

/// A number that one rank increases and others poll.
#[derive(Default)]
#[repr(transparent)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Stores `value`, ordered after all of this rank's earlier reads and writes.
    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Release);
    }

    /// The latest value.
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}
