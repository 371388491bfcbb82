//! Messages between the ranks of one host: copied through their pair's ring and its blocks, or read in place.

use std::ptr;
use std::sync::Arc;

use oxccl_backend::transport::Stream;
use oxccl_backend::{Queue, Result, Reuse};

use super::{Envelope, HostPart, copy};
use crate::config::backends::shm::{BlockPool, PairReader, PairRing, PairWriter, Segment, prefetch};
use crate::config::backends::{Host, Remote};
use crate::exec::host::{Progress, Resources};
use crate::memory::PeerInput;
use crate::plan::LINE;
use crate::plan::call::Call;

/// A shorter message is copied twice in less time than it takes to hear that it has been read in place.
const MIN_WINDOW_BYTES: usize = 8 << 10;

/// The same for the kernel's copy, which also costs a system call, and pins each page. It is for all the sends of a
/// batch together, whose blocks would spill out of the cache, if each has at least the second.
const MIN_KERNEL_COPY_BYTES: usize = 512 << 10;
const MIN_KERNEL_COPY_IN_BATCH: usize = 32 << 10;

/// A message that fits its ring does not wait for a late receiver: its offer is withdrawn after so many polls.
const OFFER_POLLS: u32 = 512;

/// A message is published in about this many pieces, so that the receiver's copy overlaps the sender's.
const PIECES: usize = 8;
const MIN_PIECE: usize = 4 << 10;

/// A poll moves at most this much through blocks, so that a rank's other transfers keep moving too.
const BYTES_PER_POLL: usize = 128 << 10;

/// The same for a message that is read in place, whose sender waits only for the end.
const IN_PLACE_BYTES_PER_POLL: usize = 2 << 20;

/// The most that a receiver prefetches of a message that it has seen.
const MAX_PREFETCH: usize = 512;

/// # Safety
/// The segment outlives whatever is borrowed from it.
unsafe fn unbounded(segment: &Arc<Segment>) -> &'static Segment {
    // SAFETY: the caller guarantees it.
    unsafe { &*Arc::as_ptr(segment) }
}

#[derive(Clone, Copy)]
enum Stage {
    ToOffer,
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
    pub fn new(stream: Stream, peer: usize, Resources { segment, blocks, .. }: &mut Resources) -> Self {
        Self {
            // SAFETY: the segment is kept with the writer.
            writer: unsafe { unbounded(segment) }.pair_writer(stream, segment.rank(), peer, blocks),
            segment: Arc::clone(segment),
            peer,
            envelope: Envelope::default(),
            locator: 0,
            stage: Stage::Copying,
            copied: 0,
            offered_bytes_read: 0,
        }
    }

    #[inline(always)]
    pub fn start(&mut self, envelope: Envelope, call: &Call, is_alone: bool, resources: &Resources) {
        (self.envelope, self.stage, self.copied, self.locator) = (envelope, Stage::Copying, 0, 0);
        if envelope.bytes() >= MIN_WINDOW_BYTES
            && let locator @ 1.. = self.locate(call, is_alone, resources)
        {
            (self.stage, self.locator) = (Stage::ToOffer, locator);
        }
    }

    /// The locator at which the receiver is to read the input, or 0 if blocks are better.
    #[inline(never)]
    fn locate(&self, call: &Call, is_alone: bool, resources: &Resources) -> u64 {
        if call.device.is_some() {
            0
        } else if self.peer == self.segment.rank() {
            call.input.address.expose_provenance() as u64
        } else if self.fits(resources) && !resources.spins {
            // The receiver is probably not running.
            0
        } else if is_alone
            || call.input.bytes < MIN_KERNEL_COPY_IN_BATCH
            || call.input.bytes.max(resources.batch_bytes) < MIN_KERNEL_COPY_BYTES
        {
            // Two cores that copy side by side are faster than the kernel on one.
            resources.zero_copy.offer(call)
        } else {
            resources.zero_copy.offer_anywhere(call)
        }
    }

    /// Whether the whole message can wait in the ring.
    fn fits(&self, resources: &Resources) -> bool {
        self.envelope.bytes() <= self.writer.capacity() * resources.blocks.block_bytes()
    }

    pub fn locator(&self) -> u64 {
        if self.peer == self.segment.rank() { 0 } else { self.locator }
    }

    /// # Safety
    /// `part` can be read.
    #[inline(always)]
    pub unsafe fn poll(&mut self, part: HostPart, resources: &mut Resources) -> Progress {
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
    unsafe fn poll_long(&mut self, part: HostPart, resources: &mut Resources) -> Progress {
        match self.stage {
            Stage::ToOffer if self.writer.free_cell().is_none() => Progress::Blocked,
            Stage::ToOffer => {
                self.writer.offer(self.envelope.to_words(), self.locator);
                self.stage = Stage::Offered { polls: 0 };
                self.segment.wake_watchers();
                Progress::Moved
            }
            Stage::Offered { polls } => self.poll_offer(polls, resources),
            // SAFETY: the caller guarantees it.
            Stage::Copying => unsafe { self.write_blocks(part, &mut resources.blocks) },
        }
    }

    /// # Safety
    /// `part` can be read. It ends with the message, or with a block.
    #[inline(always)]
    unsafe fn write_blocks(&mut self, part: HostPart, pool: &mut BlockPool) -> Progress {
        let piece = (self.envelope.bytes() / PIECES).max(MIN_PIECE).next_power_of_two();
        let (before, end) = (self.copied, part.end.min(self.copied + BYTES_PER_POLL));
        while self.copied < end
            && let Some(block) = self.writer.take_block(pool)
        {
            let (source, bytes) =
                (part.base.wrapping_add(self.copied), pool.block_bytes().min(part.end - self.copied));
            let mut written = 0;
            while written < bytes {
                let length = piece.min(bytes - written);
                // SAFETY: the caller guarantees the source, and this part of the block has not been published.
                unsafe { ptr::copy_nonoverlapping(source.add(written), block.add(written), length) };
                match written {
                    0 => self.writer.publish(self.envelope.to_words(), length),
                    _ => self.writer.extend(written + length),
                }
                written += length;
                self.segment.wake_watchers();
            }
            self.copied += bytes;
        }
        progress(before, self.copied, part)
    }

    fn poll_offer(&mut self, polls: u32, resources: &Resources) -> Progress {
        if self.writer.is_drained() {
            return Progress::Finished;
        }
        self.stage = Stage::Offered { polls: polls.saturating_add(1) };
        if (polls == OFFER_POLLS || resources.is_about_to_sleep)
            && self.fits(resources)
            && self.writer.withdraw()
        {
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
    pub fn prefetch(&self) {
        self.writer.prefetch(self.envelope.bytes());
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
            reader: PairReader::new(unsafe { unbounded(segment) }.pair_ring(stream, peer, segment.rank())),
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
    pub fn has_message(&self, resources: &Resources) -> bool {
        let Some(envelope) = self.reader.peek().map(Envelope::from_words) else { return false };
        if envelope.bytes() > PairRing::INLINE
            && let Some((block, bytes)) = self.reader.block(&resources.blocks)
        {
            (0..bytes.min(MAX_PREFETCH))
                .step_by(LINE)
                .for_each(|offset| prefetch(block.wrapping_add(offset)));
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
    pub unsafe fn poll(&mut self, part: HostPart, resources: &mut Resources) -> Result<Progress> {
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
    unsafe fn poll_long(&mut self, part: HostPart, resources: &mut Resources) -> Result<Progress> {
        if resources.is_about_to_sleep {
            self.segment.watch(self.peer);
        }
        let before = self.copied;
        // SAFETY: the caller guarantees it.
        unsafe {
            match self.input {
                PeerInput::Staged => self.read_blocks(part, resources)?,
                _ => self.read_in_place(part, resources)?,
            }
        }
        if self.copied > before {
            self.segment.wake_watchers();
        }
        Ok(progress(before, self.copied, part))
    }

    /// # Safety
    /// `part` can be written. It ends with the message, or with a block.
    #[inline(always)]
    unsafe fn read_blocks(
        &mut self,
        part: HostPart,
        Resources { blocks, cpu, .. }: &mut Resources,
    ) -> Result<()> {
        let end = part.end.min(self.copied + BYTES_PER_POLL);
        while self.copied < end
            && let Some((block, written)) = self.reader.block(blocks)
            && let offset = self.copied & (blocks.block_bytes() - 1)
            && written > offset
        {
            let bytes = (written - offset).min(part.end - self.copied);
            // SAFETY: the caller guarantees the destination, and these bytes have been published.
            unsafe { self.fetch(cpu, block.add(offset), part.base.wrapping_add(self.copied), bytes)? };
            self.copied += bytes;
            if written == blocks.block_bytes() || self.copied == self.bytes {
                self.reader.release_block(blocks);
            }
        }
        Ok(())
    }

    /// Copies what the sender has written.
    ///
    /// # Safety
    /// As for [`Queue::copy`].
    #[inline(always)]
    unsafe fn fetch(&self, cpu: &Host, source: *const u8, destination: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller guarantees it.
        unsafe {
            if self.peer == self.segment.rank() {
                cpu.copy(source, destination, bytes, self.reuse)
            } else {
                cpu.copy_between_cores(source, destination, bytes, self.reuse, Remote::Source)
            }
        }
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
                    self.fetch(&resources.cpu, start.add(offset), destination, bytes)?
                }
                PeerInput::Staged => unreachable!("it is read from blocks"),
            }
        }
        // A sender that has failed may have reused its buffer meanwhile.
        self.segment.check_reads()?;
        self.copied += bytes;
        if self.copied < self.bytes {
            self.reader.note_offer_progress(bytes);
        } else {
            self.reader.release();
        }
        Ok(())
    }
}

/// What a poll has achieved that has advanced `part` from byte `before` to byte `after`.
#[inline(always)]
fn progress(before: usize, after: usize, part: HostPart) -> Progress {
    match after {
        _ if after == part.end => Progress::Finished,
        _ if after == before => Progress::Blocked,
        _ => Progress::Moved,
    }
}
