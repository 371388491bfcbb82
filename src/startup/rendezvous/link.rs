//! Frames on a stream socket: a tag, a length and a body.

use std::os::fd::OwnedFd;
use std::time::Duration;

use oxccl_backend::{Error, ErrorKind};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::startup::Deadline;

const HEADER: usize = 5;

/// The longest body of any frame but [`Tag::Data`], whose length the reader knows.
pub(super) const MAX_NOTICE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    Handshake = 1,
    Data,
    /// An error that ends the start-up.
    Failure,
    /// A guest's time is up, and it asks who is missing.
    GiveUp,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// The other end has gone, or does not speak this protocol.
    Broken,
    Late,
}

pub(super) struct Link {
    pub socket: OwnedFd,
    partial: Vec<u8>,
}

impl Link {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, partial: Vec::new() }
    }

    pub fn send(&self, tag: Tag, body: &[u8], deadline: Deadline) -> Result<(), Fault> {
        let frame = [&[tag as u8][..], &(body.len() as u32).to_le_bytes(), body].concat();
        let mut rest = &frame[..];
        while !rest.is_empty() {
            match net::send(&self.socket, rest, SendFlags::NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait(PollFlags::OUT, deadline)?,
                Err(_) => return Err(Fault::Broken),
            }
        }
        Ok(())
    }

    /// Tells the other end of an error, if that needs no waiting.
    pub fn report(&self, error: &Error) {
        let message = &error.message().as_bytes()[..error.message().floor_char_boundary(MAX_NOTICE - 1)];
        let body = [&[error.kind() as u8][..], message].concat();
        let _ = self.send(Tag::Failure, &body, Deadline::after(Duration::ZERO));
    }

    /// The next frame, if all of it has come. Nothing past it is read.
    pub fn try_receive(&mut self, max_data: usize) -> Result<Option<Frame>, Fault> {
        loop {
            let mut wanted = HEADER;
            if let Some(&[tag, ref length @ ..]) = self.partial.first_chunk::<HEADER>() {
                let known = [Tag::Handshake, Tag::Data, Tag::Failure, Tag::GiveUp];
                let tag = known.into_iter().find(|&known| known as u8 == tag).ok_or(Fault::Broken)?;
                let length = u32::from_le_bytes(*length) as usize;
                if length > if tag == Tag::Data { max_data } else { MAX_NOTICE } {
                    return Err(Fault::Broken);
                }
                wanted += length;
                if self.partial.len() == wanted {
                    return Ok(Some(Frame { tag, body: self.partial.drain(..).skip(HEADER).collect() }));
                }
            }
            let had = self.partial.len();
            self.partial.resize(wanted, 0);
            let outcome = net::recv(&self.socket, &mut self.partial[had..], RecvFlags::empty());
            self.partial.truncate(had + outcome.map_or(0, |(received, _)| received));
            match outcome {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(_) | Ok((0, _)) => return Err(Fault::Broken),
                Ok(_) => {}
            }
        }
    }

    pub fn receive(&mut self, max_data: usize, deadline: Deadline) -> Result<Frame, Fault> {
        loop {
            if let Some(frame) = self.try_receive(max_data)? {
                return Ok(frame);
            }
            self.wait(PollFlags::IN, deadline)?;
        }
    }

    fn wait(&self, event: PollFlags, deadline: Deadline) -> Result<(), Fault> {
        if deadline.left().is_zero() {
            return Err(Fault::Late);
        }
        wait_for_any(&mut [PollFd::new(&self.socket, event)], deadline.left());
        Ok(())
    }
}

/// May return early.
pub(super) fn wait_for_any(sockets: &mut [PollFd<'_>], timeout: Duration) {
    let _ = poll(sockets, timeout.try_into().ok().as_ref());
}
