//! Moving a connection's byte stream to a socket on another path, without losing a byte.
//!
//! Each end keeps a copy of what the peer's host has not acknowledged. On the new socket it sends the position at which
//! that copy starts, and then the copy. The peer finds all before that position in its old sockets, and skips what it
//! has twice.

use std::collections::VecDeque;
use std::mem::{self, MaybeUninit};

use oxccl_os::net::Socket;
use rustix::io::{Errno, Result};
use rustix::net::{self, SendFlags};

use crate::wire::{as_output, receive};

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
    /// Where the bytes start that the present socket has been given.
    socket_start: u64,
    cursor: Cursor,
    /// The sockets that have been left, the oldest first, until the peer's position on the present one has come.
    old: Vec<(Socket, Cursor)>,
    /// What they still held.
    pub salvaged: VecDeque<u8>,
}

/// Where in the peer's stream a socket's next byte lies.
enum Cursor {
    At(u64),
    /// The socket begins with its position, of which these bytes have come.
    Unknown(Vec<u8>),
}

impl Default for Cursor {
    fn default() -> Self {
        Self::At(0)
    }
}

impl Cursor {
    /// Skips the bytes before `position`. Returns where the socket then stands, or `None` if it would have to wait.
    fn seek(&mut self, socket: &Socket, position: u64) -> Result<Option<u64>> {
        loop {
            let bytes = match self {
                Self::At(at) if *at >= position => return Ok(Some(*at)),
                Self::At(at) => take(socket, position - *at, &mut |bytes| *at += bytes.len() as u64)?,
                Self::Unknown(part) => match part[..].try_into() {
                    Ok(whole) => {
                        *self = Self::At(u64::from_le_bytes(whole));
                        continue;
                    }
                    Err(_) => take(socket, 8 - part.len() as u64, &mut |bytes| part.extend(bytes))?,
                },
            };
            if bytes == 0 {
                return Ok(None);
            }
        }
    }
}

/// Reads up to `most` bytes, and hands them on.
fn take(socket: &Socket, most: u64, to: &mut dyn FnMut(&[u8])) -> Result<usize> {
    let mut space = [0; 4096];
    let space = &mut space[..most.min(4096) as usize];
    receive(socket, as_output(space)).inspect(|&bytes| to(&space[..bytes]))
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
        self.written - self.copy.len() as u64 <= self.socket_start
            || socket.unacknowledged() <= self.copy.len()
    }

    /// The stream has just left `old`.
    pub fn leave(&mut self, old: Socket) {
        (self.socket_start, self.is_leaving) = (self.written - self.copy.len() as u64, false);
        self.resend = self.socket_start.to_le_bytes().into_iter().chain(self.copy.iter().copied()).collect();
        self.old.push((old, mem::replace(&mut self.cursor, Cursor::Unknown(Vec::new()))));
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
        if self.salvaged.is_empty() && !self.old.is_empty() && !self.catch_up(socket)? {
            return Ok(0);
        }
        if self.salvaged.is_empty() {
            let bytes = receive(socket, buffer)?;
            self.received += bytes as u64;
            self.cursor = Cursor::At(self.received);
            return Ok(bytes);
        }
        let bytes = buffer.len().min(self.salvaged.len());
        buffer.iter_mut().zip(self.salvaged.drain(..bytes)).for_each(|(place, byte)| _ = place.write(byte));
        Ok(bytes)
    }

    /// Returns whether the next byte of `socket` follows those that have been received or salvaged.
    #[cold]
    fn catch_up(&mut self, socket: &Socket) -> Result<bool> {
        let Some(start) = self.cursor.seek(socket, self.received)? else { return Ok(false) };
        // This host has acknowledged all before `start`, so nothing here has to wait.
        for (old, mut cursor) in self.old.drain(..) {
            let follows = cursor.seek(&old, self.received) == Ok(Some(self.received));
            while follows
                && self.received < start
                && let Ok(bytes @ 1..) =
                    take(&old, start - self.received, &mut |bytes| self.salvaged.extend(bytes))
            {
                self.received += bytes as u64;
            }
        }
        if self.received == start { Ok(true) } else { Err(Errno::CONNABORTED) }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream};
    use std::sync::LazyLock;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::connection::Connection;

    fn pair() -> [Connection; 2] {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        // Room for what a test leaves unread.
        net::sockopt::set_socket_recv_buffer_size(&listener, 200_000).unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        [near, listener.accept().unwrap().0].map(|stream| Connection::new(Socket::adopt(stream).unwrap()))
    }

    /// Reads what has come, until `received` has `wanted` bytes. It fails a test that loops for too long.
    fn read_up_to(wanted: usize, receiver: &mut Connection, received: &mut Vec<u8>) {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        assert!(START.elapsed() < Duration::from_secs(120), "the stream is stuck");
        if received.len() < wanted {
            let bytes = receiver.peek(1, (wanted - received.len() - 1).min(9000)).unwrap().to_vec();
            receiver.consume(bytes.len());
            received.extend(bytes);
        }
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
                        read_up_to(wanted, &mut receiver, &mut received);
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

    /// The copy is trimmed between the moves, so the receiver must find those bytes in a socket that it has not read, or
    /// behind duplicates.
    #[test]
    fn a_stream_goes_on_after_several_moves_between_which_little_is_read() {
        let stream: Vec<u8> = (0..280_000_u32).map(|index| (index % 251) as u8).collect();
        for reads in [[0, 0, 0], [60_000, 1, 0], [10, 0, 70_000], [0, 5, 5]] {
            let [mut sender, mut receiver] = pair();
            [&mut sender, &mut receiver].into_iter().for_each(|end| end.wire.allow_failover());
            let (mut received, reads) = (Vec::new(), reads.into_iter().chain([stream.len()]));
            for (part, read) in stream.chunks(70_000).zip(reads) {
                // So that each part is acknowledged, and its last write trims the copy.
                for piece in part.chunks(10_000) {
                    sender.queue(&[], piece);
                    while !sender.flush().unwrap() || sender.wire.acknowledged() < sender.wire.written {
                        receiver.wire.acknowledge();
                        read_up_to(0, &mut receiver, &mut received);
                    }
                }
                let wanted = stream.len().min(received.len() + read);
                while received.len() < wanted {
                    read_up_to(wanted, &mut receiver, &mut received);
                }
                assert!(sender.wire.can_move());
                let [near, far] = pair();
                sender.wire.move_to(near.wire.socket);
                receiver.wire.move_to(far.wire.socket);
            }
            assert!(received == stream);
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
