//! The non-blocking handshake that sets up a connection.
//!
//! The sender connects to the listener's TCP socket, and each sends the other its libfabric address. Then an
//! empty message crosses the fabric, so that a provider that connects lazily does so before any collective.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::{Key, MAX_ADDRESS};
use oxccl_backend::{Error, Result, error};
use oxccl_ofi::{Pair, PairEndpoint};
use oxccl_os::net::{self, Socket, WireAddress};

use crate::connection::{Connection, RequestKind, Span};
use crate::devices::Device;
use crate::liveness::PeerMonitor;

/// Ends in the version of the handshake.
const MAGIC: [u8; 4] = *b"oxN2";

/// The most unauthenticated connections that one listener keeps.
const MAX_PENDING: usize = 8;

/// What a sender needs to find a listener.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ListenerInfo {
    magic: [u8; 4],
    address: WireAddress,
    key: Key,
}

impl ListenerInfo {
    pub fn is_ours(&self) -> bool {
        self.magic == MAGIC
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    key: Key,
    length: u8,
    address: [u8; MAX_ADDRESS],
}

/// A socket, and as much of the other end's `Hello` as has arrived.
struct HandshakeSocket {
    inner: Socket,
    hello: Hello,
    received: usize,
}

impl HandshakeSocket {
    fn new(socket: Socket) -> Self {
        Self { inner: socket, hello: Hello::zeroed(), received: 0 }
    }

    fn send_hello(&self, key: Key, endpoint: &PairEndpoint) -> io::Result<()> {
        let address = endpoint.address();
        let mut hello = Hello { key, length: address.len() as u8, ..Hello::zeroed() };
        hello.address[..address.len()].copy_from_slice(&address);
        // A new socket has room for it.
        (&self.inner).write_all(bytemuck::bytes_of(&hello))
    }

    /// Reads what has arrived. Returns whether the `Hello` is complete, and fails if it lacks `key`.
    fn receive_hello(&mut self, key: Key) -> io::Result<bool> {
        match (&self.inner).read(&mut bytemuck::bytes_of_mut(&mut self.hello)[self.received..]) {
            Ok(0) => return Err(ErrorKind::ConnectionReset.into()),
            Ok(bytes) => self.received += bytes,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) => return Err(cause),
        }
        let is_whole = self.received == size_of::<Hello>();
        if is_whole && (self.hello.key != key || usize::from(self.hello.length) > MAX_ADDRESS) {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok(is_whole)
    }

    fn into_probe(self, endpoint: PairEndpoint, kind: RequestKind) -> Result<Probe> {
        let Hello { length, address, .. } = self.hello;
        let monitor = PeerMonitor::new(self.inner)?;
        let pair = endpoint
            .connect(&address[..length.into()])
            .map_err(|cause| Error::new(cause.kind(), monitor.with_peer(cause.message())))?;
        let (nic, connection) = (pair.nic().into(), Box::new(Connection::new(pair, monitor)));
        Ok(Probe { connection, kind, request: None, nic, start: Instant::now() })
    }
}

/// A connection that has yet to carry its first message.
struct Probe {
    connection: Box<Connection>,
    kind: RequestKind,
    request: Option<usize>,
    nic: String,
    start: Instant,
}

impl Probe {
    fn is_done(&mut self) -> Result<bool> {
        if self.request.is_none() {
            // SAFETY: there is no memory.
            self.request = unsafe { self.connection.post(self.kind, Span::EMPTY) }?;
        }
        let Some(request) = self.request else { return Ok(false) };
        let is_done = self.connection.test(request)?.is_some();
        // The receiver waits for a sender that may be slow to come back. The sender waits only for the NICs.
        if !is_done && self.kind == RequestKind::Send && self.start.elapsed() > Pair::PROOF_TIME {
            let (nic, seconds) = (&self.nic, Pair::PROOF_TIME.as_secs());
            let text = format!("libfabric cannot reach the peer from NIC {nic}: no answer in {seconds} s");
            return Err(error!(System, "{}", self.connection.monitor.with_peer(&text)));
        }
        Ok(is_done)
    }
}

/// The sender's side.
pub struct Connector {
    address: SocketAddr,
    key: Key,
    state: ConnectState,
}

enum ConnectState {
    Connecting(HandshakeSocket, PairEndpoint),
    AwaitingHello(HandshakeSocket, PairEndpoint),
    Probing(Probe),
}

/// The result of one step of a [`Connector`].
pub enum ConnectProgress {
    Pending(Box<Connector>),
    Connected(Box<Connection>),
}

impl Connector {
    pub fn new(device: &Device, info: ListenerInfo) -> Result<Self> {
        if !info.is_ours() {
            return Err(error!(Mismatch, "the peer does not use this plugin, or uses another version of it"));
        }
        let (address, endpoint) = (info.address.into(), device.open()?);
        let socket =
            HandshakeSocket::new(net::dial(address).map_err(|cause| connect_error(address, &cause))?);
        Ok(Self { address, key: info.key, state: ConnectState::Connecting(socket, endpoint) })
    }

    /// Whether the listener has closed, so that this can never connect.
    pub fn is_hung_up(&self) -> bool {
        let socket = match &self.state {
            ConnectState::Connecting(socket, _) | ConnectState::AwaitingHello(socket, _) => &socket.inner,
            ConnectState::Probing(probe) => probe.connection.monitor.socket(),
        };
        let mut entry = libc::pollfd { fd: socket.as_fd().as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
        // SAFETY: there is one entry.
        unsafe { libc::poll(&mut entry, 1, 0) > 0 }
    }

    pub fn step(mut self: Box<Self>) -> Result<ConnectProgress> {
        let (address, key) = (self.address, self.key);
        let failed = |cause| connect_error(address, &cause);
        self.state = match self.state {
            ConnectState::Connecting(socket, endpoint) if socket.inner.is_connected().map_err(failed)? => {
                socket.send_hello(key, &endpoint).map_err(failed)?;
                ConnectState::AwaitingHello(socket, endpoint)
            }
            connecting @ ConnectState::Connecting(..) => connecting,
            ConnectState::AwaitingHello(mut socket, endpoint) => {
                match socket.receive_hello(key).map_err(failed)? {
                    true => ConnectState::Probing(socket.into_probe(endpoint, RequestKind::Send)?),
                    false => ConnectState::AwaitingHello(socket, endpoint),
                }
            }
            ConnectState::Probing(mut probe) => match probe.is_done()? {
                true => return Ok(ConnectProgress::Connected(probe.connection)),
                false => ConnectState::Probing(probe),
            },
        };
        Ok(ConnectProgress::Pending(self))
    }
}

fn connect_error(address: SocketAddr, cause: &io::Error) -> Error {
    error!(
        RankLost,
        "cannot connect to the peer at {address}: {cause}; if it is alive, check NCCL_SOCKET_IFNAME"
    )
}

/// The receiver's side.
pub struct Listener {
    device: &'static Device,
    socket: Socket,
    pub info: ListenerInfo,
    /// Oldest first.
    accept_queue: VecDeque<HandshakeSocket>,
    probe: Option<Probe>,
}

impl Listener {
    pub fn new(device: &'static Device) -> Result<Self> {
        let (socket, address) = net::listen(device.options.address, None)?;
        let info = ListenerInfo { magic: MAGIC, address: address.into(), key: oxccl_os::random()? };
        Ok(Self { device, socket, info, accept_queue: VecDeque::new(), probe: None })
    }

    pub fn step(&mut self) -> Result<Option<Box<Connection>>> {
        let Some(mut probe) = self.probe.take() else {
            self.probe = self.next_peer()?.map(|socket| self.reply(socket)).transpose()?;
            return Ok(None);
        };
        if probe.is_done()? {
            return Ok(Some(probe.connection));
        }
        self.probe = Some(probe);
        Ok(None)
    }

    /// The next connection that has presented the key. Those that present another are closed.
    fn next_peer(&mut self) -> Result<Option<HandshakeSocket>> {
        let new = net::accept(&self.socket).map_err(|cause| Error::system("accept a connection", cause))?;
        self.accept_queue.extend(new.map(HandshakeSocket::new));
        if self.accept_queue.len() > MAX_PENDING {
            self.accept_queue.pop_front();
        }
        for _ in 0..self.accept_queue.len() {
            let Some(mut socket) = self.accept_queue.pop_front() else { break };
            match socket.receive_hello(self.info.key) {
                Ok(true) => return Ok(Some(socket)),
                Ok(false) => self.accept_queue.push_back(socket),
                Err(_) => {}
            }
        }
        Ok(None)
    }

    fn reply(&self, socket: HandshakeSocket) -> Result<Probe> {
        let endpoint = self.device.open()?;
        socket
            .send_hello(self.info.key, &endpoint)
            .map_err(|cause| error!(RankLost, "cannot answer a peer: {cause}"))?;
        socket.into_probe(endpoint, RequestKind::Receive)
    }
}
