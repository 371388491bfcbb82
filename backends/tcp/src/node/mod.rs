//! What a process's communicators share: the listeners, the sessions, and the thread that serves them.

mod channels;
mod dial;
mod listener;
mod paths;
mod sessions;
mod stripes;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use oxccl_backend::table::Table;
use oxccl_backend::transport::Key;
use oxccl_backend::{Result, error};
use oxccl_os::net::{self, WireAddress};
use oxccl_os::process::{Generation, PerProcess, lock, spawn};

use crate::handshake::NodeId;
use crate::mailbox::{ChannelId, Event, Mailbox};
use crate::poller::Poller;
use channels::Channel;
use dial::Dial;
use listener::Listener;
use sessions::Session;

/// How soon a listener that could not accept tries again.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Members, dials and sessions have ids that are multiples of this, which are their tokens too. A session's data
/// connections have the tokens that follow its own.
const ID_STEP: u64 = 32;

/// The listener's token.
const LISTENER: u64 = ID_STEP;

static NODES: PerProcess<Mutex<Vec<Weak<Node>>>> = PerProcess::new();

/// Communicators share a node if these are the same.
#[derive(Clone, PartialEq, Eq)]
pub struct Options {
    /// Where it listens. Peers must be able to reach this address.
    pub ip: IpAddr,
    /// The addresses of the host's other interfaces, over which data may flow too.
    pub other_ips: Vec<IpAddr>,
    /// The ports that it may listen on. `None` allows any.
    pub ports: Option<RangeInclusive<u16>>,
    /// A host that is silent for this long has vanished.
    pub host_timeout: Duration,
    /// Whether its connections are encrypted. It talks only to nodes that have the same.
    pub encrypts: bool,
}

/// It lasts as long as any member holds it.
pub(crate) struct Node {
    pub id: NodeId,
    pub data_listener: SocketAddr,
    pub poller: Arc<Poller>,
    namespace: Option<u64>,
    pub generation: Generation,
    state: Arc<Mutex<State>>,
    thread: Option<JoinHandle<()>>,
}

/// What the node knows of a member.
pub(crate) struct Registration {
    key: Key,
    mailbox: Arc<Mailbox>,
    /// Its channels carry a transport's data, and not control messages.
    is_transport: bool,
    /// It opens and accepts no more channels.
    is_shut_down: bool,
    wake_at: Option<Instant>,
}

pub(crate) struct State {
    id: NodeId,
    options: Options,
    data_port: u16,
    /// Where else it listens for data connections.
    other_listeners: Vec<WireAddress>,
    poller: Arc<Poller>,
    listener: Listener,
    must_retry_accept: bool,
    last_id: u64,
    last_channel: ChannelId,
    members: Table<Registration>,
    channels: Table<Channel>,
    dials: Table<Dial>,
    sessions: Table<Session>,
    /// The members that the thread wakes once it has let go of this state, which their wakers may need.
    to_wake: Vec<Arc<Mailbox>>,
    has_ended: bool,
}

impl Node {
    /// Adds a member to a node that has these options, and returns its number.
    ///
    /// Ranks of one communicator get different nodes, so that threads which are ranks move their data side by side.
    pub fn join(options: &Options, key: Key, mailbox: &Arc<Mailbox>) -> Result<(Arc<Self>, u32)> {
        let (namespace, mut nodes) = (net::namespace(), lock(NODES.get()));
        nodes.retain(|node| node.strong_count() > 0);
        let fits = |node: &Arc<Self>| {
            let mut state = node.state();
            node.namespace == namespace
                && state.options == *options
                && state.members.iter().all(|(_, m)| m.key != key)
        };
        let node = match nodes.iter().filter_map(Weak::upgrade).find(fits) {
            Some(node) => node,
            None => Arc::new(Self::start(options, namespace)?),
        };
        if !nodes.iter().any(|known| known.as_ptr() == Arc::as_ptr(&node)) {
            nodes.push(Arc::downgrade(&node));
        }
        let member = node.state().add_member(key, mailbox, false);
        Ok((node, member))
    }

    fn start(options: &Options, namespace: Option<u64>) -> Result<Self> {
        let ip = options.ip;
        if ip.is_unspecified() {
            return Err(error!(InvalidArgument, "peers cannot reach {ip}: TCP needs an interface's address"));
        }
        let (control, address) = net::listen(ip, options.ports.clone())?;
        let (data, data_listener) = net::listen(ip, options.ports.clone())?;
        let port = data_listener.port();
        let others = options.other_ips.iter().filter_map(|&ip| net::listen(ip, Some(port..=port)).ok());
        let (mut sockets, other_listeners): (Vec<_>, Vec<_>) =
            others.map(|(socket, at)| (socket, WireAddress::from(at))).unzip();
        let fallback = other_listeners.first().copied().unwrap_or(WireAddress::zeroed());
        let id = NodeId { number: oxccl_os::random()?, listener: address.into(), fallback };
        let poller = Arc::new(Poller::new()?);
        sockets.extend([control, data]);
        let (members, channels, dials, sessions, to_wake) = Default::default();
        let mut state = State {
            id,
            options: options.clone(),
            data_port: port,
            other_listeners,
            poller: Arc::clone(&poller),
            listener: Listener::new(sockets)?,
            must_retry_accept: false,
            last_id: LISTENER,
            last_channel: oxccl_os::random()?,
            members,
            channels,
            dials,
            sessions,
            to_wake,
            has_ended: false,
        };
        state.accept();
        let state = Arc::new(Mutex::new(state));
        let shared = (Arc::clone(&state), Arc::clone(&poller));
        let thread = Some(spawn("oxccl-control", Box::new(move || serve(&shared.0, &shared.1)))?);
        Ok(Self { id, data_listener, poller, namespace, generation: Generation::current(), state, thread })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Changes the state from a thread other than the node's, which wakes the members that this has news for.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        if !state.to_wake.is_empty() {
            self.poller.interrupt();
        }
        result
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            // A forked child has neither the thread, nor the use of its locks.
            return std::mem::forget(self.thread.take());
        }
        self.state().has_ended = true;
        self.poller.interrupt();
        self.thread.take().map(JoinHandle::join);
    }
}

fn serve(state: &Mutex<State>, poller: &Poller) {
    let (mut tokens, mut to_wake) = (Vec::new(), Vec::new());
    loop {
        let is_tick = poller.wait(&mut tokens);
        let mut state = lock(state);
        if state.has_ended {
            return;
        }
        tokens.drain(..).for_each(|token| state.on_ready(token));
        if is_tick {
            state.tick();
        }
        std::mem::swap(&mut state.to_wake, &mut to_wake);
        drop(state);
        to_wake.drain(..).for_each(|mailbox| mailbox.wake());
    }
}

/// A member's id, from the number in its address.
pub(crate) fn member_id(number: u32) -> u64 {
    u64::from(number) * ID_STEP
}

impl State {
    fn new_id(&mut self) -> u64 {
        self.last_id += ID_STEP;
        self.last_id
    }

    pub fn add_member(&mut self, key: Key, mailbox: &Arc<Mailbox>, is_transport: bool) -> u32 {
        let (id, mailbox) = (self.new_id(), Arc::clone(mailbox));
        self.members
            .insert(id, Registration { key, mailbox, is_transport, is_shut_down: false, wake_at: None });
        (id / ID_STEP) as u32
    }

    pub fn wake_in(&mut self, member: u64, delay: Duration) {
        if let Some(member) = self.members.get_mut(member) {
            member.wake_at = Some(Instant::now() + delay);
            self.poller.tick_in(delay);
        }
    }

    fn tell(&mut self, member: u64, event: Event) {
        if let Some(member) = self.members.get_mut(member)
            && member.mailbox.push(event)
        {
            self.to_wake.push(Arc::clone(&member.mailbox));
        }
    }

    /// A token may be stale, and its socket need not be ready.
    fn on_ready(&mut self, token: u64) {
        let (id, connection) = (token - token % ID_STEP, (token % ID_STEP) as usize);
        match (self.sessions.get_mut(id), connection.checked_sub(1)) {
            (Some(session), Some(index)) => lock(&session.data).on_ready(index),
            (Some(_), None) => self.read_control(id),
            _ if id == LISTENER => self.accept(),
            _ if self.dials.get_mut(id).is_some() => self.poll_dial(id),
            _ => self.tell(id, Event::Readable),
        }
    }

    fn accept(&mut self) {
        let mut arrived = Vec::new();
        let outcome = self.listener.poll(&self.poller, LISTENER, &mut arrived);
        arrived.into_iter().for_each(|(connection, hello)| self.answer(connection, &hello));
        self.must_retry_accept = outcome.is_err();
        if self.must_retry_accept {
            self.poller.tick_in(ACCEPT_RETRY);
        }
    }

    fn tick(&mut self) {
        if self.must_retry_accept {
            self.accept();
        }
        self.dials.select(&|_| true).into_iter().for_each(|dial| self.poll_dial(dial));
        self.tick_sessions();
        for (_, member) in self.members.iter() {
            match member.wake_at.map(|time| time.checked_duration_since(Instant::now())) {
                Some(Some(left)) => self.poller.tick_in(left),
                Some(None) => {
                    member.wake_at = None;
                    self.to_wake.push(Arc::clone(&member.mailbox));
                }
                None => {}
            }
        }
    }
}
