//! Carries an election's stances between hosts, and finds out who has gone for certain.
//!
//! The end of a link proves little, since a kernel also gives up on a peer that is cut off. Two things
//! do: a refused call, because a rank listens for as long as it has this communicator or a successor; and
//! an orderly end of a standing link, which also proves that nothing said on it was lost.

use std::io;
use std::time::{Duration, Instant};

use oxccl_backend::{Error, Result};
use rustix::io::Errno;

use super::board::Board;
use super::link::{Link, Role};
use super::message::Message;
use crate::election::Fate;

/// The least time between two calls on one peer.
const REDIAL: Duration = Duration::from_millis(20);

/// Says that a rank has begun to post, and nothing else. Anybody may hear it.
pub(super) const HAS_BEGUN: Message = Message::Notice(Vec::new());

#[derive(Clone, Default)]
struct Peer {
    unread: Vec<u8>,
    has_begun: bool,
    fate: Fate,
    dialled_at: Option<Instant>,
}

pub(super) struct Notices {
    own: Option<Message>,
    peers: Vec<Peer>,
    /// The neighbours that this rank saw go before they had begun.
    abstainers: Vec<usize>,
    has_new_loss: bool,
}

impl Notices {
    pub fn new(size: usize) -> Self {
        Self { own: None, peers: vec![Peer::default(); size], abstainers: Vec::new(), has_new_loss: false }
    }

    /// Brings a link up to date.
    pub fn tell(&self, link: &mut Link) {
        let Some(notice) = &self.own else { return };
        if link.role == Role::Stranger {
            return link.send(&HAS_BEGUN);
        }
        self.abstainers.iter().for_each(|&rank| link.send(&Message::Abstained(rank)));
        link.send(notice);
    }

    pub fn hear(&mut self, peer: usize, notice: Vec<u8>) {
        self.peers[peer].has_begun = true;
        if !notice.is_empty() {
            self.peers[peer].unread = notice;
        }
    }

    pub fn learn(&mut self, rank: usize, fate: Fate) {
        if let Some(peer) = self.peers.get_mut(rank).filter(|peer| peer.fate < fate) {
            (peer.fate, self.has_new_loss) = (fate, true);
        }
    }

    pub fn note_end(&mut self, peer: usize, role: Role, cause: &io::Error) {
        // A write fails so only after the orderly end has come.
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, UnexpectedEof};
        match cause.kind() {
            ConnectionRefused => self.learn(peer, Fate::Gone),
            UnexpectedEof | BrokenPipe if role == Role::Standing && !self.peers[peer].has_begun => {
                self.abstainers.push(peer);
                self.learn(peer, Fate::GoneAndHeard);
            }
            _ => {}
        }
    }

    /// Whether a rank has been found gone since this was last asked.
    pub fn take_new_loss(&mut self) -> bool {
        std::mem::take(&mut self.has_new_loss)
    }

    /// Hands over each rank's notice, which is empty unless it is new, and its fate.
    pub fn collect(&mut self, take: &mut dyn FnMut(usize, &[u8], Fate)) {
        for (rank, peer) in self.peers.iter_mut().enumerate() {
            take(rank, &std::mem::take(&mut peer.unread), peer.fate);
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
            let Peer { fate, dialled_at, .. } = &mut self.notices.peers[rank];
            if is_linked[rank] || *fate != Fate::MayLive || dialled_at.is_some_and(|at| at.elapsed() < REDIAL)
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
                Err(cause) => self.notices.note_end(rank, Role::Asking, &cause),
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
