//! Moving a connection's byte stream to a socket on another path, without losing a byte.
//!
//! Each end keeps a copy of what the peer's host has not acknowledged. On the new socket it sends the position at which
//! that copy starts, and then the copy. The peer finds all before that position in its old socket, and skips what it
//! has twice.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use oxccl_os::net::Socket;
use rustix::io::{Errno, Result};
use rustix::net::{self, SendFlags};

use crate::wire::receive;

/// A write up to this long is copied in any case.
const ALWAYS_COPIED: usize = 17 << 10;

/// The copy is trimmed each time that it has grown by this much.
const TRIM: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Failover {
    /// Long writes are not copied, which would slow them. The stream cannot move while one is unacknowledged.
    pub spares_copies: bool,
    is_leaving: bool,
    /// The positions in the two streams.
    written: u64,
    received: u64,
    /// The last bytes that were written.
    copy: VecDeque<u8>,
    trim_at: usize,
    /// What the new socket must take before anything else.
    pub resend: VecDeque<u8>,
    /// The old socket, until the peer's position has come, and as much of that as has.
    old: Option<(Socket, Vec<u8>)>,
    /// What the old socket still held.
    pub salvaged: VecDeque<u8>,
    /// How many bytes of the new socket are duplicates.
    duplicates: u64,
}

impl Failover {
    /// Notes that `socket` has taken the first `bytes` of `parts`.
    pub fn record(&mut self, socket: &Socket, parts: [&[u8]; 2], bytes: usize) {
        self.written += bytes as u64;
        if self.spares_copies && !self.is_leaving && parts[0].len() + parts[1].len() > ALWAYS_COPIED {
            return self.copy.clear();
        }
        let first = bytes.min(parts[0].len());
        self.copy.extend(&parts[0][..first]);
        self.copy.extend(&parts[1][..bytes - first]);
        if self.copy.len() > self.trim_at {
            self.copy.drain(..self.copy.len().saturating_sub(socket.unacknowledged()));
            self.trim_at = self.copy.len() + TRIM;
        }
    }

    /// Whether the copy covers all that may be lost with `socket`. From now on all is copied.
    pub fn prepare_to_leave(&mut self, socket: &Socket) -> bool {
        self.is_leaving = true;
        socket.unacknowledged() <= self.copy.len()
            || self.copy.len() as u64 == self.written
            || self.old.is_some()
    }

    /// The stream has just left `old`.
    pub fn leave(&mut self, old: Socket) {
        let start = self.written - self.copy.len() as u64;
        self.resend = start.to_le_bytes().into_iter().chain(self.copy.iter().copied()).collect();
        // If the peer has not been heard on the last new socket, the one before holds its bytes.
        self.old = Some((self.old.take().map_or(old, |(older, _)| older), Vec::new()));
        (self.duplicates, self.is_leaving) = (0, false);
    }

    /// Writes what fits of the bytes to be sent again. Returns whether that was all.
    pub fn flush(&mut self, socket: &Socket) -> Result<bool> {
        while !self.resend.is_empty() {
            match net::send(socket, self.resend.as_slices().0, SendFlags::NOSIGNAL) {
                Ok(bytes) => drop(self.resend.drain(..bytes)),
                Err(Errno::AGAIN) => return Ok(false),
                Err(cause) => {
                    self.resend.clear();
                    return Err(cause);
                }
            }
        }
        Ok(true)
    }

    /// Like [`receive`], across a change of sockets.
    pub fn receive(&mut self, socket: &Socket, buffer: &mut [MaybeUninit<u8>]) -> Result<usize> {
        if (self.old.is_some() || self.duplicates > 0) && !self.catch_up(socket)? && self.salvaged.is_empty()
        {
            return Ok(0);
        }
        if self.salvaged.is_empty() {
            return receive(socket, buffer).inspect(|&bytes| self.received += bytes as u64);
        }
        let bytes = buffer.len().min(self.salvaged.len());
        buffer.iter_mut().zip(self.salvaged.drain(..bytes)).for_each(|(place, byte)| _ = place.write(byte));
        Ok(bytes)
    }

    /// Returns whether the next byte of `socket` is a new one.
    #[cold]
    fn catch_up(&mut self, socket: &Socket) -> Result<bool> {
        let mut space = [MaybeUninit::uninit(); 4096];
        let mut read = |socket: &Socket, most: u64, to: &mut dyn FnMut(&[u8])| {
            let space = &mut space[..most.min(4096) as usize];
            // SAFETY: the kernel has written these bytes.
            receive(socket, space).inspect(|&bytes| to(unsafe { space[..bytes].assume_init_ref() }))
        };
        if let Some((old, start)) = &mut self.old {
            read(socket, 8 - start.len() as u64, &mut |bytes| start.extend(bytes))?;
            let Ok(start) = start[..].try_into().map(u64::from_le_bytes) else { return Ok(false) };
            while self.received < start {
                match read(old, start - self.received, &mut |bytes| self.salvaged.extend(bytes)) {
                    Ok(bytes @ 1..) => self.received += bytes as u64,
                    _ => return Err(Errno::CONNABORTED),
                }
            }
            (self.old, self.duplicates) = (None, self.received - start);
        }
        while self.duplicates > 0 {
            match read(socket, self.duplicates, &mut |_| {})? {
                0 => return Ok(false),
                bytes => self.duplicates -= bytes as u64,
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream};

    use super::*;
    use crate::connection::Connection;

    fn pair() -> [Connection; 2] {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        [near, listener.accept().unwrap().0].map(|stream| Connection::new(Socket::adopt(stream).unwrap()))
    }

    /// The old sockets are full when they are left, so some bytes are in each kernel, and some have been read.
    #[test]
    fn a_stream_goes_on_over_new_sockets_whatever_has_been_read() {
        let stream: Vec<u8> = (0..3_000_000_u32).map(|index| (index % 251) as u8).collect();
        for read_between in [0, 1, 50_000, 400_000] {
            let mut ends = pair();
            ends.iter_mut().for_each(|end| end.wire.allow_failover());
            let [mut sender, mut receiver] = ends;
            sender.wire.socket.suggest::<libc::c_int>(libc::SOL_SOCKET, libc::SO_SNDBUF, &100_000);
            let (mut sent, mut received) = (0, Vec::new());
            for wanted in [read_between, 2 * read_between + 1, stream.len()] {
                loop {
                    sent += sender
                        .write(&stream[sent..][..(stream.len() - sent).min(30_000)], &[], false)
                        .unwrap();
                    if received.len() < wanted {
                        let bytes =
                            receiver.peek(1, (wanted - received.len() - 1).min(9000)).unwrap().to_vec();
                        receiver.consume(bytes.len());
                        received.extend(bytes);
                    } else if sent == stream.len() || sender.wire.socket.unsent() > 0 {
                        break;
                    }
                }
                assert!(sender.wire.can_move() && receiver.wire.can_move());
                let [near, far] = pair();
                sender.wire.move_to(near.wire.socket);
                receiver.wire.move_to(far.wire.socket);
            }
            assert!(received == stream, "{read_between}");
        }
    }

    #[test]
    fn a_stream_cannot_move_while_a_long_write_that_was_not_copied_is_unacknowledged() {
        let [mut sender, _receiver] = pair();
        sender.wire.allow_failover();
        sender.wire.spare_copies(true);
        while sender.write(&[], &[0; 100_000], false).unwrap() > 0 {}
        assert!(!sender.wire.can_move());
    }
}
