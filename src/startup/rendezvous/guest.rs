//! The side of every rank but 0.

use std::thread;
use std::time::Duration;

use oxccl_backend::{Error, Result, error};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};

use super::handshake::{Hello, Proof, Speaker, WIRE_VERSION};
use super::link::{Fault, Frame, Link, Tag};
use crate::UniqueId;
use crate::startup::{Deadline, LongWait};

/// How long a guest whose time is up waits to hear who was missing.
const GRACE: Duration = Duration::from_millis(250);

pub(super) struct Guest {
    link: Link,
    size: usize,
    deadline: Deadline,
}

impl Guest {
    pub fn enter(
        address: &SocketAddrUnix,
        id: &UniqueId,
        rank: usize,
        size: usize,
        deadline: Deadline,
    ) -> Result<Self> {
        let mut guest = Self { link: connect(address, deadline)?, size, deadline };
        let challenge = guest.expect(Tag::Handshake, 0)?;
        let hello = Hello {
            version: WIRE_VERSION,
            rank: rank as u64,
            size: size as u64,
            nonce: oxccl_shm::random()?,
        };
        let proof = Proof::new(id, Speaker::Guest, &challenge, &hello).bytes();
        guest.send(Tag::Handshake, &[bytemuck::bytes_of(&hello), &proof].concat());
        if !Proof::new(id, Speaker::Hub, &challenge, &hello).matches(&guest.expect(Tag::Handshake, 0)?) {
            return Err(error!(Mismatch, "the process that answers as rank 0 does not hold the id's secret"));
        }
        Ok(guest)
    }

    /// If this fails, so does the receive that follows, and that may bring the hub's reason.
    fn send(&self, tag: Tag, body: &[u8]) {
        let _ = self.link.send(tag, body, self.deadline);
    }

    fn expect(&mut self, tag: Tag, data_bytes: usize) -> Result<Vec<u8>> {
        let lost = || error!(RankLost, "rank 0 died or gave up during start-up");
        match self.link.receive(data_bytes, self.deadline) {
            Ok(frame) if frame.tag == tag && (tag != Tag::Data || frame.body.len() == data_bytes) => {
                Ok(frame.body)
            }
            Ok(frame) => Err(frame.failure().unwrap_or_else(lost)),
            Err(Fault::Broken) => Err(lost()),
            Err(Fault::Late) => {
                self.send(Tag::GiveUp, &self.deadline.timeout().as_micros().to_le_bytes()[..8]);
                let answer = self.link.receive(data_bytes, Deadline::after(GRACE)).ok();
                Err(answer.as_ref().and_then(Frame::failure).unwrap_or_else(|| self.deadline.missed(&[0])))
            }
        }
    }
}

impl Guest {
    pub fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        self.send(Tag::Data, own);
        self.expect(Tag::Data, own.len() * self.size)
    }
}

fn connect(address: &SocketAddrUnix, deadline: Deadline) -> Result<Link> {
    let socket = super::socket()?;
    let mut long_wait = LongWait::default();
    loop {
        match net::connect(&socket, address) {
            Ok(()) => return Ok(Link::new(socket)),
            // Rank 0 is not listening yet, or its queue is full.
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => deadline.check(0)?,
            Err(cause) => return Err(Error::system("connect to rank 0", cause)),
        }
        long_wait.warn_once(deadline, &[0]);
        thread::sleep((deadline.elapsed() / 8).clamp(Duration::from_micros(100), Duration::from_millis(20)));
    }
}
