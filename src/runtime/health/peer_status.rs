//! What a rank can find out about others without their help: through the segment, or their control threads.

use std::thread;
use std::time::{Duration, Instant};

use crate::config::backends::shm::{Entry, Segment};

use super::remote;
use crate::control::Control;
use crate::control::history::History;
use crate::plan::call::Signature;
use crate::runtime::Context;

/// A process that runs has a thread that answers sooner than this, even on a crowded host.
const PATIENCE: Duration = Duration::from_secs(1);

/// What a rank says that it is waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Blame {
    #[default]
    Nothing,
    Device,
    Stream,
    Rank(usize),
}

impl Blame {
    pub fn code(self) -> u64 {
        match self {
            Self::Nothing => 0,
            Self::Device => 1,
            Self::Stream => 2,
            Self::Rank(rank) => 3 + rank as u64,
        }
    }

    pub fn from_code(code: u64, ranks: usize) -> Self {
        match code {
            1 => Self::Device,
            2 => Self::Stream,
            3.. if code - 3 < ranks as u64 => Self::Rank(code as usize - 3),
            _ => Self::Nothing,
        }
    }
}

/// Why a rank does not answer.
#[derive(Clone, Copy)]
pub(super) enum Silence {
    /// It is alive, but none of its threads runs.
    Stopped,
    /// Not even its kernel does.
    Unreachable,
}

#[derive(Clone, Default)]
pub(super) struct PeerStatus {
    pub rank: usize,
    /// The number of its last collective.
    pub started: u64,
    pub last_call: Option<String>,
    pub blame: Blame,
    pub silence: Option<Silence>,
}

impl PeerStatus {
    fn new(
        history: History<'_>,
        last_transfer: Entry,
        blame: u64,
        ranks: usize,
        silence: Option<Silence>,
    ) -> Self {
        let last_call = match Signature::from_entry(last_transfer) {
            (collectives, transfer) if collectives == history.started && transfer != Signature::REFUSED => {
                Some(transfer.to_string())
            }
            _ => history.last_call(),
        };
        let blame = if silence.is_some() { Blame::Nothing } else { Blame::from_code(blame, ranks) };
        Self { rank: history.rank, started: history.started, last_call, blame, silence }
    }
}

/// Looks at all of `ranks` at once. It blocks for a second if one is stopped.
pub(super) fn query(context: &Context, ranks: &[usize]) -> Vec<PeerStatus> {
    match &context.exec.router {
        None => query_segment(&context.segment, ranks),
        Some(router) => query_over_network(context, &router.control, ranks),
    }
}

fn query_segment(segment: &Segment, ranks: &[usize]) -> Vec<PeerStatus> {
    let stopped = segment.stopped_among(ranks, PATIENCE);
    let query = |&rank: &usize| {
        let (history, blame) = (History::of(rank, segment.journal(rank)), segment.blame(rank).get());
        PeerStatus::new(
            history,
            segment.transfers(rank).last(),
            blame,
            segment.ranks(),
            stopped.contains(&rank).then_some(Silence::Stopped),
        )
    };
    ranks.iter().map(query).collect()
}

fn query_over_network(context: &Context, control: &Control, ranks: &[usize]) -> Vec<PeerStatus> {
    let start = Instant::now();
    loop {
        let mut is_settled = true;
        let query = |&rank: &usize| {
            let news = control.ask(rank, start.elapsed());
            let has_answered = news.answered_at.is_some_and(|at| at >= start);
            let is_silent = !has_answered && news.gone_since.is_none() && rank != context.rank;
            is_settled &= !is_silent;
            let state = news.record.as_ref().map(|record| record.state).unwrap_or_default();
            PeerStatus::new(
                remote::history(rank, &news),
                state.last_transfer,
                state.blame,
                context.size,
                is_silent.then_some(if news.is_reachable { Silence::Stopped } else { Silence::Unreachable }),
            )
        };
        let statuses = ranks.iter().map(query).collect();
        // A rank that has failed answers with its error.
        if is_settled || start.elapsed() >= PATIENCE || context.segment.check().is_err() {
            return statuses;
        }
        thread::sleep(Duration::from_millis(2));
    }
}
