//! A start-up that runs in the background.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, mem};

use oxccl_backend::{Result, error};
use oxccl_os::process::{Generation, lock, spawn};

use super::create::check_place;
use crate::bootstrap::launch::Launch;
use crate::bootstrap::startup::Abort;
use crate::config::unwind;
use crate::{Communicator, Settings, UniqueId};

/// How long an aborted start-up has to tell its peers and close what it has opened. It takes longer only
/// inside a launcher's or MPI's own barrier, and is then left to end by itself.
const WINDING_DOWN: Duration = Duration::from_secs(1);

/// A communicator that a thread of the library is making. Dropping it aborts the start-up.
///
/// ```
/// use oxccl::{Communicator, ErrorKind, Settings, UniqueId};
///
/// let joining = Communicator::start_join(&UniqueId::local()?, 0, 2, &Settings::from_env()?)?;
/// assert!(!joining.is_done(), "rank 1 has not come");
/// joining.abort();
/// assert_eq!(joining.wait().unwrap_err().kind(), ErrorKind::Aborted);
/// # Ok::<(), oxccl::Error>(())
/// ```
#[must_use = "dropping it aborts the start-up"]
pub struct Joining {
    shared: Arc<Shared>,
    generation: Generation,
}

struct Shared {
    /// It changes only under the lock.
    is_aborted: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

enum State {
    /// Only for so long, since an abort has a descriptor.
    Running(Arc<Abort>),
    Ended(Result<Communicator>),
    Taken,
}

type Work = Box<dyn FnOnce(&Arc<Abort>) -> Result<Communicator> + Send>;

impl Communicator {
    /// Like [`join_with`](Self::join_with), but it returns at once.
    pub fn start_join(id: &UniqueId, rank: usize, size: usize, settings: &Settings) -> Result<Joining> {
        check_place(rank, size)?;
        let (launch, settings) = (Launch { id: id.clone(), rank, size }, settings.clone());
        Joining::start(Box::new(move |abort| Self::meet(&launch, &settings, Some(abort))))
    }

    /// Like [`from_env_with`](Self::from_env_with), but it returns at once.
    pub fn start_from_env(settings: &Settings) -> Result<Joining> {
        let settings = settings.clone();
        Joining::start(Box::new(move |abort| {
            Self::meet(&Launch::from_env(&settings)?, &settings, Some(abort))
        }))
    }
}

impl Joining {
    pub(super) fn start(work: Work) -> Result<Self> {
        let abort = Arc::new(Abort::new()?);
        let state = Mutex::new(State::Running(Arc::clone(&abort)));
        let shared = Arc::new(Shared { is_aborted: AtomicBool::new(false), state, changed: Condvar::new() });
        let theirs = Arc::clone(&shared);
        let body = move || {
            let outcome = unwind::catch(move || work(&abort));
            let mut state = lock(&theirs.state);
            *state = State::Ended(outcome.unwrap_or_else(|| Err(error!(Internal, "the start-up panicked"))));
            theirs.undo_if_aborted(&mut state);
        };
        spawn("oxccl-join", Box::new(body))?;
        Ok(Self { shared, generation: Generation::current() })
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.state().map_or(true, |state| !matches!(*state, State::Running(_)))
    }

    /// Waits for the other ranks, and gives the outcome. It gives it only once.
    pub fn wait(&self) -> Result<Communicator> {
        let is_running = |state: &mut State| matches!(state, State::Running(_));
        let Shared { is_aborted, changed, .. } = &*self.shared;
        let state = changed
            .wait_while(self.state()?, |state| is_running(state) && !is_aborted.load(Ordering::Relaxed));
        let state = state.unwrap_or_else(PoisonError::into_inner);
        let waited = changed.wait_timeout_while(state, WINDING_DOWN, is_running);
        match mem::replace(&mut *waited.unwrap_or_else(PoisonError::into_inner).0, State::Taken) {
            State::Ended(outcome) => outcome,
            State::Running(_) => Err(error!(Aborted, "the start-up was aborted")),
            State::Taken => Err(error!(InvalidUsage, "this start-up has been waited for already")),
        }
    }

    /// Fails the start-up, here and on the ranks that this one has met. It can be called from any
    /// thread, and does nothing once [`wait`](Self::wait) has returned.
    pub fn abort(&self) {
        if let Ok(mut state) = self.state() {
            self.shared.is_aborted.store(true, Ordering::Relaxed);
            if let State::Running(abort) = &*state {
                abort.raise();
            }
            self.shared.undo_if_aborted(&mut state);
        }
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        if !self.generation.is_current() {
            return Err(error!(InvalidUsage, "a forked child cannot use its parent's start-up"));
        }
        Ok(lock(&self.shared.state))
    }
}

impl Shared {
    /// Peers that have their communicator already get the error from it.
    fn undo_if_aborted(&self, state: &mut State) {
        if let State::Ended(Ok(comm)) = state
            && self.is_aborted.load(Ordering::Relaxed)
        {
            let error = Abort::error(comm.rank());
            comm.poison(&error);
            *state = State::Ended(Err(error));
        }
        self.changed.notify_all();
    }
}

impl Drop for Joining {
    fn drop(&mut self) {
        self.abort();
        let _ = self.wait();
    }
}

impl fmt::Debug for Joining {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_done() { "Joining(done)" } else { "Joining(running)" })
    }
}
