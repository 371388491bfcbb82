//! One connection of a start-up.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use oxccl_backend::Error;
use oxccl_os::net::{Socket, keep_alive};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown};

use super::frame::{self, Reader};
use crate::bootstrap::startup::Abort;
use crate::config::backends::tcp::encryption::Cipher;
use crate::config::deadline::{Deadline, LONGEST_SLEEP};
use crate::control::{decode_error, encode_error};

/// The longest body of any frame but [`Tag::Data`], whose length the reader knows.
const MAX_NOTICE: usize = 1024;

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

impl Tag {
    fn from_code(code: u8) -> Option<Self> {
        let known = [Self::Handshake, Self::Data, Self::Failure, Self::GiveUp, Self::Ready];
        known.into_iter().find(|&tag| tag as u8 == code)
    }
}

pub(super) struct Frame {
    pub tag: Tag,
    pub body: Vec<u8>,
}

impl Frame {
    pub fn failure(&self) -> Option<Error> {
        if self.tag == Tag::Failure { decode_error(&self.body) } else { None }
    }
}

pub(super) struct Link {
    pub socket: Socket,
    reader: Reader,
    /// The tag of the next frame has been sent.
    has_begun: Cell<bool>,
    cipher: Option<RefCell<Cipher>>,
}

impl Link {
    /// It fails once the other host has been silent for `host_timeout`.
    pub fn new(socket: Socket, host_timeout: Duration) -> Self {
        // A Unix socket refuses this, and has no need of it.
        let _ = keep_alive(&socket, host_timeout);
        Self { socket, reader: Reader::default(), has_begun: Cell::new(false), cipher: None }
    }

    /// Encrypts all later frames, in both directions.
    pub fn encrypt(&mut self, cipher: Cipher) {
        self.cipher = Some(cipher.into());
    }

    /// This end's address, if the other end is on another host.
    pub fn external_ip(&self) -> Option<IpAddr> {
        self.socket.local_address().ok().map(|address| address.ip()).filter(|ip| !ip.is_loopback())
    }

    /// Sends the first byte of the next frame, which must have this tag.
    pub fn begin(&self, tag: Tag) {
        self.has_begun.set((&self.socket).write(&[tag as u8]).is_ok());
    }

    /// Fails with `WouldBlock` at the deadline, or on an abort.
    pub fn send(&self, tag: Tag, body: &[u8], deadline: Deadline, abort: Option<&Abort>) -> io::Result<()> {
        let may_wait = || !deadline.left().is_zero() && !abort.is_some_and(Abort::is_raised);
        let mut frame = frame::encode(tag as u8, body);
        if let Some(cipher) = &self.cipher {
            frame = cipher.borrow_mut().encrypt(&frame);
        }
        let mut rest = &frame[usize::from(self.has_begun.take())..];
        while !rest.is_empty() {
            match (&self.socket).write(rest) {
                Ok(sent) => rest = &rest[sent..],
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock && may_wait() => {
                    let mut sockets = vec![PollFd::new(&self.socket, PollFlags::OUT)];
                    sockets.extend(abort.map(|abort| PollFd::new(abort, PollFlags::IN)));
                    PollSet { sockets, limit: deadline.left().min(LONGEST_SLEEP) }.sleep();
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
        let _ = self.send(tag, body, Deadline::after(Duration::ZERO), None);
    }

    pub fn report(&self, error: &Error) {
        self.tell(Tag::Failure, &encode_error(error, MAX_NOTICE));
    }

    /// The next frame, if all of it has come. Nothing past it is read.
    pub fn try_receive(&mut self, max_data: usize) -> io::Result<Option<Frame>> {
        let limit =
            |code| Tag::from_code(code).map(|tag| if tag == Tag::Data { max_data } else { MAX_NOTICE });
        let frame = match &mut self.cipher {
            Some(cipher) => self.reader.next(&mut cipher.get_mut().reader(&self.socket), &limit)?,
            None => self.reader.next(&mut &self.socket, &limit)?,
        };
        Ok(frame.and_then(|(code, body)| Some(Frame { tag: Tag::from_code(code)?, body })))
    }
}

/// What a thread waits for.
pub(super) struct PollSet<'a> {
    sockets: Vec<PollFd<'a>>,
    limit: Duration,
}

impl<'a> PollSet<'a> {
    pub fn until(deadline: Deadline) -> Self {
        Self::at_most(deadline.left().min(LONGEST_SLEEP))
    }

    pub fn at_most(limit: Duration) -> Self {
        Self { sockets: Vec::new(), limit }
    }

    pub fn add(&mut self, readable: &'a impl AsFd) {
        self.sockets.push(PollFd::new(readable, PollFlags::IN));
    }

    pub fn add_dial(&mut self, socket: &'a Socket) {
        self.sockets.push(PollFd::new(socket, PollFlags::OUT));
    }

    pub fn wake_in(&mut self, time: Duration) {
        self.limit = self.limit.min(time);
    }

    /// May return early.
    pub fn sleep(mut self) {
        let _ = poll(&mut self.sockets, self.limit.try_into().ok().as_ref());
    }
}
