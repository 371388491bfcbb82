//! Frames on a stream socket: a tag, a length and a body.

use std::io::{self, Read, Write};
use std::mem;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use oxccl_backend::{Error, ErrorKind};
use oxccl_tcp::net::{Socket, keep_alive};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown};

use crate::startup::Deadline;

const HEADER: usize = 5;

/// The longest body of any frame but [`Tag::Data`], whose length the reader knows.
const MAX_NOTICE: usize = 1024;

/// A host that answers nothing for this long has vanished.
pub(super) const SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    /// Anything up to a caller's request and its answer.
    Handshake = 1,
    Data,
    /// An error that ends the start-up.
    Failure,
    /// A rank's time is up, and it asks who is missing.
    GiveUp,
    /// The other end may go on.
    Ready,
}

pub(super) struct Frame {
    pub tag: Tag,
    pub body: Vec<u8>,
}

impl Frame {
    pub fn failure(&self) -> Option<Error> {
        let (&kind, message) = self.body.split_first().filter(|_| self.tag == Tag::Failure)?;
        let printable = |c: char| if c.is_control() { ' ' } else { c };
        Some(Error::new(
            ErrorKind::from_code(kind),
            String::from_utf8_lossy(message).chars().map(printable).collect::<String>(),
        ))
    }
}

pub(super) struct Link {
    pub socket: Socket,
    header: [u8; HEADER],
    body: Vec<u8>,
    /// How much of the next frame has come.
    received: usize,
}

impl Link {
    pub fn new(socket: Socket) -> Self {
        // A Unix socket refuses this, and has no need of it.
        let _ = keep_alive(&socket, SILENCE);
        Self { socket, header: [0; HEADER], body: Vec::new(), received: 0 }
    }

    /// This end's address, if the other end is on another host.
    pub fn outward_ip(&self) -> Option<IpAddr> {
        self.socket.local_address().ok().map(|address| address.ip()).filter(|ip| !ip.is_loopback())
    }

    /// Fails with `WouldBlock` at the deadline.
    pub fn send(&self, tag: Tag, body: &[u8], deadline: Deadline) -> io::Result<()> {
        let frame = [&[tag as u8][..], &(body.len() as u32).to_le_bytes(), body].concat();
        let mut rest = &frame[..];
        while !rest.is_empty() {
            match (&self.socket).write(rest) {
                Ok(sent) => rest = &rest[sent..],
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock && !deadline.left().is_zero() => {
                    let sockets = vec![PollFd::new(&self.socket, PollFlags::OUT)];
                    Watch { sockets, limit: deadline.left() }.sleep();
                }
                Err(cause) => {
                    // Another frame would pass for the rest of this one.
                    let _ = shutdown(&self.socket, Shutdown::Write);
                    return Err(cause);
                }
            }
        }
        Ok(())
    }

    /// Sends a short frame without waiting. If that fails, so does the next receive, which may first
    /// bring the other end's reason.
    pub fn tell(&self, tag: Tag, body: &[u8]) {
        let _ = self.send(tag, body, Deadline::after(Duration::ZERO));
    }

    pub fn report(&self, error: &Error) {
        let message = &error.message().as_bytes()[..error.message().floor_char_boundary(MAX_NOTICE - 1)];
        self.tell(Tag::Failure, &[&[error.kind() as u8][..], message].concat());
    }

    /// The next frame, if all of it has come. Nothing past it is read.
    pub fn try_receive(&mut self, max_data: usize) -> io::Result<Option<Frame>> {
        loop {
            let space = match self.received.checked_sub(HEADER) {
                None => &mut self.header[self.received..],
                Some(filled) => {
                    let (tag, length) = self.read_header(max_data).ok_or_else(gibberish)?;
                    self.body.resize(length, 0);
                    if filled == length {
                        self.received = 0;
                        return Ok(Some(Frame { tag, body: mem::take(&mut self.body) }));
                    }
                    &mut self.body[filled..]
                }
            };
            match (&self.socket).read(space) {
                Ok(0) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up")),
                Ok(bytes) => self.received += bytes,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(cause) => return Err(cause),
            }
        }
    }

    fn read_header(&self, max_data: usize) -> Option<(Tag, usize)> {
        let [tag, length @ ..] = self.header;
        let known = [Tag::Handshake, Tag::Data, Tag::Failure, Tag::GiveUp, Tag::Ready];
        let tag = known.into_iter().find(|&known| known as u8 == tag)?;
        let length = u32::from_le_bytes(length) as usize;
        (length <= if tag == Tag::Data { max_data } else { MAX_NOTICE }).then_some((tag, length))
    }
}

pub(super) fn gibberish() -> io::Error {
    io::Error::other("it does not speak oxccl")
}

/// What a thread waits for.
pub(super) struct Watch<'a> {
    sockets: Vec<PollFd<'a>>,
    limit: Duration,
}

impl<'a> Watch<'a> {
    /// It wakes each second, for the sake of warnings.
    pub fn until(deadline: Deadline) -> Self {
        Self::at_most(deadline.left().min(Duration::from_secs(1)))
    }

    pub fn at_most(limit: Duration) -> Self {
        Self { sockets: Vec::new(), limit }
    }

    pub fn add(&mut self, readable: &'a impl AsFd) {
        self.sockets.push(PollFd::new(readable, PollFlags::IN));
    }

    pub fn wake_in(&mut self, time: Duration) {
        self.limit = self.limit.min(time);
    }

    /// May return early.
    pub fn sleep(mut self) {
        let _ = poll(&mut self.sockets, self.limit.try_into().ok().as_ref());
    }
}
