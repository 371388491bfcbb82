//! How the node's thread tells a member what has happened.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use oxccl_os::process::lock;
use rustix::io::Errno;

/// Names a channel, at both of its ends.
pub type ChannelId = u64;

/// What a [`Member`](crate::Member) is told. A channel's events come in order.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// A peer has opened a channel.
    Incoming {
        /// The new channel.
        channel: ChannelId,
        /// The rank that the peer says it has.
        peer: usize,
        /// What the peer gave to [`Member::open`](crate::Member::open).
        purpose: u32,
    },
    /// The peer has accepted a channel that this member has opened.
    Accepted(ChannelId),
    /// The peer has sent a message.
    Message(ChannelId, Vec<u8>),
    /// The channel is no more. `PIPE` is an orderly end, before which nothing was lost. `CONNREFUSED` means that the
    /// peer's process or member has gone.
    Closed(ChannelId, Errno),
    /// The descriptor that was given to [`Member::watch`](crate::Member::watch) is readable.
    Readable,
    /// Something that the user should know, though all goes on.
    Warning(String),
}

#[derive(Default)]
pub(crate) struct Mailbox {
    events: Mutex<VecDeque<Event>>,
    has_events: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl Mailbox {
    /// Returns whether the mailbox was empty. If so, somebody must [`wake`](Self::wake) the member.
    pub fn push(&self, event: Event) -> bool {
        let mut events = lock(&self.events);
        events.push_back(event);
        !self.has_events.swap(true, Ordering::Release)
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        self.has_events.load(Ordering::Acquire)
    }

    pub fn pop(&self) -> Option<Event> {
        let mut events = lock(&self.events);
        let event = events.pop_front();
        self.has_events.store(!events.is_empty(), Ordering::Release);
        event
    }

    /// Waits for a call of the former waker to return.
    pub fn set_waker(&self, waker: Option<Waker>) {
        *lock(&self.waker) = waker;
    }

    pub fn wake(&self) {
        lock(&self.waker).iter().for_each(Waker::wake_by_ref);
    }
}
