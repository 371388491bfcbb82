//! Telling a slow peer from a dead one, which a libfabric receive cannot do.

use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use oxccl_backend::{Error, Result, error};
use oxccl_os::net::{self, Socket};

/// How long a host may be silent before it counts as vanished.
pub const HOST_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a connection is idle between checks of the socket.
const CHECK_INTERVAL: Duration = Duration::from_millis(300);

/// Watches the handshake's socket. That carries nothing more, but for one byte at an orderly close: the
/// goodbye.
pub struct PeerMonitor {
    socket: Socket,
    peer: IpAddr,
    idle_since: Option<Instant>,
    /// Why the peer has gone, and when that was seen.
    end: Option<(Error, Instant)>,
    has_heard_goodbye: bool,
}

impl PeerMonitor {
    pub fn new(socket: Socket) -> Result<Self> {
        let peer = net::keep_alive(&socket, HOST_TIMEOUT).and_then(|()| socket.peer_address());
        let peer = peer.map_err(|cause| Error::system("watch a peer", cause))?.ip();
        Ok(Self { socket, peer, idle_since: None, end: None, has_heard_goodbye: false })
    }

    /// Prefixes `text` with the peer's address.
    pub fn with_peer(&self, text: &str) -> String {
        format!("connection with {}: {text}", self.peer)
    }

    /// Makes the peer's wait fail too.
    pub fn shut_down(&self) {
        // SAFETY: the descriptor is open.
        unsafe { libc::shutdown(self.socket.as_fd().as_raw_fd(), libc::SHUT_RDWR) };
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Tells the peer that this end closes with all its requests finished.
    pub fn say_goodbye(&self) {
        let _ = (&self.socket).write(&[0]);
    }

    pub fn note_progress(&mut self) {
        self.idle_since = None;
    }

    /// Called after a poll that finished nothing. It fails if nothing more will finish. A peer that has said
    /// goodbye may have messages or acknowledgements on their way, so that a transfer `may_finish` yet.
    pub fn note_idleness(&mut self, may_finish: impl FnOnce() -> bool) -> Result<()> {
        let now = Instant::now();
        if now - *self.idle_since.get_or_insert(now) < CHECK_INTERVAL {
            return Ok(());
        }
        self.idle_since = None;
        if let Some((end, since)) = &self.end {
            let goes_on = self.has_heard_goodbye && now - *since < HOST_TIMEOUT && may_finish();
            return if goes_on { Ok(()) } else { Err(end.clone()) };
        }
        let end = match (&self.socket).read(&mut [0]) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
            Err(cause) => error!(RankLost, "the peer cannot be reached: {cause}"),
            Ok(bytes) => {
                self.has_heard_goodbye = bytes > 0;
                error!(RankLost, "the peer has died, failed, or closed its communicator")
            }
        };
        self.end = Some((end, now));
        Ok(())
    }
}
