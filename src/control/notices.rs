//! Carries an election's votes between hosts, and finds out who has gone for certain.
//!
//! The end of a link proves little, since a kernel also gives up on a peer that is cut off. Two things
//! do: a refused call, because a rank listens for as long as it has this communicator or a successor; and
//! an orderly end of a link that only a rank's end closes, which also proves that nothing said on it was lost.

use std::io;
use std::time::{Duration, Instant};

use oxccl_backend::{Error, Result};
use rustix::io::Errno;

use super::board::Board;
use super::link::{Link, Role};
use super::message::Message;
use crate::control::election::{Liveness, Vote};

/// The least time between two calls on one peer.
const REDIAL: Duration = Duration::from_millis(20);

/// Says that a rank has begun to post, and nothing else. Anybody may hear it.
pub(super) const HAS_BEGUN: Message = Message::Notice(Vec::new());

#[derive(Clone, Default)]
struct Peer {
    unread: Vec<u8>,
    has_begun: bool,
    has_decided: bool,
    liveness: Liveness,
    /// Its kernel has ended a standing link.
    has_reset: bool,
    dialled_at: Option<Instant>,
}

pub(super) struct Notices {
    own: Option<Message>,
    peers: Vec<Peer>,
    /// The ranks whose links this one saw end in order, and what that has shown.
    witnessed: Vec<(usize, Liveness)>,
    has_new_loss: bool,
}

impl Notices {
    pub fn new(size: usize) -> Self {
        Self { own: None, peers: vec![Peer::default(); size], witnessed: Vec::new(), has_new_loss: false }
    }

    /// Brings a link up to date.
    pub fn tell(&self, link: &mut Link) {
        let Some(notice) = &self.own else { return };
        if link.role == Role::Stranger {
            return link.send(&HAS_BEGUN);
        }
        self.witnessed.iter().for_each(|&(rank, liveness)| link.send(&Message::Witness(rank, liveness)));
        link.send(notice);
    }

    pub fn hear(&mut self, link: &mut Link, notice: Vec<u8>) {
        self.peers[link.peer].has_begun = true;
        if !notice.is_empty() {
            let vote = Vote::decode(&notice, self.peers.len());
            self.peers[link.peer].has_decided |= vote.is_some_and(|vote| vote.is_decided());
            (self.peers[link.peer].unread, link.carries_notices) = (notice, true);
        }
    }

    pub fn learn(&mut self, rank: usize, liveness: Liveness) {
        if let Some(peer) = self.peers.get_mut(rank).filter(|peer| peer.liveness < liveness) {
            (peer.liveness, self.has_new_loss) = (liveness, true);
        }
    }

    pub fn note_refusal(&mut self, peer: usize) {
        self.learn(peer, Liveness::Gone);
    }

    /// For a standing link, or one that this rank has dialled.
    pub fn note_end(&mut self, link: &Link, cause: &io::Error) {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let (peer, is_standing) = (link.peer, link.role == Role::Standing);
        match cause.kind() {
            ConnectionRefused => self.note_refusal(peer),
            ConnectionReset if is_standing => self.peers[peer].has_reset = true,
            // A write fails so only after the orderly end has come.
            UnexpectedEof | BrokenPipe => match &mut self.peers[peer] {
                Peer { has_begun: false, .. } if is_standing => self.witness(peer, Liveness::GoneAndHeard),
                // This rank could die before it had passed a decision on.
                Peer { has_decided: false, .. } if link.carries_notices => {
                    self.witness(peer, Liveness::GoneInOrder)
                }
                Peer { has_reset, .. } => *has_reset |= is_standing,
            },
            _ => {}
        }
    }

    fn witness(&mut self, peer: usize, liveness: Liveness) {
        self.witnessed.push((peer, liveness));
        self.learn(peer, liveness);
    }

    /// Whether a rank has been found gone since this was last asked.
    pub fn take_new_loss(&mut self) -> bool {
        std::mem::take(&mut self.has_new_loss)
    }

    /// Hands over each rank's notice, which is empty unless it is new, and its liveness.
    pub fn collect(&mut self, take: &mut dyn FnMut(usize, &[u8], Liveness)) {
        for (rank, peer) in self.peers.iter_mut().enumerate() {
            let liveness = if peer.liveness == Liveness::Gone && peer.has_reset {
                Liveness::GoneAndReset
            } else {
                peer.liveness
            };
            take(rank, &std::mem::take(&mut peer.unread), liveness);
        }
    }
}

impl Board {
    pub fn post(&mut self, notice: Vec<u8>) {
        if self.notices.own.replace(Message::Notice(notice)).is_none() {
            // On every link first, or a death between two could pass for an abstention.
            self.links.iter_mut().for_each(|link| link.send(&HAS_BEGUN));
        }
        let known = self.links.iter_mut().filter(|link| link.role != Role::Stranger);
        known.for_each(|link| self.notices.tell(link));
    }

    /// Calls those of `wanted` to whom there is no link, and says whether it has called any.
    pub fn reach(&mut self, wanted: &[usize]) -> Result<bool> {
        let (mut is_linked, links) = (vec![false; self.notices.peers.len()], self.links.len());
        self.links.iter().for_each(|link| is_linked[link.peer] |= link.role != Role::Stranger);
        for &rank in wanted {
            let Peer { liveness, dialled_at, .. } = &mut self.notices.peers[rank];
            if is_linked[rank]
                || *liveness != Liveness::MayLive
                || dialled_at.is_some_and(|at| at.elapsed() < REDIAL)
            {
                continue;
            }
            *dialled_at = Some(Instant::now());
            match self.dial(rank) {
                Ok(socket) => _ = self.greet(socket, rank, Role::Asking),
                // Or a rank that is there would be left out.
                Err(cause) if matches!(Errno::from_io_error(&cause), Some(Errno::MFILE | Errno::NFILE)) => {
                    return Err(Error::system("open a socket to every rank", cause));
                }
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                    self.notices.note_refusal(rank)
                }
                Err(_) => {}
            }
        }
        Ok(self.links.len() > links)
    }

    /// Lets the links that were made for the election close in a while.
    pub fn let_links_lapse(&mut self) {
        for link in &mut self.links {
            (link.asked_at, link.awaits_answer) = (Some(Instant::now()), false);
        }
    }
}
