//! Why a queue is not moving: ranks that disagree, have gone, or are late.

mod calls;
mod culprits;
mod local;
mod peer_status;
mod peer_wait;
mod remote;

use std::time::{Duration, Instant};

use crate::config::backends::shm::Segment;
use oxccl_backend::{Result, error};

use super::queue::OpQueue;
use super::{Channel, Context, Progress};
use crate::config::deadline::warning_time;
use crate::config::format::pretty_duration;
use crate::config::log::{Level, log};
use crate::control::history::History;
use calls::own_call;
use culprits::Diagnosis;

pub(super) use calls::log_last_calls;
pub(super) use local::compare_journals;
pub(super) use peer_status::Blame;
pub(super) use peer_wait::{Departure, PeerWait, departure, first_death};

/// How often a waiting rank looks at its peers.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// Reading the time costs as much as a poll, so it is read once in this many.
const POLLS_BETWEEN_READINGS: u32 = 256;

/// A longer gap means that this rank was itself suspended, which is not its peers' fault.
const LONGEST_TICK: Duration = Duration::from_secs(1);

/// Across hosts, a rank asks every other if it has come only up to this size: each takes a connection.
const MAX_QUERY_ALL: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Tick {
    pub length: Duration,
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

    #[cfg(test)]
    pub fn skip_to(&mut self, polls: u32) {
        self.polls = polls;
    }

    /// Counts a poll, and says whether it is time to examine the queues.
    #[inline]
    pub fn tick(&mut self, is_about_to_sleep: bool) -> Option<Tick> {
        self.polls = self.polls.wrapping_add(1);
        if !is_about_to_sleep && !self.polls.is_multiple_of(POLLS_BETWEEN_READINGS) {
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

/// For how long a queue has not moved. `None` if it has moved since the last tick.
#[derive(Default)]
pub(super) struct Stall(Option<Duration>);

impl Stall {
    #[inline(always)]
    pub fn end(&mut self, segment: &Segment) {
        if self.0.take().is_some() {
            segment.blame(segment.rank()).set(Blame::Nothing.code());
        }
    }

    /// Adds `tick`, and gives the total. That is `None` if something has moved since the tick before.
    fn extend(&mut self, tick: Tick) -> Option<Duration> {
        let stalled = self.0.map(|stalled| stalled + tick.length);
        self.0 = Some(stalled.unwrap_or_default());
        stalled
    }
}

/// Fails if the queue's first job can never finish, or has waited too long.
#[cold]
pub(super) fn examine(queue: &mut OpQueue, context: &mut Context, tick: Tick) -> Result<Progress> {
    if queue.is_watched() {
        return Ok(Progress::Blocked);
    }
    let Some(stalled) = queue.stall.extend(tick) else { return Ok(Progress::Blocked) };

    let obstacle = match &context.exec.router {
        None => local::find_obstacle(queue, context),
        Some(_) => remote::find_obstacle(queue, context, stalled),
    };
    let passed_by = local::passed_by(queue, context);
    // A peer may have done its part just before it left.
    let progress = queue.poll(context)?;
    let wait = if progress == Progress::NeedsPolling && queue.polls_for_peer() {
        Progress::Blocked
    } else {
        progress
    };
    match (wait, obstacle) {
        (Progress::Moved | Progress::Finished, _) => return Ok(progress),
        (Progress::Blocked, Err(error)) => return Err(error),
        (Progress::Blocked, _)
            if let Some(peer) = passed_by
                && passed_by == queue.awaited() =>
        {
            return Err(History::own(context).out_of_step(History::of(peer, context.segment.journal(peer))));
        }
        _ => {}
    }
    let blame = match (queue.awaited(), &context.exec.router) {
        _ if wait == Progress::NeedsPolling => queue.local_obstacle(),
        (Some(peer), Some(router)) => Blame::Rank(remote::culprit(context, &router.control, peer)),
        (peer, _) => peer.map_or(Blame::Nothing, Blame::Rank),
    };
    publish(queue, context, blame);
    if matches!(blame, Blame::Stream | Blame::Device) {
        context.gpu.check_device()?;
    }

    let (rank, warn_after) = (context.rank, warning_time(context.warn_after, tick.timeout));
    if stalled >= tick.timeout {
        let (timeout, call) = (pretty_duration(tick.timeout), own_call(queue, context));
        let culprits = find_culprits(queue, context, blame);
        return Err(error!(
            Timeout,
            "rank {rank} timed out after {timeout} (OXCCL_TIMEOUT) in {call}, waiting for {culprits}"
        ));
    }
    if stalled - tick.length < warn_after && warn_after <= stalled {
        let (waited, call) = (pretty_duration(warn_after), own_call(queue, context));
        let culprits = find_culprits(queue, context, blame);
        context.segment.check()?;
        log!(Level::Warn, "rank {rank} has waited {waited} in {call}, for {culprits}");
    }
    Ok(progress)
}

fn publish(queue: &OpQueue, context: &Context, blame: Blame) {
    match queue.channel {
        Channel::Collective => context.segment.blame(context.segment.rank()).set(blame.code()),
        _ => publish_for_transfer(context, queue.holds_stream() || context.has_waiting_caller(), blame),
    }
}

/// A rank can name one thing that it waits for. A collective comes first, and a send or a receive that only
/// runs in the background does not hold the rank up.
fn publish_for_transfer(context: &Context, is_awaited: bool, blame: Blame) {
    let (segment, own) = (&context.segment, context.segment.rank());
    if segment.journal(own).finished() >= segment.journal(own).started() {
        segment.blame(own).set(if is_awaited { blame } else { Blame::Nothing }.code());
    }
}

fn find_culprits(queue: &OpQueue, context: &Context, blame: Blame) -> String {
    let awaited = match blame {
        Blame::Device => return "its device".into(),
        Blame::Stream => return "the work before it in its stream".into(),
        Blame::Nothing | Blame::Rank(_) => queue.awaited(),
    };
    let collective = (queue.channel == Channel::Collective).then_some(queue.calls);
    let may_be_absent = |&rank: &usize| match (collective, &context.exec.router) {
        (Some(number), None) => {
            let awaits_stream = context.segment.blame(rank).get() == Blame::Stream.code();
            context.segment.journal(rank).started() < number || awaits_stream && rank != context.rank
        }
        (Some(_), Some(_)) if context.size <= MAX_QUERY_ALL => rank != context.rank,
        _ => Some(rank) == awaited,
    };
    let suspects: &Vec<_> = &(0..context.size).filter(may_be_absent).collect();
    Diagnosis {
        rank: context.rank,
        collective,
        suspects,
        awaited,
        query: &|ranks| peer_status::query(context, ranks),
    }
    .conclude()
}
