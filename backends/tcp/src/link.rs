//! One stream to and from one peer.
//!
//! A link should have one connection, so that replies carry the acknowledgements. But ranks often dial
//! each other at once, and neither may wait for the other. Then the higher rank's connection is a
//! *detour*: its owner moves to the lower rank's as soon as it has accepted that one, between two
//! messages, and the lower rank reads the detour until the sequence numbers go on in its own.

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_backend::transport::{Completion, Delivery, Fault, Posted, Transfer};
use oxccl_backend::{Error, Result, error};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, Shutdown, shutdown};

use crate::connection::Connection;
use crate::drain::Sockets;
use crate::hello::{Hello, Identity, Route};
use crate::inbox::{Inbox, Pause, fail};
use crate::outbox::Outbox;
use crate::watch::Watched;
use oxccl_os::net;

/// Fewer ranks than this cannot fill a listener's backlog, which holds 128 or more.
const CROWD: usize = 64;

/// How often a dial is repeated that may have only lost its packets. Each takes about 3 s.
const REDIALS: u8 = 10;

/// A dial that has been given this long is left to the kernel, since the peer's backlog may be full.
const LONGEST_DIAL_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Link {
    route: Route,
    address: SocketAddr,
    is_lower: bool,
    /// A dial that has not got as far as its hello.
    dialing: Option<Watched>,
    dialed_at: Instant,
    dial_patience: Duration,
    redials: u8,
    /// The connection that stays.
    main: Option<Connection>,
    /// The higher rank's connection, when the lower rank's is `main`.
    detour: Option<Connection>,
    /// A detour that its owner has ended, until the peer's host has all of it.
    retired: Option<Connection>,
    /// Nothing more can be read from `main`.
    has_main_ended: bool,
    has_accepted: bool,
    drain: Arc<Sockets>,
    outbox: Outbox,
    inbox: Inbox,
    /// Why nothing more can be sent.
    broken: Option<Error>,
    /// It may get further without news from its sockets.
    pub is_stirred: bool,
}

impl Link {
    pub fn new(me: &Identity, route: Route, address: SocketAddr, drain: Arc<Sockets>) -> Self {
        Self {
            route,
            address,
            is_lower: me.rank < route.peer(),
            dialing: None,
            dialed_at: Instant::now(),
            dial_patience: net::FIRST_DIAL_PATIENCE,
            redials: 0,
            main: None,
            detour: None,
            retired: None,
            has_main_ended: false,
            has_accepted: false,
            drain,
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            broken: None,
            is_stirred: false,
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.outbox.queue.is_empty() || !self.inbox.queue.is_empty()
    }

    /// Whether the peer's first message may yet come by a connection of its own.
    fn may_be_called(&self) -> bool {
        !self.has_accepted && self.inbox.headers == 0
    }

    pub fn awaits_call(&self) -> bool {
        self.may_be_called() && !self.inbox.queue.is_empty()
    }

    /// Whether its dial has probably been lost, which no event announces.
    pub fn is_dial_overdue(&self) -> bool {
        self.dialing.is_some()
            && self.dial_patience < LONGEST_DIAL_PATIENCE
            && self.dialed_at.elapsed() >= self.dial_patience
    }

    /// No event announces an acknowledgement.
    pub fn needs_polling(&self) -> bool {
        let outlet = self.detour.as_ref().filter(|_| !self.is_lower).or(self.main.as_ref());
        !self.outbox.queue.is_empty() && outlet.is_some_and(|outlet| outlet.awaits_acknowledgement)
    }

    /// For a peer that has gone, once all its connections have been accepted. It has not received a send
    /// that is still pending.
    pub fn delivery(&mut self) -> Delivery {
        let main = self.main.as_mut().filter(|_| !self.has_main_ended);
        match self.detour.as_mut().filter(|_| self.is_lower).or(main) {
            Some(inlet) if !self.inbox.queue.is_empty() => {
                inlet.probe();
                Delivery::InFlight
            }
            _ => Delivery::Ended,
        }
    }

    pub fn sockets(&mut self) -> impl Iterator<Item = &mut Watched> {
        let connections = self.main.iter_mut().chain(&mut self.detour).chain(&mut self.retired);
        connections.map(|connection| &mut connection.watched).chain(&mut self.dialing)
    }

    pub fn into_connections(self) -> impl Iterator<Item = Connection> {
        self.main.into_iter().chain(self.detour)
    }

    /// Takes the peer's connection. A peer calls once, so another is a replay.
    pub fn admit(&mut self, watched: Watched) {
        if !self.may_be_called() {
            return;
        }
        self.drain.add(self.route.peer(), &watched.socket);
        let accepted = Some(Connection::new(watched));
        if self.is_lower && self.main.is_some() {
            self.detour = accepted;
        } else {
            self.detour = std::mem::replace(&mut self.main, accepted);
            self.has_main_ended = false;
        }
        (self.dialing, self.has_accepted, self.is_stirred) = (None, true, true);
    }

    pub fn send(&mut self, me: &Identity, send: Transfer) -> Result<Posted> {
        if self.outbox.queue.is_empty()
            && self.write(me, |outbox, connection| outbox.write(connection, &send))?
        {
            return Ok(Posted::Done);
        }
        self.outbox.queue.push_back(send);
        self.is_stirred = true;
        Ok(Posted::Pending)
    }

    /// Leaves the reading to the next poll: the message has seldom come yet, and sends may be waiting.
    pub fn receive(&mut self, receive: Transfer) {
        self.inbox.queue.push_back(receive);
        self.is_stirred = true;
    }

    /// Moves what it can, and notes what each socket is wanted for. Returns whether any byte moved.
    pub fn advance(&mut self, me: &Identity, finished: &mut Vec<Completion>) -> Result<bool> {
        let mut moved = false;
        self.is_stirred = false;
        if !self.outbox.queue.is_empty() {
            moved = self.write(me, |outbox, connection| outbox.flush(connection, finished))?;
            if let Some(cause) = &self.broken {
                fail(&mut self.outbox.queue, &Fault::Lost(cause.clone()), finished);
            }
        }
        for connection in self.main.iter_mut().chain(&mut self.detour) {
            connection.watched.wanted = EventFlags::empty();
        }
        if !self.inbox.queue.is_empty() {
            let before = (self.inbox.headers, self.inbox.bytes);
            if let Err(cause) = self.read(finished) {
                let fault = Fault::Lost(self.loss("lost the connection to", cause.into()));
                fail(&mut self.inbox.queue, &fault, finished);
            }
            moved |= before != (self.inbox.headers, self.inbox.bytes);
        }
        if !self.outbox.queue.is_empty()
            && let Some(connection) = self.detour.as_mut().filter(|_| !self.is_lower).or(self.main.as_mut())
        {
            connection.watched.wanted |= EventFlags::OUT;
        }
        Ok(moved)
    }

    /// Runs `write` on the connection for sending. Returns false if there is none yet, or none any more.
    fn write(
        &mut self,
        me: &Identity,
        write: impl FnOnce(&mut Outbox, &Connection) -> rustix::io::Result<bool>,
    ) -> Result<bool> {
        if self.main.is_none() && self.broken.is_none() {
            self.dial(me)?;
        }
        if !self.is_lower && (self.detour.is_some() || self.retired.is_some()) {
            self.retire_detour();
        }
        let outlet = self.detour.as_mut().filter(|_| !self.is_lower).or(self.main.as_mut());
        let (Some(connection), None) = (outlet, &self.broken) else { return Ok(false) };
        if connection.awaits_acknowledgement {
            if connection.watched.socket.unacknowledged() > 0 {
                return Ok(false);
            }
            connection.awaits_acknowledgement = false;
        }
        Ok(write(&mut self.outbox, connection).unwrap_or_else(|cause| {
            self.broken = Some(self.loss("lost the connection to", cause.into()));
            false
        }))
    }

    /// Ends the detour between two messages, and closes it when the peer's host has acknowledged them all.
    #[cold]
    fn retire_detour(&mut self) {
        if self.outbox.is_between_messages()
            && let Some(mut detour) = self.detour.take_if(|detour| !detour.has_unsent())
        {
            let _ = shutdown(&detour.watched, Shutdown::Write);
            detour.watched.wanted = EventFlags::empty();
            self.retired = Some(detour);
        }
        // The end of the stream counts as a byte.
        self.retired.take_if(|retired| retired.watched.socket.unacknowledged() <= 1);
    }

    /// Fails once nothing more can come.
    fn read(&mut self, finished: &mut Vec<Completion>) -> rustix::io::Result<()> {
        if self.is_lower && self.detour.is_some() && self.read_detour(finished)? {
            return Ok(());
        }
        let Some(main) = &mut self.main else { return Ok(()) };
        let cause = match self.inbox.fill(main, finished) {
            Ok(Pause::Dry) => {
                main.watched.wanted.set(EventFlags::IN, !self.inbox.queue.is_empty());
                return Ok(());
            }
            Ok(Pause::OutOfTurn) => Errno::PROTO,
            Err(cause) => cause,
        };
        self.has_main_ended = true;
        // Even a peer that has gone may have left messages in a detour that is still to be accepted.
        if self.may_be_called() { Ok(()) } else { Err(cause) }
    }

    /// Returns false when the detour has ended. Its owner ends it before it sends on `main`.
    #[cold]
    fn read_detour(&mut self, finished: &mut Vec<Completion>) -> rustix::io::Result<bool> {
        let Some(detour) = &mut self.detour else { return Ok(false) };
        if self.inbox.fill(detour, finished) == Ok(Pause::Dry) {
            detour.watched.wanted.set(EventFlags::IN, !self.inbox.queue.is_empty());
            return Ok(true);
        }
        if !self.inbox.is_between_messages() {
            return Err(Errno::PIPE);
        }
        self.detour = None;
        Ok(false)
    }

    /// Takes the dial as far as it goes now. Only this host's troubles are errors: others break the link.
    #[cold]
    fn dial(&mut self, me: &Identity) -> Result<()> {
        let Err(cause) = self.try_dial(me) else { return Ok(()) };
        self.dialing = None;
        match Errno::from_io_error(&cause) {
            // The peer's lobby took a dial that we left silent for a stray.
            Some(Errno::PIPE | Errno::CONNRESET) => self.is_stirred = true,
            // A full backlog drops dials for as long as the peer computes.
            Some(Errno::TIMEDOUT) if me.size >= CROWD => self.is_stirred = true,
            _ if self.redials < REDIALS && net::may_be_packet_loss(&cause, self.dialed_at.elapsed()) => {
                (self.redials, self.is_stirred) = (self.redials + 1, true);
            }
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => {
                return Err(Error::system(&format!("connect to rank {}", self.route.peer()), cause));
            }
            _ => self.broken = Some(self.loss("cannot connect to", cause)),
        }
        Ok(())
    }

    fn try_dial(&mut self, me: &Identity) -> io::Result<()> {
        let socket = match &self.dialing {
            Some(watched) => &watched.socket,
            None => {
                self.dialed_at = Instant::now();
                &self.dialing.insert(Watched::new(net::dial(self.address)?, EventFlags::OUT)).socket
            }
        };
        if !socket.is_connected()? {
            if self.is_dial_overdue() {
                (self.dialing, self.is_stirred) = (None, true);
                self.dial_patience = net::next_dial_patience(self.dial_patience);
            }
            return Ok(());
        }
        // Nothing is due before the hello, so this can only be a hang-up.
        if rustix::net::recv(socket, &mut [0], RecvFlags::PEEK) != Err(Errno::AGAIN) {
            return Err(Errno::PIPE.into());
        }
        // A new socket has room for all of it.
        (&**socket).write_all(bytemuck::bytes_of(&Hello::new(me, self.route)))?;
        self.drain.add(self.route.peer(), socket);
        self.main = self.dialing.take().map(Connection::new);
        self.main.iter_mut().for_each(|main| main.awaits_acknowledgement = true);
        Ok(())
    }

    #[cold]
    fn loss(&self, what: &str, cause: io::Error) -> Error {
        let cause: &dyn std::fmt::Display =
            if cause.kind() == ErrorKind::BrokenPipe { &"it has closed" } else { &cause };
        error!(RankLost, "{what} rank {} at {}: {cause}", self.route.peer(), self.address)
    }
}
