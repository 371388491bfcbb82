//! Carries an election's votes between hosts, and finds out who has gone for certain.
//!
//! The end of a link proves little, since a kernel also gives up on a peer that is cut off. Two things do. One is a
//! refused link, because a rank accepts links for as long as it has this communicator or a successor. The other is the
//! orderly end of a link that closes only when its rank goes, which also proves that nothing said on it was lost.

use std::time::{Duration, Instant};

use oxccl_backend::{Error, Result};
use rustix::io::Errno;

use super::message::Message;
use super::peers::{Link, Peers, Role};
use crate::control::election::{Liveness, Vote};

/// The least time between two attempts to open a link to one peer.
const REOPEN: Duration = Duration::from_millis(20);

#[derive(Clone, Default)]
struct Voter {
    unread: Vec<u8>,
    has_begun: bool,
    has_decided: bool,
    liveness: Liveness,
    /// Its kernel has ended a link between neighbours.
    has_reset: bool,
    opened_at: Option<Instant>,
}

pub(super) struct Votes {
    own: Option<Message>,
    voters: Vec<Voter>,
    /// The ranks whose links this one saw end in order, and what that has shown.
    witnessed: Vec<(usize, Liveness)>,
    has_new_loss: bool,
    /// The process had no descriptor for a link.
    exhausted: Option<Errno>,
}

impl Votes {
    pub fn new(size: usize) -> Self {
        Self {
            own: None,
            voters: vec![Voter::default(); size],
            witnessed: Vec::new(),
            has_new_loss: false,
            exhausted: None,
        }
    }

    /// An empty vote says only that its rank has begun to vote.
    pub fn hear(&mut self, link: &mut Link, vote: Vec<u8>) {
        let is_decided = Vote::decode(&vote, self.voters.len()).is_some_and(|vote| vote.is_decided());
        let voter = &mut self.voters[link.peer];
        (voter.has_begun, voter.has_decided) = (true, voter.has_decided || is_decided);
        if !vote.is_empty() {
            (voter.unread, link.carries_votes) = (vote, true);
        }
    }

    pub fn learn(&mut self, rank: usize, liveness: Liveness) {
        if let Some(voter) = self.voters.get_mut(rank).filter(|voter| voter.liveness < liveness) {
            (voter.liveness, self.has_new_loss) = (liveness, true);
        }
    }

    /// For a link between neighbours, or one that this rank has opened.
    pub fn note_end(&mut self, link: &Link, cause: Errno) {
        let (peer, is_neighbour) = (link.peer, link.role == Role::Neighbour);
        match cause {
            Errno::CONNREFUSED => self.learn(peer, Liveness::Gone),
            Errno::CONNRESET if is_neighbour => self.voters[peer].has_reset = true,
            Errno::PIPE => match &mut self.voters[peer] {
                Voter { has_begun: false, .. } if is_neighbour => self.witness(peer, Liveness::GoneAndHeard),
                // This rank could die before it had passed a decision on.
                Voter { has_decided: false, .. } if link.carries_votes => {
                    self.witness(peer, Liveness::GoneInOrder)
                }
                Voter { has_reset, .. } => *has_reset |= is_neighbour,
            },
            Errno::MFILE | Errno::NFILE if self.own.is_some() => self.exhausted = Some(cause),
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

    /// Hands over each rank's vote, which is empty unless it is new, and its liveness.
    pub fn collect(&mut self, take: &mut dyn FnMut(usize, &[u8], Liveness)) {
        for (rank, voter) in self.voters.iter_mut().enumerate() {
            let is_reset = voter.liveness == Liveness::Gone && voter.has_reset;
            take(
                rank,
                &std::mem::take(&mut voter.unread),
                if is_reset { Liveness::GoneAndReset } else { voter.liveness },
            );
        }
    }
}

impl Peers {
    pub fn post_vote(&mut self, vote: Vec<u8>) {
        if self.votes.own.replace(Message::Vote(vote)).is_none() {
            // On every link first, or a death between two links could pass for an abstention.
            self.tell_all(&Message::Vote(Vec::new()));
        }
        self.links.iter().for_each(|link| self.send_vote(link));
    }

    /// Sends this rank's vote, if it has one, after the ends of links that it has witnessed.
    pub fn send_vote(&self, link: &Link) {
        let Some(vote) = &self.votes.own else { return };
        self.votes
            .witnessed
            .iter()
            .for_each(|&(rank, liveness)| self.send(link, &Message::Witness(rank, liveness)));
        self.send(link, vote);
    }

    /// Opens links to those of `wanted` that have none.
    pub fn link_to(&mut self, wanted: &[usize]) -> Result<()> {
        // Or a rank that is there would be left out.
        if let Some(cause) = self.votes.exhausted {
            return Err(Error::system("open a socket to every rank", cause));
        }
        let mut is_linked = vec![false; self.votes.voters.len()];
        self.links.iter().for_each(|link| is_linked[link.peer] = true);
        for &rank in wanted {
            let Voter { liveness, opened_at, .. } = &mut self.votes.voters[rank];
            if !is_linked[rank]
                && *liveness == Liveness::MayLive
                && opened_at.is_none_or(|at| at.elapsed() >= REOPEN)
            {
                *opened_at = Some(Instant::now());
                self.open(rank, Role::Querying);
            }
        }
        Ok(())
    }

    /// Lets the links that were opened for the election close in a while.
    pub fn expire_links(&mut self) {
        for link in &mut self.links {
            (link.asked_at, link.awaits_answer) = (Some(Instant::now()), false);
        }
    }
}
