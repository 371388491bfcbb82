//! The thread in an id's maker that tells clients on other hosts where rank 0 listens.
//!
//! One thread and one port serve all of a process's outstanding ids, and end with the last of them.
//! Rank 0's request is its [`Addresses`], and it stays on the line until the start-up, and so the id, is done
//! with. A client's request is empty. The answer is rank 0's reach, or nothing if it has not come yet.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxccl_backend::{Result, error};
use oxccl_os::EventFd;
use oxccl_os::process::{self, PerProcess, lock};

use super::connector::Connector;
use super::handshake::ADDRESS_SERVER;
use super::link::{Link, PollSet, Tag};
use super::listener::{Listener, Request};
use super::{Participant, network, root};
use crate::bootstrap::id::Addresses;
use crate::config::deadline::Deadline;
use crate::config::log::{Level, log};
use crate::{Settings, UniqueId};

/// How often ids are checked for expiry.
const SWEEP: Duration = Duration::from_secs(60);

/// There are several only if the interfaces or the settings have changed between ids.
static SERVERS: PerProcess<Mutex<Vec<AddressServer>>> = PerProcess::new();

struct Entry {
    name: u64,
    secret: u128,
    made: Instant,
    lifetime: Duration,
}

/// The outstanding ids. Once it is empty it stays so, and its address server ends.
type Registry = Mutex<Vec<Entry>>;

/// What decides where a address server listens.
#[derive(PartialEq)]
struct Binding {
    ips: Vec<IpAddr>,
    only_there: bool,
    ports: Option<RangeInclusive<u16>>,
}

struct AddressServer {
    binding: Binding,
    advertised: Addresses,
    registry: Arc<Registry>,
    notifier: Weak<EventFd>,
    thread: JoinHandle<()>,
}

/// Has this process answer for `id`, and says where. `None` if no other host could ask.
pub(super) fn register(id: &UniqueId, settings: &Settings, lifetime: Duration) -> Result<Option<Addresses>> {
    let ips = network::offered_ips(settings)?;
    if ips.is_empty() {
        return Ok(None);
    }
    let binding = Binding { ips, only_there: network::is_confined(settings), ports: settings.ports.clone() };
    let entry = Entry { name: id.name, secret: id.secret, made: Instant::now(), lifetime };
    let mut servers = lock(SERVERS.get());
    for address_server in servers.iter().filter(|address_server| address_server.binding == binding) {
        let mut registry = lock(&address_server.registry);
        if !registry.is_empty() {
            registry.push(entry);
            return Ok(Some(address_server.advertised.clone()));
        }
    }
    stop_idle(&mut servers);
    match AddressServer::start(binding, entry, settings) {
        Ok(address_server) => Ok(Some(servers.push_mut(address_server).advertised.clone())),
        Err(error) if network::is_confined(settings) || settings.ports.is_some() => Err(error),
        Err(error) => {
            log!(Level::Warn, "this id is good for one host only: {error}");
            Ok(None)
        }
    }
}

/// Forgets `id`, and says whether this process still answered for it. The last id takes the thread along.
pub(super) fn retire(id: &UniqueId) -> bool {
    let mut servers = lock(SERVERS.get());
    let was_here = servers.iter().any(|address_server| remove_id(&address_server.registry, id.name));
    stop_idle(&mut servers);
    was_here
}

/// A call on the address server at `reach`.
pub(super) fn ask(participant: Participant<'_>, advertised: &Addresses, request: Vec<u8>) -> Connector {
    let mut connector = Connector::new(participant, ADDRESS_SERVER, socket_name(advertised), request);
    connector.add_addresses(advertised);
    connector
}

fn socket_name(advertised: &Addresses) -> String {
    format!("oxccl-address-{advertised}")
}

fn remove_id(registry: &Registry, name: u64) -> bool {
    let mut registry = lock(registry);
    registry.iter().rposition(|entry| entry.name == name).map(|index| registry.remove(index)).is_some()
}

fn stop_idle(servers: &mut Vec<AddressServer>) {
    for address_server in servers.extract_if(.., |address_server| lock(&address_server.registry).is_empty()) {
        if let Some(notifier) = address_server.notifier.upgrade() {
            notifier.notify();
        }
        let _ = address_server.thread.join();
    }
}

impl AddressServer {
    fn start(binding: Binding, first: Entry, settings: &Settings) -> Result<Self> {
        let (mut listeners, advertised) = network::listen(&binding.ips, settings)?;
        let local = network::listen_locally(&socket_name(&advertised))?;
        listeners
            .push(local.ok_or_else(|| error!(System, "cannot listen on a Unix socket: its name is taken"))?);
        let (sweep, notifier) = (first.lifetime.min(SWEEP), Arc::new(EventFd::new()?));
        let registry = Arc::new(Mutex::new(vec![first]));
        let worker = Worker {
            listener: Listener::new(ADDRESS_SERVER, listeners, settings.host_timeout),
            registry: Arc::clone(&registry),
            roots: Vec::new(),
        };
        let weak_notifier = Arc::downgrade(&notifier);
        let thread = process::spawn("oxccl-address", Box::new(move || worker.run(&notifier, sweep)))?;
        Ok(Self { binding, advertised, registry, notifier: weak_notifier, thread })
    }
}

/// A rank 0 that is waiting for its clients.
struct Root {
    name: u64,
    advertised: Vec<u8>,
    link: Link,
}

/// What the thread owns.
struct Worker {
    listener: Listener,
    registry: Arc<Registry>,
    roots: Vec<Root>,
}

impl Worker {
    fn run(mut self, notifier: &EventFd, sweep: Duration) {
        let mut swept = Instant::now();
        while !lock(&self.registry).is_empty() {
            let mut watch = PollSet::at_most(sweep.saturating_sub(swept.elapsed()));
            watch.add(notifier);
            self.listener.watch(&mut watch);
            self.roots.iter().for_each(|root| watch.add(&root.link.socket));
            watch.sleep();

            for root in self.roots.extract_if(.., |root| !matches!(root.link.try_receive(0), Ok(None))) {
                remove_id(&self.registry, root.name);
            }
            let secret_of =
                |name| Some(lock(&self.registry).iter().rfind(|entry| entry.name == name)?.secret);
            match self.listener.answer(&secret_of) {
                Ok(requests) => requests.into_iter().for_each(|incoming| self.serve(incoming)),
                // The application may soon give some descriptors back.
                Err(_) => thread::sleep(Duration::from_millis(20)),
            }
            if swept.elapsed() >= sweep {
                let is_in_use = |name| self.roots.iter().any(|root| root.name == name);
                lock(&self.registry)
                    .retain(|entry| entry.made.elapsed() < entry.lifetime || is_in_use(entry.name));
                swept = Instant::now();
            }
        }
    }

    fn serve(&mut self, Request { link, hello, request }: Request) {
        match (self.roots.iter().find(|root| root.name == hello.name), request.is_empty()) {
            (root, true) => link.tell(Tag::Handshake, root.map_or(&[], |root| &root.advertised)),
            (Some(first), false) => {
                [&first.link, &link].iter().for_each(|link| link.report(&root::duplicate(0)))
            }
            (None, false) => {
                link.tell(Tag::Handshake, &[]);
                self.roots.push(Root { name: hello.name, advertised: request, link });
            }
        }
    }
}

/// Rank 0's side: it gives the address server its reach, and stays on the line.
pub(super) struct Registration {
    connector: Connector,
    link: Option<Link>,
    is_answered: bool,
}

impl Registration {
    pub fn new(participant: Participant<'_>, maker: &Addresses, own: &Addresses) -> Self {
        Self { connector: ask(participant, maker, own.to_bytes()), link: None, is_answered: false }
    }

    /// Fails only if there is another rank 0. The ranks of one host do without the address server.
    pub fn poll(&mut self) -> Result<()> {
        if !self.is_answered {
            self.link = self.connector.poll()?.map(|(link, _)| link);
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

    pub fn watch<'a>(&'a self, watch: &mut PollSet<'a>) {
        match &self.link {
            Some(link) => watch.add(&link.socket),
            None if self.is_answered => {}
            None => self.connector.watch(watch),
        }
    }

    /// Why other hosts cannot find rank 0, if they cannot.
    pub fn diagnosis(&self, advice: &str) -> Option<String> {
        if self.is_answered {
            None
        } else {
            super::discovery::address_server_diagnosis(&self.connector, advice)
        }
    }

    /// Lets the maker know that `id` is done with.
    pub fn end(mut self, id: &UniqueId) {
        // A start-up on one host can outrun the registration. A maker that is stopped must not hold it up.
        let patience = Deadline::after(if retire(id) { Duration::ZERO } else { Duration::from_millis(20) });
        while !patience.left().is_zero() && self.poll().is_ok() && self.connector.is_calling_this_host() {
            let mut watch = PollSet::until(patience);
            self.watch(&mut watch);
            watch.sleep();
        }
    }
}
