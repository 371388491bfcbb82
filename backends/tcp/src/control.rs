//! A session's control connection, and its frames.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of};
use oxccl_os::net::{self, Socket};
use oxccl_os::process::lock;
use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net::sockopt;

use crate::connection::Connection;
use crate::mailbox::ChannelId;
use crate::poller::Poller;

/// The most bytes in a message on a control channel.
pub const MAX_MESSAGE: usize = 4096;

/// How often the peer's receive window is looked at while bytes wait for it. No host timeout is this short.
const WINDOW_CHECK: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Asks for a channel. The body is a request and its proof.
    Open,
    /// The body is a proof.
    Accept,
    /// The member has gone.
    Refuse,
    /// From the sender of a data channel, the value is the number of sends that have finished.
    Close,
    /// The body is a message on a control channel.
    Message,
    /// The value is a data channel's new limit.
    Credit,
    /// Asks the peer to read its data connections until it has as many bytes as the value says.
    Drain,
    /// The data connections have failed with the value as their error, so new channels need a new session.
    Retire,
    /// Asks the node that dials for as many data connections as the value says.
    Widen,
    /// The body lists where else the sender listens for data connections.
    Paths,
    /// The node that dials uses the stripe whose serial is the value.
    Adopt,
    /// It has given that stripe up.
    Discard,
}

impl Kind {
    const ALL: [Self; 12] = [
        Self::Open,
        Self::Accept,
        Self::Refuse,
        Self::Close,
        Self::Message,
        Self::Credit,
        Self::Drain,
        Self::Retire,
        Self::Widen,
        Self::Paths,
        Self::Adopt,
        Self::Discard,
    ];
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    kind: u32,
    length: u32,
    channel: ChannelId,
    value: u64,
}

pub(crate) struct Frame {
    pub kind: Kind,
    pub channel: ChannelId,
    pub value: u64,
    pub body: Vec<u8>,
}

/// Any thread may send on it, and never waits. It fails once the peer's host has been silent for the host timeout.
pub(crate) struct ControlConnection {
    pub poller: Arc<Poller>,
    token: u64,
    host_timeout: Duration,
    /// `None` once it has ended.
    open: Mutex<Option<Open>>,
}

struct Open {
    connection: Connection,
    had_backlog: bool,
    /// The kernel held bytes that it could not send yet.
    had_unsent: bool,
}

impl ControlConnection {
    pub fn new(
        connection: Connection,
        poller: Arc<Poller>,
        token: u64,
        host_timeout: Duration,
    ) -> Result<Self> {
        poller.watch(connection.as_fd(), token, EventFlags::IN)?;
        let open = Mutex::new(Some(Open { connection, had_backlog: false, had_unsent: false }));
        Ok(Self { poller, token, host_timeout, open })
    }

    /// Returns the position after the frame. If it fails, [`receive`](Self::receive) says why.
    pub fn send(&self, kind: Kind, channel: ChannelId, value: u64, body: &[u8]) -> u64 {
        let header = Header { kind: kind as u32, length: body.len() as u32, channel, value };
        let mut open = lock(&self.open);
        let Some(open) = &mut *open else { return 0 };
        let position = open.connection.queue(bytes_of(&header), body);
        self.write(open);
        position
    }

    pub fn flush(&self) {
        lock(&self.open).iter_mut().filter(|open| open.had_backlog).for_each(|open| self.write(open));
    }

    fn write(&self, open: &mut Open) {
        let has_backlog = open.connection.flush() == Ok(false);
        if std::mem::replace(&mut open.had_backlog, has_backlog) != has_backlog {
            let events = if has_backlog { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            let _ = self.poller.watch(open.connection.as_fd(), self.token, events);
            // If the process dies now, the peer must see a reset: an orderly end says that nothing was lost.
            let _ = sockopt::set_socket_linger(&open.connection, has_backlog.then_some(Duration::ZERO));
        }
        if !open.had_unsent && open.connection.wire.socket.unsent() > 0 {
            open.had_unsent = true;
            self.poller.tick_in(WINDOW_CHECK);
        }
    }

    /// Suspends the host timeout while the peer's receive window is closed. Its host has answered then, and its process
    /// is only stopped.
    pub fn tick(&self) {
        let mut open = lock(&self.open);
        let Some(open) = open.as_mut().filter(|open| open.had_unsent) else { return };
        let socket = &open.connection.wire.socket;
        open.had_unsent = socket.unsent() > 0;
        if open.had_unsent && socket.statistics().is_window_closed() {
            let _ = sockopt::set_tcp_user_timeout(socket, 0);
        } else {
            let _ = net::keep_alive(socket, self.host_timeout);
        }
        if open.had_unsent {
            self.poller.tick_in(WINDOW_CHECK);
        }
    }

    /// The next frame, if all of it has come. An error is the end of the connection.
    pub fn receive(&self) -> Result<Option<Frame>> {
        const HEADER: usize = size_of::<Header>();
        let mut open = lock(&self.open);
        let Some(Open { connection, .. }) = &mut *open else { return Ok(None) };
        let Some(header) = connection.peek(HEADER, 1024)?.get(..HEADER) else { return Ok(None) };
        let Header { kind, length, channel, value } = bytemuck::pod_read_unaligned(header);
        let kind =
            *Kind::ALL.get(kind as usize).filter(|_| length as usize <= MAX_MESSAGE).ok_or(Errno::PROTO)?;
        let end = HEADER + length as usize;
        let Some(body) = connection.peek(end, 0)?.get(HEADER..end).map(Vec::from) else { return Ok(None) };
        connection.consume(end);
        if matches!(kind, Kind::Close | Kind::Message | Kind::Drain) {
            // A rank that is leaving waits for this.
            connection.wire.acknowledge();
        }
        Ok(Some(Frame { kind, channel, value, body }))
    }

    /// Whether the peer's host has all bytes up to `position`, or the connection has ended.
    pub fn is_acknowledged(&self, position: u64) -> bool {
        lock(&self.open).as_ref().is_none_or(|open| open.connection.wire.acknowledged() >= position)
    }

    /// `None` if it has ended.
    pub fn with_connection<T>(&self, act: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        lock(&self.open).as_mut().map(|open| act(&mut open.connection))
    }

    /// Goes on over a new socket.
    pub fn move_to(&self, new: Socket) {
        let Some(open) = &mut *lock(&self.open) else { return };
        self.poller.unwatch(open.connection.as_fd());
        let _ = net::keep_alive(&new, self.host_timeout);
        let _ = self.poller.watch(new.as_fd(), self.token, EventFlags::IN);
        open.connection.wire.move_to(new);
        open.had_backlog = false;
        self.write(open);
    }

    pub fn close(&self) {
        lock(&self.open).take().inspect(|open| open.connection.wire.discard_input());
    }
}
