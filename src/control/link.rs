//! One control connection, which never blocks.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use oxccl_os::net::Socket;
use rustix::event::PollFlags;

use super::message::Message;
use crate::control::wire::frame::Reader;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// Accepted, and has proved nothing yet.
    Stranger,
    /// To a neighbour, for as long as both live.
    Standing,
    /// Dialled to ask, and closed when there is no more to ask.
    Asking,
    /// The other end of that.
    Answering,
}

pub(super) struct Link {
    /// Shared, so that the thread can sleep on it while others use the board.
    pub socket: Arc<Socket>,
    pub role: Role,
    pub peer: usize,
    pub asked_at: Option<Instant>,
    pub awaits_answer: bool,
    pub opened_at: Instant,
    /// The peer has posted a vote here, and so posts each later one here too.
    pub carries_notices: bool,
    incoming: Reader,
    outgoing: Vec<u8>,
    /// A write takes the socket's error, but the messages before it must still be read.
    write_error: Option<io::Error>,
}

impl Link {
    pub fn new(socket: Socket, role: Role, peer: usize) -> Self {
        let (incoming, outgoing) = Default::default();
        Self {
            socket: Arc::new(socket),
            role,
            peer,
            asked_at: None,
            awaits_answer: false,
            opened_at: Instant::now(),
            carries_notices: false,
            incoming,
            outgoing,
            write_error: None,
        }
    }

    pub fn send(&mut self, message: &Message) {
        self.outgoing.extend(message.encode());
        self.flush();
    }

    /// Whether the peer's kernel has all that was sent.
    pub fn is_acknowledged(&self) -> bool {
        self.socket.unacknowledged() == 0 && self.outgoing.is_empty()
    }

    pub fn flush(&mut self) {
        while !self.outgoing.is_empty() {
            match (&*self.socket).write(&self.outgoing) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
                Err(cause) => {
                    self.write_error.get_or_insert(cause);
                    self.outgoing.clear();
                }
            }
        }
    }

    pub fn interest(&self) -> PollFlags {
        if self.outgoing.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT }
    }

    /// The next message, if it has come. An error is the end of the link.
    pub fn receive(&mut self) -> io::Result<Option<Message>> {
        Message::read(&mut self.incoming, &mut &*self.socket).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.write_error.take().unwrap_or(cause),
            _ => cause,
        })
    }
}
