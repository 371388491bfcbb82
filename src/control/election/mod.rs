//! How the survivors of a communicator agree on the next one. It does no I/O, and reads no clock.
//!
//! This is Paxos, on a value that is a communicator which all of its members have formed already. So a
//! rank that goes while it is being formed costs only another ballot. A ballot's leader
//!
//! 1. waits until each rank has promised to follow it, has gone, or has been silent for too long;
//! 2. takes the latest plan that any rank has accepted, or else has those who promised form a new one;
//! 3. asks all to accept the plan, and decides on it once a quorum has.
//!
//! Time only chooses whom to wait for. That no two ranks ever get different communicators, even if one has
//! exited before the other comes, rests on the [quorums](Election::is_quorum) alone.

#[cfg(test)]
mod cases;
#[cfg(test)]
mod simulation;
mod vote;

use std::time::Duration;

use oxccl_backend::{Error, Result, error};

use crate::config::format::{list, pretty_duration};
use vote::{Ballot, Ending, Stage};

pub(crate) use vote::{Plan, Vote};

/// How long a rank leaves each lower one to take the lead, so that few try at once.
const PRECEDENCE: Duration = Duration::from_millis(5);

/// The longest between two signs of life.
const SLOWEST_BEAT: Duration = Duration::from_millis(250);

/// How often the same ranks may fail to start up before the cause counts as lasting.
const TRIES: u32 = 3;

/// Ends a contest of leaders that cannot hear each other.
const MAX_ROUNDS: u64 = 1000;

/// How long a leader that lacks a quorum waits to hear how the ranks that have gone ended.
const FOR_WITNESSES: Duration = Duration::from_secs(1);

/// What is certain about a rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Liveness {
    #[default]
    MayLive,
    /// Its port refuses calls: it has exited, or has given up the communicator and all successors.
    Gone,
    /// That, and its kernel has reset a connection, so the refusal is no firewall's.
    GoneAndReset,
    /// It has gone, and somebody heard it to the end. So if it had decided, that is known.
    GoneInOrder,
    /// It has gone, and said nothing after the last that was heard of it.
    GoneAndHeard,
}

#[derive(Clone, Default)]
struct Peer {
    vote: Vote,
    liveness: Liveness,
    /// It grows only while this rank is listening for it.
    silence: Duration,
}

impl Peer {
    /// Whether it has gone, and may have had a new communicator of which nobody here has heard.
    fn may_have_decided(&self) -> bool {
        matches!(self.liveness, Liveness::Gone | Liveness::GoneAndReset) && self.vote.ending == Ending::NotYet
    }
}

/// One rank's part. After each [`step`](Self::step), its [`news`](Self::news) must be published before
/// anything else is done.
pub(crate) struct Election {
    rank: usize,
    patience: Duration,
    own: Vote,
    /// With a copy of this rank's own vote, so that it counts like any other.
    peers: Vec<Peer>,
    published: Vote,
    since_published: Duration,
    leaderless: Duration,
    /// It has seen the ballot that it has promised while that still ran.
    has_followed: bool,
    /// With the same members, in a row.
    failures: u32,
    /// For how long this rank has led with no quorum, although no rank is silent.
    in_doubt: Option<Duration>,
}

impl Election {
    /// A rank that is silent for `patience` may be left out.
    pub fn new(rank: usize, size: usize, patience: Duration) -> Self {
        let (own, published, leaderless, has_followed, failures) = Default::default();
        let peers = vec![Peer::default(); size];
        Self {
            rank,
            patience,
            own,
            peers,
            published,
            since_published: Duration::MAX,
            leaderless,
            has_followed,
            failures,
            in_doubt: None,
        }
    }

    pub fn hear(&mut self, rank: usize, vote: Vote) {
        let peer = &mut self.peers[rank];
        if vote.serial > peer.vote.serial {
            (peer.vote, peer.silence) = (vote, Duration::ZERO);
        }
    }

    /// What was heard of `rank` must be told first.
    pub fn learn(&mut self, rank: usize, liveness: Liveness) {
        self.peers[rank].liveness = self.peers[rank].liveness.max(liveness);
    }

    /// Whether this rank needs to hear from `rank`. The leader listens to all, and the others to it.
    pub fn listens_to(&self, rank: usize) -> bool {
        let leader = self.leader();
        rank != self.rank && (leader == Some(self.rank) || leader == Some(rank))
    }

    /// The communicator that this rank should be forming now.
    pub fn forming(&self) -> Option<&Plan> {
        self.own.is_at(Stage::Forming, self.own.promised).then_some(&self.own.plan)
    }

    /// Says how that has ended. A communicator that has formed must be kept until the election ends.
    pub fn report(&mut self, has_formed: bool) {
        self.own.stage = if has_formed { Stage::Formed } else { Stage::Failed };
    }

    /// Leaves for good, unless the election has ended already.
    pub fn withdraw(&mut self) {
        if self.own.ending == Ending::NotYet {
            self.own.ending = Ending::Withdrew;
        }
    }

    /// This rank's vote, if that has changed or a sign of life is due.
    pub fn news(&mut self) -> Option<&Vote> {
        if self.own == self.published && self.since_published < SLOWEST_BEAT.min(self.patience / 4) {
            return None;
        }
        self.own.serial += 1;
        (self.published, self.since_published) = (self.own.clone(), Duration::ZERO);
        Some(&self.published)
    }

    /// The ranks that this one has waited for in vain so far, in words.
    pub fn missing(&self) -> String {
        let is_missing = |&rank: &usize| {
            let Peer { vote, liveness, silence } = &self.peers[rank];
            let is_idle = vote.serial == 0 || vote.ending != Ending::NotYet || *silence >= self.patience / 2;
            self.listens_to(rank) && *liveness == Liveness::MayLive && is_idle
        };
        let ranks: Vec<_> = (0..self.peers.len()).filter(is_missing).collect();
        list(&ranks, &|rank| format!("rank {rank}"))
    }

    /// Acts on all that has been heard. Returns the plan that has won, if one has, which may leave this
    /// rank out. After that, or an error, the election has ended.
    pub fn step(
        &mut self,
        elapsed: Duration,
        new_id: &mut dyn FnMut() -> Result<Vec<u8>>,
    ) -> Result<Option<Plan>> {
        self.since_published = self.since_published.saturating_add(elapsed);
        self.in_doubt.iter_mut().for_each(|time| *time += elapsed);
        for rank in 0..self.peers.len() {
            if self.listens_to(rank) {
                self.peers[rank].silence += elapsed;
            }
        }
        self.peers[self.rank].vote.clone_from(&self.own);
        if !self.adopt_decision() {
            self.share_leaders_defeat()?;
            self.promise(self.peers.iter().fold(0, |highest, peer| peer.vote.promised.max(highest)))?;
            match self.leader() {
                Some(leader) if leader == self.rank => self.lead(new_id)?,
                Some(leader) if !self.is_out(&self.peers[leader]) => self.follow(leader),
                _ => self.take_turn(elapsed)?,
            }
        }
        Ok((self.own.ending == Ending::Decided).then(|| self.own.plan.clone()))
    }

    /// Within a round, the lower rank has the higher ballot.
    fn leader(&self) -> Option<usize> {
        let (ballot, size) = (self.own.promised, self.peers.len());
        (ballot != 0).then(|| size - 1 - ballot as usize % size)
    }

    /// Whether there is no use in waiting for it.
    fn is_out(&self, peer: &Peer) -> bool {
        peer.liveness != Liveness::MayLive
            || peer.vote.ending != Ending::NotYet
            || peer.silence >= self.patience
    }

    /// Any two quorums share a rank, unless the earlier one's decision has reached no application.
    ///
    /// A rank that has gone is struck off only if its last vote is known, and so has been taken into
    /// account. Else it may have voted with ranks that are silent now, or with others that have gone: they
    /// may have shrunk while this rank was cut off, finished their work, and exited.
    fn is_quorum(&self, has_voted: &dyn Fn(&Peer) -> bool) -> bool {
        let (mut votes, mut silent, mut unheard, mut has_seen_an_end) = (0, 0, 0, false);
        for peer in &self.peers {
            match peer.liveness {
                Liveness::MayLive if has_voted(peer) => votes += 1,
                Liveness::MayLive => silent += 1,
                Liveness::Gone => unheard += 1,
                Liveness::GoneAndReset | Liveness::GoneInOrder => {
                    (unheard, has_seen_an_end) = (unheard + 1, true)
                }
                Liveness::GoneAndHeard => {}
            }
        }
        // To have left these voters out, the others would have had to outnumber them.
        let wins_a_tie = votes == unheard && has_seen_an_end;
        votes > silent + unheard
            || silent == 0 && (wins_a_tie || !self.peers.iter().any(Peer::may_have_decided))
    }

    /// A decision can arrive after all who knew of it have died, and the rest have gone on to another.
    fn adopt_decision(&mut self) -> bool {
        let own = &self.own;
        let is_binding = |other: &&Vote| {
            let is_superseded =
                own.stage == Stage::Accepted && own.since > other.since && own.plan != other.plan;
            other.ending == Ending::Decided && !is_superseded
        };
        let Some(decided) = self.peers.iter().map(|peer| &peer.vote).find(is_binding) else { return false };
        self.own = Vote { serial: own.serial, promised: own.promised, ..decided.clone() };
        true
    }

    /// Those who followed a ballot would fare no better with their own. Those who come later may.
    fn share_leaders_defeat(&self) -> Result<()> {
        let Some(leader) = self.leader().filter(|_| self.has_followed) else { return Ok(()) };
        match &self.peers[leader].vote {
            vote if vote.promised != self.own.promised => Ok(()),
            Vote { ending: Ending::NoQuorum, .. } => {
                Err(error!(NoQuorum, "no quorum: rank {leader} found too few of the ranks to shrink with"))
            }
            Vote { ending: Ending::CannotForm, .. } => Err(cannot_form()),
            _ => Ok(()),
        }
    }

    fn promise(&mut self, ballot: Ballot) -> Result<()> {
        if ballot / self.peers.len() as u64 > MAX_ROUNDS {
            return Err(error!(Timeout, "the ranks have not agreed who is left after {MAX_ROUNDS} rounds"));
        }
        if ballot > self.own.promised {
            (self.own.promised, self.leaderless, self.in_doubt) = (ballot, Duration::ZERO, None);
            if let Some(leader) = self.leader() {
                // It is given its time even by a rank that cannot hear it.
                self.peers[leader].silence = Duration::ZERO;
                self.has_followed = false;
            }
        }
        Ok(())
    }

    fn take_turn(&mut self, elapsed: Duration) -> Result<()> {
        self.leaderless += elapsed;
        let ahead = self.peers[..self.rank].iter().filter(|peer| !self.is_out(peer)).count();
        if self.leaderless >= PRECEDENCE * ahead as u32 { self.open_ballot() } else { Ok(()) }
    }

    fn open_ballot(&mut self) -> Result<()> {
        let size = self.peers.len() as u64;
        self.promise((self.own.promised / size + 2) * size - 1 - self.rank as u64)
    }

    fn follow(&mut self, leader: usize) {
        let (ballot, theirs) = (self.own.promised, &self.peers[leader].vote);
        self.has_followed |= theirs.promised == ballot;
        let stage = match theirs.stage {
            _ if theirs.since != ballot => return,
            Stage::Accepted => Stage::Accepted,
            _ if self.own.since != ballot && theirs.plan.includes(self.rank) => Stage::Forming,
            _ => return,
        };
        self.enter(stage, theirs.plan.clone());
    }

    fn enter(&mut self, stage: Stage, plan: Plan) {
        (self.own.stage, self.own.since, self.own.plan) = (stage, self.own.promised, plan);
    }

    fn lead(&mut self, new_id: &mut dyn FnMut() -> Result<Vec<u8>>) -> Result<()> {
        let ballot = self.own.promised;
        match self.own.stage {
            // Its own promise counts from the next step.
            _ if self.peers[self.rank].vote.promised != ballot => Ok(()),
            _ if self.own.since != ballot => self.propose(new_id),
            Stage::Accepted => {
                let has_accepted = |peer: &Peer| peer.vote.is_at(Stage::Accepted, ballot);
                if self.is_quorum(&has_accepted) {
                    self.own.ending = Ending::Decided;
                    return Ok(());
                }
                self.has_heard_all(&has_accepted).map(drop)
            }
            _ => self.oversee_forming(),
        }
    }

    /// Whether each rank has voted or is out. It fails if so, and the voters are no quorum.
    fn has_heard_all(&mut self, has_voted: &dyn Fn(&Peer) -> bool) -> Result<bool> {
        if !self.peers.iter().all(|peer| has_voted(peer) || self.is_out(peer)) {
            return Ok(false);
        }
        if self.is_quorum(has_voted) {
            return Ok(true);
        }
        let (patience, missing) = (pretty_duration(self.patience), self.missing());
        if missing.is_empty() && *self.in_doubt.get_or_insert_default() < FOR_WITNESSES.min(self.patience) {
            return Ok(false);
        }
        self.own.ending = Ending::NoQuorum;
        if missing.is_empty() {
            let gone: Vec<_> =
                (0..self.peers.len()).filter(|&rank| self.peers[rank].may_have_decided()).collect();
            let gone = list(&gone, &|rank| format!("rank {rank}"));
            return Err(error!(
                NoQuorum,
                "no quorum: ranks that have gone may have shrunk without this one: {gone}"
            ));
        }
        Err(error!(NoQuorum, "no quorum: too few ranks came to shrink within {patience}; missing: {missing}"))
    }

    fn propose(&mut self, new_id: &mut dyn FnMut() -> Result<Vec<u8>>) -> Result<()> {
        let (ballot, patience) = (self.own.promised, self.patience);
        let has_promised = |Peer { vote, liveness, silence }: &Peer| {
            let is_running =
                *liveness == Liveness::MayLive && vote.ending == Ending::NotYet && *silence < patience;
            is_running && vote.promised == ballot
        };
        if !self.has_heard_all(&has_promised)? {
            return Ok(());
        }
        let votes = self.peers.iter().map(|peer| &peer.vote);
        if let Some(latest) = votes.filter(|vote| vote.stage == Stage::Accepted).max_by_key(|vote| vote.since)
        {
            self.enter(Stage::Accepted, latest.plan.clone());
            return Ok(());
        }
        let members = vec![0; self.peers.len().div_ceil(8)];
        let mut plan = Plan { origin: ballot, leaves_none_behind: true, id: new_id()?, members };
        for (rank, peer) in self.peers.iter().enumerate() {
            plan.members[rank / 8] |= u8::from(has_promised(peer)) << (rank % 8);
            plan.leaves_none_behind &= has_promised(peer) || peer.liveness != Liveness::MayLive;
        }
        self.failures = if plan.members == self.own.plan.members { self.failures + 1 } else { 0 };
        if self.failures == TRIES {
            self.own.ending = Ending::CannotForm;
            return Err(cannot_form());
        }
        self.enter(Stage::Forming, plan);
        Ok(())
    }

    fn oversee_forming(&mut self) -> Result<()> {
        let (ballot, mut have_all_formed) = (self.own.promised, true);
        for (_, peer) in self.peers.iter().enumerate().filter(|&(rank, _)| self.own.plan.includes(rank)) {
            if self.is_out(peer) || peer.vote.is_at(Stage::Failed, ballot) {
                return self.open_ballot();
            }
            have_all_formed &= peer.vote.is_at(Stage::Formed, ballot);
        }
        if have_all_formed {
            self.own.stage = Stage::Accepted;
        }
        Ok(())
    }
}

fn cannot_form() -> Error {
    error!(System, "the ranks that are left have failed {TRIES} times to start up")
}
