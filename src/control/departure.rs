//! Leaving a communicator, by destroying it or by exiting, without losing what was sent.
//!
//! The rank says that it sends no more, so that calls which still need it fail. Then it waits until its
//! peers' hosts have acknowledged its data and its goodbye.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crate::config::backends::shm::Absence;
use oxccl_backend::transport::Drain;
use oxccl_os::process::{PerProcess, lock};

use super::Control;
use crate::config::deadline::{Deadline, finite_timeout, names, warning_time};
use crate::config::format::pretty_duration;
use crate::config::log::{Level, log};

/// Sleeps grow with the wait, from the first to the second.
const PAUSES: (Duration, Duration) = (Duration::from_micros(100), Duration::from_millis(20));

/// How often a peer that has not acknowledged its data is asked whether it is still there.
const QUERY_INTERVAL: Duration = Duration::from_millis(250);

/// The communicators that the process's exit must wait for.
static OPEN: PerProcess<Mutex<Vec<Weak<Control>>>> = PerProcess::new();

/// Lets a process that has used no network exit without making that list.
static HAS_OPENED: AtomicBool = AtomicBool::new(false);

/// This runs after every `atexit` handler and the application's destructors, which may still make calls.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn leave_all() {
        if !HAS_OPENED.load(Ordering::Relaxed) {
            return;
        }
        let open: Vec<_> = lock(OPEN.get()).iter().filter_map(Weak::upgrade).collect();
        open.iter().for_each(|control| control.close(Absence::Exited));
        await_delivery(open.iter().map(|control| &**control));
    }
    leave_all
};

/// What a rank waits for when it leaves, and for how long.
pub(crate) struct Departure {
    pub drain: Option<Arc<dyn Drain>>,
    /// For a peer that is stopped.
    pub timeout: Duration,
    pub warn_after: Duration,
}

impl Control {
    /// Until its start-up has succeeded, a rank has sent nothing that is worth a wait.
    pub fn set_departure(self: &Arc<Self>, departure: Departure) {
        // Or a linker could leave it out of a static library.
        std::hint::black_box(&AT_EXIT);
        let _ = self.departure.set(departure);
        HAS_OPENED.store(true, Ordering::Relaxed);
        let mut open = lock(OPEN.get());
        // Seldom, so that the cost of a start-up does not grow with the number of communicators.
        if open.len() == open.capacity() {
            open.retain(|control| control.strong_count() > 0);
            let alive = open.len();
            open.reserve(alive);
        }
        open.push(Arc::downgrade(self));
    }

    pub(super) fn close(&self, absence: Absence) {
        // A neighbour must not take the end of its link for a death.
        self.peers().announce(absence);
        if let Some(departure) = self.departure.get().filter(|_| self.segment.check().is_ok()) {
            self.peers().close();
            departure.drain.iter().for_each(|drain| drain.shut_down());
        }
    }
}

/// Waits for all of them side by side, so that a stopped peer costs one timeout.
pub(super) fn await_delivery<'a>(controls: impl IntoIterator<Item = &'a Control>) {
    let (start, mut waits) = (Instant::now(), Vec::from_iter(controls.into_iter().filter_map(Delivery::new)));
    loop {
        waits.retain_mut(Delivery::goes_on);
        if waits.is_empty() {
            return;
        }
        thread::sleep((start.elapsed() / 4).clamp(PAUSES.0, PAUSES.1));
    }
}

/// The wait for one communicator's data and goodbye.
struct Delivery<'a> {
    control: &'a Control,
    drain: Option<&'a dyn Drain>,
    timeout: Duration,
    waited: Deadline,
    progress: Deadline,
    sign_of_life: Deadline,
    /// The fewest bytes that have been unacknowledged.
    least: usize,
    warning: Option<Duration>,
}

impl<'a> Delivery<'a> {
    fn new(control: &'a Control) -> Option<Self> {
        let Departure { drain, timeout, warn_after } = control.departure.get()?;
        let (timeout, waited) = (finite_timeout(*timeout), Deadline::after(control.host_timeout));
        Some(Self {
            control,
            drain: drain.as_deref(),
            timeout,
            waited,
            progress: Deadline::after(timeout),
            sign_of_life: waited,
            least: usize::MAX,
            warning: Some(warning_time(*warn_after, timeout)),
        })
    }

    /// The wait ends early if the communicator fails, since every pending call then does.
    fn goes_on(&mut self) -> bool {
        let Self { control, timeout, waited, .. } = *self;
        if control.segment.check().is_err() {
            return false;
        }
        let mut missing = self.drain.map(Drain::unacknowledged).unwrap_or_default();
        // Most waits are over too soon to be worth a query to each peer.
        if waited.elapsed() >= QUERY_INTERVAL {
            missing.retain(|&(peer, _)| {
                let news = control.ask(peer, QUERY_INTERVAL);
                if news.is_reachable {
                    self.sign_of_life = Deadline::after(control.host_timeout);
                }
                news.gone_since.is_none()
            });
        }
        if missing.is_empty() && (waited.left().is_zero() || control.peers().is_acknowledged()) {
            return false;
        }
        let bytes = missing.iter().map(|&(_, bytes)| bytes).sum();
        if bytes < self.least {
            (self.least, self.progress) = (bytes, Deadline::after(timeout));
            self.sign_of_life = Deadline::after(control.host_timeout);
        }
        let has_given_up = self.progress.left().is_zero() || self.sign_of_life.left().is_zero();
        let is_due = |after: &mut Duration| self.progress.elapsed() >= *after;
        if bytes > 0 && (has_given_up || self.warning.take_if(is_due).is_some()) {
            let mut peers: Vec<_> = missing.iter().map(|&(peer, _)| peer).collect();
            peers.dedup();
            let rank = control.peers().directory.rank;
            log!(
                Level::Warn,
                "rank {rank} {} after {}: its last {bytes} bytes have not reached {}",
                if has_given_up { "leaves" } else { "is still waiting to leave" },
                pretty_duration(Duration::from_secs(waited.elapsed().as_secs())),
                names(&peers)
            );
        }
        !has_given_up
    }
}
