//! Closing without losing finished sends.
//!
//! The kernel goes on sending after a close. But it resets the connection if it meets data that nobody
//! will read, it gives a peer whose window is full only minutes, and a container's network ends with its
//! last process. So a rank that leaves waits for its peers' acknowledgements.

use std::sync::{Arc, Mutex, Weak};

use oxccl_backend::transport::Drain;
use oxccl_os::process::lock;
use rustix::net::{Shutdown, shutdown};

use oxccl_os::net::Socket;

/// A transport's sockets. It keeps none of them open.
pub(crate) struct Sockets {
    listener: Weak<Socket>,
    /// Each with its peer. A link adds two at most.
    connections: Mutex<Vec<(usize, Weak<Socket>)>>,
}

impl Sockets {
    pub fn new(listener: &Arc<Socket>) -> Self {
        Self { listener: Arc::downgrade(listener), connections: Mutex::default() }
    }

    pub fn add(&self, peer: usize, socket: &Arc<Socket>) {
        lock(&self.connections).push((peer, Arc::downgrade(socket)));
    }

    fn open_connections(&self) -> Vec<(usize, Arc<Socket>)> {
        lock(&self.connections).iter().filter_map(|(peer, socket)| Some((*peer, socket.upgrade()?))).collect()
    }
}

impl Drain for Sockets {
    fn shut_down(&self) {
        for (_, socket) in self.open_connections() {
            let _ = shutdown(&socket, Shutdown::Write);
        }
        // This resets the connections that were never accepted.
        let _ = self.listener.upgrade().map(|listener| shutdown(&listener, Shutdown::Read));
    }

    fn unacknowledged(&self) -> Vec<(usize, usize)> {
        // The end of the stream counts as a byte, and the peer may take 40 ms to acknowledge it.
        let count = |(peer, socket): (usize, Arc<Socket>)| (peer, socket.unacknowledged().saturating_sub(1));
        self.open_connections().into_iter().map(count).filter(|&(_, bytes)| bytes > 0).collect()
    }
}
