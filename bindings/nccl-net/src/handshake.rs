//! How two ends meet, in steps of which none waits.
//!
//! The sender dials the listener's socket, and each greets the other with its libfabric address. Then an
//! empty message crosses the fabric, so that a provider that connects late does so before any collective.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::{Key, MAX_ADDRESS};
use oxccl_backend::{Error, Result, error};
use oxccl_ofi::PairEndpoint;
use oxccl_os::net::{self, Socket, WireAddress};

use crate::connection::{Connection, Errand, Span};
use crate::devices::Device;
use crate::lifeline::Lifeline;
use crate::log;

/// Ends in the version of the handshake.
const MAGIC: [u8; 4] = *b"oxN1";

/// The most descriptors that strangers can hold at one listener.
const SEATS: usize = 8;

/// After this, a fabric that has carried nothing is worth a warning.
const LONG_WAIT: Duration = Duration::from_secs(30);

/// What a sender needs to find a listener.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Invitation {
    magic: [u8; 4],
    address: WireAddress,
    key: Key,
}

impl Invitation {
    pub fn is_ours(&self) -> bool {
        self.magic == MAGIC
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    key: Key,
    length: u8,
    address: [u8; MAX_ADDRESS],
}

/// A socket, and as much of the other end's greeting as has come.
struct Line {
    socket: Socket,
    greeting: Greeting,
    heard: usize,
}

impl Line {
    fn new(socket: Socket) -> Self {
        Self { socket, greeting: Greeting::zeroed(), heard: 0 }
    }

    fn greet(&self, key: Key, endpoint: &PairEndpoint) -> io::Result<()> {
        let address = endpoint.address();
        let mut greeting = Greeting { key, length: address.len() as u8, ..Greeting::zeroed() };
        greeting.address[..address.len()].copy_from_slice(&address);
        // A new socket has room for it.
        (&self.socket).write_all(bytemuck::bytes_of(&greeting))
    }

    /// Whether all of a greeting with that key has come.
    fn hear(&mut self, key: Key) -> io::Result<bool> {
        match (&self.socket).read(&mut bytemuck::bytes_of_mut(&mut self.greeting)[self.heard..]) {
            Ok(0) => return Err(ErrorKind::ConnectionReset.into()),
            Ok(bytes) => self.heard += bytes,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) => return Err(cause),
        }
        let is_whole = self.heard == size_of::<Greeting>();
        if is_whole && (self.greeting.key != key || usize::from(self.greeting.length) > MAX_ADDRESS) {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok(is_whole)
    }

    fn into_trial(self, endpoint: PairEndpoint, errand: Errand) -> Result<Trial> {
        let Greeting { key, length, address } = self.greeting;
        let lifeline = Lifeline::new(self.socket)?;
        let pair = endpoint
            .connect(&address[..length.into()], key)
            .map_err(|cause| Error::new(cause.kind(), lifeline.place(cause.message())))?;
        let connection = Box::new(Connection::new(pair, lifeline));
        Ok(Trial { connection, errand, request: None, warn_at: Some(Instant::now() + LONG_WAIT) })
    }
}

/// A connection that has yet to carry its first message.
struct Trial {
    connection: Box<Connection>,
    errand: Errand,
    request: Option<usize>,
    warn_at: Option<Instant>,
}

impl Trial {
    fn has_passed(&mut self) -> Result<bool> {
        if self.warn_at.take_if(|time| *time < Instant::now()).is_some() {
            let advice = "the peer is there, but libfabric has carried nothing for 30 s; check the provider's \
                          routes and firewalls, or set FI_LOG_LEVEL=info";
            log::warn(&self.connection.lifeline.place(advice));
        }
        if self.request.is_none() {
            // SAFETY: there is no memory.
            self.request = unsafe { self.connection.post(self.errand, Span::EMPTY) }?;
        }
        let Some(request) = self.request else { return Ok(false) };
        Ok(self.connection.test(request)?.is_some())
    }
}

/// The sender's side.
pub struct Dialler {
    address: SocketAddr,
    key: Key,
    stage: Dialling,
}

enum Dialling {
    Ringing(Line, PairEndpoint),
    Greeted(Line, PairEndpoint),
    Trying(Trial),
}

/// What a step of a [`Dialler`] leads to.
pub enum Dialled {
    NotYet(Box<Dialler>),
    Connected(Box<Connection>),
}

impl Dialler {
    pub fn new(device: &Device, invitation: Invitation) -> Result<Self> {
        if !invitation.is_ours() {
            return Err(error!(Mismatch, "the peer does not use this plugin, or uses another version of it"));
        }
        let (address, endpoint) = (invitation.address.into(), device.open()?);
        let line = Line::new(net::dial(address).map_err(|cause| unreached(address, &cause))?);
        Ok(Self { address, key: invitation.key, stage: Dialling::Ringing(line, endpoint) })
    }

    /// Whether the listener has closed, so that this can never connect.
    pub fn is_hung_up(&self) -> bool {
        let socket = match &self.stage {
            Dialling::Ringing(line, _) | Dialling::Greeted(line, _) => &line.socket,
            Dialling::Trying(trial) => trial.connection.lifeline.socket(),
        };
        let mut entry = libc::pollfd { fd: socket.as_fd().as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
        // SAFETY: there is one entry.
        unsafe { libc::poll(&mut entry, 1, 0) > 0 }
    }

    pub fn step(mut self: Box<Self>) -> Result<Dialled> {
        let (address, key) = (self.address, self.key);
        let failed = |cause| unreached(address, &cause);
        self.stage = match self.stage {
            Dialling::Ringing(line, endpoint) if line.socket.is_connected().map_err(failed)? => {
                line.greet(key, &endpoint).map_err(failed)?;
                Dialling::Greeted(line, endpoint)
            }
            ringing @ Dialling::Ringing(..) => ringing,
            Dialling::Greeted(mut line, endpoint) => match line.hear(key).map_err(failed)? {
                true => Dialling::Trying(line.into_trial(endpoint, Errand::Send)?),
                false => Dialling::Greeted(line, endpoint),
            },
            Dialling::Trying(mut trial) => match trial.has_passed()? {
                true => return Ok(Dialled::Connected(trial.connection)),
                false => Dialling::Trying(trial),
            },
        };
        Ok(Dialled::NotYet(self))
    }
}

fn unreached(address: SocketAddr, cause: &io::Error) -> Error {
    error!(
        RankLost,
        "cannot connect to the peer at {address}: {cause}; if it is alive, check NCCL_SOCKET_IFNAME"
    )
}

/// The receiver's side.
pub struct Listener {
    device: &'static Device,
    socket: Socket,
    pub invitation: Invitation,
    /// Oldest first.
    callers: VecDeque<Line>,
    trial: Option<Trial>,
}

impl Listener {
    pub fn new(device: &'static Device) -> Result<Self> {
        let (socket, address) = net::listen(device.options.address, None)?;
        let mut key = Key::default();
        // SAFETY: it writes no more than it is told.
        if unsafe { libc::getentropy(key.as_mut_ptr().cast(), key.len()) } != 0 {
            return Err(Error::system("make a key", io::Error::last_os_error()));
        }
        let invitation = Invitation { magic: MAGIC, address: address.into(), key };
        Ok(Self { device, socket, invitation, callers: VecDeque::new(), trial: None })
    }

    pub fn step(&mut self) -> Result<Option<Box<Connection>>> {
        let Some(mut trial) = self.trial.take() else {
            self.trial = self.next_peer()?.map(|line| self.answer(line)).transpose()?;
            return Ok(None);
        };
        if trial.has_passed()? {
            return Ok(Some(trial.connection));
        }
        self.trial = Some(trial);
        Ok(None)
    }

    /// A caller that knows the key. It hangs up on those that do not.
    fn next_peer(&mut self) -> Result<Option<Line>> {
        let new = net::accept(&self.socket).map_err(|cause| Error::system("accept a connection", cause))?;
        self.callers.extend(new.map(Line::new));
        if self.callers.len() > SEATS {
            self.callers.pop_front();
        }
        for _ in 0..self.callers.len() {
            let Some(mut line) = self.callers.pop_front() else { break };
            match line.hear(self.invitation.key) {
                Ok(true) => return Ok(Some(line)),
                Ok(false) => self.callers.push_back(line),
                Err(_) => {}
            }
        }
        Ok(None)
    }

    fn answer(&self, line: Line) -> Result<Trial> {
        let endpoint = self.device.open()?;
        line.greet(self.invitation.key, &endpoint)
            .map_err(|cause| error!(RankLost, "cannot answer a peer: {cause}"))?;
        line.into_trial(endpoint, Errand::Receive)
    }
}
