//! What the control links and the transports show of the peers on several hosts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::backends::shm::Absence;
use oxccl_backend::Result;
use oxccl_backend::transport::{Delivery, Fault, Stream};

use super::TICK;
use super::calls::{check_counterpart, lost};
use super::local::compare_journals;
use super::peer_status::Blame;
use crate::control::history::{Entries, History};
use crate::control::{Control, News};
use crate::exec::host::Router;
use crate::runtime::queue::OpQueue;
use crate::runtime::{Channel, Context};

/// Time for the first cause of a loss to arrive, so that it is reported and not one of its effects.
pub(super) const FOR_THE_CAUSE: Duration = Duration::from_millis(150);

/// The same for a loss that is no known death, and so is more likely to be an effect.
pub(super) const FOR_A_DISTANT_CAUSE: Duration = Duration::from_millis(600);

pub(super) const RAREST_QUESTION: Duration = Duration::from_secs(2);

pub(super) fn find_obstacle(queue: &OpQueue, context: &mut Context, stalled: Duration) -> Result<()> {
    let fault = queue.fault();
    let Some(peer) = fault.map(|(peer, _)| peer).or(queue.awaited()) else { return Ok(()) };
    let Some(router) = &mut context.exec.router else { return Ok(()) };
    let (control, is_collective) = (Arc::clone(&router.control), queue.channel == Channel::Collective);
    let dead =
        control.dead().filter(|_| is_collective).map(|dead| (dead, control.ask(dead, RAREST_QUESTION)));
    let interval = if dead.is_some() { TICK } else { (stalled / 8).clamp(TICK / 2, RAREST_QUESTION) };
    let news = control.ask(peer, interval);
    let stream = if is_collective { Stream::Collective } else { Stream::PointToPoint };
    let mut wait = Wait { silence: stalled.min(router.quiet_for()), router, stream };
    let has_peer_ended = wait.has_ended(peer, &news)?;
    // The dead rank, if it may be needed, and the time of its death unless it certainly is.
    let dead = match dead {
        Some((dead, news)) if queue.awaits_transfer_with(dead) => {
            wait.has_ended(dead, &news)?.then_some((dead, None))
        }
        Some((dead, news)) => news.gone_since.map(|death| (dead, Some(death))),
        None => None,
    };

    let (own, theirs) = (History::own(context), history(peer, &news));
    let state = news.record.as_ref().map(|record| record.state).unwrap_or_default();
    if is_collective {
        compare_journals(context)?;
        own.first_difference(theirs).map_or(Ok(()), Err)?;
        if theirs.was_refused_ever_since(own) {
            return Err(own.out_of_step(theirs));
        }
    }
    check_counterpart(queue, context, &|_| state.refused.map(|run| run.nearest(queue.calls)))?;
    if stalled < FOR_THE_CAUSE {
        return Ok(());
    }
    // A rank may die once it has done its part. But without a root, none is done before all have begun.
    // An answer from before the death does not show that the peer was still behind then.
    let was_unfinished_at = |dead: usize, death: Instant| {
        let is_recent = news.asked_at.is_some_and(|at| at >= death);
        let is_overdue = stalled.min(death.elapsed()) >= control.host_timeout;
        let was_peer_behind = theirs.started < own.started && (is_recent || is_overdue);
        !own.has_root()
            && death.elapsed() >= FOR_THE_CAUSE
            && (was_peer_behind || host_shows_unfinished(context, dead))
    };
    if let Some((dead, death)) = dead
        && death.is_none_or(|death| was_unfinished_at(dead, death))
    {
        return Err(lost(queue, context, dead, &Absence::Died));
    }
    let has_waited = stalled >= FOR_A_DISTANT_CAUSE;
    match (fault, news.absence) {
        (Some((_, Fault::Lost(_))), Some(absence)) => Err(lost(queue, context, peer, &absence)),
        (_, Some(absence)) if has_peer_ended => Err(lost(queue, context, peer, &absence)),
        _ if has_peer_ended => Err(lost(queue, context, peer, &"has died or left")),
        (Some((_, Fault::Lost(cause))), _) if has_waited => {
            Err(lost(queue, context, peer, &format_args!("is lost ({cause})")))
        }
        (Some((_, Fault::Unexpected)), _) if has_waited => Err(own.out_of_step(theirs)),
        _ => Ok(()),
    }
}

/// Whether `dead` cannot have finished this rank's collective, which has no root, by what this host knows. That
/// takes no answer from a peer, which may be stopped.
fn host_shows_unfinished(context: &Context, dead: usize) -> bool {
    let (Some(router), number) = (&context.exec.router, History::own(context).started) else { return false };
    let is_behind = |(index, &rank): (usize, &usize)| {
        let journal = context.segment.journal(index);
        number > if rank == dead { journal.finished() } else { journal.started() }
    };
    router.control.knew_of_death_before(number) || router.neighbours().iter().enumerate().any(is_behind)
}

/// A queue's wait for the network.
pub(super) struct Wait<'a> {
    pub router: &'a mut Router,
    pub stream: Stream,
    /// For how long neither the queue nor any byte has moved.
    pub silence: Duration,
}

impl Wait<'_> {
    /// Whether `peer` has gone, and no pending transfer with it can finish any more. News of its departure
    /// travels apart from its last data, which loss or a long queue may hold back.
    pub fn has_ended(&mut self, peer: usize, news: &News) -> Result<bool> {
        let has_died = news.absence == Some(Absence::Died);
        let least = if has_died { FOR_THE_CAUSE } else { FOR_A_DISTANT_CAUSE };
        let Some(gone_for) = news.gone_since.map(|since| since.elapsed()).filter(|&time| time >= least)
        else {
            return Ok(false);
        };
        let limit = match self.router.delivery(peer, self.stream)? {
            Delivery::Ended => return Ok(true),
            // A child that the peer has forked may hold its connections open.
            Delivery::Unknown if has_died => return Ok(gone_for >= FOR_A_DISTANT_CAUSE),
            Delivery::Unknown | Delivery::InFlight => self.router.control.host_timeout,
        };
        Ok(gone_for.min(self.silence) >= limit)
    }
}

/// The rank that `peer` waits for, unless that is this one, or `peer` is behind or has stopped.
/// Passing that on keeps chains of waits short, where each link costs a connection to follow.
pub(super) fn culprit(context: &Context, control: &Control, peer: usize) -> usize {
    let news = control.ask(peer, RAREST_QUESTION);
    let has_come = |started| started >= History::own(context).started;
    let record = news.record.as_ref().filter(|record| !news.is_silent && has_come(record.state.started));
    match record.map(|record| Blame::from_code(record.state.blame, context.size)) {
        Some(Blame::Rank(rank)) if rank != context.rank => rank,
        _ => peer,
    }
}

pub(super) fn history(rank: usize, news: &News) -> History<'_> {
    let (started, entries) =
        news.record.as_ref().map_or((0, &[][..]), |record| (record.state.started, &record.entries));
    History { rank, started, entries: Entries::LatestFirst(entries) }
}
