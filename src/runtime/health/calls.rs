//! Ranks' calls, compared and put into words.

use std::fmt::Display;

use oxccl_backend::{DataType, Error, ErrorKind, error};
use oxccl_shm::{Entry, Journal, Stamp};

use crate::config::log::{Level, log};
use crate::plan::call::{Call, Signature};
use crate::runtime::queue::OpQueue;
use crate::runtime::{Channel, Context};

/// How many calls a rank shows when it fails.
const SHOWN_CALLS: usize = 12;

/// A rank's last collectives.
#[derive(Clone, Copy)]
pub(super) struct History<'a> {
    pub rank: usize,
    pub started: u64,
    pub entries: Entries<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Entries<'a> {
    Journal(&'a Journal),
    LatestFirst(&'a [Entry]),
}

impl<'a> History<'a> {
    pub fn of(rank: usize, journal: &'a Journal) -> Self {
        Self { rank, started: journal.started(), entries: Entries::Journal(journal) }
    }

    pub fn own(context: &'a Context) -> Self {
        Self::of(context.rank, context.segment.journal(context.segment.rank()))
    }

    fn call(self, number: u64) -> Option<(u64, Signature)> {
        let entry = match self.entries {
            Entries::Journal(journal) => journal.entry(number),
            Entries::LatestFirst(entries) => entries.get((self.started - number) as usize).copied(),
        };
        entry.map(Signature::from_entry)
    }

    pub fn last_call(self) -> Option<String> {
        Some(format!("collective {}, {}", self.started, self.call(self.started)?.1))
    }

    fn last_seen(self) -> String {
        let rank = self.rank;
        self.last_call()
            .map_or_else(|| format!("rank {rank}"), |call| format!("rank {rank} (last seen in {call})"))
    }

    pub fn first_difference(self, other: Self) -> Option<Error> {
        let (first, second) = if self.rank < other.rank { (self, other) } else { (other, self) };
        let (low, high) = (first.rank, second.rank);
        let differing = (1..=first.started.min(second.started)).rev().map_while(|number| {
            let ((first_history, first), (second_history, second)) =
                (first.call(number)?, second.call(number)?);
            (first_history != second_history).then_some((number, first, second))
        });
        Some(match differing.last()? {
            (number, first, second) if first != second => error!(
                Mismatch,
                "ranks disagree about collective {number}: rank {low} made {first}, but rank {high} made {second}"
            ),
            (number, ..) => error!(
                Mismatch,
                "rank {low} and rank {high} disagreed about a collective before number {number}"
            ),
        })
    }

    /// Whether the last call has one.
    pub fn has_root(self) -> bool {
        self.call(self.started).is_some_and(|(_, signature)| signature.has_root())
    }

    /// Whether all this rank's calls, from the one that `other` is in, were refused. Those wait for nobody,
    /// so they can push that one out of the journal, but the digest still shows them.
    pub fn was_refused_ever_since(self, other: Self) -> bool {
        const MOST: u64 = 1 << 20;
        let (Some((digest, Signature::REFUSED)), Some(ahead @ ..MOST)) =
            (self.call(self.started), self.started.checked_sub(other.started))
        else {
            return false;
        };
        let before = other.call(other.started - 1).map_or(0, |(digest, _)| digest);
        digest == (0..=ahead).fold(before, |digest, _| Signature::REFUSED.after(digest))
    }

    /// For a disagreement that is too far back to show.
    pub fn out_of_step(self, other: Self) -> Error {
        error!(Mismatch, "ranks are out of step: {} and {}", self.last_seen(), other.last_seen())
    }
}

/// Explains why the stamp on a message from `peer` is not the one expected.
#[cold]
pub(in crate::runtime) fn mismatch(
    context: &Context,
    channel: Channel,
    peer: usize,
    ours: Stamp,
    theirs: Stamp,
) -> Error {
    if channel == Channel::Collective {
        let (own, other) = (History::own(context), History::of(peer, context.segment.journal(peer)));
        return own.first_difference(other).unwrap_or_else(|| own.out_of_step(other));
    }
    let rank = context.rank;
    let (send, receive) = (lane_call(Channel::To(rank), theirs), lane_call(Channel::From(peer), ours));
    let hint =
        if ours.digest == theirs.digest { "" } else { "; a call with an invalid argument has a number too" };
    error!(Mismatch, "ranks disagree: rank {peer} made {send}, but rank {rank} made {receive}{hint}")
}

/// Fails if the other end of the queue's send or receive was refused.
pub(super) fn check_counterpart(
    queue: &OpQueue,
    context: &Context,
    refused: &dyn Fn(usize) -> [u64; 2],
) -> Result<(), Error> {
    let (peer, counterpart) = match queue.executor.channel {
        Channel::From(peer) if refused(peer)[0] == queue.calls => (peer, "send"),
        Channel::To(peer) if refused(peer)[1] == queue.calls => (peer, "receive"),
        _ => return Ok(()),
    };
    let (rank, call) = (context.rank, own_call(queue, context));
    Err(error!(
        Mismatch,
        "rank {rank} is in {call}, but the {counterpart} of rank {peer} had an invalid argument"
    ))
}

pub(super) fn lost(queue: &OpQueue, context: &Context, lost: usize, how: &dyn Display) -> Error {
    let (rank, call) = (context.rank, own_call(queue, context));
    error!(RankLost, "rank {lost} {how}, but is needed for {call} (noticed by rank {rank})")
}

/// The count and type of a send or receive, which both ends must share.
#[inline]
pub(in crate::runtime) fn lane_note(call: &Call) -> u64 {
    (call.count as u64) << 8 | call.data_type as u64
}

fn lane_call(channel: Channel, stamp: Stamp) -> String {
    let (name, role, peer) = match channel {
        Channel::From(peer) => ("recv", "from", peer),
        Channel::To(peer) => ("send", "to", peer),
        Channel::Collective => unreachable!("collectives are in the journal"),
    };
    let data_type = DataType::ALL.get(stamp.note as u8 as usize).map_or("?", |data_type| data_type.name());
    format!("{name} {}, {name}(count={}, type={data_type}, {role}={peer})", stamp.digest, stamp.note >> 8)
}

pub(super) fn own_call(queue: &OpQueue, context: &Context) -> String {
    match queue.executor.channel {
        Channel::Collective => History::own(context).last_call().unwrap_or_default(),
        lane => lane_call(lane, queue.executor.stamp),
    }
}

/// Shows what led up to a failure: this rank's collectives, sends and receives, in the order of starting.
#[cold]
pub(in crate::runtime) fn log_last_calls(context: &Context) {
    let (own, transfers) = (History::own(context), context.segment.transfers(context.segment.rank()));
    let (mut collective, mut transfer, mut lines) = (own.started, transfers.started(), String::new());
    for _ in 0..SHOWN_CALLS {
        let line = match (transfers.entry(transfer).map(Signature::from_entry), own.call(collective)) {
            (Some((after, call)), _) if after == collective => {
                transfer -= 1;
                format!("\n    {call}")
            }
            (_, Some((_, call))) => {
                collective -= 1;
                format!("\n    collective {}, {call}", collective + 1)
            }
            _ => break,
        };
        lines.insert_str(0, &line);
    }
    if let (Err(error), false) = (context.segment.check(), lines.is_empty()) {
        // An abort is the application's own doing.
        let level = if error.kind() == ErrorKind::Aborted { Level::Info } else { Level::Warn };
        log!(
            level,
            "the communicator of rank {} has failed. Its last calls, the latest last:{lines}",
            context.rank
        );
    }
}
