//! This rank's calls, as its errors and its log show them.

use std::fmt::Display;

use oxccl_backend::{Error, ErrorKind, error};

use crate::config::log::{Level, log};
use crate::control::history::History;
use crate::plan::call::Signature;
use crate::runtime::queue::{OpQueue, Protocol};
use crate::runtime::{Channel, Context};

/// How many calls a rank shows when it fails.
const SHOWN_CALLS: usize = 12;

impl<'a> History<'a> {
    pub(super) fn own(context: &'a Context) -> Self {
        Self::of(context.rank, context.segment.journal(context.segment.rank()))
    }
}

/// Fails if the other end of the queue's send or receive was refused.
pub(super) fn check_counterpart(
    queue: &OpQueue,
    context: &Context,
    refused: &dyn Fn(usize) -> [u64; 2],
) -> Result<(), Error> {
    let (peer, counterpart) = match queue.channel {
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

pub(super) fn own_call(queue: &OpQueue, context: &Context) -> String {
    match &queue.protocol {
        Protocol::Collectives(_) => History::own(context).last_call().unwrap_or_default(),
        Protocol::Pair(pair) => pair.describe(),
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
