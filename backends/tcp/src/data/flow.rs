//! One data connection.

use std::time::Duration;

use oxccl_os::net::Socket;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown, sockopt};

use super::frame::{HEADER, Header, SHORT};
use super::sender::Piece;
use super::striping::Sample;
use crate::connection::Connection;
use crate::wire::Wire;

/// Inside a host, a send buffer this small keeps the bytes in flight in cache. The kernel doubles it.
const LOCAL_SEND_BUFFER: libc::c_int = 256 << 10;

/// The most that the kernel sends as one packet.
const PACKET: usize = 64 << 10;

/// From this round trip on, the kernel's buffers for one connection may not fill a link.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(1);

/// A data connection, and the pieces that are on their way through it.
pub(super) struct Flow {
    pub connection: Connection,
    /// From its hello.
    pub serial: u32,
    /// The index of the first connection that leads to the same address.
    pub path: usize,
    /// Both ends are on this host.
    is_local: bool,
    pub piece: Option<Piece>,
    /// The part of a piece that is still to be read.
    pub incoming: Option<Header>,
    /// Why nothing more can be read.
    pub read_error: Option<Errno>,
    /// The events for which the node's thread will be woken, once.
    pub armed: EventFlags,
}

impl Flow {
    pub fn new(mut connection: Connection, serial: u32, can_fail_over: bool) -> Self {
        let socket = &connection.wire.socket;
        let is_local = matches!((socket.local_address(), socket.peer_address()),
            (Ok(near), Ok(far)) if far.ip().is_loopback() || far.ip() == near.ip());
        // Connections between hosts are left to the kernel and its administrator, who know the path.
        if is_local {
            socket.suggest(libc::SOL_SOCKET, libc::SO_SNDBUF, &LOCAL_SEND_BUFFER);
            // Nothing here can congest, and pacing only costs time. Every user may choose Reno.
            socket.suggest(libc::IPPROTO_TCP, libc::TCP_CONGESTION, b"reno");
        } else if can_fail_over {
            watch_path(socket);
            connection.wire.allow_failover();
        }
        let armed = EventFlags::empty();
        Self { connection, serial, path: 0, is_local, piece: None, incoming: None, read_error: None, armed }
    }

    pub fn move_to(&mut self, socket: Socket) {
        watch_path(&socket);
        self.connection.wire.move_to(socket);
        self.armed = EventFlags::empty();
    }

    #[inline]
    pub fn is_writing(&self) -> bool {
        self.piece.is_some() || self.connection.has_backlog()
    }

    pub fn stop_writing(&mut self) {
        self.piece = None;
        let socket = &self.connection.wire.socket;
        let _ = shutdown(socket, Shutdown::Write);
        let _ = sockopt::set_tcp_user_timeout(socket, 0);
        socket.probe_each_second();
    }

    /// Whether reading gets further although the socket is not readable.
    pub fn has_buffered(&self) -> bool {
        self.connection.has_buffered(if self.incoming.is_some() { 1 } else { HEADER })
    }

    pub fn sample(&self) -> Sample {
        let wire @ &Wire { ref socket, written, .. } = &self.connection.wire;
        let (acknowledged, unsent) = (wire.acknowledged(), socket.unsent());
        let in_flight = ((written - acknowledged) as usize).saturating_sub(unsent);
        // Bytes in flight alone show nothing, since a receiver that is slow to read is slow to acknowledge.
        let waits_for_path = || {
            let statistics = socket.statistics();
            let is_far = statistics.round_trip() >= LONG_ROUND_TRIP && in_flight > 2 * PACKET;
            (unsent > 0 || is_far) && in_flight + unsent.min(PACKET) <= statistics.window()
        };
        let is_held_back = socket.queued_for_device() > PACKET || !self.is_local && waits_for_path();
        Sample {
            path: self.path,
            written,
            acknowledged,
            is_busy: is_held_back || in_flight > SHORT,
            is_held_back,
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.connection.wire.discard_input();
    }
}

/// Lets the end that dials notice a failure even if it only receives. It is for the host timeout to end the connection.
fn watch_path(socket: &Socket) {
    socket.probe_each_second();
    let _ = sockopt::set_tcp_user_timeout(socket, i32::MAX as u32);
}
