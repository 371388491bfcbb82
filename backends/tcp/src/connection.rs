//! Messages on one socket: a header, then the payload.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;

use bytemuck::{Pod, Zeroable};
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};

use crate::watch::Watched;
use oxccl_os::net::Socket;

pub(crate) const HEADER: usize = size_of::<Header>();

/// A payload up to this long comes in with its header, and is copied. A longer one goes straight to its
/// place, at the price of another system call.
const READ_AHEAD: usize = 16 << 10;

/// Up to this many bytes are cheaper to copy behind their header than to gather.
const JOIN: usize = 1 << 10;

/// Inside a host, a send buffer this small keeps the bytes in flight in cache. The kernel doubles it.
const LOCAL_SEND_BUFFER: libc::c_int = 256 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub tag: u64,
    pub bytes: u32,
    /// Counts a link's messages, which keeps them in order while it has two connections.
    pub sequence: u32,
}

/// A connection whose hello has passed. Its methods move 0 bytes where they would have to wait, and
/// report the end of the peer's data as [`Errno::PIPE`].
pub(crate) struct Connection {
    pub watched: Watched,
    ahead: Vec<u8>,
    /// How much of `ahead` has been used.
    taken: usize,
    /// This end has dialled, and the peer's host may not have the hello yet. No send finishes until it has,
    /// so that the peer can accept every connection on which data is due.
    pub awaits_acknowledgement: bool,
    is_probing: bool,
}

impl Connection {
    pub fn new(watched: Watched) -> Self {
        tune(&watched.socket);
        Self { watched, ahead: Vec::new(), taken: 0, awaits_acknowledgement: false, is_probing: false }
    }

    /// Writes on from byte `written` of a message, header included.
    pub fn write(&self, header: &Header, payload: &[u8], written: usize) -> Result<usize> {
        let header = &bytemuck::bytes_of(header)[written.min(HEADER)..];
        let payload = &payload[written.saturating_sub(HEADER)..];
        let sent = if payload.len() <= JOIN {
            let mut joined = [MaybeUninit::uninit(); HEADER + JOIN];
            let joined = &mut joined[..header.len() + payload.len()];
            joined[..header.len()].write_copy_of_slice(header);
            joined[header.len()..].write_copy_of_slice(payload);
            // SAFETY: both parts were just written.
            net::send(&self.watched, unsafe { joined.assume_init_ref() }, SendFlags::NOSIGNAL)
        } else {
            let parts = [IoSlice::new(header), IoSlice::new(payload)];
            net::sendmsg(&self.watched, &parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
        };
        if sent == Err(Errno::AGAIN) { Ok(0) } else { sent }
    }

    /// Whether the kernel holds bytes that it has not put on the wire yet.
    pub fn has_unsent(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one int.
        unsafe { libc::ioctl(self.watched.as_fd().as_raw_fd(), libc::SIOCOUTQNSD as _, &mut bytes) };
        bytes > 0
    }

    /// Throws away all that has come, which would make a close reset the connection.
    pub fn discard_input(&self) {
        let (socket, everything) = (self.watched.as_fd().as_raw_fd(), i32::MAX as usize);
        // SAFETY: with this flag TCP discards data, and writes nothing.
        unsafe { libc::recv(socket, ptr::null_mut(), everything, libc::MSG_TRUNC) };
    }

    /// Asks the peer's host each second whether it still has the connection, since a reset is sent only once.
    pub fn probe(&mut self) {
        if !std::mem::replace(&mut self.is_probing, true) {
            let socket = &self.watched.socket;
            for (option, value) in
                [(libc::TCP_KEEPIDLE, 1), (libc::TCP_KEEPINTVL, 1), (libc::TCP_KEEPCNT, 127)]
            {
                socket.suggest::<libc::c_int>(libc::IPPROTO_TCP, option, &value);
            }
            socket.suggest::<libc::c_int>(libc::SOL_SOCKET, libc::SO_KEEPALIVE, &1);
        }
    }

    /// The next header, if it has come. Its payload is thought to be `expected` bytes long.
    pub fn peek(&mut self, expected: usize) -> Result<Option<Header>> {
        if self.ahead.len() - self.taken < HEADER {
            self.ahead.drain(..self.taken);
            self.taken = 0;
            let held = self.ahead.len();
            let room = HEADER - held + if expected <= READ_AHEAD { READ_AHEAD } else { 0 };
            self.ahead.reserve_exact(room);
            let bytes = receive(&self.watched, &mut self.ahead.spare_capacity_mut()[..room])?;
            // SAFETY: the kernel has written these bytes.
            unsafe { self.ahead.set_len(held + bytes) };
        }
        Ok(self.ahead[self.taken..].get(..HEADER).map(bytemuck::pod_read_unaligned))
    }

    /// Steps over the header that [`peek`](Self::peek) gave.
    pub fn skip_header(&mut self) {
        self.taken += HEADER;
    }

    /// Fills the front of `payload`.
    pub fn read(&mut self, payload: &mut [MaybeUninit<u8>]) -> Result<usize> {
        let ahead = &self.ahead[self.taken..];
        let (front, back) = payload.split_at_mut(ahead.len().min(payload.len()));
        front.write_copy_of_slice(&ahead[..front.len()]);
        self.taken += front.len();
        Ok(front.len() + if back.is_empty() { 0 } else { receive(&self.watched, back)? })
    }
}

/// Leaves connections between hosts to the kernel and its administrator, who know the path.
fn tune(socket: &Socket) {
    if let (Ok(near), Ok(far)) = (socket.local_address(), socket.peer_address())
        && (far.ip().is_loopback() || far.ip() == near.ip())
    {
        socket.suggest(libc::SOL_SOCKET, libc::SO_SNDBUF, &LOCAL_SEND_BUFFER);
        // Nothing here can congest, and pacing only costs time. Every user may choose Reno.
        socket.suggest(libc::IPPROTO_TCP, libc::TCP_CONGESTION, b"reno");
    }
}

fn receive(watched: &Watched, buffer: &mut [MaybeUninit<u8>]) -> Result<usize> {
    match net::recv(watched, buffer, RecvFlags::empty()) {
        Ok((_, 0)) => Err(Errno::PIPE),
        Ok((_, bytes)) => Ok(bytes),
        Err(Errno::AGAIN) => Ok(0),
        Err(cause) => Err(cause),
    }
}
