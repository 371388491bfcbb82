//! The side of rank 0, which lets the others in and relays what they say.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

use oxccl_backend::{Error, Result, error};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use super::handshake::{Hello, Nonce, Proof, Speaker, WIRE_VERSION};
use super::link::{Fault, Frame, Link, Tag, wait_for_any};
use crate::UniqueId;
use crate::log::{Level, log};
use crate::startup::{Deadline, LongWait};

/// Connections that have proved nothing, beyond one for each rank. Past this the oldest is dropped.
const SPARE_CALLERS: usize = 64;

/// A connection that has been challenged.
struct Caller {
    link: Link,
    challenge: Nonce,
}

struct Member {
    link: Link,
    /// Its part of the current exchange.
    said: Option<Vec<u8>>,
}

pub(super) struct Hub {
    /// By rank. The first is always empty.
    members: Vec<Option<Member>>,
    deadline: Deadline,
    long_wait: LongWait,
}

impl Hub {
    /// Waits for every other rank, and stops listening, so that the id can be used again.
    pub fn gather(listener: OwnedFd, id: &UniqueId, size: usize, deadline: Deadline) -> Result<Self> {
        let mut hub =
            Self { members: (0..size).map(|_| None).collect(), deadline, long_wait: LongWait::default() };
        let mut callers = VecDeque::new();
        let outcome = hub.admit_all(&listener, &mut callers, id);
        if let Err(error) = &outcome {
            hub.report(error);
        }
        outcome.map(|()| hub)
    }

    fn admit_all(&mut self, listener: &OwnedFd, callers: &mut VecDeque<Caller>, id: &UniqueId) -> Result<()> {
        loop {
            self.accept(listener, callers)?;
            for _ in 0..callers.len() {
                let mut caller = callers.pop_front().expect("it was counted");
                match caller.link.try_receive(0) {
                    Ok(None) => callers.push_back(caller),
                    Ok(Some(frame)) => self.admit(caller, &frame, id)?,
                    Err(_) => {}
                }
            }
            let missing = self.ranks_where(|member| member.is_none());
            if missing.is_empty() {
                return Ok(());
            }
            self.listen(&missing)?;
            self.wait(callers.iter().map(|caller| &caller.link.socket).chain([listener]), &missing)?;
        }
    }

    fn accept(&self, listener: &OwnedFd, callers: &mut VecDeque<Caller>) -> Result<()> {
        // Bounded, so that a flood of connections cannot push a caller out before it is heard.
        for _ in 0..SPARE_CALLERS {
            let link = match net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(socket) => Link::new(socket),
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                Err(cause) => return Err(Error::system("accept a rank", cause)),
            };
            let challenge: Nonce = oxccl_shm::random()?;
            if link.send(Tag::Handshake, &challenge, Deadline::after(Duration::ZERO)).is_ok() {
                callers.push_back(Caller { link, challenge });
            }
            if callers.len() > self.members.len() + SPARE_CALLERS {
                callers.pop_front();
            }
        }
        Ok(())
    }

    /// A stranger is turned away. A holder of the secret that does not fit ends the start-up.
    fn admit(&mut self, Caller { link, challenge }: Caller, frame: &Frame, id: &UniqueId) -> Result<()> {
        let hello = frame.body.split_at_checked(size_of::<Hello>()).and_then(|(hello, proof)| {
            let hello = bytemuck::pod_read_unaligned(hello);
            Proof::new(id, Speaker::Guest, &challenge, &hello).matches(proof).then_some(hello)
        });
        let Some(hello @ Hello { version, rank, size, .. }) = hello else {
            log!(Level::Warn, "turned away a process that does not hold the id's secret");
            link.report(&error!(
                InvalidArgument,
                "rank 0 turned this rank away: its id has the wrong secret"
            ));
            return Ok(());
        };
        let own_size = self.members.len();
        let misfit = match self.members.get_mut(rank as usize) {
            _ if version != WIRE_VERSION => {
                error!(
                    Mismatch,
                    "rank {rank} speaks wire version {version}, but rank 0 speaks {WIRE_VERSION}"
                )
            }
            _ if size != own_size as u64 => {
                error!(Mismatch, "rank {rank} says that there are {size} ranks, but rank 0 says {own_size}")
            }
            Some(place @ None) if rank != 0 => {
                let proof = Proof::new(id, Speaker::Hub, &challenge, &hello).bytes();
                // If it has gone already, the next read says so.
                let _ = link.send(Tag::Handshake, &proof, self.deadline);
                *place = Some(Member { link, said: None });
                return Ok(());
            }
            _ => error!(Mismatch, "two processes or threads claim to be rank {rank}"),
        };
        link.report(&misfit);
        Err(misfit)
    }

    /// Takes in what the members have sent. `awaited` is whom to blame if one of them gives up.
    fn listen(&mut self, awaited: &[usize]) -> Result<()> {
        for (rank, member) in self.members.iter_mut().enumerate() {
            let Some(member) = member else { continue };
            match member.link.try_receive(super::link::MAX_NOTICE) {
                Ok(None) => {}
                Ok(Some(Frame { tag: Tag::Data, body })) => member.said = Some(body),
                Ok(Some(Frame { tag: Tag::GiveUp, body })) => {
                    let theirs = Duration::from_micros(body.try_into().map_or(0, u64::from_le_bytes));
                    return Err(Deadline::after(theirs).missed(awaited));
                }
                _ => return Err(lost(rank)),
            }
        }
        Ok(())
    }

    /// Sleeps until a member or one of `others` has something to say.
    fn wait<'a>(&mut self, others: impl Iterator<Item = &'a OwnedFd>, awaited: &[usize]) -> Result<()> {
        if self.deadline.left().is_zero() {
            return Err(self.deadline.missed(awaited));
        }
        self.long_wait.warn_once(self.deadline, awaited);
        let readable = |socket| PollFd::new(socket, PollFlags::IN);
        let mut sockets: Vec<_> = others.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        sockets.extend(self.members.iter().flatten().map(|member| readable(&member.link.socket)));
        wait_for_any(&mut sockets, self.deadline.left().min(Duration::from_secs(1)));
        Ok(())
    }

    fn relay(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let is_silent = |member: Option<&Member>| member.is_some_and(|member| member.said.is_none());
        loop {
            self.listen(&self.ranks_where(is_silent))?;
            match &self.ranks_where(is_silent)[..] {
                [] => break,
                silent => self.wait([].into_iter(), silent)?,
            }
        }
        let mut all = own.to_vec();
        for (rank, member) in self.members.iter_mut().enumerate().skip(1) {
            let said = member.as_mut().and_then(|member| member.said.take());
            all.extend(said.filter(|said| said.len() == own.len()).ok_or_else(|| lost(rank))?);
        }
        for (rank, member) in self.members.iter().enumerate() {
            // A member that has gone is found by the next exchange, or by the first call.
            if let Some(Err(Fault::Late)) =
                member.as_ref().map(|m| m.link.send(Tag::Data, &all, self.deadline))
            {
                return Err(self.deadline.missed(&[rank]));
            }
        }
        Ok(all)
    }

    fn ranks_where(&self, test: impl Fn(Option<&Member>) -> bool) -> Vec<usize> {
        (1..self.members.len()).filter(|&rank| test(self.members[rank].as_ref())).collect()
    }

    fn report(&self, error: &Error) {
        self.members.iter().flatten().for_each(|member| member.link.report(error));
    }
}

impl Hub {
    pub fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        self.relay(own).inspect_err(|error| self.report(error))
    }
}

fn lost(rank: usize) -> Error {
    error!(RankLost, "rank {rank} died or gave up during start-up")
}
