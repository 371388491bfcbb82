//! What the segment shows of the peers on one host.

use oxccl_backend::Result;

use super::calls::{check_counterpart, lost};
use crate::control::history::History;
use crate::runtime::queue::OpQueue;
use crate::runtime::{Channel, Context};

pub(super) fn find_obstacle(queue: &OpQueue, context: &Context) -> Result<()> {
    let (channel, segment) = (queue.channel, &*context.segment);
    if channel == Channel::Collective {
        compare_journals(context)?;
    }
    check_counterpart(queue, context, &|peer| {
        // A later refusal hides an earlier one. But it shows that the peer is done with this call, and
        // in shared memory nothing is still on its way.
        queue.refusals(peer, context).each_ref().map(|last| last.get().min(queue.calls))
    })?;
    let owes_work = |rank| channel != Channel::Collective || segment.journal(rank).finished() < queue.calls;
    let peers = match channel {
        Channel::Collective => 0..segment.ranks(),
        Channel::To(peer) | Channel::From(peer) => peer..peer + 1,
    };
    let absent = peers
        .filter(|&rank| channel != Channel::Collective || rank != segment.rank())
        .filter_map(|rank| Some((segment.absence(rank)?, rank)));
    // A death comes first: those who left may have left because of it.
    let first = absent.filter(|&(_, rank)| owes_work(rank)).min();
    first.map_or(Ok(()), |(absence, rank)| Err(lost(queue, context, rank, &absence)))
}

/// The awaited rank, if it has finished the collective already. Refused calls wait for nobody, so enough
/// of them push a disagreement out of its journal.
pub(super) fn passed_by(queue: &OpQueue, context: &Context) -> Option<usize> {
    let is_in_segment = context.exec.router.is_none() && queue.channel == Channel::Collective;
    queue.awaited().filter(|&peer| is_in_segment && context.segment.journal(peer).finished() >= queue.calls)
}

/// Fails if the collectives so far of any rank on this host differ from this rank's.
#[cold]
pub(in crate::runtime) fn compare_journals(context: &Context) -> Result<()> {
    let neighbours = context.exec.router.as_ref().map(|router| router.neighbours());
    let history =
        |index| History::of(neighbours.map_or(index, |ranks| ranks[index]), context.segment.journal(index));
    let own = History::own(context);
    (0..context.segment.ranks()).find_map(|index| own.first_difference(history(index))).map_or(Ok(()), Err)
}
