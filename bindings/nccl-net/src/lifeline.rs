//! Telling a slow peer from one that has gone, which a receive in libfabric cannot.

use std::io::{ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use oxccl_backend::{Error, Result, error};
use oxccl_tcp::net::{self, Socket};

/// How long a host may be silent before it counts as vanished.
const HOST_TIMEOUT: Duration = Duration::from_secs(30);

/// The time between looks at the socket, and also what the fabric gets to deliver a peer's last message.
const PATIENCE: Duration = Duration::from_millis(300);

/// The socket on which two ends met. It carries nothing more.
pub struct Lifeline {
    socket: Socket,
    peer: IpAddr,
    idle_since: Option<Instant>,
    end: Option<Error>,
}

impl Lifeline {
    pub fn new(socket: Socket) -> Result<Self> {
        let peer = net::keep_alive(&socket, HOST_TIMEOUT).and_then(|()| socket.peer_address());
        let peer = peer.map_err(|cause| Error::system("watch a peer", cause))?.ip();
        Ok(Self { socket, peer, idle_since: None, end: None })
    }

    /// Says which connection `text` is about.
    pub fn place(&self, text: &str) -> String {
        format!("connection with {}: {text}", self.peer)
    }

    /// Makes the peer's wait fail too.
    pub fn cut(&self) {
        // SAFETY: the descriptor is open.
        unsafe { libc::shutdown(self.socket.as_fd().as_raw_fd(), libc::SHUT_RDWR) };
    }

    pub fn note_progress(&mut self) {
        self.idle_since = None;
    }

    /// Follows a poll that finished nothing. It fails if nothing more will finish.
    pub fn note_idleness(&mut self) -> Result<()> {
        let now = Instant::now();
        if now - *self.idle_since.get_or_insert(now) < PATIENCE {
            return Ok(());
        }
        self.idle_since = None;
        if let Some(end) = &self.end {
            return Err(end.clone());
        }
        self.end = match (&self.socket).read(&mut [0]) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => None,
            Err(cause) => Some(error!(RankLost, "the peer cannot be reached: {cause}")),
            Ok(_) => Some(error!(RankLost, "the peer has died, failed, or closed its communicator")),
        };
        Ok(())
    }
}
