//! What PMI and PMIx share: rank 0 publishes an id, all pass a barrier, and the others read it.

use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use oxccl_backend::{Result, error};
use oxccl_os::process::{self, PerProcess, lock};

use super::{Launch, slurm};
use crate::bootstrap::id::RootLocation;
use crate::config::deadline::{Deadline, LONGEST_SLEEP, warning_time};
use crate::config::format::pretty_duration;
use crate::config::log::{Level, log};
use crate::{Settings, UniqueId};

const AWAITED: &str = "the launcher's barrier, which needs every rank to call from_env";

/// What rank 0 publishes when it has no id, so that the others do not wait for one.
const NO_ID: &str = "none";

/// The longest that an exit waits for the launcher to take note of it.
const PARTING: Duration = Duration::from_secs(10);

/// A launcher's store of keys and values.
pub(super) trait Store {
    fn put(&mut self, key: &str, value: &str) -> Result<()>;
    /// Waits for all ranks, and shows each what the others have put.
    fn barrier(&mut self) -> Result<()>;
    /// What rank 0 has put.
    fn get(&mut self, key: &str) -> Result<String>;
}

#[derive(Default)]
struct History {
    exchanges: u64,
    last: Option<Result<Launch>>,
}

/// Calls `exchange` with a key that is new, and the same on all ranks, unless there is no need.
pub(super) fn run(exchange: fn(&str) -> Result<Launch>, settings: &Settings) -> Result<Launch> {
    static HISTORY: PerProcess<Mutex<History>> = PerProcess::new();
    let mut history = lock(HISTORY.get());
    match &history.last {
        // An answer may still be on its way, and would be taken for the next one.
        Some(Err(error)) => return Err(error.clone()),
        Some(Ok(last)) if last.id.root_location == RootLocation::Local => return Ok(last.clone()),
        Some(Ok(last)) if slurm::serves_pmi() => return slurm::launch(Some(last.id.secret), settings),
        _ => history.exchanges += 1,
    }
    let key = format!("oxccl-id-{}", history.exchanges);
    let warn_after = warning_time(settings.warn_after, settings.timeout);
    history.last.insert(within(settings.timeout, warn_after, move || exchange(&key)).flatten()).clone()
}

/// One rank's part in an exchange.
pub(super) fn share(
    store: &mut dyn Store,
    key: &str,
    rank: usize,
    size: usize,
    is_one_host: bool,
) -> Result<Launch> {
    if rank == 0 {
        let id = if is_one_host { UniqueId::local() } else { UniqueId::new() };
        store.put(key, &id.clone().map_or(NO_ID.into(), |id| id.to_string()))?;
        store.barrier()?;
        return Ok(Launch { id: id?, rank, size });
    }
    store.barrier()?;
    match store.get(key)?.as_str() {
        NO_ID => Err(error!(RankLost, "rank 0 could not make the job's id; its own error says why")),
        text => Ok(Launch { id: text.parse()?, rank, size }),
    }
}

/// Runs `farewell` when this process exits, though not when a child that it has forked does.
///
/// A launcher takes an exit without one for a failure. To say it sooner would shut out an MPI library
/// that starts later.
pub(super) fn at_exit(farewell: fn()) {
    static FAREWELL: PerProcess<OnceLock<fn()>> = PerProcess::new();
    extern "C" fn say() {
        if let Some(&farewell) = FAREWELL.get().get() {
            let _ = within(PARTING, Duration::MAX, farewell);
        }
    }
    if FAREWELL.get().set(farewell).is_ok() {
        // SAFETY: the C library calls it before this code is unloaded.
        unsafe { libc::atexit(say) };
    }
}

/// Bounds calls that have no timeout of their own, by leaving their thread behind.
fn within<T: Send + 'static>(
    timeout: Duration,
    warn_after: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let shared = Arc::new((Mutex::new(None), Condvar::new()));
    let theirs = Arc::clone(&shared);
    let body = move || {
        let outcome = work();
        *lock(&theirs.0) = Some(outcome);
        theirs.1.notify_one();
    };
    let thread = process::spawn("oxccl-launch", Box::new(body))?;
    let wait = |limit| {
        let (deadline, mut outcome) = (Deadline::after(limit), lock(&shared.0));
        while outcome.is_none() && !deadline.left().is_zero() {
            let waited = shared.1.wait_timeout(outcome, deadline.left().min(LONGEST_SLEEP));
            outcome = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        outcome.take()
    };
    let outcome = wait(timeout.min(warn_after)).or_else(|| {
        let rest = timeout.checked_sub(warn_after)?;
        log!(Level::Warn, "start-up has waited {} for {AWAITED}", pretty_duration(warn_after));
        wait(rest)
    });
    let Some(outcome) = outcome else {
        let timeout = pretty_duration(timeout);
        return Err(error!(
            Timeout,
            "set-up timed out after {timeout} (OXCCL_TIMEOUT), waiting for {AWAITED}"
        ));
    };
    let _ = thread.join();
    Ok(outcome)
}
