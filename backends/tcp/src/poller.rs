//! Finding out which sockets are ready: by the node's thread, which sleeps, or by a caller, which does not.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use oxccl_backend::{Error, Result};
use oxccl_os::EventFd;
use oxccl_os::process::lock;
use rustix::event::epoll::{self, EventData, EventFlags};

/// The token of [`Poller::interrupt`].
const INTERRUPT: u64 = 0;

/// What the node's thread sleeps on: sockets, each named by a token, and one timer.
pub(crate) struct Poller {
    epoll: OwnedFd,
    event_fd: EventFd,
    next_tick: Mutex<Option<Instant>>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let failure = |cause| Error::system("create an epoll set", cause);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failure)?;
        let poller = Self { epoll, event_fd: EventFd::new()?, next_tick: Mutex::new(None) };
        poller.watch(poller.event_fd.as_fd(), INTERRUPT, EventFlags::IN).map_err(failure)?;
        Ok(poller)
    }

    /// Replaces the descriptor's token and events.
    pub fn watch(&self, fd: BorrowedFd<'_>, token: u64, events: EventFlags) -> rustix::io::Result<()> {
        let data = EventData::new_u64(token);
        epoll::modify(&self.epoll, fd, data, events).or_else(|_| epoll::add(&self.epoll, fd, data, events))
    }

    pub fn unwatch(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    pub fn interrupt(&self) {
        self.event_fd.notify();
    }

    /// Asks for a tick no later than after `delay`. A tick clears all requests, so whoever is not due then asks again.
    pub fn tick_in(&self, delay: Duration) {
        let (time, mut next_tick) = (Instant::now() + delay, lock(&self.next_tick));
        if next_tick.is_none_or(|next| time < next) {
            *next_tick = Some(time);
            self.interrupt();
        }
    }

    /// Sleeps, and appends the tokens of the sockets that are ready. Returns whether a tick is due.
    pub fn wait(&self, tokens: &mut Vec<u64>) -> bool {
        let timeout = lock(&self.next_tick).map(|time| time.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let mut events = [MaybeUninit::uninit(); 64];
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            for event in events {
                match event.data.u64() {
                    INTERRUPT => self.event_fd.reset(),
                    token => tokens.push(token),
                }
            }
        }
        lock(&self.next_tick).take_if(|time| *time <= Instant::now()).is_some()
    }
}

/// Asks about many sockets in one system call. Unlike epoll, it has no registrations to keep up to date.
#[derive(Default)]
pub(crate) struct PollSet {
    entries: Vec<libc::pollfd>,
    /// The caller's name for each entry.
    names: Vec<usize>,
}

impl PollSet {
    /// A socket that is closed before [`take_ready`](Self::take_ready) counts as ready.
    pub fn add(&mut self, name: usize, fd: BorrowedFd<'_>, events: EventFlags) {
        if !events.is_empty() {
            // Linux gives the events of poll and of epoll the same bits.
            self.entries.push(libc::pollfd { fd: fd.as_raw_fd(), events: events.bits() as i16, revents: 0 });
            self.names.push(name);
        }
    }

    /// Names the sockets that may be ready, and empties the set.
    pub fn take_ready(&mut self) -> impl Iterator<Item = usize> {
        // SAFETY: the pointer and the length are those of one vector.
        let failed = unsafe { libc::poll(self.entries.as_mut_ptr(), self.entries.len() as _, 0) } < 0;
        let answers = self.entries.drain(..).zip(self.names.drain(..));
        answers.filter_map(move |(entry, name)| (failed || entry.revents != 0).then_some(name))
    }
}
