//! A start-up that runs in the background.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, mem};

use oxccl_backend::{Result, error};
use oxccl_os::process::{Generation, lock, spawn};

use super::create::check_rank;
use crate::bootstrap::launch::Launch;
use crate::bootstrap::startup::Abort;
use crate::config::unwind;
use crate::{Communicator, Settings, UniqueId};

/// How long an aborted start-up has to notify its peers and close its sockets. It takes longer only inside a
/// launcher's or MPI's own barrier, and its thread is then detached.
const ABORT_GRACE: Duration = Duration::from_secs(1);

/// A communicator that is being created on a background thread. Dropping it aborts the start-up.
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
    /// Written only while `state` is locked.
    is_aborted: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

enum State {
    /// The `Abort` owns a descriptor, so it is kept only while the start-up runs.
    Running(Arc<Abort>),
    Ended(Result<Communicator>),
    Taken,
}

type Work = Box<dyn FnOnce(&Arc<Abort>) -> Result<Communicator> + Send>;

impl Communicator {
    /// Like [`join_with`](Self::join_with), but it returns at once.
    pub fn start_join(id: &UniqueId, rank: usize, size: usize, settings: &Settings) -> Result<Joining> {
        check_rank(rank, size)?;
        let (launch, settings) = (Launch { id: id.clone(), rank, size }, settings.for_another_thread());
        Joining::start(Box::new(move |abort| Self::connect(&launch, &settings, Some(abort))))
    }

    /// Like [`from_env_with`](Self::from_env_with), but it returns at once.
    pub fn start_from_env(settings: &Settings) -> Result<Joining> {
        let settings = settings.for_another_thread();
        Joining::start(Box::new(move |abort| {
            Self::connect(&Launch::from_env(&settings)?, &settings, Some(abort))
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

    /// Waits for the other ranks, and returns the communicator. A second call fails.
    pub fn wait(&self) -> Result<Communicator> {
        let is_running = |state: &mut State| matches!(state, State::Running(_));
        let Shared { is_aborted, changed, .. } = &*self.shared;
        let state = changed
            .wait_while(self.state()?, |state| is_running(state) && !is_aborted.load(Ordering::Relaxed));
        let state = state.unwrap_or_else(PoisonError::into_inner);
        let waited = changed.wait_timeout_while(state, ABORT_GRACE, is_running);
        match mem::replace(&mut *waited.unwrap_or_else(PoisonError::into_inner).0, State::Taken) {
            State::Ended(outcome) => outcome,
            State::Running(_) => Err(error!(Aborted, "the start-up was aborted")),
            State::Taken => Err(error!(InvalidUsage, "this start-up has been waited for already")),
        }
    }

    /// Fails the start-up on this rank and on those that it has connected to. It can be called from any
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
    /// Fails a communicator that was created despite an abort, so that peers which already have theirs get
    /// the error.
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
