//! What the control links and the transports show of the peers on several hosts.

use std::time::Duration;

use oxccl_backend::Result;
use oxccl_backend::transport::Fault;
use oxccl_shm::Absence;

use super::TICK;
use super::calls::{Entries, History, check_counterpart, lost};
use super::local::compare_journals;
use super::sighting::Blame;
use crate::control::{Control, News};
use crate::engine::track::Track;
use crate::engine::{Channel, Context};

/// Time for the first cause of a loss to arrive, so that it is reported and not one of its effects.
const FOR_THE_CAUSE: Duration = Duration::from_millis(150);

/// Time for the last data of a peer that has left to arrive, a lost packet included.
const FOR_LAST_DATA: Duration = Duration::from_millis(600);

const RAREST_QUESTION: Duration = Duration::from_secs(2);

pub(super) fn find_obstacle(
    track: &Track,
    context: &Context,
    control: &Control,
    stalled: Duration,
    quiet: Duration,
) -> Result<()> {
    let transfers = track.executor.transfers.as_ref();
    let fault = transfers.and_then(|transfers| transfers.fault.as_ref());
    let Some(peer) = fault.map(|&(peer, _)| peer).or(track.executor.awaited()) else { return Ok(()) };
    let news = control.ask(peer, (stalled / 8).clamp(TICK / 2, RAREST_QUESTION));
    let (own, theirs) = (History::own(context), history(peer, &news));
    let state = news.record.as_ref().map(|record| record.state).unwrap_or_default();
    let is_collective = track.executor.channel == Channel::Collective;
    if is_collective {
        compare_journals(context)?;
        own.first_difference(theirs).map_or(Ok(()), Err)?;
        if theirs.was_refused_ever_since(own) {
            return Err(own.out_of_step(theirs));
        }
    }
    check_counterpart(track, context, &|_| state.refused.map(|run| run.nearest(track.calls)))?;
    if stalled < FOR_THE_CAUSE {
        return Ok(());
    }
    // A rank may die once it has done its part. But without a root, none is done before all have begun.
    let is_needed = |&dead: &usize| {
        transfers.is_some_and(|transfers| transfers.awaits(dead))
            || !own.has_root() && theirs.started < own.started
    };
    // What a rank sent before it went may still be on its way, however long this one has waited for it.
    let has_gone = |news: &News, long_ago| news.gone_since.is_some_and(|since| since.elapsed() >= long_ago);
    if let Some(dead) = control.dead().filter(|dead| is_collective && is_needed(dead))
        && has_gone(&control.ask(dead, RAREST_QUESTION), FOR_THE_CAUSE)
    {
        return Err(lost(track, context, dead, &Absence::Died));
    }
    let waited_for_data = stalled >= FOR_LAST_DATA;
    let sends_no_more = has_gone(&news, FOR_LAST_DATA) && stalled.min(quiet) >= FOR_LAST_DATA;
    match (fault, news.absence) {
        (_, Some(Absence::Died)) if has_gone(&news, FOR_THE_CAUSE) => {
            Err(lost(track, context, peer, &Absence::Died))
        }
        (Some((_, Fault::Lost(_))), Some(absence)) => Err(lost(track, context, peer, &absence)),
        (_, Some(absence)) if sends_no_more => Err(lost(track, context, peer, &absence)),
        _ if sends_no_more => Err(lost(track, context, peer, &"has died or left")),
        (Some((_, Fault::Lost(cause))), _) if waited_for_data => {
            Err(lost(track, context, peer, &format_args!("is lost ({cause})")))
        }
        (Some((_, Fault::Unexpected)), _) if waited_for_data => Err(own.out_of_step(theirs)),
        _ => Ok(()),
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
