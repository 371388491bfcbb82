//! The ring through which one rank sends messages to one other.
//!
//! Each message has a cell, with its envelope. A short message lies in its cell. A longer one follows in a byte
//! FIFO, which the receiver empties while the sender is still filling it. Instead the sender may *offer* a
//! message, to be read where it lies. It can withdraw the offer until the receiver has claimed it.

use crate::sync::{AtomicU64, Ordering};
use crate::{Counter, prefetch_for_writing};

const LINE: usize = 64;
const CELLS: u64 = 16;

// The values of `Cell::body` that are not a number of bytes.
const OFFERED: u64 = u64::MAX;
const CLAIMED: u64 = u64::MAX - 1;

/// Two cache lines, since processors fetch lines in aligned pairs.
#[repr(C, align(128))]
struct Cell {
    /// The number of the message, plus one so that zeroed memory holds none.
    flag: AtomicU64,
    envelope: [AtomicU64; 2],
    /// How many of the message's bytes were in the FIFO when it was published, or the state of its offer.
    body: AtomicU64,
    /// A short message, or an offer's locator.
    payload: [AtomicU64; 12],
}

#[repr(C, align(128))]
struct SenderCounters {
    fifo_bytes: Counter,
    refused: Counter,
}

#[repr(C, align(128))]
struct ReceiverCounters {
    messages: Counter,
    fifo_bytes: Counter,
    offered_bytes: Counter,
    refused: Counter,
}

/// The FIFO follows it.
#[repr(C)]
struct Shared {
    sender: SenderCounters,
    receiver: ReceiverCounters,
    cells: [Cell; CELLS as usize],
}

/// One pair's ring in a [`Segment`](crate::Segment).
#[derive(Clone, Copy)]
pub struct PairRing<'a> {
    shared: &'a Shared,
    fifo: *mut u8,
    capacity: usize,
}

// SAFETY: it points into a shared mapping, which any thread may use.
unsafe impl Send for PairRing<'_> {}

impl<'a> PairRing<'a> {
    /// The longest message that lies in its cell.
    pub const INLINE: usize = 96;

    /// The size of a ring whose FIFO has `capacity` bytes.
    pub(crate) const fn bytes(capacity: usize) -> usize {
        size_of::<Shared>() + capacity
    }

    /// # Safety
    /// `start` is aligned to 128 bytes, and has [`bytes`](Self::bytes) of shared memory for `'a`. `capacity` is
    /// a power of two, and at least a cache line.
    pub(crate) unsafe fn new(start: *mut u8, capacity: usize) -> Self {
        // SAFETY: the caller guarantees the memory, and every field is an atomic, valid for any bytes.
        let shared = unsafe { &*start.cast() };
        Self { shared, fifo: start.wrapping_add(size_of::<Shared>()), capacity }
    }

    /// The numbers of the last send and of the last receive that had invalid arguments.
    pub fn refused(self) -> [&'a Counter; 2] {
        [&self.shared.sender.refused, &self.shared.receiver.refused]
    }

    #[inline(always)]
    fn cell(self, message: u64) -> &'a Cell {
        &self.shared.cells[(message % CELLS) as usize]
    }

    #[inline(always)]
    fn payload(self, message: u64) -> *mut u8 {
        self.cell(message).payload.as_ptr().cast_mut().cast()
    }

    /// The address of byte `position` of the FIFO, and how many of `bytes` lie before it wraps around.
    #[inline(always)]
    fn span(self, position: u64, bytes: usize) -> (*mut u8, usize) {
        let offset = position as usize & (self.capacity - 1);
        (self.fifo.wrapping_add(offset), bytes.min(self.capacity - offset))
    }
}

/// The sender's end of a [`PairRing`]. Make it once.
pub struct PairWriter<'a> {
    ring: PairRing<'a>,
    messages: u64,
    position: u64,
    /// The receiver's counters when they were last read. To read them is a cache miss.
    released_messages: u64,
    released_position: u64,
}

impl<'a> PairWriter<'a> {
    /// The sender's end of a ring that has not been used.
    pub fn new(ring: PairRing<'a>) -> Self {
        Self { ring, messages: 0, position: 0, released_messages: 0, released_position: 0 }
    }

    /// The bytes that the FIFO holds.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.ring.capacity
    }

    /// If the next message's cell is free: its room for [`PairRing::INLINE`] bytes.
    #[inline(always)]
    pub fn free_cell(&mut self) -> Option<*mut u8> {
        if self.messages - self.released_messages == CELLS {
            self.released_messages = self.ring.shared.receiver.messages.get();
        }
        (self.messages - self.released_messages < CELLS).then(|| self.ring.payload(self.messages))
    }

    /// Publishes the free cell, for a message of which `staged` bytes have been committed to the FIFO.
    #[inline(always)]
    pub fn publish(&mut self, envelope: [u64; 2], staged: usize) {
        self.publish_body(envelope, staged as u64);
    }

    /// Publishes the free cell, for a message that is to be read at `locator`.
    pub fn offer(&mut self, envelope: [u64; 2], locator: u64) {
        self.ring.cell(self.messages).payload[0].store(locator, Ordering::Relaxed);
        self.publish_body(envelope, OFFERED);
    }

    #[inline(always)]
    fn publish_body(&mut self, envelope: [u64; 2], body: u64) {
        let cell = self.ring.cell(self.messages);
        self.messages += 1;
        cell.envelope[0].store(envelope[0], Ordering::Relaxed);
        cell.envelope[1].store(envelope[1], Ordering::Relaxed);
        cell.body.store(body, Ordering::Relaxed);
        cell.flag.store(self.messages, Ordering::Release);
    }

    /// Withdraws the last message's offer, unless it has been claimed. Its bytes must then follow in the FIFO.
    pub fn withdraw(&mut self) -> bool {
        let body = &self.ring.cell(self.messages - 1).body;
        body.compare_exchange(OFFERED, 0, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }

    /// Whether the receiver has finished with every message.
    pub fn is_drained(&mut self) -> bool {
        self.released_messages = self.ring.shared.receiver.messages.get();
        self.released_messages == self.messages
    }

    /// A number that grows while the receiver reads an offer.
    pub fn offered_bytes_read(&self) -> u64 {
        self.ring.shared.receiver.offered_bytes.get()
    }

    /// The start of the FIFO's free space, and how many of `bytes` fit there in one piece.
    #[inline(always)]
    pub fn reserve(&mut self, bytes: usize) -> (*mut u8, usize) {
        if self.known_room() < bytes {
            self.released_position = self.ring.shared.receiver.fifo_bytes.get();
        }
        self.ring.span(self.position, bytes.min(self.known_room()))
    }

    #[inline(always)]
    fn known_room(&self) -> usize {
        self.ring.capacity - (self.position - self.released_position) as usize
    }

    /// Hands the receiver `bytes` that have been reserved and written. They are whole cache lines, unless they
    /// end a message.
    #[inline(always)]
    pub fn commit(&mut self, bytes: usize) {
        self.position += bytes.next_multiple_of(LINE) as u64;
        self.ring.shared.sender.fifo_bytes.set(self.position);
    }

    /// Starts to take back from the receiver's cache the lines that a next message of `bytes` would write.
    #[inline(always)]
    pub fn prefetch(&mut self, bytes: usize) {
        let cell = self.ring.payload(self.messages);
        prefetch_for_writing(cell);
        if bytes > PairRing::INLINE {
            let (start, bytes) = self.reserve(bytes);
            (0..bytes).step_by(LINE).for_each(|offset| prefetch_for_writing(start.wrapping_add(offset)));
        } else if bytes > PairRing::INLINE - LINE {
            prefetch_for_writing(cell.wrapping_add(LINE));
        }
    }
}

/// The receiver's end of a [`PairRing`]. Make it once.
pub struct PairReader<'a> {
    ring: PairRing<'a>,
    messages: u64,
    position: u64,
    /// The FIFO is known to be filled up to here.
    committed: u64,
    offered_bytes: u64,
}

impl<'a> PairReader<'a> {
    /// The receiver's end of a ring that has not been used.
    pub fn new(ring: PairRing<'a>) -> Self {
        Self { ring, messages: 0, position: 0, committed: 0, offered_bytes: 0 }
    }

    /// The envelope of the next message, if that has been published.
    #[inline(always)]
    pub fn peek(&self) -> Option<[u64; 2]> {
        let Cell { flag, envelope: [first, second], .. } = self.ring.cell(self.messages);
        (flag.load(Ordering::Acquire) == self.messages + 1)
            .then(|| [first.load(Ordering::Relaxed), second.load(Ordering::Relaxed)])
    }

    /// Where the FIFO's next data will lie, and how many of `bytes` lie there in one piece.
    #[inline(always)]
    pub fn next_bytes(&self, bytes: usize) -> (*mut u8, usize) {
        self.ring.span(self.position, bytes)
    }

    /// The bytes of that message, if it is short.
    #[inline(always)]
    pub fn inline(&self) -> *const u8 {
        self.ring.payload(self.messages)
    }

    /// Starts on that message, if it is not short. Returns the locator of its offer, which is then claimed, or
    /// `None` if its bytes come through the FIFO.
    #[inline(always)]
    pub fn open(&mut self) -> Option<u64> {
        let Cell { body, payload, .. } = self.ring.cell(self.messages);
        match body.load(Ordering::Relaxed) {
            OFFERED => {
                let claim = body.compare_exchange(OFFERED, CLAIMED, Ordering::Relaxed, Ordering::Relaxed);
                claim.is_ok().then(|| payload[0].load(Ordering::Relaxed))
            }
            staged => {
                self.committed = self.committed.max(self.position + staged);
                None
            }
        }
    }

    /// The start of the FIFO's data, and how many of `bytes` lie there in one piece.
    #[inline(always)]
    pub fn readable(&mut self, bytes: usize) -> (*const u8, usize) {
        if self.committed <= self.position {
            self.committed = self.ring.shared.sender.fifo_bytes.get();
        }
        let (start, bytes) =
            self.ring.span(self.position, bytes.min((self.committed - self.position) as usize));
        (start, bytes)
    }

    /// Frees `bytes` that have been read from the FIFO. They are whole cache lines, unless they end a message.
    #[inline(always)]
    pub fn consume(&mut self, bytes: usize) {
        self.position += bytes.next_multiple_of(LINE) as u64;
        self.ring.shared.receiver.fifo_bytes.set(self.position);
    }

    /// Shows the sender that `bytes` more of its offer have been read, so that it does not time out.
    pub fn note_offer_progress(&mut self, bytes: usize) {
        self.offered_bytes += bytes as u64;
        self.ring.shared.receiver.offered_bytes.set(self.offered_bytes);
    }

    /// Frees the cell of a message that has been read.
    #[inline(always)]
    pub fn release(&mut self) {
        self.messages += 1;
        self.ring.shared.receiver.messages.set(self.messages);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::{slice, thread};

    use oxccl_backend::ring::Capacity;
    use oxccl_backend::transport::Stream;

    use super::*;
    use crate::{Layout, Segment};

    /// Runs `test` on both ends of a ring whose counters are `lead` below 2^32.
    fn with_ends(lead: u64, test: impl FnOnce(PairWriter<'_>, PairReader<'_>)) {
        let layout = Layout::new(2, Capacity::MIN_SLOT);
        let segment = Segment::open(layout.create_file().unwrap(), layout, 0).unwrap();
        let ring = segment.pair_ring(Stream::Tagged, 0, 1);
        let (messages, position) = ((1 << 32) - lead, (1 << 32) - lead * LINE as u64);
        ring.shared.receiver.messages.set(messages);
        ring.shared.receiver.fifo_bytes.set(position);
        ring.shared.sender.fifo_bytes.set(position);
        test(
            PairWriter { ring, messages, position, released_messages: messages, released_position: position },
            PairReader { ring, messages, position, committed: position, offered_bytes: 0 },
        );
    }

    fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
        loop {
            match attempt() {
                Some(value) => return value,
                None => thread::yield_now(),
            }
        }
    }

    #[test]
    fn messages_of_any_length_pass_whole_while_the_counters_pass_32_bits() {
        let lengths = || (0..200).map(|index: usize| (index as u8, 97 + index * index % 40_000));
        with_ends(50, |mut writer, mut reader| {
            thread::scope(|scope| {
                scope.spawn(move || {
                    for (value, mut left) in lengths() {
                        retry(|| writer.free_cell());
                        writer.publish([value.into(), left as u64], 0);
                        while left > 0 {
                            let (start, bytes) =
                                retry(|| Some(writer.reserve(left)).filter(|room| room.1 > 0));
                            // SAFETY: the bytes have been reserved.
                            unsafe { start.write_bytes(value, bytes) };
                            writer.commit(bytes);
                            left -= bytes;
                        }
                    }
                });
                for (value, mut left) in lengths() {
                    assert_eq!(retry(|| reader.peek()), [value.into(), left as u64]);
                    assert_eq!(reader.open(), None);
                    while left > 0 {
                        let (start, bytes) = retry(|| Some(reader.readable(left)).filter(|data| data.1 > 0));
                        // SAFETY: the bytes have been committed.
                        assert!(
                            unsafe { slice::from_raw_parts(start, bytes) }.iter().all(|&byte| byte == value)
                        );
                        reader.consume(bytes);
                        left -= bytes;
                    }
                    reader.release();
                }
            });
        });
    }

    #[test]
    fn an_offer_is_either_claimed_or_withdrawn() {
        with_ends(1, |mut writer, mut reader| {
            writer.offer([1, 2], 77);
            assert_eq!((reader.peek(), reader.open()), (Some([1, 2]), Some(77)));
            assert!(!writer.withdraw() && !writer.is_drained());
            reader.release();
            assert!(writer.is_drained());

            writer.offer([3, 4], 78);
            assert!(writer.withdraw());
            assert_eq!((reader.peek(), reader.open(), reader.readable(100).1), (Some([3, 4]), None, 0));
        });
    }
}
