//! A process's service thread. It holds the liveness locks, since a caller's thread may end before its
//! communicator does, and it passes descriptors to peers while the ranks are busy. Each further 2,048 locks
//! take another thread.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;

use oxccl_backend::{Result, error};
use rustix::event::{PollFd, PollFlags, poll};

use crate::descriptor_passing::{self, Secret};
use crate::{Segment, Ticket};
use oxccl_os::process::{ExitHook, PerProcess, lock, spawn};
use oxccl_os::{EventFd, random};

/// The kernel marks no more of a dead thread's robust mutexes than this (`ROBUST_LIST_LIMIT`).
const MAX_LOCKS: usize = 2048;

static INSTANCE: PerProcess<Mutex<Weak<ServiceThread>>> = PerProcess::new();

/// The thread, which runs for as long as anything uses it. A forked child must leak it, not drop it.
pub struct ServiceThread {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    _exit: ExitHook,
    /// The threads that hold the locks for which this one has no room.
    overflow: Mutex<Vec<Weak<ServiceThread>>>,
}

struct Shared {
    socket: OwnedFd,
    socket_name: u64,
    event_fd: EventFd,
    state: Mutex<State>,
    requests_done: Condvar,
}

#[derive(Default)]
struct State {
    to_lock: Vec<Arc<Segment>>,
    to_unlock: Vec<Arc<Segment>>,
    locked: Vec<Arc<Segment>>,
    offers: Vec<(Secret, Arc<OwnedFd>)>,
    lacks_robust_mutexes: bool,
    closed: bool,
}

impl ServiceThread {
    /// This process's service thread, started if there is none.
    pub fn get() -> Result<Arc<Self>> {
        let mut known = lock(INSTANCE.get());
        if let Some(service_thread) = known.upgrade() {
            return Ok(service_thread);
        }
        let service_thread = Self::start()?;
        *known = Arc::downgrade(&service_thread);
        Ok(service_thread)
    }

    fn start() -> Result<Arc<Self>> {
        let (socket, socket_name) = descriptor_passing::open()?;
        let event_fd = EventFd::new()?;
        let (state, requests_done) = Default::default();
        let shared = Arc::new(Shared { socket, socket_name, event_fd, state, requests_done });
        let (serving, exiting) = (Arc::clone(&shared), Arc::clone(&shared));
        let thread = Some(spawn("oxccl-service", Box::new(move || serving.serve()))?);
        let announce = move || {
            lock(&exiting.state).locked.iter().for_each(|segment| segment.liveness_lock().announce_exit())
        };
        let _exit = ExitHook::new(Arc::new(announce));
        Ok(Arc::new(Self { shared, thread, _exit, overflow: Mutex::default() }))
    }

    /// Takes the liveness lock of the segment's rank, until the result is dropped or the process ends. It
    /// fails if that lock has been taken before.
    pub fn attend(self: &Arc<Self>, segment: &Arc<Segment>) -> Result<Membership> {
        // Held until the new lock is counted, so that two callers cannot both take the last free entry.
        let mut overflow = lock(&self.overflow);
        overflow.retain(|service_thread| service_thread.strong_count() > 0);
        let has_room =
            |service_thread: &Arc<Self>| lock(&service_thread.shared.state).locked.len() < MAX_LOCKS;
        let others = overflow.iter().filter_map(Weak::upgrade);
        let service_thread = match [Arc::clone(self)].into_iter().chain(others).find(has_room) {
            Some(service_thread) => service_thread,
            None => Self::start().inspect(|service_thread| overflow.push(Arc::downgrade(service_thread)))?,
        };
        if !segment.liveness_lock().reserve() {
            return Err(error!(InvalidUsage, "rank {} of the segment has already joined", segment.rank()));
        }
        segment.set_service_thread(self.name());
        let mut state = lock(&service_thread.shared.state);
        state.to_lock.push(Arc::clone(segment));
        service_thread.shared.wait_for_requests(state);
        Ok(Membership { service_thread, segment: Arc::clone(segment) })
    }

    /// Whether peers will notice if this process dies. Known after the first [`attend`](Self::attend).
    pub fn reports_death(&self) -> bool {
        !lock(&self.shared.state).lacks_robust_mutexes
    }

    /// A random number, which tells this process from others.
    pub fn name(&self) -> u64 {
        self.shared.socket_name
    }

    /// How many descriptors the process has on offer.
    pub fn offers(&self) -> usize {
        lock(&self.shared.state).offers.len()
    }

    /// Sends `file` to any process that presents the ticket, until the result is dropped.
    pub fn offer(&self, file: Arc<OwnedFd>) -> Result<Offer> {
        let ticket = Ticket { socket: self.shared.socket_name, secret: random()? };
        lock(&self.shared.state).offers.push((ticket.secret, file));
        Ok(Offer { shared: Arc::clone(&self.shared), ticket })
    }
}

impl Drop for ServiceThread {
    fn drop(&mut self) {
        lock(&self.shared.state).closed = true;
        self.shared.event_fd.notify();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn wait_for_requests(&self, state: MutexGuard<'_, State>) {
        self.event_fd.notify();
        let pending = |state: &mut State| !state.to_lock.is_empty() || !state.to_unlock.is_empty();
        drop(self.requests_done.wait_while(state, pending).unwrap_or_else(PoisonError::into_inner));
    }

    fn serve(&self) {
        loop {
            let mut events = [self.socket.as_fd(), self.event_fd.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let _ = poll(&mut events, None);
            self.event_fd.reset();
            let mut state = lock(&self.state);
            descriptor_passing::answer(self.socket.as_fd(), self.socket_name, |shown| {
                state.offers.iter().find(|(secret, _)| *secret == shown).map(|(_, file)| Arc::clone(file))
            });
            while let Some(segment) = state.to_lock.pop() {
                // SAFETY: `attend` has reserved the lock, and `locked` keeps the segment mapped until it is
                // unlocked.
                state.lacks_robust_mutexes |= !unsafe { segment.liveness_lock().take() };
                state.locked.push(segment);
            }
            while let Some(segment) = state.to_unlock.pop() {
                // SAFETY: only a `Membership` asks to unlock, once, and this thread holds its lock.
                unsafe { segment.liveness_lock().leave() };
                state.locked.retain(|locked| !Arc::ptr_eq(locked, &segment));
            }
            self.requests_done.notify_all();
            if state.closed {
                return;
            }
        }
    }
}

/// Holds a rank's liveness lock. A forked child must leak it, not drop it.
pub struct Membership {
    service_thread: Arc<ServiceThread>,
    segment: Arc<Segment>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut state = lock(&self.service_thread.shared.state);
        state.to_unlock.push(Arc::clone(&self.segment));
        self.service_thread.shared.wait_for_requests(state);
    }
}

/// A descriptor that peers can [`fetch`](crate::fetch) while its service thread runs.
pub struct Offer {
    shared: Arc<Shared>,
    ticket: Ticket,
}

impl Offer {
    /// The ticket that a peer must present.
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        lock(&self.shared.state).offers.retain(|(secret, _)| *secret != self.ticket.secret);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{Absence, Layout};

    #[test]
    fn a_rank_cannot_join_twice() {
        let (layout, service_thread) =
            (Layout::new(1, oxccl_backend::ring::Capacity::MIN_SLOT), ServiceThread::get().unwrap());
        let file = layout.create_file().unwrap();
        let [first, second] = [(); 2].map(|()| Arc::new(Segment::open(&file, layout, 0).unwrap()));
        let membership = service_thread.attend(&first).unwrap();
        assert!(service_thread.attend(&second).is_err());
        assert_eq!(second.absence(0), None);
        drop(membership);
        assert_eq!(second.absence(0), Some(Absence::Left));
    }
}
