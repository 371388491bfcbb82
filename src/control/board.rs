//! A rank's links, and what it has learnt over them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::backends::shm::{Absence, Journal, Segment};
use oxccl_backend::{Error, error};
use oxccl_os::net::{self, Socket};
use rustix::event::PollFlags;

use super::Directory;
use super::link::{Link, Role};
use super::message::{Hello, Message, Record, Refusals, State};
use super::notices::{HAS_BEGUN, Notices};
use crate::config::format::pretty_duration;
use crate::plan::call::Channel;

/// Past this many connections that have proved nothing, the oldest is dropped.
pub(super) const MAX_STRANGERS: usize = 64;

/// A link made to ask is closed once it has not been used for this long.
const ASKING_LINGERS: Duration = Duration::from_secs(5);

/// A thread that runs answers sooner than this.
const OVERDUE: Duration = Duration::from_millis(250);

type Watched = (Arc<Socket>, PollFlags);

/// What is known of a peer.
#[derive(Clone, Default)]
pub(crate) struct News {
    /// Its last answer.
    pub record: Option<Arc<Record>>,
    /// When the question was sent that it answers.
    pub asked_at: Option<Instant>,
    pub answered_at: Option<Instant>,
    /// Its kernel has acknowledged the last question.
    pub is_reachable: bool,
    /// It has not answered lately, so that may be out of date.
    pub is_silent: bool,
    /// When it was found that it sends no more data.
    pub gone_since: Option<Instant>,
    /// Since when dials have found no way to its host.
    unreachable_since: Option<Instant>,
    /// Why, if it has said so or its link has told.
    pub absence: Option<Absence>,
}

pub(super) struct Board {
    pub directory: Directory,
    segment: Arc<Segment>,
    pub links: Vec<Link>,
    pub notices: Notices,
    news: Vec<News>,
    pub dead: Option<usize>,
    /// How many collectives this rank had started when it heard of that death.
    pub started_at_death: u64,
    refusals: Vec<(Channel, Refusals)>,
    has_spread: bool,
    /// This rank has said goodbye, and says so on every new link too.
    farewell: Option<Absence>,
    /// It sends no more data, and only waits for what it has sent to arrive.
    is_closed: bool,
    /// The thread is to end.
    pub has_ended: bool,
}

/// Those below `rank` on a ring and in a binary tree. The higher of two neighbours dials.
pub(super) fn lower_neighbours(rank: usize, size: usize) -> Vec<usize> {
    let Some(previous) = rank.checked_sub(1) else { return Vec::new() };
    let mut neighbours = vec![previous, previous / 2];
    neighbours.extend((rank + 1 == size).then_some(0));
    neighbours.dedup();
    neighbours
}

impl Board {
    pub fn new(directory: Directory, segment: Arc<Segment>) -> Self {
        let news = vec![News::default(); directory.addresses.len()];
        let (links, refusals) = Default::default();
        Self {
            notices: Notices::new(news.len()),
            directory,
            segment,
            links,
            news,
            dead: None,
            started_at_death: 0,
            refusals,
            has_spread: false,
            farewell: None,
            is_closed: false,
            has_ended: false,
        }
    }

    pub fn dial(&self, peer: usize) -> io::Result<Socket> {
        let socket = net::dial(self.directory.addresses[peer])?;
        self.tune(&socket).map(|()| socket)
    }

    fn tune(&self, socket: &Socket) -> io::Result<()> {
        rustix::net::sockopt::set_tcp_nodelay(socket, true)?;
        net::keep_alive(socket, self.directory.host_timeout)
    }

    pub fn greet(&mut self, socket: Socket, peer: usize, role: Role) -> usize {
        let mut link = Link::new(socket, role, peer);
        link.send(&Message::Hello(Hello::new(
            &self.directory.key,
            self.directory.rank,
            peer,
            role == Role::Standing,
        )));
        self.notices.tell(&mut link);
        self.links.push(link);
        self.links.len() - 1
    }

    /// Says whether anybody had called.
    pub fn accept(&mut self, listener: &Socket) -> io::Result<bool> {
        let Some(socket) = net::accept(listener)? else { return Ok(false) };
        let mut strangers = (0..self.links.len()).filter(|&index| self.links[index].role == Role::Stranger);
        if let Some(oldest) = strangers.next().filter(|_| strangers.count() >= MAX_STRANGERS) {
            // If it is a neighbour after all, it must not take this for an abstention.
            self.links.remove(oldest).send(&HAS_BEGUN);
        }
        // A caller that has gone by now may still have left a message.
        let _ = self.tune(&socket);
        let index = self.links.len();
        self.notices.tell(self.links.push_mut(Link::new(socket, Role::Stranger, 0)));
        // If its hello has come, later callers must not push it out.
        self.attend_to(index);
        if let (Some(absence), Some(link)) = (self.farewell, self.links.get_mut(index)) {
            if link.role == Role::Stranger {
                link.send(&Message::Goodbye(absence));
            }
            // The next caller may need its descriptor.
            if absence == Absence::Left {
                self.links.pop();
            }
        }
        Ok(true)
    }

    /// What the thread should sleep on, and for how long. `None` once this rank has left.
    pub fn watch_list(&mut self) -> Option<(Vec<Watched>, Option<Duration>)> {
        let is_stale = |link: &Link| {
            !link.awaits_answer && link.asked_at.is_some_and(|at| at.elapsed() > ASKING_LINGERS)
        };
        self.links.retain(|link| link.role != Role::Asking || !is_stale(link));
        let timeout = self.links.iter().any(|link| link.role == Role::Asking).then_some(ASKING_LINGERS);
        let sockets = self.links.iter().map(|link| (Arc::clone(&link.socket), link.interest())).collect();
        (!self.has_ended).then_some((sockets, timeout))
    }

    /// Does what is waiting on the link that has `socket`.
    pub fn attend(&mut self, socket: &Arc<Socket>) {
        if let Some(index) = self.links.iter().position(|link| Arc::ptr_eq(&link.socket, socket)) {
            self.attend_to(index);
        }
    }

    pub fn attend_to_all(&mut self) {
        (0..self.links.len()).rev().for_each(|index| self.attend_to(index));
    }

    fn attend_to(&mut self, index: usize) {
        self.links[index].flush();
        let end = loop {
            match self.links[index].receive() {
                Ok(Some(message)) if self.links[index].role == Role::Stranger => {
                    if !self.admit(index, &message) {
                        break io::ErrorKind::PermissionDenied.into();
                    }
                }
                // A call to a local port where nobody listens may be connected to itself.
                Ok(Some(Message::Hello(_))) => break io::ErrorKind::InvalidData.into(),
                Ok(Some(message)) => self.hear(index, message),
                Ok(None) => return,
                Err(cause) => break cause,
            }
        };
        let link = self.links.remove(index);
        if link.role == Role::Asking && net::may_be_packet_loss(&end, link.opened_at.elapsed()) {
            let since = self.news[link.peer].unreachable_since.get_or_insert(link.opened_at);
            if since.elapsed() < self.directory.host_timeout {
                return;
            }
        }
        if matches!(link.role, Role::Standing | Role::Asking) {
            self.notices.note_end(&link, &end);
            self.lose(link.peer, link.role, &end);
        }
    }

    fn admit(&mut self, index: usize, message: &Message) -> bool {
        let Message::Hello(hello) = message else { return false };
        if !hello.is_genuine(&self.directory.key, self.directory.rank)
            || hello.rank as usize >= self.news.len()
        {
            return false;
        }
        let link = &mut self.links[index];
        (link.peer, link.role) =
            (hello.rank as usize, if hello.is_standing == 1 { Role::Standing } else { Role::Answering });
        // It has missed what was said before it came.
        let failure = self.segment.check().err().map(Message::Failure);
        let closed = self.is_closed.then_some(Message::Closed);
        let missed = [failure, self.dead.map(Message::Died), self.farewell.map(Message::Goodbye), closed];
        missed.iter().flatten().for_each(|message| link.send(message));
        self.notices.tell(link);
        true
    }

    fn hear(&mut self, index: usize, message: Message) {
        let peer = self.links[index].peer;
        self.news[peer].unreachable_since = None;
        match message {
            Message::Failure(error) => self.fail(&error),
            Message::Died(rank) if rank < self.news.len() => self.mourn(rank),
            Message::Goodbye(absence) => self.news[peer].absence = Some(absence),
            Message::Closed => {
                self.news[peer].gone_since.get_or_insert_with(Instant::now);
                // The peer waits for the acknowledgement, which the kernel would delay.
                let _ = rustix::net::sockopt::set_tcp_quickack(&self.links[index].socket, true);
            }
            Message::Question => {
                let answer = self
                    .segment
                    .check()
                    .map_or_else(Message::Failure, |()| Message::Answer(self.record_for(peer)));
                self.links[index].send(&answer);
            }
            Message::Answer(record) => {
                self.links[index].awaits_answer = false;
                self.news[peer].asked_at = self.links[index].asked_at;
                self.news[peer].answered_at = Some(Instant::now());
                self.news[peer].record = Some(Arc::new(record));
            }
            Message::Notice(notice) => self.notices.hear(&mut self.links[index], notice),
            Message::Witness(rank, liveness) => self.notices.learn(rank, liveness),
            Message::Died(_) | Message::Hello(_) => {}
        }
    }

    fn lose(&mut self, peer: usize, role: Role, cause: &io::Error) {
        use io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
        // A link made to ask can end while its peer lives: it may have been taken for a stranger's.
        if self.news[peer].absence.is_some() || cause.kind() == io::ErrorKind::ConnectionRefused {
            self.news[peer].gone_since.get_or_insert_with(Instant::now);
        }
        match cause.kind() {
            _ if self.news[peer].absence.is_some() => {}
            // Whether the job still needs that host is for the ranks that stay to find out.
            TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown if self.is_closed => {
                self.news[peer].gone_since.get_or_insert_with(Instant::now);
            }
            TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => {
                let (rank, limit) = (self.directory.rank, pretty_duration(self.directory.host_timeout));
                self.fail(&error!(
                    RankLost,
                    "rank {peer} has vanished, or is cut off from rank {rank}: {cause} (OXCCL_HOST_TIMEOUT is {limit})"
                ));
            }
            // A rank that was asked may have left before the question came.
            _ if role == Role::Standing => self.mourn(peer),
            _ => {}
        }
    }

    fn mourn(&mut self, rank: usize) {
        self.news[rank].gone_since.get_or_insert_with(Instant::now);
        self.news[rank].absence = Some(Absence::Died);
        if self.dead.is_none() {
            self.dead = Some(rank);
            self.started_at_death = self.segment.journal(self.segment.rank()).started();
            self.tell_all(&Message::Died(rank));
        }
    }

    /// Others hear of it first, since this rank's process may end as soon as it knows.
    fn fail(&mut self, error: &Error) {
        self.spread(error);
        self.segment.poison(error);
    }

    pub fn spread(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.has_spread, true) {
            self.tell_all(&Message::Failure(error.clone()));
        }
    }

    /// Says goodbye, after the failure if there is one: whoever met it may not have told anybody yet.
    pub fn announce(&mut self, absence: Absence) {
        if let Err(error) = self.segment.check() {
            self.spread(&error);
        }
        self.attend_to_all();
        self.farewell = Some(absence);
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
        self.links.iter().all(|link| link.role != Role::Standing || link.is_acknowledged())
    }

    fn tell_all(&mut self, message: &Message) {
        let may_hear = |link: &&mut Link| match *message {
            Message::Goodbye(_) => true,
            _ if link.role == Role::Stranger => false,
            // Its links close one by one. One with unread bytes is reset, and so shows no abstention.
            Message::Died(rank) => rank != link.peer,
            _ => true,
        };
        self.links.iter_mut().filter(may_hear).for_each(|link| link.send(message));
    }

    /// Also says whether that made a new link.
    pub fn ask(&mut self, peer: usize, interval: Duration) -> (News, bool) {
        let can_ask = |link: &Link| link.peer == peer && matches!(link.role, Role::Standing | Role::Asking);
        let known = self.links.iter().position(can_ask);
        let index = match known {
            None if self.news[peer].gone_since.is_none() && peer != self.directory.rank => {
                match self.dial(peer) {
                    Ok(socket) => Some(self.greet(socket, peer, Role::Asking)),
                    Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                        self.notices.note_refusal(peer);
                        self.lose(peer, Role::Asking, &cause);
                        None
                    }
                    Err(_) => None,
                }
            }
            known => known,
        };
        if let Some(link) = index.map(|index| &mut self.links[index])
            && !link.awaits_answer
            && link.asked_at.is_none_or(|at| at.elapsed() >= interval)
        {
            (link.asked_at, link.awaits_answer) = (Some(Instant::now()), true);
            link.send(&Message::Question);
        }
        let is_overdue =
            |link: &Link| link.awaits_answer && link.asked_at.is_some_and(|at| at.elapsed() > OVERDUE);
        let is_silent = index.is_none_or(|index| is_overdue(&self.links[index]));
        let is_reachable = index.is_some_and(|index| self.links[index].is_acknowledged());
        (News { is_silent, is_reachable, ..self.news[peer].clone() }, index != known)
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
    use std::io::Read;
    use std::net::{Ipv4Addr, TcpListener, TcpStream};

    use crate::config::backends::shm::Layout;

    use super::*;

    #[test]
    fn a_death_is_told_to_all_but_the_dead() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (address, layout) =
            (listener.local_addr().unwrap(), Layout::new(1, oxccl_backend::ring::Capacity::MIN_SLOT));
        let segment = Segment::open(layout.create_file().unwrap(), layout, 0).unwrap();
        let directory =
            Directory { rank: 2, addresses: vec![address; 3], key: [0; 16], host_timeout: Duration::MAX };
        let mut board = Board::new(directory, Arc::new(segment));
        let far_ends = [0, 1].map(|peer| {
            let socket = Socket::adopt(TcpStream::connect(address).unwrap()).unwrap();
            board.links.push(Link::new(socket, Role::Standing, peer));
            listener.accept().unwrap().0
        });
        board.hear(1, Message::Died(0));
        drop(board);
        let mut told = [vec![], vec![]];
        far_ends.into_iter().zip(&mut told).for_each(|(mut end, told)| _ = end.read_to_end(told).unwrap());
        assert_eq!(told, [vec![], Message::Died(0).encode()]);
    }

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
