//! A connection's bytes as they travel: on one socket, or on one after another if a path fails.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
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
/// [`Errno::PIPE`]. They are inlined, since each return after a system call is mispredicted.
pub(crate) struct Wire {
    pub socket: Socket,
    /// How many bytes the kernel has taken.
    pub written: u64,
    /// A write consumes the socket's error, which a read must still report after the data that came before it.
    write_error: Option<Errno>,
    /// If this host has several interfaces.
    failover: Option<Box<Failover>>,
}

impl Wire {
    pub fn new(socket: Socket) -> Self {
        Self { socket, written: 0, write_error: None, failover: None }
    }

    /// Writes what fits of `header` and then `payload`. With `has_more`, the kernel waits for the next write.
    #[inline(always)]
    pub fn write(&mut self, header: &[u8], payload: &[u8], has_more: bool) -> Result<usize> {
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
        match sent {
            Ok(bytes) => {
                self.written += bytes as u64;
                if let Some(failover) = &mut self.failover {
                    failover.record(&self.socket, [header, payload], bytes);
                }
            }
            Err(Errno::AGAIN) => return Ok(0),
            Err(cause) => _ = self.write_error.get_or_insert(cause),
        }
        sent
    }

    #[inline(always)]
    pub fn read(&mut self, buffer: &mut [MaybeUninit<u8>]) -> Result<usize> {
        let outcome = match &mut self.failover {
            Some(failover) => failover.receive(&self.socket, buffer),
            None => receive(&self.socket, buffer),
        };
        outcome.map_err(|cause| self.write_error.filter(|_| cause == Errno::PIPE).unwrap_or(cause))
    }

    /// Whether bytes can be read although the socket is not readable.
    #[inline]
    pub fn has_buffered(&self) -> bool {
        self.failover.as_ref().is_some_and(|failover| !failover.salvaged.is_empty())
    }

    /// The bytes that must be [written again](Self::resend) before any others, since the socket has changed.
    #[inline]
    pub fn to_resend(&self) -> usize {
        self.failover.as_ref().map_or(0, |failover| failover.resend.len())
    }

    /// Returns whether all have been written.
    pub fn resend(&mut self) -> Result<bool> {
        self.failover.as_mut().map_or(Ok(true), |failover| failover.flush(&self.socket))
    }

    /// How many of the [`written`](Self::written) bytes the peer's host has acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.written.saturating_sub((self.socket.unacknowledged() + self.to_resend()) as u64)
    }

    /// Sends the acknowledgement that the kernel may be delaying.
    pub fn acknowledge(&self) {
        let _ = net::sockopt::set_tcp_quickack(&self.socket, true);
    }

    /// Throws away unread data, which would make a close reset the connection.
    pub fn discard_input(&self) {
        let socket = self.socket.as_fd().as_raw_fd();
        // SAFETY: with this flag TCP discards data, and writes nothing.
        unsafe { libc::recv(socket, ptr::null_mut(), i32::MAX as usize, libc::MSG_TRUNC) };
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

    /// Goes on over a socket that has carried only its handshake.
    pub fn move_to(&mut self, socket: Socket) {
        let old = std::mem::replace(&mut self.socket, socket);
        self.failover.get_or_insert_default().leave(old);
    }
}

/// Gives 0 where it would have to wait, and [`Errno::PIPE`] at the end.
#[inline(always)]
pub(crate) fn receive(socket: &Socket, buffer: &mut [MaybeUninit<u8>]) -> Result<usize> {
    match net::recv(socket, buffer, RecvFlags::empty()) {
        Ok((_, 0)) => Err(Errno::PIPE),
        Ok((_, bytes)) => Ok(bytes),
        Err(Errno::AGAIN) => Ok(0),
        Err(cause) => Err(cause),
    }
}

#[inline]
pub(crate) fn as_output(bytes: &mut [u8]) -> &mut [MaybeUninit<u8>] {
    // SAFETY: the layouts are the same, and the reads of this crate write only initialised bytes.
    unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) }
}
