//! What ranks on different hosts know of each other, apart from their data.
//!
//! Each rank has a thread that sleeps on a few TCP links: to its neighbours on a ring and in a binary
//! tree, so that no single loss divides the rest. Errors and deaths spread along those. A rank that
//! has waited a while also asks the peer that it waits for, whose thread answers even while the peer
//! computes. On one host the segment does all this.

mod board;
mod departure;
pub(crate) mod election;
#[cfg(fuzzing)]
pub mod fuzz;
pub(crate) mod history;
mod link;
mod message;
mod neighbours;
mod notices;
#[cfg(test)]
mod tests;
pub(crate) mod wire;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::config::backends::shm::{Absence, Segment};
use oxccl_backend::transport::Key;
use oxccl_backend::{Error, Result, error};
use oxccl_os::EventFd;
use oxccl_os::net::{MAX_BACKLOG, Socket};
use oxccl_os::process::{ExitHook, lock, spawn};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::control::election::Liveness;
use crate::plan::call::Channel;
use board::Board;

pub(crate) use board::News;
pub(crate) use departure::Departure;

/// Who a rank is, and where its peers' threads listen.
pub(crate) struct Directory {
    pub rank: usize,
    pub addresses: Vec<SocketAddr>,
    pub key: Key,
    /// A host that is silent for this long has vanished.
    pub host_timeout: Duration,
}

/// The handle that the engine and the communicator share with the thread.
pub(crate) struct Control {
    board: Mutex<Board>,
    segment: Arc<Segment>,
    listener: Socket,
    /// Makes the thread look at the board again.
    event_fd: EventFd,
    /// An epoll set with the transport's descriptor, through which the thread wakes a sleeping engine.
    alarm: OwnedFd,
    pub host_timeout: Duration,
    departure: OnceLock<Departure>,
}

/// When dropped, it says goodbye, waits for what was sent to arrive, and ends the thread.
pub(crate) struct Running {
    pub control: Arc<Control>,
    thread: Option<JoinHandle<()>>,
    _exit: ExitHook,
}

impl Control {
    /// Links this rank to its lower neighbours, which shows that they can be reached.
    pub fn start(
        listener: Socket,
        directory: Directory,
        segment: Arc<Segment>,
        advice: &str,
        keep_waiting: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Running> {
        let control = Arc::new(Self::new(listener, directory, segment)?);
        lock(&control.board).link_neighbours(advice, keep_waiting)?;
        let (serving, exiting) = (Arc::clone(&control), Arc::clone(&control));
        let thread = Some(spawn("oxccl-control", Box::new(move || serving.serve()))?);
        let _exit = ExitHook::new(Arc::new(move || exiting.say_goodbye(Absence::Exited)));
        Ok(Running { control, thread, _exit })
    }

    fn new(listener: Socket, directory: Directory, segment: Arc<Segment>) -> Result<Self> {
        let event_fd = EventFd::new()?;
        let alarm = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|cause| Error::system("create an epoll set", cause))?;
        let (host_timeout, departure) = (directory.host_timeout, OnceLock::new());
        let board = Mutex::new(Board::new(directory, Arc::clone(&segment)));
        Ok(Self { board, segment, listener, event_fd, alarm, host_timeout, departure })
    }

    /// Tells the neighbours of the segment's poison now, since this process may be about to end.
    pub fn spread(&self) {
        if let Err(error) = self.segment.check() {
            let mut board = lock(&self.board);
            board.spread(&error);
            self.catch_up(&mut board);
        }
    }

    /// A neighbour, accepted or not, must not take the end of its link for a death.
    fn say_goodbye(&self, absence: Absence) {
        let mut board = lock(&self.board);
        board.announce(absence);
        self.catch_up(&mut board);
    }

    /// Does at once what the thread has not got to. On a busy host it may not even have admitted the
    /// neighbours, which would then never hear this rank's last words.
    fn catch_up(&self, board: &mut Board) {
        // That reaches all who have called by now, and ends even if others keep calling.
        for _ in 0..=MAX_BACKLOG {
            if !board.accept(&self.listener).unwrap_or(false) {
                break;
            }
        }
        board.attend_to_all();
        self.event_fd.notify();
    }

    /// The first rank that is known to have died.
    pub fn dead(&self) -> Option<usize> {
        lock(&self.board).dead
    }

    /// Whether this rank had heard of that death before it started the collective with this number.
    pub fn knew_of_death_before(&self, collective: u64) -> bool {
        let board = lock(&self.board);
        board.dead.is_some() && board.started_at_death < collective
    }

    /// What is known of `peer`. It is asked again if the last question is older than `interval`.
    pub fn ask(&self, peer: usize, interval: Duration) -> News {
        let (news, dialled) = lock(&self.board).ask(peer, interval);
        if dialled {
            self.event_fd.notify();
        }
        news
    }

    /// Notes, for the peer, that this rank's send or receive number `call` was refused.
    pub fn note_refusal(&self, channel: Channel, call: u64) {
        lock(&self.board).note_refusal(channel, call);
    }

    /// Tells every linked rank, and any that links later, this rank's vote in an election.
    pub fn post_notice(&self, notice: Vec<u8>) {
        lock(&self.board).post(notice);
        self.event_fd.notify();
    }

    /// Hands each rank's new vote, if any, and its liveness to `take`. It seeks out those of `wanted`.
    pub fn read_notices(&self, wanted: &[usize], take: &mut dyn FnMut(usize, &[u8], Liveness)) -> Result<()> {
        let mut board = lock(&self.board);
        if board.reach(wanted)? {
            self.event_fd.notify();
        }
        // A rank that was stopped must read what the others left for it before it finds them gone.
        while board.notices.take_new_loss() {
            self.catch_up(&mut board);
        }
        board.notices.collect(take);
        Ok(())
    }

    /// From now on, this rank only answers with its last vote.
    pub fn end_notices(&self) {
        lock(&self.board).let_links_lapse();
    }

    /// Rings this rank's notifier, once, when `wakeup` is readable.
    pub fn set_alarm(&self, wakeup: BorrowedFd<'_>) -> Result<()> {
        let (data, once) = (EventData::new_u64(0), EventFlags::IN | EventFlags::ONESHOT);
        epoll::modify(&self.alarm, wakeup, data, once)
            .or_else(|_| epoll::add(&self.alarm, wakeup, data, once))
            .map_err(|cause| error!(System, "cannot watch the transport: {cause}"))
    }

    fn serve(&self) {
        loop {
            let Some((sockets, timeout)) = lock(&self.board).watch_list() else { return };
            let own = [self.alarm.as_fd(), self.event_fd.as_fd(), self.listener.as_fd()];
            let mut events: Vec<_> = own.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).into();
            events.extend(sockets.iter().map(|(socket, flags)| PollFd::new(socket, *flags)));
            let _ = poll(&mut events, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref());
            let is_ready = |index: usize| !events[index].revents().is_empty();
            if is_ready(0) {
                let _ = epoll::wait(
                    &self.alarm,
                    &mut [std::mem::MaybeUninit::uninit()],
                    Some(&Timespec::default()),
                );
                self.segment.notifier().notify();
            }
            if is_ready(1) {
                self.event_fd.reset();
            }
            let mut board = lock(&self.board);
            for (index, (socket, _)) in sockets.iter().enumerate() {
                if is_ready(own.len() + index) {
                    board.attend(socket);
                }
            }
            if is_ready(2) && board.accept(&self.listener).is_err() {
                drop(board);
                // With no descriptor to spare, the listener would stay readable for ever.
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.control.close(Absence::Left);
        self.control.await_delivery();
        lock(&self.control.board).has_ended = true;
        self.control.event_fd.notify();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
