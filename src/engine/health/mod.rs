//! Why a track is not moving: ranks that disagree, have gone, or are late.

mod calls;
mod local;
mod remote;

use std::time::{Duration, Instant};

use oxccl_backend::{Result, error};

use super::track::Track;
use super::{Context, Progress, Router};
use crate::log::{Level, log};
use crate::words::pretty_duration;
use calls::{History, own_call};

pub(super) use calls::{lane_note, mismatch};
pub(super) use local::compare_journals;

/// How often a waiting rank looks at its peers.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// Reading the time costs as much as a poll, so it is read once in this many.
const POLLS_BETWEEN_READINGS: u32 = 256;

/// A longer gap means that this rank was itself suspended, which is not its peers' fault.
const LONGEST_TICK: Duration = Duration::from_secs(1);

/// A wait this long is worth a warning, even if it is allowed.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(super) struct Tick {
    length: Duration,
    timeout: Duration,
}

pub(super) struct Clock {
    polls: u32,
    last_tick: Instant,
    pub timeout: Duration,
}

impl Clock {
    pub fn new(timeout: Duration) -> Self {
        Self { polls: 0, last_tick: Instant::now(), timeout }
    }

    /// Counts a poll, and says whether it is time to examine the tracks.
    #[inline]
    pub fn tick(&mut self, drowsy: bool) -> Option<Tick> {
        self.polls = self.polls.wrapping_add(1);
        if !drowsy && !self.polls.is_multiple_of(POLLS_BETWEEN_READINGS) {
            return None;
        }
        let now = Instant::now();
        let length = now - self.last_tick;
        (length >= TICK / 2).then(|| {
            self.last_tick = now;
            Tick { length: length.min(LONGEST_TICK), timeout: self.timeout }
        })
    }
}

/// For how long a track has not moved. `None` if it has moved since the last tick.
#[derive(Default)]
pub(super) struct Stall(Option<Duration>);

impl Stall {
    #[inline]
    pub fn end(&mut self) {
        self.0 = None;
    }
}

/// Fails if the track's first job can never finish, or has waited too long.
#[cold]
pub(super) fn examine(track: &mut Track, context: &mut Context, tick: Tick) -> Result<Progress> {
    let before = track.stall.0;
    let stalled = before.map_or(Duration::ZERO, |stalled| stalled + tick.length);
    track.stall.0 = Some(stalled);
    let Some(before) = before else { return Ok(Progress::Blocked) };

    let quiet = context.router.as_mut().map_or(Duration::ZERO, Router::quiet_for);
    let obstacle = match &context.router {
        None => local::find_obstacle(track, context),
        Some(router) => remote::find_obstacle(track, context, &router.control, stalled, quiet),
    };
    let passed_by = local::passed_by(track, context);
    // A peer may have done its part just before it left.
    let progress = track.poll(context)?;
    match (progress, obstacle) {
        (Progress::Moved | Progress::Finished, _) => return Ok(progress),
        (Progress::Blocked, Err(error)) => return Err(error),
        (Progress::Blocked, _)
            if let Some(peer) = passed_by
                && passed_by == track.executor.awaited() =>
        {
            return Err(History::own(context).out_of_step(History::of(peer, context.segment.journal(peer))));
        }
        _ => {}
    }
    let awaited = || match &context.router {
        _ if progress == Progress::Unheralded => track.local_obstacle().into(),
        None => local::late_ranks(track, context),
        Some(router) => remote::late_rank(track, context, &router.control),
    };
    let rank = context.rank;
    if stalled >= tick.timeout {
        let (timeout, call, awaited) = (pretty_duration(tick.timeout), own_call(track, context), awaited());
        return Err(error!(
            Timeout,
            "rank {rank} timed out after {timeout} (OXCCL_TIMEOUT) in {call}, waiting for {awaited}"
        ));
    }
    if before < LONG_WAIT && LONG_WAIT <= stalled {
        let (warning, call) = (pretty_duration(LONG_WAIT), own_call(track, context));
        log!(Level::Warn, "rank {rank} has waited {warning} in {call}, for {}", awaited());
    }
    Ok(progress)
}
