//! A rank's control links, and what it has learnt over them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_backend::{Error, Result, error};
use rustix::io::Errno;

use super::Directory;
use super::message::{Message, Record, Refusals, State};
use super::votes::Votes;
use crate::config::backends::shm::{Absence, Journal, Segment};
use crate::config::backends::tcp::encryption::{FORGED, forgery};
use crate::config::backends::tcp::{ChannelId, Event, Member};
use crate::config::format::pretty_duration;
use crate::config::log::{Level, log};
use crate::plan::call::Channel;

/// A link for queries is closed once it has not been used for this long.
const IDLE_LINK: Duration = Duration::from_secs(5);

/// A peer whose process runs answers sooner than this.
const OVERDUE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The link is to a neighbour, and lasts as long as both ranks do.
    Neighbour,
    /// This rank has opened the link for queries or an election, and closes it when it is idle.
    Querying,
    /// The other end of such a link.
    Answering,
}

pub(super) struct Link {
    pub channel: ChannelId,
    pub role: Role,
    pub peer: usize,
    /// The peer has accepted it, or has opened it.
    is_open: bool,
    pub asked_at: Option<Instant>,
    pub awaits_answer: bool,
    /// The peer has posted a vote here, and so posts each later one here too.
    pub carries_votes: bool,
}

/// What is known of a peer.
#[derive(Clone, Default)]
pub(crate) struct News {
    /// Its last answer.
    pub record: Option<Arc<Record>>,
    /// When the query was sent that this answers.
    pub asked_at: Option<Instant>,
    pub answered_at: Option<Instant>,
    /// Its kernel has acknowledged the last query.
    pub is_reachable: bool,
    /// It has not answered lately, so the record may be out of date.
    pub is_silent: bool,
    /// When it was found that it sends no more data.
    pub gone_since: Option<Instant>,
    /// Why, if it has said so or the end of its link has shown it.
    pub absence: Option<Absence>,
}

pub(super) struct Peers {
    pub member: Arc<Member>,
    pub directory: Directory,
    segment: Arc<Segment>,
    pub links: Vec<Link>,
    pub votes: Votes,
    news: Vec<News>,
    pub dead: Option<usize>,
    /// How many collectives this rank had started when it heard of that death.
    pub started_at_death: u64,
    refusals: Vec<(Channel, Refusals)>,
    /// A neighbour to which no link could be opened, and why.
    unreachable: Option<(usize, Errno)>,
    has_spread: bool,
    /// This rank has said goodbye, and says so on every new link too.
    goodbye: Option<Absence>,
    /// It sends no more data, and only waits for what it has sent to arrive.
    is_closed: bool,
}

/// The neighbours below `rank` on a ring and in a binary tree. The higher of two neighbours opens their link.
fn lower_neighbours(rank: usize, size: usize) -> Vec<usize> {
    let Some(previous) = rank.checked_sub(1) else { return Vec::new() };
    let mut neighbours = vec![previous, previous / 2];
    neighbours.extend((rank + 1 == size).then_some(0));
    neighbours.dedup();
    neighbours
}

impl Peers {
    pub fn new(member: Arc<Member>, directory: Directory, segment: Arc<Segment>) -> Self {
        let size = directory.addresses.len();
        Self {
            member,
            directory,
            segment,
            links: Vec::new(),
            votes: Votes::new(size),
            news: vec![News::default(); size],
            dead: None,
            started_at_death: 0,
            refusals: Vec::new(),
            unreachable: None,
            has_spread: false,
            goodbye: None,
            is_closed: false,
        }
    }

    pub fn link_neighbours(&mut self) {
        for peer in lower_neighbours(self.directory.rank, self.news.len()) {
            self.open(peer, Role::Neighbour);
        }
    }

    /// A neighbour that has yet to accept its link. It fails if one cannot be reached.
    pub fn unlinked_neighbour(&self, advice: &str) -> Result<Option<usize>> {
        let Some((peer, cause)) = self.unreachable else {
            return Ok(self.links.iter().find(|link| !link.is_open).map(|link| link.peer));
        };
        let address = self.directory.addresses[peer].listener();
        Err(error!(System, "cannot reach rank {peer} at {address}: {cause}; {advice}"))
    }

    /// Returns the new link's index.
    pub fn open(&mut self, peer: usize, role: Role) -> usize {
        let channel =
            self.member.open(self.directory.rank, (peer, self.directory.addresses[peer]), role as u32);
        if role == Role::Querying {
            self.member.wake_in(IDLE_LINK);
        }
        self.add_link(channel, peer, role)
    }

    fn add_link(&mut self, channel: ChannelId, peer: usize, role: Role) -> usize {
        let (is_open, asked_at, awaits_answer, carries_votes) = Default::default();
        self.links.push(Link { channel, role, peer, is_open, asked_at, awaits_answer, carries_votes });
        self.links.len() - 1
    }

    /// It is dropped if the link is not open yet.
    pub fn send(&self, link: &Link, message: &Message) {
        if link.is_open {
            self.member.send(link.channel, &message.encode());
        }
    }

    pub fn close_idle_links(&mut self) {
        let is_idle = |link: &mut Link| {
            link.role == Role::Querying
                && !link.awaits_answer
                && link.asked_at.is_some_and(|at| at.elapsed() > IDLE_LINK)
        };
        self.links.extract_if(.., is_idle).for_each(|link| self.member.close(link.channel));
        if self.links.iter().any(|link| link.role == Role::Querying) {
            self.member.wake_in(IDLE_LINK);
        }
    }

    pub fn handle_events(&mut self) {
        while let Some(event) = self.member.next_event() {
            let find = |channel| self.links.iter().position(|link| link.channel == channel);
            match event {
                Event::Incoming { channel, peer, purpose } if peer < self.news.len() => {
                    let role =
                        if purpose == Role::Neighbour as u32 { Role::Neighbour } else { Role::Answering };
                    let index = self.add_link(channel, peer, role);
                    self.greet(index);
                }
                Event::Incoming { channel, .. } => self.member.close(channel),
                Event::Accepted(channel) if let Some(index) = find(channel) => self.greet(index),
                Event::Message(channel, bytes)
                    if let (Some(index), Some(message)) = (find(channel), Message::decode(&bytes)) =>
                {
                    self.hear(index, message);
                }
                Event::Closed(channel, cause) if let Some(index) = find(channel) => {
                    let link = self.links.remove(index);
                    self.lose(&link, cause);
                }
                Event::Warning(text) => log!(Level::Warn, "rank {}: {text}", self.directory.rank),
                Event::Readable => self.segment.notifier().notify(),
                _ => {}
            }
        }
    }

    /// Says on a link that has just opened what its peer has missed.
    fn greet(&mut self, index: usize) {
        self.links[index].is_open = true;
        let link = &self.links[index];
        let failure = self.segment.check().err().map(Message::Failure);
        let (closed, query) =
            (self.is_closed.then_some(Message::Closed), link.awaits_answer.then_some(Message::Query));
        let missed =
            [failure, self.dead.map(Message::Died), self.goodbye.map(Message::Goodbye), closed, query];
        missed.iter().flatten().for_each(|message| self.send(link, message));
        self.send_vote(link);
    }

    fn hear(&mut self, index: usize, message: Message) {
        let peer = self.links[index].peer;
        match message {
            Message::Failure(error) => self.fail(&error),
            Message::Died(rank) if rank < self.news.len() => self.note_death(rank),
            Message::Died(_) => {}
            Message::Goodbye(absence) => self.news[peer].absence = Some(absence),
            Message::Closed => self.note_gone(peer),
            Message::Query => {
                let answer = self
                    .segment
                    .check()
                    .map_or_else(Message::Failure, |()| Message::Answer(self.record_for(peer)));
                self.send(&self.links[index], &answer);
            }
            Message::Answer(record) => {
                self.links[index].awaits_answer = false;
                self.news[peer].asked_at = self.links[index].asked_at;
                self.news[peer].answered_at = Some(Instant::now());
                self.news[peer].record = Some(Arc::new(record));
            }
            Message::Vote(vote) => self.votes.hear(&mut self.links[index], vote),
            Message::Witness(rank, liveness) => self.votes.learn(rank, liveness),
        }
    }

    /// Draws the conclusions from the end of a link.
    fn lose(&mut self, link: &Link, cause: Errno) {
        let (peer, has_said_goodbye) = (link.peer, self.news[link.peer].absence.is_some());
        if cause == FORGED {
            self.fail(&forgery(peer));
        }
        match link.role {
            Role::Answering => return,
            Role::Neighbour if !link.is_open => return self.unreachable = Some((peer, cause)),
            Role::Neighbour | Role::Querying => self.votes.note_end(link, cause),
        }
        let is_cut_off =
            matches!(cause, Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::NETDOWN);
        // Once this rank is closed, it is for the ranks that stay to find out whether the job still needs that host.
        if has_said_goodbye || cause == Errno::CONNREFUSED || is_cut_off && self.is_closed {
            self.note_gone(peer);
        } else if is_cut_off {
            let (rank, limit) = (self.directory.rank, pretty_duration(self.directory.host_timeout));
            self.fail(&error!(
                RankLost,
                "rank {peer} has vanished, or is cut off from rank {rank}: {cause} (OXCCL_HOST_TIMEOUT is {limit})"
            ));
        } else if link.role == Role::Neighbour {
            // The end of another link shows less: its rank may have left before the query came.
            self.note_death(peer);
        }
    }

    fn note_gone(&mut self, rank: usize) {
        self.news[rank].gone_since.get_or_insert_with(Instant::now);
    }

    fn note_death(&mut self, rank: usize) {
        self.note_gone(rank);
        self.news[rank].absence = Some(Absence::Died);
        if self.dead.is_none() {
            self.dead = Some(rank);
            self.started_at_death = self.segment.journal(self.segment.rank()).started();
            self.tell_all(&Message::Died(rank));
        }
    }

    /// The other ranks hear of it first, since this rank's process may end as soon as it knows.
    fn fail(&mut self, error: &Error) {
        self.spread(error);
        self.segment.poison(error);
    }

    pub fn spread(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.has_spread, true) {
            self.tell_all(&Message::Failure(error.clone()));
        }
    }

    /// Says goodbye, after the error if there is one: the thread that met it may not have told anybody yet.
    pub fn announce(&mut self, absence: Absence) {
        if let Err(error) = self.segment.check() {
            self.spread(&error);
        }
        self.goodbye = Some(absence);
        self.tell_all(&Message::Goodbye(absence));
    }

    /// Follows the goodbye, once no call can send any more.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.tell_all(&Message::Closed);
    }

    /// Whether every neighbour's host has all that this rank has said. Else a reset could overtake the
    /// goodbye, and pass for a death.
    pub fn is_acknowledged(&self) -> bool {
        self.links
            .iter()
            .all(|link| link.role != Role::Neighbour || self.member.is_acknowledged(link.channel))
    }

    pub fn tell_all(&self, message: &Message) {
        // A dead rank's connections close one by one. One with unread bytes is reset, and so shows no abstention.
        let may_hear = |link: &&Link| !matches!(*message, Message::Died(rank) if rank == link.peer);
        self.links.iter().filter(may_hear).for_each(|link| self.send(link, message));
    }

    pub fn ask(&mut self, peer: usize, interval: Duration) -> News {
        let index = match self.links.iter().position(|link| link.peer == peer && link.role != Role::Answering)
        {
            Some(index) => index,
            None if self.news[peer].gone_since.is_none() && peer != self.directory.rank => {
                self.open(peer, Role::Querying)
            }
            None => return News { is_silent: true, ..self.news[peer].clone() },
        };
        let link = &mut self.links[index];
        if !link.awaits_answer && link.asked_at.is_none_or(|at| at.elapsed() >= interval) {
            (link.asked_at, link.awaits_answer) = (Some(Instant::now()), true);
            self.send(&self.links[index], &Message::Query);
        }
        let link = &self.links[index];
        let is_silent = link.awaits_answer && link.asked_at.is_some_and(|at| at.elapsed() > OVERDUE);
        News { is_silent, is_reachable: self.member.is_acknowledged(link.channel), ..self.news[peer].clone() }
    }

    pub fn note_refusal(&mut self, channel: Channel, call: u64) {
        let mut refusals = self.refusals_on(channel);
        refusals.add(call);
        self.refusals.retain(|&(known, _)| known != channel);
        self.refusals.push((channel, refusals));
    }

    fn refusals_on(&self, channel: Channel) -> Refusals {
        self.refusals.iter().find(|(known, _)| *known == channel).map(|&(_, run)| run).unwrap_or_default()
    }

    fn record_for(&self, asker: usize) -> Record {
        let journal = self.segment.journal(self.segment.rank());
        let started = journal.started();
        let state = State {
            started,
            blame: self.segment.blame(self.segment.rank()).get(),
            last_transfer: self.segment.transfers(self.segment.rank()).last(),
            refused: [Channel::To(asker), Channel::From(asker)].map(|channel| self.refusals_on(channel)),
        };
        Record {
            state,
            entries: (1..=started)
                .rev()
                .take(Journal::DEPTH as usize)
                .map_while(|call| journal.entry(call))
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_single_loss_divides_the_rest_and_no_rank_has_many_links() {
        for size in 2..70 {
            let links: Vec<_> =
                (0..size).flat_map(|a| lower_neighbours(a, size).into_iter().map(move |b| [a, b])).collect();
            for lost in 0..size {
                assert!(links.iter().filter(|link| link.contains(&lost)).count() <= 5);
                let mut reached = vec![(lost + 1) % size];
                while let Some(&[a, b]) = links.iter().find(|link| {
                    !link.contains(&lost) && reached.contains(&link[0]) != reached.contains(&link[1])
                }) {
                    reached.push(if reached.contains(&a) { b } else { a });
                }
                assert_eq!(reached.len(), size - 1, "{size} ranks without rank {lost}");
            }
        }
    }
}
