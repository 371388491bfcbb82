//! What ranks on different hosts know of each other, apart from their data.
//!
//! Each rank has control links to its neighbours on a ring and in a binary tree, so that no single loss divides the
//! rest. Errors and deaths spread along those. A rank that has waited a while also queries the peer that it waits for.
//! The links are channels of the process's TCP node, whose one thread answers for every communicator, even while the
//! application computes. On one host, the shared-memory segment does all this.

mod departure;
pub(crate) mod election;
#[cfg(fuzzing)]
pub mod fuzz;
pub(crate) mod history;
mod message;
mod peers;
#[cfg(test)]
mod tests;
mod votes;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Wake, Waker};
use std::time::Duration;

use oxccl_backend::{Result, error};
use oxccl_os::process::{ExitHook, lock};

use crate::config::backends::shm::{Absence, Segment};
use crate::config::backends::tcp::{Address, Member};
use crate::control::election::Liveness;
use crate::plan::call::Channel;
use peers::Peers;

pub(crate) use departure::Departure;
pub(crate) use message::{decode_error, encode_error};
pub(crate) use peers::News;

/// While a neighbour has not answered, start-up checks this often whether to keep waiting.
const START_CHECK: Duration = Duration::from_millis(50);

/// Who a rank is, and where its peers are.
pub(crate) struct Directory {
    pub rank: usize,
    pub addresses: Vec<Address>,
    /// A host that is silent for this long has vanished.
    pub host_timeout: Duration,
}

/// One communicator's control state, which its engine shares with the node's thread.
pub(crate) struct Control {
    peers: Mutex<Peers>,
    /// The node's thread has handled events.
    changed: Condvar,
    member: Arc<Member>,
    segment: Arc<Segment>,
    pub host_timeout: Duration,
    departure: OnceLock<Departure>,
}

/// When dropped, it says goodbye, waits for what was sent to arrive, and closes the links.
pub(crate) struct Running {
    pub control: Arc<Control>,
    _exit: ExitHook,
}

impl Control {
    /// Links this rank to its lower neighbours, which shows that they can be reached. `advice` names the settings that
    /// choose an interface and ports.
    pub fn start(
        member: Member,
        directory: Directory,
        segment: Arc<Segment>,
        advice: &str,
        keep_waiting: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Running> {
        let control = Arc::new(Self::new(member, directory, segment));
        let exiting = Arc::clone(&control);
        let _exit = ExitHook::new(Arc::new(move || exiting.peers().announce(Absence::Exited)));
        let running = Running { control: Arc::clone(&control), _exit };
        control.member.set_waker(Some(Waker::from(Arc::clone(&control))));
        control.peers().link_neighbours();
        loop {
            let peers = control.peers();
            let Some(awaited) = peers.unlinked_neighbour(advice)? else { return Ok(running) };
            drop(control.changed.wait_timeout(peers, START_CHECK).unwrap_or_else(PoisonError::into_inner));
            keep_waiting(awaited)?;
        }
    }

    fn new(member: Member, directory: Directory, segment: Arc<Segment>) -> Self {
        let (member, host_timeout) = (Arc::new(member), directory.host_timeout);
        let peers = Mutex::new(Peers::new(Arc::clone(&member), directory, Arc::clone(&segment)));
        Self { peers, changed: Condvar::new(), member, segment, host_timeout, departure: OnceLock::new() }
    }

    /// With all events handled. On a busy host the node's thread may not have got to them, and a neighbour whose link
    /// is among them would not hear this rank's last messages.
    fn peers(&self) -> MutexGuard<'_, Peers> {
        let mut peers = lock(&self.peers);
        peers.handle_events();
        peers
    }

    /// Tells the neighbours of the segment's error now, since this process may be about to end.
    pub fn spread(&self) {
        if let Err(error) = self.segment.check() {
            self.peers().spread(&error);
        }
    }

    /// The first rank that is known to have died.
    pub fn dead(&self) -> Option<usize> {
        lock(&self.peers).dead
    }

    /// Whether this rank had heard of that death before it started the collective with this number.
    pub fn knew_of_death_before(&self, collective: u64) -> bool {
        let peers = lock(&self.peers);
        peers.dead.is_some() && peers.started_at_death < collective
    }

    /// What is known of `peer`. It is queried again if the last query is older than `interval`.
    pub fn ask(&self, peer: usize, interval: Duration) -> News {
        self.peers().ask(peer, interval)
    }

    /// Notes, for the peer, that this rank's send or receive number `call` was refused.
    pub fn note_refusal(&self, channel: Channel, call: u64) {
        lock(&self.peers).note_refusal(channel, call);
    }

    /// Tells every linked rank, and any that links later, this rank's vote in an election.
    pub fn post_notice(&self, vote: Vec<u8>) {
        self.peers().post_vote(vote);
    }

    /// Hands each rank's new vote, if any, and its liveness to `take`. It opens links to the ranks in `wanted`.
    pub fn read_notices(&self, wanted: &[usize], take: &mut dyn FnMut(usize, &[u8], Liveness)) -> Result<()> {
        let mut peers = self.peers();
        peers.link_to(wanted)?;
        // A rank that was stopped must read what the others left for it before it finds them gone.
        while peers.votes.take_new_loss() {
            self.member.catch_up();
            peers.handle_events();
        }
        peers.votes.collect(take);
        Ok(())
    }

    /// From now on, this rank only answers with its last vote.
    pub fn end_notices(&self) {
        self.peers().expire_links();
    }

    /// Wakes this rank's sleeping threads, once, when `wakeup` is readable.
    pub fn set_alarm(&self, wakeup: BorrowedFd<'_>) -> Result<()> {
        self.member.watch(wakeup).map_err(|cause| error!(System, "cannot watch the transport: {cause}"))
    }

    /// Wakes this rank's sleeping threads, for a transport that has no descriptor.
    pub fn waker(&self) -> Waker {
        struct Sleepers(Arc<Segment>);
        impl Wake for Sleepers {
            fn wake(self: Arc<Self>) {
                self.0.notifier().notify();
            }
        }
        Arc::new(Sleepers(Arc::clone(&self.segment))).into()
    }
}

/// The node's thread has events for this communicator.
impl Wake for Control {
    fn wake(self: Arc<Self>) {
        self.peers().close_idle_links();
        self.changed.notify_all();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.control.close(Absence::Left);
        departure::await_delivery([&*self.control]);
        self.control.member.leave();
    }
}
