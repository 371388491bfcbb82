//! Waits for a signal, which sends no wake-up, and the reasons to give one up.

use std::thread;
use std::time::Duration;

use oxccl_backend::{Error, Result, error};

use super::Spin;
use super::backoff::Backoff;
use super::gpu::GpuRuntime;
use crate::config::deadline::{Deadline, warning_time};
use crate::config::format::pretty_duration;
use crate::config::log::{Level, log};

/// Polls until `is_done`. It is told whether the time for busy polling is over.
pub(crate) fn poll_until(spin: Spin, is_done: &mut dyn FnMut(bool) -> Result<bool>) -> Result<()> {
    let (mut backoff, mut is_late) = (Backoff::new(spin), false);
    while !is_done(is_late)? {
        is_late = !backoff.spin();
        if is_late && let Some(nap) = backoff.yield_or_nap() {
            thread::sleep(nap);
        }
    }
    Ok(())
}

/// The waits of the host, or of kernels, for one peer.
pub(crate) struct SignalWait {
    peer: usize,
    /// Such as "wait_signal".
    place: &'static str,
    has_warned: bool,
}

impl SignalWait {
    pub fn new(peer: usize, place: &'static str) -> Self {
        Self { peer, place, has_warned: false }
    }

    /// Waits on the host until `has_come`.
    pub fn run(mut self, runtime: &GpuRuntime, spin: Spin, has_come: &dyn Fn() -> bool) -> Result<()> {
        let mut start = None;
        poll_until(spin, &mut |is_late| {
            if !is_late {
                return Ok(has_come());
            }
            // In this order: the peer may have signalled just before it went.
            let outcome = runtime.check().and_then(|()| self.check_presence(runtime));
            if has_come() {
                return Ok(true);
            }
            let waited = start.get_or_insert_with(|| Deadline::after(Duration::MAX)).elapsed();
            outcome.and_then(|()| self.check_time(runtime, waited)).map(|()| false)
        })
    }

    /// Fails if no more signals can come from the peer.
    pub fn check_presence(&self, runtime: &GpuRuntime) -> Result<()> {
        let (&Self { peer, place, .. }, rank) = (self, runtime.rank);
        if let Some(cause) = runtime.no_remote_signals.get().filter(|_| !runtime.neighbours.contains(&peer)) {
            let message = format!("rank {rank} needs rank {peer} for {place}, but {cause}");
            return Err(Error::new(cause.kind(), message));
        }
        runtime.absence(peer).map_or(Ok(()), |how| {
            Err(error!(RankLost, "rank {peer} {how}, but is needed for {place} (noticed by rank {rank})"))
        })
    }

    pub fn check_time(&mut self, runtime: &GpuRuntime, waited: Duration) -> Result<()> {
        let (&mut Self { peer, place, .. }, rank, (warn_after, timeout)) =
            (&mut *self, runtime.rank, runtime.patience());
        if waited >= timeout {
            let timeout = pretty_duration(timeout);
            return Err(error!(
                Timeout,
                "rank {rank} timed out after {timeout} (OXCCL_TIMEOUT) in {place}, waiting for rank {peer}"
            ));
        }
        let warn_after = warning_time(warn_after, timeout);
        if waited >= warn_after && !self.has_warned {
            log!(
                Level::Warn,
                "rank {rank} has waited {} in {place}, for rank {peer}",
                pretty_duration(warn_after)
            );
        }
        self.has_warned = waited >= warn_after;
        Ok(())
    }
}
