//! Accepting connections, as far as their hellos.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use bytemuck::{Zeroable, bytes_of};
use oxccl_os::EventFd;
use oxccl_os::net::{self, Socket};
use rustix::event::epoll::EventFlags;
use rustix::io::Result;

use super::dial::errno;
use crate::connection::Connection;
use crate::handshake::{Hello, MAGIC, Reply};
use crate::poller::Poller;

/// The most descriptors that unauthenticated connections can hold. A peer that loses its place dials again.
const MAX_PENDING: usize = 32;

/// The most connections accepted at a time, so that a flood of them holds nothing else up.
const BATCH: usize = 64;

/// How long the kernel keeps a silent connection to itself. So a peer nearly always comes with its hello.
const DEFER_SECONDS: libc::c_int = 60;

pub(super) struct Listener {
    sockets: Vec<Socket>,
    /// The connections whose hellos are incomplete, the oldest first.
    pending: VecDeque<Connection>,
    /// A descriptor that is given up to tell a peer that the process has no other.
    spare: Option<EventFd>,
}

impl Listener {
    pub fn new(sockets: Vec<Socket>) -> oxccl_backend::Result<Self> {
        sockets
            .iter()
            .for_each(|socket| socket.suggest(libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, &DEFER_SECONDS));
        Ok(Self { sockets, pending: VecDeque::new(), spare: Some(EventFd::new()?) })
    }

    /// Appends the connections whose hellos have come. After an error, no event announces more until it is called again.
    pub fn poll(
        &mut self,
        poller: &Poller,
        token: u64,
        arrived: &mut Vec<(Connection, Hello)>,
    ) -> Result<()> {
        for _ in 0..self.pending.len() {
            let waiting = self.pending.pop_front().and_then(|connection| read_hello(connection, arrived));
            self.pending.extend(waiting);
        }
        for listener in &self.sockets {
            for _ in 0..BATCH {
                match net::accept(listener) {
                    Ok(Some(socket)) => {
                        let waiting = read_hello(Connection::new(socket), arrived);
                        self.pending.extend(
                            waiting.filter(|new| poller.watch(new.as_fd(), token, EventFlags::IN).is_ok()),
                        );
                        if self.pending.len() > MAX_PENDING {
                            self.pending.pop_front();
                        }
                    }
                    Ok(None) => break,
                    // Most likely the process is out of descriptors, and this frees one.
                    Err(_) if self.pending.pop_front().is_some() => {}
                    Err(_) => {
                        self.spare = None;
                        let reply = Reply { status: Reply::EXHAUSTED, ..Reply::zeroed() };
                        let refuse = |socket| _ = Connection::new(socket).write(bytes_of(&reply), &[], false);
                        let refused = net::accept(listener).map(|socket| socket.map(refuse));
                        self.spare = EventFd::new().ok();
                        // An accept fails for want of a descriptor even if nobody is waiting.
                        if refused.map_err(errno)?.is_none() {
                            break;
                        }
                    }
                }
            }
            poller.watch(listener.as_fd(), token, EventFlags::IN | EventFlags::ONESHOT)?;
        }
        Ok(())
    }
}

/// Returns the connection if its hello is incomplete, and closes it if that is no hello.
fn read_hello(mut connection: Connection, arrived: &mut Vec<(Connection, Hello)>) -> Option<Connection> {
    let bytes = connection.peek(size_of::<Hello>(), 0).ok()?;
    if !bytes.iter().zip(&MAGIC).all(|(byte, expected)| byte == expected) {
        return None;
    }
    let Ok(hello) = bytemuck::try_pod_read_unaligned(bytes) else { return Some(connection) };
    connection.consume(size_of::<Hello>());
    arrived.push((connection, hello));
    None
}
