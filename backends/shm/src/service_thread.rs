//! The sleeping thread of a process. It holds the process's seats, since a caller's thread may end
//! before its communicator does, and it hands out descriptors while the ranks are busy elsewhere.
//! Each further 2,048 seats take another thread.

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
const MAX_SEATS: usize = 2048;

static KEEPER: PerProcess<Mutex<Weak<ServiceThread>>> = PerProcess::new();

/// The thread, which runs for as long as anything uses it. A forked child must leak it, not drop it.
pub struct ServiceThread {
    office: Arc<Office>,
    thread: Option<JoinHandle<()>>,
    _exit: ExitHook,
    /// The threads that hold the seats for which this one has no room.
    overflow: Mutex<Vec<Weak<ServiceThread>>>,
}

struct Office {
    socket: OwnedFd,
    socket_name: u64,
    event_fd: EventFd,
    books: Mutex<Books>,
    errands_done: Condvar,
}

#[derive(Default)]
struct Books {
    arriving: Vec<Arc<Segment>>,
    leaving: Vec<Arc<Segment>>,
    seated: Vec<Arc<Segment>>,
    offers: Vec<(Secret, Arc<OwnedFd>)>,
    deaths_go_unseen: bool,
    closed: bool,
}

impl ServiceThread {
    /// This process's service thread, started if there is none.
    pub fn get() -> Result<Arc<Self>> {
        let mut known = lock(KEEPER.get());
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
        let (books, errands_done) = Default::default();
        let office = Arc::new(Office { socket, socket_name, event_fd, books, errands_done });
        let (serving, exiting) = (Arc::clone(&office), Arc::clone(&office));
        let thread = Some(spawn("oxccl-keeper", Box::new(move || serving.serve()))?);
        let announce =
            move || lock(&exiting.books).seated.iter().for_each(|segment| segment.seat().announce_exit());
        let _exit = ExitHook::new(Arc::new(announce));
        Ok(Arc::new(Self { office, thread, _exit, overflow: Mutex::default() }))
    }

    /// Shows the segment's rank as present, until the result is dropped or the process ends.
    /// It fails if the rank has attended before.
    pub fn attend(self: &Arc<Self>, segment: &Arc<Segment>) -> Result<Membership> {
        // Held until the seat is counted, so that no other thread takes the room.
        let mut overflow = lock(&self.overflow);
        overflow.retain(|service_thread| service_thread.strong_count() > 0);
        let has_room =
            |service_thread: &Arc<Self>| lock(&service_thread.office.books).seated.len() < MAX_SEATS;
        let others = overflow.iter().filter_map(Weak::upgrade);
        let service_thread = match [Arc::clone(self)].into_iter().chain(others).find(has_room) {
            Some(service_thread) => service_thread,
            None => Self::start().inspect(|service_thread| overflow.push(Arc::downgrade(service_thread)))?,
        };
        if !segment.seat().reserve() {
            return Err(error!(InvalidUsage, "seat {} of the segment is taken", segment.rank()));
        }
        segment.set_service_thread(self.name());
        let mut books = lock(&service_thread.office.books);
        books.arriving.push(Arc::clone(segment));
        service_thread.office.await_errands(books);
        Ok(Membership { service_thread, segment: Arc::clone(segment) })
    }

    /// Whether peers will notice if this process dies. Known after the first [`attend`](Self::attend).
    pub fn reports_death(&self) -> bool {
        !lock(&self.office.books).deaths_go_unseen
    }

    /// A random number, which tells this process from others.
    pub fn name(&self) -> u64 {
        self.office.socket_name
    }

    /// How many descriptors the process has on offer.
    pub fn offers(&self) -> usize {
        lock(&self.office.books).offers.len()
    }

    /// Gives `file` to whoever shows the ticket, until the result is dropped.
    pub fn offer(&self, file: Arc<OwnedFd>) -> Result<Offer> {
        let ticket = Ticket { socket: self.office.socket_name, secret: random()? };
        lock(&self.office.books).offers.push((ticket.secret, file));
        Ok(Offer { office: Arc::clone(&self.office), ticket })
    }
}

impl Drop for ServiceThread {
    fn drop(&mut self) {
        lock(&self.office.books).closed = true;
        self.office.event_fd.notify();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Office {
    fn await_errands(&self, books: MutexGuard<'_, Books>) {
        self.event_fd.notify();
        let pending = |books: &mut Books| !books.arriving.is_empty() || !books.leaving.is_empty();
        drop(self.errands_done.wait_while(books, pending).unwrap_or_else(PoisonError::into_inner));
    }

    fn serve(&self) {
        loop {
            let mut events = [self.socket.as_fd(), self.event_fd.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let _ = poll(&mut events, None);
            self.event_fd.reset();
            let mut books = lock(&self.books);
            descriptor_passing::answer(self.socket.as_fd(), self.socket_name, |shown| {
                books.offers.iter().find(|(secret, _)| *secret == shown).map(|(_, file)| Arc::clone(file))
            });
            while let Some(segment) = books.arriving.pop() {
                // SAFETY: `attend` has reserved the seat, and `seated` keeps the segment mapped until it leaves.
                books.deaths_go_unseen |= !unsafe { segment.seat().take() };
                books.seated.push(segment);
            }
            while let Some(segment) = books.leaving.pop() {
                // SAFETY: only an `Membership` asks to leave, once, and this thread took its seat.
                unsafe { segment.seat().leave() };
                books.seated.retain(|seated| !Arc::ptr_eq(seated, &segment));
            }
            self.errands_done.notify_all();
            if books.closed {
                return;
            }
        }
    }
}

/// A rank's presence in a segment. A forked child must leak it, not drop it.
pub struct Membership {
    service_thread: Arc<ServiceThread>,
    segment: Arc<Segment>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut books = lock(&self.service_thread.office.books);
        books.leaving.push(Arc::clone(&self.segment));
        self.service_thread.office.await_errands(books);
    }
}

/// A descriptor that peers can [`fetch`](crate::fetch) while its service thread runs.
pub struct Offer {
    office: Arc<Office>,
    ticket: Ticket,
}

impl Offer {
    /// What a peer must show.
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        lock(&self.office.books).offers.retain(|(secret, _)| *secret != self.ticket.secret);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{Absence, Layout};

    #[test]
    fn a_seat_is_not_taken_twice() {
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
