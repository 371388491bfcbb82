//! Messages between the ranks of one host: copied through their pair's ring, or read in place.

use std::ptr;
use std::sync::Arc;

use oxccl_backend::transport::Stream;
use oxccl_backend::{Queue, Result, Reuse};

use super::{Envelope, HostPart, copy};
use crate::config::backends::shm::{PairReader, PairRing, PairWriter, Segment, prefetch};
use crate::exec::host::{Progress, Resources};
use crate::memory::PeerInput;
use crate::plan::LINE;
use crate::plan::call::Call;

/// A shorter message is copied twice in less time than it takes to hear that it has been read in place.
const MIN_WINDOW_BYTES: usize = 8 << 10;

/// The same for the kernel's copy, which also costs a system call, and pins each page.
const MIN_KERNEL_COPY_BYTES: usize = 32 << 10;

/// A message that fits the FIFO does not wait for a late receiver: its offer is withdrawn after so many polls.
const OFFER_POLLS: u32 = 512;

/// A message goes into the FIFO in about this many pieces, so that the receiver's copy overlaps the sender's.
const PIECES: usize = 8;
const MIN_PIECE: usize = 4 << 10;
const MAX_PIECE: usize = 32 << 10;

/// A poll moves at most this much through the FIFO, so that a rank's other transfers keep moving too.
const BYTES_PER_POLL: usize = 128 << 10;

/// The same for a message that is read in place, whose sender waits only for the end.
const IN_PLACE_BYTES_PER_POLL: usize = 2 << 20;

/// The most that a sender prefetches for its next message, and a receiver of one that it has seen.
const MAX_WRITE_PREFETCH: usize = 16 << 10;
const MAX_READ_PREFETCH: usize = 512;

/// The ring from `from` to `to`, which are numbered as in the segment.
///
/// # Safety
/// The segment outlives the ring.
unsafe fn ring(segment: &Arc<Segment>, stream: Stream, from: usize, to: usize) -> PairRing<'static> {
    // SAFETY: the caller guarantees it.
    unsafe { &*Arc::as_ptr(segment) }.pair_ring(stream, from, to)
}

#[derive(Clone, Copy)]
enum Stage {
    AwaitingCell,
    Offered { polls: u32 },
    Copying,
}

pub(super) struct RingSender {
    writer: PairWriter<'static>,
    segment: Arc<Segment>,
    /// The receiver's index in the segment.
    peer: usize,
    envelope: Envelope,
    /// Not 0 if the message is to be read in place.
    locator: u64,
    stage: Stage,
    copied: usize,
    offered_bytes_read: u64,
}

impl RingSender {
    pub fn new(stream: Stream, peer: usize, segment: &Arc<Segment>) -> Self {
        Self {
            // SAFETY: the segment is kept with the writer.
            writer: PairWriter::new(unsafe { ring(segment, stream, segment.rank(), peer) }),
            segment: Arc::clone(segment),
            peer,
            envelope: Envelope::default(),
            locator: 0,
            stage: Stage::AwaitingCell,
            copied: 0,
            offered_bytes_read: 0,
        }
    }

    #[inline(always)]
    pub fn start(&mut self, envelope: Envelope, call: &Call, is_alone: bool, resources: &Resources) {
        (self.envelope, self.stage, self.copied) = (envelope, Stage::AwaitingCell, 0);
        self.locator =
            if envelope.bytes() < MIN_WINDOW_BYTES { 0 } else { self.locate(call, is_alone, resources) };
    }

    /// The locator at which the receiver is to read the input, or 0 if the FIFO is better.
    #[inline(never)]
    fn locate(&self, call: &Call, is_alone: bool, resources: &Resources) -> u64 {
        if call.device.is_some() {
            0
        } else if self.peer == self.segment.rank() {
            call.input.address.expose_provenance() as u64
        } else if self.fits() && !resources.spins {
            // The receiver is probably not running.
            0
        } else if is_alone || call.input.bytes < MIN_KERNEL_COPY_BYTES {
            // Two cores that copy side by side are faster than the kernel on one.
            resources.zero_copy.offer(call)
        } else {
            resources.zero_copy.offer_anywhere(call)
        }
    }

    fn fits(&self) -> bool {
        self.envelope.bytes() <= self.writer.capacity()
    }

    pub fn locator(&self) -> u64 {
        if self.peer == self.segment.rank() { 0 } else { self.locator }
    }

    /// # Safety
    /// `part` can be read.
    #[inline(always)]
    pub unsafe fn poll(&mut self, part: HostPart, resources: &Resources) -> Progress {
        if resources.is_about_to_sleep {
            self.segment.watch(self.peer);
        }
        if self.envelope.bytes() > PairRing::INLINE {
            // SAFETY: the caller guarantees it.
            return unsafe { self.poll_long(part, resources) };
        }
        let Some(cell) = self.writer.free_cell() else { return Progress::Blocked };
        // SAFETY: the caller guarantees the source, and the cell is free and has room.
        unsafe { copy(part.base, cell, part.end) };
        self.writer.publish(self.envelope.to_words(), 0);
        self.segment.wake_watchers();
        Progress::Finished
    }

    /// # Safety
    /// `part` can be read.
    #[inline(never)]
    unsafe fn poll_long(&mut self, part: HostPart, resources: &Resources) -> Progress {
        let (before, mut progress) = (self.copied, Progress::Blocked);
        match self.stage {
            Stage::AwaitingCell if self.writer.free_cell().is_none() => return Progress::Blocked,
            Stage::AwaitingCell if self.locator != 0 => {
                self.writer.offer(self.envelope.to_words(), self.locator);
                self.stage = Stage::Offered { polls: 0 };
                self.segment.wake_watchers();
                return Progress::Moved;
            }
            Stage::AwaitingCell => {
                // SAFETY: the caller guarantees it.
                let staged = unsafe { self.copy_piece(part) };
                self.writer.publish(self.envelope.to_words(), staged);
                self.segment.wake_watchers();
                (self.stage, progress) = (Stage::Copying, Progress::Moved);
            }
            Stage::Offered { polls } => return self.poll_offer(polls, resources),
            Stage::Copying => {}
        }
        // SAFETY: the caller guarantees it.
        while self.copied - before < BYTES_PER_POLL
            && self.copied < part.end
            && unsafe { self.copy_piece(part) } > 0
        {
            self.segment.wake_watchers();
            progress = Progress::Moved;
        }
        if self.copied == part.end { Progress::Finished } else { progress }
    }

    /// Returns the bytes that it has put into the FIFO, which are none if that is full.
    ///
    /// # Safety
    /// `part` can be read.
    #[inline(always)]
    unsafe fn copy_piece(&mut self, part: HostPart) -> usize {
        let piece = (self.envelope.bytes() / PIECES).clamp(MIN_PIECE, MAX_PIECE).next_multiple_of(LINE);
        let (room, bytes) = self.writer.reserve(piece.min(part.end - self.copied));
        if bytes > 0 {
            // SAFETY: the caller guarantees the source, and the room has been reserved.
            unsafe { ptr::copy_nonoverlapping(part.base.wrapping_add(self.copied), room, bytes) };
            self.writer.commit(bytes);
            self.copied += bytes;
        }
        bytes
    }

    fn poll_offer(&mut self, polls: u32, resources: &Resources) -> Progress {
        if self.writer.is_drained() {
            return Progress::Finished;
        }
        self.stage = Stage::Offered { polls: polls.saturating_add(1) };
        if (polls == OFFER_POLLS || resources.is_about_to_sleep) && self.fits() && self.writer.withdraw() {
            (self.stage, self.locator) = (Stage::Copying, 0);
            return Progress::Moved;
        }
        let read = self.writer.offered_bytes_read();
        if std::mem::replace(&mut self.offered_bytes_read, read) == read {
            Progress::Blocked
        } else {
            Progress::Moved
        }
    }

    #[inline(always)]
    pub fn prefetch(&mut self) {
        self.writer.prefetch(if self.locator == 0 {
            self.envelope.bytes().min(MAX_WRITE_PREFETCH)
        } else {
            0
        });
    }
}

pub(super) struct RingReceiver {
    reader: PairReader<'static>,
    segment: Arc<Segment>,
    /// The sender's rank, and its index in the segment.
    rank: usize,
    peer: usize,
    bytes: usize,
    copied: usize,
    input: PeerInput,
    reuse: Reuse,
}

// SAFETY: `input` points into a shared mapping or to a pending send's buffer, which any thread may read.
unsafe impl Send for RingReceiver {}

impl RingReceiver {
    pub fn new(stream: Stream, rank: usize, peer: usize, segment: &Arc<Segment>) -> Self {
        Self {
            // SAFETY: the segment is kept with the reader.
            reader: PairReader::new(unsafe { ring(segment, stream, peer, segment.rank()) }),
            segment: Arc::clone(segment),
            rank,
            peer,
            bytes: 0,
            copied: 0,
            input: PeerInput::Staged,
            reuse: Reuse::Soon,
        }
    }

    #[inline(always)]
    pub fn probe(&self, resources: &Resources) -> Option<Envelope> {
        if resources.is_about_to_sleep {
            self.segment.watch(self.peer);
        }
        self.reader.peek().map(Envelope::from_words)
    }

    #[inline(always)]
    pub fn has_message(&self) -> bool {
        let Some(envelope) = self.reader.peek().map(Envelope::from_words) else { return false };
        if envelope.bytes() > PairRing::INLINE {
            let (start, bytes) = self.reader.next_bytes(envelope.bytes().min(MAX_READ_PREFETCH));
            (0..bytes).step_by(LINE).for_each(|offset| prefetch(start.wrapping_add(offset)));
        }
        true
    }

    #[inline(always)]
    pub fn start(&mut self, bytes: usize, reuse: Reuse, resources: &Resources) -> Result<()> {
        self.bytes = bytes;
        if bytes > PairRing::INLINE {
            (self.copied, self.reuse) = (0, reuse);
            self.input = match self.reader.open() {
                None => PeerInput::Staged,
                Some(address) if self.peer == self.segment.rank() => {
                    PeerInput::Mapped(ptr::with_exposed_provenance_mut(address as usize))
                }
                Some(locator) => resources.zero_copy.resolve(self.rank, locator)?,
            };
        }
        Ok(())
    }

    /// # Safety
    /// `part` can be written.
    #[inline(always)]
    pub unsafe fn poll(&mut self, part: HostPart, resources: &Resources) -> Result<Progress> {
        if self.bytes > PairRing::INLINE {
            // SAFETY: the caller guarantees it.
            return unsafe { self.poll_long(part, resources) };
        }
        // SAFETY: the caller guarantees the destination, and the cell has been published.
        unsafe { copy(self.reader.inline(), part.base, self.bytes) };
        self.reader.release();
        self.segment.wake_watchers();
        Ok(Progress::Finished)
    }

    /// # Safety
    /// `part` can be written.
    #[inline(never)]
    unsafe fn poll_long(&mut self, part: HostPart, resources: &Resources) -> Result<Progress> {
        if resources.is_about_to_sleep {
            self.segment.watch(self.peer);
        }
        let before = self.copied;
        // SAFETY: the caller guarantees it.
        unsafe {
            match self.input {
                PeerInput::Staged => self.read_fifo(part, resources)?,
                _ => self.read_in_place(part, resources)?,
            }
        }
        if self.copied == before {
            return Ok(Progress::Blocked);
        }
        if self.copied == self.bytes {
            self.reader.release();
        }
        self.segment.wake_watchers();
        Ok(if self.copied == part.end { Progress::Finished } else { Progress::Moved })
    }

    /// # Safety
    /// `part` can be written.
    #[inline(always)]
    unsafe fn read_fifo(&mut self, part: HostPart, resources: &Resources) -> Result<()> {
        let end = part.end.min(self.copied + BYTES_PER_POLL);
        while self.copied < end
            && let (data, bytes @ 1..) = self.reader.readable((end - self.copied).min(MAX_PIECE))
        {
            // SAFETY: the caller guarantees the destination, and the data has been committed.
            unsafe { resources.cpu.copy(data, part.base.wrapping_add(self.copied), bytes, self.reuse)? };
            self.reader.consume(bytes);
            self.copied += bytes;
        }
        Ok(())
    }

    /// # Safety
    /// `part` can be written.
    unsafe fn read_in_place(&mut self, part: HostPart, resources: &Resources) -> Result<()> {
        let (offset, bytes) = (self.copied, (part.end - self.copied).min(IN_PLACE_BYTES_PER_POLL));
        let destination = part.base.wrapping_add(offset);
        // SAFETY: the caller guarantees the destination. A window stays mapped while a send uses it, this rank's
        // own send is pending in the same engine, and the kernel checks any other source.
        unsafe {
            match self.input {
                PeerInput::Remote(start) => {
                    resources.read_from(self.rank, start + offset, destination, bytes)?
                }
                PeerInput::Mapped(start) => {
                    resources.cpu.copy(start.add(offset), destination, bytes, self.reuse)?
                }
                PeerInput::Staged => unreachable!("it is read from the FIFO"),
            }
        }
        // A sender that has failed may have reused its buffer meanwhile.
        self.segment.check_reads()?;
        self.copied += bytes;
        if self.copied < self.bytes {
            self.reader.note_offer_progress(bytes);
        }
        Ok(())
    }
}
