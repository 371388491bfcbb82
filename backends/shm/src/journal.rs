//! A log of a rank's last calls, which its peers read only to diagnose a stall or a mismatch.

use crate::Counter;
use crate::sync::{AtomicU64, Ordering, fence};

/// The record of one call. Its contents are opaque to the transport.
pub type Entry = [u64; 3];

/// The last [`DEPTH`](Self::DEPTH) calls of one rank, numbered from 1.
#[repr(C, align(128))]
pub struct Journal {
    started: Counter,
    finished: Counter,
    lines: [Line; Self::DEPTH as usize],
}

impl Journal {
    /// How many calls are kept.
    pub const DEPTH: u64 = 128;

    /// Notes that the owner has started `call`.
    #[inline(always)]
    pub fn start(&self, call: u64, entry: Entry) {
        self.line(call).write(call, entry);
        self.started.set(call);
    }

    /// Notes that the owner has done its whole part of `call`.
    #[inline(always)]
    pub fn finish(&self, call: u64) {
        self.finished.set(call);
    }

    /// The last call started, or 0.
    pub fn started(&self) -> u64 {
        self.started.get()
    }

    /// The last call finished, or 0.
    pub fn finished(&self) -> u64 {
        self.finished.get()
    }

    /// The record of `call`, if it is still kept.
    pub fn entry(&self, call: u64) -> Option<Entry> {
        self.line(call).read(call)
    }

    /// The record of the last call, or zeros.
    pub fn last(&self) -> Entry {
        self.entry(self.started()).unwrap_or_default()
    }

    #[inline(always)]
    fn line(&self, call: u64) -> &Line {
        &self.lines[(call % Self::DEPTH) as usize]
    }
}

/// An entry under a sequence lock, whose sequence is the call's number.
#[derive(Default)]
#[repr(C, align(32))]
pub(crate) struct Line {
    call: AtomicU64,
    words: [AtomicU64; 3],
}

impl Line {
    #[inline(always)]
    pub fn write(&self, call: u64, entry: Entry) {
        self.call.store(0, Ordering::Relaxed);
        fence(Ordering::Release);
        self.words[0].store(entry[0], Ordering::Relaxed);
        self.words[1].store(entry[1], Ordering::Relaxed);
        self.words[2].store(entry[2], Ordering::Relaxed);
        self.call.store(call, Ordering::Release);
    }

    pub fn read(&self, call: u64) -> Option<Entry> {
        let before = self.call.load(Ordering::Acquire);
        let entry = self.words.each_ref().map(|word| word.load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        (call != 0 && before == call && self.call.load(Ordering::Relaxed) == call).then_some(entry)
    }
}
