//! Finding out which sockets are ready: now, or by sleeping.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};

use oxccl_os::net::Socket;

/// A socket, what its owner is waiting for, and what the epoll set was last told.
pub(crate) struct Watched {
    pub socket: Arc<Socket>,
    pub wanted: EventFlags,
    registered: EventFlags,
}

impl Watched {
    pub fn new(socket: Socket, wanted: EventFlags) -> Self {
        Self { socket: Arc::new(socket), wanted, registered: EventFlags::empty() }
    }

    /// Makes `epoll` readable when the socket is as `wanted`, or never unless `is_awaited`.
    pub fn register(&mut self, epoll: &OwnedFd, is_awaited: bool) -> rustix::io::Result<()> {
        let events = if is_awaited { self.wanted } else { EventFlags::empty() };
        // Nobody reads the events, so they need no name.
        let data = EventData::new_u64(0);
        match (self.registered.is_empty(), events.is_empty()) {
            _ if events == self.registered => {}
            (true, _) => epoll::add(epoll, &self.socket, data, events)?,
            // With no events it would still report a hang-up.
            (_, true) => epoll::delete(epoll, &self.socket)?,
            _ => epoll::modify(epoll, &self.socket, data, events)?,
        }
        self.registered = events;
        Ok(())
    }
}

impl AsFd for Watched {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Asks about many sockets in one system call. Unlike epoll, it has no interests to keep up to date.
#[derive(Default)]
pub(crate) struct Survey {
    entries: Vec<libc::pollfd>,
    /// The caller's name for each entry.
    names: Vec<usize>,
}

impl Survey {
    pub fn add(&mut self, name: usize, watched: &Watched) {
        if !watched.wanted.is_empty() {
            // Linux gives the events of poll and of epoll the same bits.
            let events = watched.wanted.bits() as i16;
            self.entries.push(libc::pollfd { fd: watched.as_fd().as_raw_fd(), events, revents: 0 });
            self.names.push(name);
        }
    }

    /// Names the sockets that may be ready, and forgets them all.
    pub fn take(&mut self) -> impl Iterator<Item = usize> {
        // SAFETY: the pointer and the length are those of one vector.
        let failed = unsafe { libc::poll(self.entries.as_mut_ptr(), self.entries.len() as _, 0) } < 0;
        let answers = self.entries.drain(..).zip(self.names.drain(..));
        answers.filter_map(move |(entry, name)| (failed || entry.revents != 0).then_some(name))
    }
}
