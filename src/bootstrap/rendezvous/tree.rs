//! The links among ranks that have met, and the exchanges over them.
//!
//! Ranks take places in the order of their arrival, so each is linked as soon as it comes, and a death or
//! an error reaches all who have come. Up to [`MAX_STAR`] ranks, all are children of rank 0.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Error, Result, error};
use oxccl_os::net::WireAddress;

use super::Participant;
use super::handshake::Nonce;
use super::link::{Frame, Link, PollSet, Tag};
use crate::bootstrap::startup::Abort;
use crate::config::backends::tcp::encryption::{FORGED, forgery};
use crate::config::deadline::{Deadline, LongWait, names};

pub(super) const MAX_STAR: usize = 256;

/// The most children of a rank in a larger job. Each costs it a copy of every exchange's result.
pub(super) const FAN_OUT: usize = 8;

/// How long a rank whose time is up waits to hear who was missing, for each link that the news may cross.
pub(super) const GRACE: Duration = Duration::from_millis(250);

/// The place of the parent of the rank at `place`, which is not rank 0's.
pub(super) fn parent_place(place: usize, size: usize) -> usize {
    if size <= MAX_STAR { 0 } else { (place - 1) / FAN_OUT }
}

pub(super) fn has_children(place: usize, size: usize) -> bool {
    size > 1 && place <= parent_place(size - 1, size)
}

fn depth(place: usize, size: usize) -> u32 {
    if place == 0 { 0 } else { 1 + depth(parent_place(place, size), size) }
}

/// What goes down the tree when all have come.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Start {
    pub nonce: Nonce,
    address: WireAddress,
}

impl Start {
    pub fn new(nonce: Nonce, ip: IpAddr) -> Self {
        Self { nonce, address: SocketAddr::new(ip, 0).into() }
    }

    /// Where other hosts have reached rank 0's, or loopback if there are none.
    pub fn ip(self) -> IpAddr {
        SocketAddr::from(self.address).ip()
    }
}

pub(super) struct Peer {
    pub rank: usize,
    pub link: Link,
    /// Its latest frame, until that is taken.
    said: Option<Frame>,
}

impl Peer {
    pub fn new(rank: usize, link: Link) -> Self {
        Self { rank, link, said: None }
    }

    /// Takes in one frame. If it says that a rank has given up, returns that rank's timeout.
    pub fn listen(&mut self, max_data: usize) -> Result<Option<Duration>> {
        let frame = self.link.try_receive(max_data).map_err(|cause| self.broken(&cause))?;
        match frame {
            None => {}
            Some(Frame { tag: Tag::GiveUp, body }) => {
                return Ok(Some(Duration::from_micros(body.try_into().map_or(0, u64::from_le_bytes))));
            }
            Some(frame) if frame.tag == Tag::Failure || self.said.is_some() => {
                return Err(frame.failure().unwrap_or_else(|| lost(self.rank)));
            }
            frame => self.said = frame,
        }
        Ok(None)
    }

    pub fn take(&mut self, tag: Tag) -> Result<Option<Vec<u8>>> {
        match self.said.take() {
            Some(frame) if frame.tag != tag => Err(out_of_step(self.rank)),
            frame => Ok(frame.map(|frame| frame.body)),
        }
    }

    fn broken(&self, cause: &io::Error) -> Error {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        match cause.kind() {
            _ if cause.raw_os_error() == Some(FORGED.raw_os_error()) => forgery(self.rank),
            TimedOut | HostUnreachable | NetworkUnreachable => {
                error!(RankLost, "the host of rank {} stopped answering during start-up", self.rank)
            }
            _ => lost(self.rank),
        }
    }
}

/// One rank's part of the tree.
pub(super) struct Tree {
    rank: usize,
    size: usize,
    pub place: usize,
    pub parent: Option<Peer>,
    pub children: Vec<Peer>,
    deadline: Deadline,
    abort: Option<Arc<Abort>>,
    pub long_wait: LongWait,
}

/// Whom a rank is waiting for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Parent,
    Children,
}

impl Tree {
    pub fn new(Participant { rank, size, settings, deadline, abort, .. }: Participant<'_>) -> Self {
        Self {
            rank,
            size,
            place: 0,
            parent: None,
            children: Vec::new(),
            deadline,
            abort: abort.cloned(),
            long_wait: LongWait::new(settings.warn_after, deadline.timeout()),
        }
    }

    /// Parts go up, each after its rank's number, and the whole comes down.
    pub fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let record = size_of::<u32>() + own.len();
        let max_data = record * self.size;
        // A link that stays full counts as dead, so large parts wait until their reader is there.
        let is_paced = self.size > MAX_STAR;
        if is_paced {
            self.children.iter().for_each(|child| child.link.tell(Tag::Ready, &[]));
        }
        self.wait_for(Side::Children, max_data)?;
        let mut records = [&(self.rank as u32).to_le_bytes(), own].concat();
        for child in &mut self.children {
            let theirs = child.take(Tag::Data)?.filter(|theirs| theirs.len().is_multiple_of(record));
            records.extend(theirs.ok_or_else(|| out_of_step(child.rank))?);
        }
        let all = if self.parent.is_some() {
            if is_paced {
                self.hear_parent(Tag::Ready, 0)?;
            }
            self.send(Side::Parent, &records)?;
            self.hear_parent(Tag::Data, own.len() * self.size)?
        } else {
            in_rank_order(&records, own.len(), self.size)
                .ok_or_else(|| error!(Mismatch, "the ranks' parts of an exchange do not add up"))?
        };
        self.send(Side::Children, &all).map(|()| all)
    }

    pub fn check_abort(&self) -> Result<()> {
        self.abort.as_ref().map_or(Ok(()), |abort| abort.check(self.rank))
    }

    /// Takes in a frame from each link. If a rank has given up, returns its timeout.
    pub fn listen(&mut self, max_data: usize) -> Result<Option<Duration>> {
        self.check_abort()?;
        let mut given_up = None;
        for peer in self.parent.iter_mut().chain(&mut self.children) {
            given_up = peer.listen(max_data)?.or(given_up);
        }
        Ok(given_up)
    }

    pub fn watch<'a>(&'a self, watch: &mut PollSet<'a>) {
        self.parent.iter().chain(&self.children).for_each(|peer| watch.add(&peer.link.socket));
        self.abort.iter().for_each(|abort| watch.add(abort));
    }

    pub fn report(&self, error: &Error) {
        self.parent.iter().chain(&self.children).for_each(|peer| peer.link.report(error));
    }

    /// Listens, and says whether all on `side` have spoken. Fails if any rank's time is up before that.
    pub fn has_heard(&mut self, side: Side, max_data: usize) -> Result<bool> {
        let given_up = self.listen(max_data)?;
        let awaited: Vec<_> = self.silent(side).map(|peer| peer.rank).collect();
        let own = self.deadline.left().is_zero().then(|| self.deadline.timeout());
        match given_up.or(own) {
            _ if awaited.is_empty() => Ok(true),
            None => {
                if self.long_wait.is_due(self.deadline) {
                    self.long_wait.warn(&names(&awaited));
                }
                Ok(false)
            }
            Some(timeout) => {
                self.ask_who_is_missing(side, timeout, max_data)?;
                Err(Deadline::after(timeout).missed(&awaited))
            }
        }
    }

    /// Those whom this rank awaits may be waiting too. Whoever is nearest to the cause answers first.
    fn ask_who_is_missing(&mut self, side: Side, timeout: Duration, max_data: usize) -> Result<()> {
        let (own, deepest) = (depth(self.place, self.size), depth(self.size - 1, self.size));
        let links = if side == Side::Parent { deepest + own } else { deepest.saturating_sub(own) };
        let grace = Deadline::after(GRACE * links.saturating_sub(1));
        if !grace.timeout().is_zero() {
            let micros = u64::try_from(timeout.as_micros()).unwrap_or(u64::MAX);
            self.silent(side).for_each(|peer| peer.link.tell(Tag::GiveUp, &micros.to_le_bytes()));
        }
        self.linger(grace, max_data)
    }

    /// Waits out `grace`, unless an error comes that explains more than this rank knows.
    pub fn linger(&mut self, grace: Deadline, max_data: usize) -> Result<()> {
        while !grace.left().is_zero() {
            self.sleep(grace);
            self.listen(max_data)?;
        }
        Ok(())
    }

    fn peers(&self, side: Side) -> &[Peer] {
        if side == Side::Parent { self.parent.as_slice() } else { &self.children }
    }

    fn silent(&self, side: Side) -> impl Iterator<Item = &Peer> {
        self.peers(side).iter().filter(|peer| peer.said.is_none())
    }

    fn wait_for(&mut self, side: Side, max_data: usize) -> Result<()> {
        while self.silent(side).next().is_some() && !self.has_heard(side, max_data)? {
            self.sleep(self.deadline);
        }
        Ok(())
    }

    pub fn hear_parent(&mut self, tag: Tag, bytes: usize) -> Result<Vec<u8>> {
        self.wait_for(Side::Parent, bytes)?;
        let parent = self.parent.as_mut().expect("only a client listens to its parent");
        parent.take(tag)?.filter(|body| body.len() == bytes).ok_or_else(|| out_of_step(parent.rank))
    }

    /// A peer that has gone is found by the next receive, or by the first call.
    pub fn send(&self, side: Side, data: &[u8]) -> Result<()> {
        let abort = self.abort.as_deref();
        self.peers(side).iter().try_for_each(|peer| {
            match peer.link.send(Tag::Data, data, self.deadline, abort) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    self.check_abort().and(Err(self.deadline.missed(&[peer.rank])))
                }
                _ => Ok(()),
            }
        })
    }

    fn sleep(&self, deadline: Deadline) {
        let mut watch = PollSet::until(deadline);
        self.watch(&mut watch);
        watch.sleep();
    }
}

/// `None` unless there is one record for each rank.
fn in_rank_order(records: &[u8], part: usize, size: usize) -> Option<Vec<u8>> {
    let mut parts = vec![None; size];
    for record in records.chunks_exact(size_of::<u32>() + part) {
        let (rank, part) = record.split_first_chunk()?;
        if parts.get_mut(u32::from_le_bytes(*rank) as usize)?.replace(part).is_some() {
            return None;
        }
    }
    Some(parts.into_iter().collect::<Option<Vec<_>>>()?.concat())
}

pub(super) fn lost(rank: usize) -> Error {
    error!(RankLost, "rank {rank} died or gave up during start-up")
}

pub(super) fn out_of_step(rank: usize) -> Error {
    error!(Mismatch, "rank {rank} sent something unexpected during start-up")
}
