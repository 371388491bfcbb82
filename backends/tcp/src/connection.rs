//! One connection's stream: a read buffer for headers and short messages, a backlog, and encryption.

use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd};

use oxccl_os::net::Socket;
use rustix::io::Result;

use crate::byte_queue::ByteQueue;
use crate::encryption::{Cipher, RECORD};
use crate::wire::{Wire, as_output};

/// With each record, this much of what follows is read too: a short message, or the start of the next record.
const RECORD_READ_AHEAD: usize = 2048;

/// Its methods move 0 bytes where they would have to wait, and report the orderly end of the peer's data as
/// [`Errno::PIPE`](rustix::io::Errno::PIPE).
pub(crate) struct Connection {
    pub wire: Wire,
    /// Plain bytes that have been read ahead.
    buffer: ByteQueue,
    /// Bytes for the wire, which must be written before any others.
    backlog: ByteQueue,
    cipher: Option<Box<Cipher>>,
    /// The backlog holds the byte that the caller will offer next. A write leaves the last byte of a record uncounted
    /// until the kernel has all of that record, so that no send ends while its data would die with the process.
    has_uncounted_byte: bool,
}

impl Connection {
    pub fn new(socket: Socket) -> Self {
        let (buffer, backlog) = Default::default();
        Self { wire: Wire::new(socket), buffer, backlog, cipher: None, has_uncounted_byte: false }
    }

    /// Follows the handshake, of which nothing may have been read ahead.
    pub fn encrypt(&mut self, cipher: Option<Cipher>) {
        self.cipher = cipher.map(Box::new);
    }

    /// Writes what fits of `header` and then `payload`. With `has_more`, the kernel waits for the next write. If it takes
    /// a part, the next write or [`queue`](Self::queue) must begin with the rest.
    #[inline]
    pub fn write(&mut self, header: &[u8], payload: &[u8], has_more: bool) -> Result<usize> {
        if self.cipher.is_some() {
            return self.write_encrypted([header, payload]);
        }
        if self.has_backlog() && !self.flush()? { Ok(0) } else { self.wire.write(header, payload, has_more) }
    }

    #[inline(never)]
    fn write_encrypted(&mut self, parts: [&[u8]; 2]) -> Result<usize> {
        let mut counted = 0;
        while self.flush()? {
            counted += usize::from(mem::take(&mut self.has_uncounted_byte));
            let [header, payload] = skip(parts, counted);
            let payload = &payload[..payload.len().min(RECORD)];
            let Some(all_but_one) = (header.len() + payload.len()).checked_sub(1) else { break };
            self.queue(header, payload);
            (counted, self.has_uncounted_byte) = (counted + all_but_one, true);
        }
        Ok(counted)
    }

    /// Copies both parts to the backlog. Returns what [`Wire::written`] will be after them.
    pub fn queue(&mut self, header: &[u8], payload: &[u8]) -> u64 {
        for part in skip([header, payload], mem::take(&mut self.has_uncounted_byte).into()) {
            match &mut self.cipher {
                Some(cipher) => cipher.encrypt_into(part, &mut self.backlog),
                None => self.backlog.append(part),
            }
        }
        self.wire.written + self.backlog.len() as u64
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty() || self.wire.to_resend() > 0
    }

    /// Writes what fits of the backlog. Returns whether that was all.
    pub fn flush(&mut self) -> Result<bool> {
        if self.wire.resend()? && !self.backlog.is_empty() {
            let sent = self.wire.write(&[], self.backlog.bytes(), false);
            self.backlog.consume(sent.unwrap_or(self.backlog.len()));
            sent?;
        }
        Ok(!self.has_backlog())
    }

    /// Whether `wanted` bytes may be read although the socket is not readable.
    #[inline]
    pub fn has_buffered(&self, wanted: usize) -> bool {
        self.buffer.len() >= wanted
            || self.wire.has_buffered()
            || self.cipher.as_deref().is_some_and(Cipher::has_buffered)
    }

    /// The bytes that have come and are unused. If they are fewer than `wanted`, it first tries to read up to that, and
    /// `read_ahead` more.
    #[inline]
    pub fn peek(&mut self, wanted: usize, read_ahead: usize) -> Result<&[u8]> {
        while self.buffer.len() < wanted {
            let room = self.buffer.room(wanted - self.buffer.len() + read_ahead);
            let bytes = read(&mut self.wire, &mut self.cipher, as_output(room))?;
            self.buffer.commit(bytes);
            if bytes == 0 {
                break;
            }
        }
        Ok(self.buffer.bytes())
    }

    /// Steps over bytes that [`peek`](Self::peek) gave.
    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.buffer.consume(bytes);
    }

    /// Fills the front of `payload`. Plain bytes that have not been read ahead go straight there from the kernel.
    #[inline]
    pub fn read(&mut self, payload: &mut [MaybeUninit<u8>]) -> Result<usize> {
        let (front, back) = payload.split_at_mut(self.buffer.len().min(payload.len()));
        front.write_copy_of_slice(&self.buffer.bytes()[..front.len()]);
        self.buffer.consume(front.len());
        Ok(front.len() + if back.is_empty() { 0 } else { read(&mut self.wire, &mut self.cipher, back)? })
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wire.socket.as_fd()
    }
}

#[inline(always)]
fn read(wire: &mut Wire, cipher: &mut Option<Box<Cipher>>, output: &mut [MaybeUninit<u8>]) -> Result<usize> {
    match cipher {
        Some(cipher) => cipher.read(output, RECORD_READ_AHEAD, &mut |room| wire.read(as_output(room))),
        None => wire.read(output),
    }
}

/// What is left of both parts after `bytes`.
#[inline]
pub(crate) fn skip([first, second]: [&[u8]; 2], bytes: usize) -> [&[u8]; 2] {
    [&first[bytes.min(first.len())..], &second[bytes.saturating_sub(first.len())..]]
}
