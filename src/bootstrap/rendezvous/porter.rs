//! The thread in an id's maker that tells guests on other hosts where rank 0 listens.
//!
//! One thread and one port serve all of a process's outstanding ids, and end with the last of them.
//! Rank 0's request is its [`Reach`], and it stays on the line until the start-up, and so the id, is done
//! with. A guest's request is empty. The answer is rank 0's reach, or nothing if it has not come yet.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxccl_backend::{Result, error};
use oxccl_os::EventFd;
use oxccl_os::process::{self, PerProcess, lock};

use super::door::{Door, Visitor};
use super::handshake::PORTER;
use super::link::{Link, Tag, Watch};
use super::search::Search;
use super::{Meeting, hub, network};
use crate::bootstrap::id::Reach;
use crate::config::deadline::Deadline;
use crate::config::log::{Level, log};
use crate::{Settings, UniqueId};

/// How often ids are checked for expiry.
const SWEEP: Duration = Duration::from_secs(60);

/// There are several only if the interfaces or the settings have changed between ids.
static PORTERS: PerProcess<Mutex<Vec<Porter>>> = PerProcess::new();

struct Entry {
    name: u64,
    secret: u128,
    made: Instant,
    lifetime: Duration,
}

/// The outstanding ids. Once it is empty it stays so, and its porter ends.
type Ledger = Mutex<Vec<Entry>>;

/// What decides where a porter listens.
#[derive(PartialEq)]
struct Post {
    ips: Vec<IpAddr>,
    only_there: bool,
    ports: Option<RangeInclusive<u16>>,
}

struct Porter {
    post: Post,
    reach: Reach,
    ledger: Arc<Ledger>,
    notifier: Weak<EventFd>,
    thread: JoinHandle<()>,
}

/// Has this process answer for `id`, and says where. `None` if no other host could ask.
pub(super) fn lodge(id: &UniqueId, settings: &Settings, lifetime: Duration) -> Result<Option<Reach>> {
    let ips = network::offered_ips(settings)?;
    if ips.is_empty() {
        return Ok(None);
    }
    let post = Post { ips, only_there: network::is_confined(settings), ports: settings.ports.clone() };
    let entry = Entry { name: id.name, secret: id.secret, made: Instant::now(), lifetime };
    let mut porters = lock(PORTERS.get());
    for porter in porters.iter().filter(|porter| porter.post == post) {
        let mut ledger = lock(&porter.ledger);
        if !ledger.is_empty() {
            ledger.push(entry);
            return Ok(Some(porter.reach.clone()));
        }
    }
    dismiss_idle(&mut porters);
    match Porter::start(post, entry, settings) {
        Ok(porter) => Ok(Some(porters.push_mut(porter).reach.clone())),
        Err(error) if network::is_confined(settings) || settings.ports.is_some() => Err(error),
        Err(error) => {
            log!(Level::Warn, "this id is good for one host only: {error}");
            Ok(None)
        }
    }
}

/// Forgets `id`, and says whether this process still answered for it. The last id takes the thread along.
pub(super) fn retire(id: &UniqueId) -> bool {
    let mut porters = lock(PORTERS.get());
    let was_here = porters.iter().any(|porter| strike(&porter.ledger, id.name));
    dismiss_idle(&mut porters);
    was_here
}

/// A call on the porter at `reach`.
pub(super) fn ask(meeting: Meeting<'_>, reach: &Reach, request: Vec<u8>) -> Search {
    let mut search = Search::new(meeting, PORTER, socket_name(reach), request);
    search.add_reach(reach);
    search
}

fn socket_name(reach: &Reach) -> String {
    format!("oxccl-porter-{reach}")
}

fn strike(ledger: &Ledger, name: u64) -> bool {
    let mut ledger = lock(ledger);
    ledger.iter().rposition(|entry| entry.name == name).map(|index| ledger.remove(index)).is_some()
}

fn dismiss_idle(porters: &mut Vec<Porter>) {
    for porter in porters.extract_if(.., |porter| lock(&porter.ledger).is_empty()) {
        if let Some(notifier) = porter.notifier.upgrade() {
            notifier.notify();
        }
        let _ = porter.thread.join();
    }
}

impl Porter {
    fn start(post: Post, first: Entry, settings: &Settings) -> Result<Self> {
        let (mut listeners, reach) = network::listen(&post.ips, settings)?;
        let local = network::listen_locally(&socket_name(&reach))?;
        listeners
            .push(local.ok_or_else(|| error!(System, "cannot listen on a Unix socket: its name is taken"))?);
        let (sweep, notifier) = (first.lifetime.min(SWEEP), Arc::new(EventFd::new()?));
        let ledger = Arc::new(Mutex::new(vec![first]));
        let desk = Desk {
            door: Door::new(PORTER, listeners, settings.host_timeout),
            ledger: Arc::clone(&ledger),
            hubs: Vec::new(),
        };
        let weak_notifier = Arc::downgrade(&notifier);
        let thread = process::spawn("oxccl-porter", Box::new(move || desk.run(&notifier, sweep)))?;
        Ok(Self { post, reach, ledger, notifier: weak_notifier, thread })
    }
}

/// A rank 0 that is waiting for its guests.
struct Hub {
    name: u64,
    reach: Vec<u8>,
    link: Link,
}

/// What the thread owns.
struct Desk {
    door: Door,
    ledger: Arc<Ledger>,
    hubs: Vec<Hub>,
}

impl Desk {
    fn run(mut self, notifier: &EventFd, sweep: Duration) {
        let mut swept = Instant::now();
        while !lock(&self.ledger).is_empty() {
            let mut watch = Watch::at_most(sweep.saturating_sub(swept.elapsed()));
            watch.add(notifier);
            self.door.watch(&mut watch);
            self.hubs.iter().for_each(|hub| watch.add(&hub.link.socket));
            watch.sleep();

            for hub in self.hubs.extract_if(.., |hub| !matches!(hub.link.try_receive(0), Ok(None))) {
                strike(&self.ledger, hub.name);
            }
            let secret_of = |name| Some(lock(&self.ledger).iter().rfind(|entry| entry.name == name)?.secret);
            match self.door.answer(&secret_of) {
                Ok(visitors) => visitors.into_iter().for_each(|visitor| self.serve(visitor)),
                // The application may soon give some descriptors back.
                Err(_) => thread::sleep(Duration::from_millis(20)),
            }
            if swept.elapsed() >= sweep {
                let is_in_use = |name| self.hubs.iter().any(|hub| hub.name == name);
                lock(&self.ledger)
                    .retain(|entry| entry.made.elapsed() < entry.lifetime || is_in_use(entry.name));
                swept = Instant::now();
            }
        }
    }

    fn serve(&mut self, Visitor { link, hello, request }: Visitor) {
        match (self.hubs.iter().find(|hub| hub.name == hello.name), request.is_empty()) {
            (hub, true) => link.tell(Tag::Handshake, hub.map_or(&[], |hub| &hub.reach)),
            (Some(first), false) => {
                [&first.link, &link].iter().for_each(|link| link.report(&hub::duplicate(0)))
            }
            (None, false) => {
                link.tell(Tag::Handshake, &[]);
                self.hubs.push(Hub { name: hello.name, reach: request, link });
            }
        }
    }
}

/// Rank 0's side: it gives the porter its reach, and stays on the line.
pub(super) struct Registration {
    search: Search,
    link: Option<Link>,
    is_answered: bool,
}

impl Registration {
    pub fn new(meeting: Meeting<'_>, maker: &Reach, own: &Reach) -> Self {
        Self { search: ask(meeting, maker, own.to_bytes()), link: None, is_answered: false }
    }

    /// Fails only if there is another rank 0. The ranks of one host do without the porter.
    pub fn poll(&mut self) -> Result<()> {
        if !self.is_answered {
            self.link = self.search.poll()?.map(|(link, _)| link);
            self.is_answered = self.link.is_some();
        }
        match self.link.as_mut().map(|link| link.try_receive(0)) {
            Some(Ok(Some(frame))) => frame.failure().map_or(Ok(()), Err),
            Some(Err(_)) => {
                self.link = None;
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        match &self.link {
            Some(link) => watch.add(&link.socket),
            None if self.is_answered => {}
            None => self.search.watch(watch),
        }
    }

    /// Why other hosts cannot find rank 0, if they cannot.
    pub fn trouble(&self, advice: &str) -> Option<String> {
        if self.is_answered { None } else { super::directions::maker_trouble(&self.search, advice) }
    }

    /// Lets the maker know that `id` is done with.
    pub fn end(mut self, id: &UniqueId) {
        // A start-up on one host can outrun the registration. A maker that is stopped must not hold it up.
        let patience = Deadline::after(if retire(id) { Duration::ZERO } else { Duration::from_millis(20) });
        while !patience.left().is_zero() && self.poll().is_ok() && self.search.is_calling_this_host() {
            let mut watch = Watch::until(patience);
            self.watch(&mut watch);
            watch.sleep();
        }
    }
}
