//! Messages between hosts: a first transfer with the envelope and a short message, then pieces of a long one.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

use oxccl_backend::transport::{Completion, Fault, Posted, Stream, TAG_MASK, Transfer};
use oxccl_backend::{Result, mix};

use super::{Envelope, HostPart, copy};
use crate::exec::host::{Progress, Resources};

const ENVELOPE_BYTES: usize = size_of::<[u64; 2]>();

/// The longest message that travels with its envelope. To copy it at both ends takes less time than a second transfer.
pub(super) const MAX_ENCLOSED: usize = 16 << 10;
const FIRST_TRANSFER_BYTES: usize = ENVELOPE_BYTES + MAX_ENCLOSED;

pub(super) const PIECE_BYTES: usize = 512 << 10;

/// The most pieces in flight. Piece `i` has slot `i % DEPTH`, and the first transfer has slot `DEPTH`.
const DEPTH: usize = 4;

/// Says whose transfer has completed.
#[derive(Clone, Copy)]
pub(crate) struct Token {
    pub stream: Stream,
    pub peer: usize,
    pub sends: bool,
}

impl Token {
    /// No collective's token has this bit.
    const POINT_TO_POINT: u64 = 1 << 63;
    const TAGGED: u64 = 1 << 62;
    const SENDS: u64 = 1 << 61;

    fn encode(self, slot: usize) -> u64 {
        let tagged = if self.stream == Stream::Tagged { Self::TAGGED } else { 0 };
        let sends = if self.sends { Self::SENDS } else { 0 };
        Self::POINT_TO_POINT | tagged | sends | (self.peer as u64) << 8 | slot as u64
    }

    /// `None` if the transfer belongs to a collective.
    #[inline]
    pub fn of(&Completion { token, .. }: &Completion) -> Option<Self> {
        (token & Self::POINT_TO_POINT != 0).then_some(Self {
            stream: if token & Self::TAGGED != 0 { Stream::Tagged } else { Stream::PointToPoint },
            peer: (token >> 8) as u32 as usize,
            sends: token & Self::SENDS != 0,
        })
    }
}

/// What a sender and a receiver have in common: their transfers mirror each other.
pub(super) struct Transfers {
    token: Token,
    /// How many have been posted, from which each gets its tag.
    count: u64,
    /// A bit for each slot whose transfer has not succeeded yet.
    pending: u8,
    /// Those of them that have failed.
    failed: u8,
    pub fault: Option<Fault>,
    /// The bytes of the current message that have been posted.
    posted: usize,
    /// On the heap, since the transport accesses it while the rest is borrowed. Only the pages in use take memory.
    first: Box<MaybeUninit<UnsafeCell<[u8; FIRST_TRANSFER_BYTES]>>>,
}

impl Transfers {
    fn new(token: Token) -> Self {
        Self { token, count: 0, pending: 0, failed: 0, fault: None, posted: 0, first: Box::new_uninit() }
    }

    fn first(&self) -> *mut u8 {
        UnsafeCell::raw_get(self.first.as_ptr()).cast()
    }

    /// Returns false if the transport has no room yet. With `has_more`, another send follows at once.
    ///
    /// # Safety
    /// The memory stays valid until the transfer has completed or been abandoned.
    unsafe fn post(
        &mut self,
        slot: usize,
        (address, bytes): (*mut u8, usize),
        has_more: bool,
        resources: &mut Resources,
    ) -> Result<bool> {
        let Token { stream, peer, sends } = self.token;
        let (tag, token) = (mix(mix(0, self.count), 0) & TAG_MASK, self.token.encode(slot));
        let transfer = Transfer { peer, stream, tag, address, bytes, token };
        let router = resources.router.as_mut().expect("the peer is on another host");
        // SAFETY: the caller guarantees it.
        match unsafe { if has_more { router.send_more(transfer)? } else { router.post(transfer, sends)? } } {
            Posted::Busy => return Ok(false),
            Posted::Pending => self.pending |= 1 << slot,
            Posted::Done => {}
        }
        self.count += 1;
        Ok(true)
    }

    /// Posts the pieces of `part` for which there are slots.
    ///
    /// # Safety
    /// `part` stays valid until this reports [`Progress::Finished`], or the transport has been abandoned.
    unsafe fn post_pieces(&mut self, part: HostPart, resources: &mut Resources) -> Result<Progress> {
        let mut progress = Progress::Blocked;
        while self.posted < part.end && self.fault.is_none() {
            let (slot, bytes) =
                (self.posted / PIECE_BYTES % DEPTH, (part.end - self.posted).min(PIECE_BYTES));
            let piece = (part.base.wrapping_add(self.posted), bytes);
            // SAFETY: the caller guarantees it.
            if self.pending & 1 << slot != 0 || !unsafe { self.post(slot, piece, false, resources)? } {
                break;
            }
            (self.posted, progress) = (self.posted + bytes, Progress::Moved);
        }
        Ok(if self.posted == part.end && self.pending == 0 { Progress::Finished } else { progress })
    }

    pub fn settle(&mut self, Completion { token, outcome }: Completion) {
        match outcome {
            Ok(()) => self.pending &= !(1 << token as u8),
            Err(fault) => {
                self.failed |= 1 << token as u8;
                self.fault.get_or_insert(fault);
            }
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.pending == self.failed
    }
}

pub(super) struct NetSender {
    pub transfers: Transfers,
    /// Until it has been posted.
    envelope: Option<Envelope>,
}

impl NetSender {
    pub fn new(stream: Stream, peer: usize) -> Self {
        Self { transfers: Transfers::new(Token { stream, peer, sends: true }), envelope: None }
    }

    pub fn start(&mut self, envelope: Envelope) {
        self.envelope = Some(envelope);
    }

    /// # Safety
    /// `part` can be read until this reports [`Progress::Finished`], or the transport has been abandoned.
    #[inline(never)]
    pub unsafe fn poll(&mut self, part: HostPart, resources: &mut Resources) -> Result<Progress> {
        let (transfers, mut progress) = (&mut self.transfers, Progress::Blocked);
        if let Some(envelope) = self.envelope {
            let is_long = envelope.bytes() > MAX_ENCLOSED;
            let (first, enclosed) = (transfers.first(), if is_long { 0 } else { envelope.bytes() });
            // SAFETY: the last message's transfers have completed, the buffer has room, and the engine drops its
            // transport first. The caller guarantees the source.
            unsafe {
                first.cast::<[u64; 2]>().write_unaligned(envelope.to_words());
                copy(part.base, first.add(ENVELOPE_BYTES), enclosed);
                if !transfers.post(DEPTH, (first, ENVELOPE_BYTES + enclosed), is_long, resources)? {
                    return Ok(Progress::Blocked);
                }
            }
            (self.envelope, transfers.posted, progress) = (None, enclosed, Progress::Moved);
        }
        // SAFETY: the caller guarantees it.
        Ok(progress.max(unsafe { transfers.post_pieces(part, resources)? }))
    }
}

pub(super) struct NetReceiver {
    pub transfers: Transfers,
    /// The receive for the next message's first transfer has been posted.
    is_probing: bool,
    bytes: usize,
}

impl NetReceiver {
    pub fn new(stream: Stream, peer: usize) -> Self {
        Self { transfers: Transfers::new(Token { stream, peer, sends: false }), is_probing: false, bytes: 0 }
    }

    #[inline(never)]
    pub fn probe(&mut self, resources: &mut Resources) -> Result<Option<Envelope>> {
        let first = self.transfers.first();
        if !self.is_probing {
            // SAFETY: the last message has been copied out of the buffer, and the engine drops its transport first.
            self.is_probing =
                unsafe { self.transfers.post(DEPTH, (first, FIRST_TRANSFER_BYTES), false, resources)? };
        }
        // SAFETY: the transport has finished with the buffer.
        let read = || Envelope::from_words(unsafe { first.cast::<[u64; 2]>().read_unaligned() });
        Ok((self.is_probing && self.transfers.pending == 0).then(read))
    }

    pub fn awaits_envelope(&self) -> bool {
        self.is_probing && self.transfers.pending != 0
    }

    pub fn start(&mut self, bytes: usize) {
        (self.bytes, self.is_probing, self.transfers.posted) = (bytes, false, 0);
    }

    /// # Safety
    /// `part` can be written until this reports [`Progress::Finished`], or the transport has been abandoned.
    #[inline(never)]
    pub unsafe fn poll(&mut self, part: HostPart, resources: &mut Resources) -> Result<Progress> {
        // SAFETY: the caller guarantees the destination, and the first transfer has completed.
        unsafe {
            if self.bytes > MAX_ENCLOSED {
                return self.transfers.post_pieces(part, resources);
            }
            copy(self.transfers.first().add(ENVELOPE_BYTES), part.base, self.bytes);
        }
        Ok(Progress::Finished)
    }
}
