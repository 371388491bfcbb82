//! The bytes of one TCP connection, with a read buffer for headers and short messages.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;

use oxccl_os::net::Socket;
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};

use crate::failover::Failover;

/// After this many retransmissions or probes with no answer, a connection's path may have failed.
const UNANSWERED: u8 = 3;

/// Up to this many bytes are cheaper to copy behind their header than to gather.
const JOIN: usize = 1088;

/// Its methods move 0 bytes where they would have to wait, and report the orderly end of the peer's data as
/// [`Errno::PIPE`].
pub(crate) struct Connection {
    pub socket: Socket,
    /// Bytes that have been read ahead, of which the first `taken` have been used.
    buffer: Vec<u8>,
    taken: usize,
    /// Bytes that must be written before any others.
    backlog: Vec<u8>,
    /// How many bytes the kernel has taken.
    pub written: u64,
    /// A write consumes the socket's error, which a read must still report after the data that came before it.
    write_error: Option<Errno>,
    /// If this host has several interfaces.
    failover: Option<Box<Failover>>,
}

impl Connection {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            buffer: Vec::new(),
            taken: 0,
            backlog: Vec::new(),
            written: 0,
            write_error: None,
            failover: None,
        }
    }

    /// Writes what fits of `header` and then `payload`. With `has_more`, the kernel waits for the next write.
    #[inline]
    pub fn write(&mut self, header: &[u8], payload: &[u8], has_more: bool) -> Result<usize> {
        if self.has_backlog() && !self.flush()? {
            return Ok(0);
        }
        let flags = if has_more { SendFlags::NOSIGNAL | SendFlags::MORE } else { SendFlags::NOSIGNAL };
        let sent = if header.len() + payload.len() <= JOIN {
            let mut joined = [MaybeUninit::uninit(); JOIN];
            let joined = &mut joined[..header.len() + payload.len()];
            joined[..header.len()].write_copy_of_slice(header);
            joined[header.len()..].write_copy_of_slice(payload);
            // SAFETY: both parts were just written.
            net::send(&self.socket, unsafe { joined.assume_init_ref() }, flags)
        } else {
            let parts = [IoSlice::new(header), IoSlice::new(payload)];
            net::sendmsg(&self.socket, &parts, &mut SendAncillaryBuffer::default(), flags)
        };
        let bytes = self.count(sent)?;
        if let Some(failover) = self.failover.as_mut().filter(|_| bytes > 0) {
            failover.record(&self.socket, [header, payload], bytes);
        }
        Ok(bytes)
    }

    #[inline]
    fn count(&mut self, sent: Result<usize>) -> Result<usize> {
        match sent {
            Ok(bytes) => self.written += bytes as u64,
            Err(Errno::AGAIN) => return Ok(0),
            Err(cause) => {
                self.write_error.get_or_insert(cause);
                self.backlog = Vec::new();
            }
        }
        sent
    }

    /// Copies both parts to the backlog. Returns what [`written`](Self::written) will be after them.
    pub fn queue(&mut self, header: &[u8], payload: &[u8]) -> u64 {
        self.backlog.extend_from_slice(header);
        self.backlog.extend_from_slice(payload);
        self.written + self.backlog.len() as u64
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty() || self.failover.as_ref().is_some_and(|failover| !failover.resend.is_empty())
    }

    /// Writes what fits of the backlog. Returns whether that was all.
    pub fn flush(&mut self) -> Result<bool> {
        let is_clear = self.failover.as_mut().map_or(Ok(true), |failover| failover.flush(&self.socket))?;
        if is_clear && self.has_backlog() {
            let sent = self.count(net::send(&self.socket, &self.backlog, SendFlags::NOSIGNAL))?;
            if let Some(failover) = self.failover.as_mut().filter(|_| sent > 0) {
                failover.record(&self.socket, [&self.backlog, &[]], sent);
            }
            self.backlog.drain(..sent);
            self.backlog.shrink_to(self.backlog.len().max(JOIN) * 2);
        }
        Ok(!self.has_backlog())
    }

    /// How many of the [`written`](Self::written) bytes the peer's host has acknowledged.
    pub fn acknowledged(&self) -> u64 {
        let to_resend = self.failover.as_ref().map_or(0, |failover| failover.resend.len());
        self.written.saturating_sub((self.socket.unacknowledged() + to_resend) as u64)
    }

    /// Both ends must call this straight after the handshake.
    pub fn allow_failover(&mut self) {
        self.failover.get_or_insert_default();
    }

    /// See [`Failover::spares_copies`].
    pub fn spare_copies(&mut self, spares: bool) {
        self.failover.iter_mut().for_each(|failover| failover.spares_copies = spares);
    }

    /// The peer's address, and whether it has stopped answering there.
    pub fn path(&self) -> Option<(IpAddr, bool)> {
        Some((self.socket.peer_address().ok()?.ip(), self.socket.statistics().unanswered() >= UNANSWERED))
    }

    /// Whether it can [move](Self::move_to) now. If so, that stays true.
    pub fn can_move(&mut self) -> bool {
        self.failover.as_mut().is_some_and(|failover| failover.prepare_to_leave(&self.socket))
    }

    /// Goes on over the socket of `new`, which has carried only its handshake.
    pub fn move_to(&mut self, new: Self) {
        let old = std::mem::replace(&mut self.socket, new.socket);
        self.failover.get_or_insert_default().leave(old);
    }

    /// Whether `wanted` bytes can be read although the socket is not readable.
    #[inline]
    pub fn has_buffered(&self, wanted: usize) -> bool {
        self.buffer.len() - self.taken >= wanted
            || self.failover.as_ref().is_some_and(|failover| !failover.salvaged.is_empty())
    }

    /// Throws away unread data, which would make a close reset the connection.
    pub fn discard_input(&self) {
        // SAFETY: with this flag TCP discards data, and writes nothing.
        unsafe { libc::recv(self.as_fd().as_raw_fd(), ptr::null_mut(), i32::MAX as usize, libc::MSG_TRUNC) };
    }

    /// Sends the acknowledgement that the kernel may be delaying.
    pub fn acknowledge(&self) {
        let _ = net::sockopt::set_tcp_quickack(&self.socket, true);
    }

    /// The bytes that have come and are unused. If they are fewer than `wanted`, it first tries to read up to that, and
    /// `read_ahead` more.
    #[inline]
    pub fn peek(&mut self, wanted: usize, read_ahead: usize) -> Result<&[u8]> {
        while self.buffer.len() - self.taken < wanted {
            if self.taken == self.buffer.len() {
                self.buffer.clear();
            } else {
                self.buffer.drain(..self.taken);
            }
            self.taken = 0;
            let held = self.buffer.len();
            let room = wanted - held + read_ahead;
            self.buffer.reserve_exact(room);
            let bytes = read(
                &self.socket,
                &mut self.failover,
                &mut self.buffer.spare_capacity_mut()[..room],
                self.write_error,
            )?;
            // SAFETY: the kernel has written these bytes.
            unsafe { self.buffer.set_len(held + bytes) };
            if bytes == 0 {
                break;
            }
        }
        Ok(&self.buffer[self.taken..])
    }

    /// Steps over bytes that [`peek`](Self::peek) gave.
    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.taken += bytes;
    }

    /// Fills the front of `payload`. What has not been read ahead goes straight there from the kernel.
    #[inline]
    pub fn read(&mut self, payload: &mut [MaybeUninit<u8>]) -> Result<usize> {
        let buffered = &self.buffer[self.taken..];
        let (front, back) = payload.split_at_mut(buffered.len().min(payload.len()));
        front.write_copy_of_slice(&buffered[..front.len()]);
        self.taken += front.len();
        Ok(front.len()
            + if back.is_empty() {
                0
            } else {
                read(&self.socket, &mut self.failover, back, self.write_error)?
            })
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[inline]
fn read(
    socket: &Socket,
    failover: &mut Option<Box<Failover>>,
    buffer: &mut [MaybeUninit<u8>],
    write_error: Option<Errno>,
) -> Result<usize> {
    let outcome = match failover {
        Some(failover) => failover.receive(socket, buffer),
        None => receive(socket, buffer),
    };
    outcome.map_err(|cause| write_error.filter(|_| cause == Errno::PIPE).unwrap_or(cause))
}

/// Gives 0 where it would have to wait, and [`Errno::PIPE`] at the end.
#[inline]
pub(crate) fn receive(socket: &Socket, buffer: &mut [MaybeUninit<u8>]) -> Result<usize> {
    match net::recv(socket, buffer, RecvFlags::empty()) {
        Ok((_, 0)) => Err(Errno::PIPE),
        Ok((_, bytes)) => Ok(bytes),
        Err(Errno::AGAIN) => Ok(0),
        Err(cause) => Err(cause),
    }
}
