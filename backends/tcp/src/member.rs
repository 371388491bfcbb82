//! One communicator's use of its process's node.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use oxccl_backend::Result;
use oxccl_backend::transport::{Drain, Key};
use rustix::event::epoll::EventFlags;

use crate::handshake::Address;
use crate::mailbox::{ChannelId, Event, Mailbox};
use crate::node::{Node, Options, member_id};

/// A rank's end of its control channels, which carry short messages both ways, in order. No method waits for a peer.
pub struct Member {
    pub(crate) node: Arc<Node>,
    pub(crate) mailbox: Arc<Mailbox>,
    number: u32,
    key: Key,
}

impl Member {
    /// Joins this process's node, which starts if there is none. Peers that hold `key` can open channels at once.
    pub fn new(options: &Options, key: Key) -> Result<Self> {
        let mailbox = Arc::default();
        let (node, number) = Node::join(options, key, &mailbox)?;
        Ok(Self { node, mailbox, number, key })
    }

    /// Another member of the same node, whose channels carry a transport's data.
    pub(crate) fn for_transport(&self) -> Self {
        let mailbox = Arc::default();
        let number = self.node.state().add_member(self.key, &mailbox, true);
        Self { node: Arc::clone(&self.node), mailbox, number, key: self.key }
    }

    fn id(&self) -> u64 {
        member_id(self.number)
    }

    /// What peers need to reach this member.
    pub fn address(&self) -> Address {
        Address { node: self.node.id, member: self.number }
    }

    /// The node's thread calls `waker` when there are new events, and holds no lock then. This waits for a call of the
    /// former waker to return.
    pub fn set_waker(&self, waker: Option<Waker>) {
        self.mailbox.set_waker(waker);
    }

    /// Has the waker called after `delay`, with events or without. It replaces an earlier request.
    pub fn wake_in(&self, delay: Duration) {
        self.node.state().wake_in(self.id(), delay);
    }

    /// Raises [`Event::Readable`] once, when `fd` is readable.
    pub fn watch(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(self.node.poller.watch(fd, self.id(), EventFlags::IN | EventFlags::ONESHOT)?)
    }

    /// After a wake-up, call this until there is none.
    pub fn next_event(&self) -> Option<Event> {
        self.mailbox.pop()
    }

    /// Turns all that has reached this host into events now, without waiting for the node's thread.
    pub fn catch_up(&self) {
        self.node.update(|state| state.read_all_control());
    }

    /// Starts to open a channel from this member, which is `rank`, to a peer's rank and address. [`Event::Accepted`] or
    /// [`Event::Closed`] follows.
    pub fn open(&self, rank: usize, peer: (usize, Address), purpose: u32) -> ChannelId {
        self.node.update(|state| state.open(self.id(), rank, peer, purpose))
    }

    /// Sends up to [`MAX_MESSAGE`](crate::MAX_MESSAGE) bytes, unless the channel has not been accepted or has closed.
    pub fn send(&self, channel: ChannelId, message: &[u8]) {
        assert!(message.len() <= crate::MAX_MESSAGE);
        self.node.state().send(channel, message);
    }

    /// Whether the peer's host has acknowledged all that was sent for the channel, the request to open it included.
    pub fn is_acknowledged(&self, channel: ChannelId) -> bool {
        self.node.state().is_acknowledged(channel)
    }

    /// The peer sees an orderly end.
    pub fn close(&self, channel: ChannelId) {
        self.node.update(|state| state.close(channel));
    }

    /// Closes all channels, and refuses new ones. Dropping the member does the same. In a forked child it does nothing.
    pub fn leave(&self) {
        if self.node.generation.is_current() {
            self.set_waker(None);
            self.node.update(|state| state.remove_member(self.id()));
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.leave();
    }
}

/// The kernel goes on sending after a close. But it resets the connection if it meets data that nobody will read, it
/// gives a peer whose window is full only minutes, and a container's network ends with its last process. So a rank that
/// leaves waits for its peers' acknowledgements.
impl Drain for Member {
    fn shut_down(&self) {
        self.node.update(|state| state.shut_down(self.id()));
    }

    fn unacknowledged(&self) -> Vec<(usize, usize)> {
        self.node.state().unacknowledged(self.id())
    }
}
