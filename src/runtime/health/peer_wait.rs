//! The wait of a call that has no operation queue, as a tagged one: whether its peer has gone, and its warning
//! and its timeout.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use oxccl_backend::transport::{Fault, Stream};
use oxccl_backend::{Error, Result, error};

use super::culprits::Diagnosis;
use super::remote::{self, FOR_A_DISTANT_CAUSE, FOR_THE_CAUSE, RAREST_QUESTION};
use super::{Blame, Stall, TICK, Tick, peer_status, publish_for_transfer};
use crate::config::backends::shm::Absence;
use crate::config::deadline::warning_time;
use crate::config::format::pretty_duration;
use crate::config::log::{Level, log};
use crate::runtime::Context;

/// How a peer has gone.
pub(in crate::runtime) enum Departure {
    /// It destroyed its communicator, or exited.
    Left,
    Died,
    /// Its connection has failed, or it has gone in a way that is not known.
    Lost(Option<Error>),
}

impl fmt::Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Left => f.write_str("has left"),
            Self::Died => f.write_str("died"),
            Self::Lost(None) => f.write_str("has died or left"),
            Self::Lost(Some(cause)) => write!(f, "is lost ({cause})"),
        }
    }
}

impl From<Absence> for Departure {
    fn from(absence: Absence) -> Self {
        if absence == Absence::Died { Self::Died } else { Self::Left }
    }
}

/// A wait that has lasted through a whole tick.
pub(in crate::runtime) struct PeerWait {
    /// `None` for any rank.
    pub peer: Option<usize>,
    stalled: Duration,
    tick: Tick,
}

impl PeerWait {
    /// Adds `tick` to `stall`. Gives `None` if something has moved since the tick before.
    pub fn at(tick: Tick, stall: &mut Stall, peer: Option<usize>) -> Option<Self> {
        stall.extend(tick).map(|stalled| Self { peer, stalled, tick })
    }

    pub fn timeout(&self) -> Duration {
        self.tick.timeout
    }

    pub fn has_timed_out(&self) -> bool {
        self.stalled >= self.tick.timeout
    }

    pub fn is_warning_due(&self, context: &Context) -> bool {
        let warn_after = warning_time(context.warn_after, self.tick.timeout);
        self.stalled - self.tick.length < warn_after && warn_after <= self.stalled
    }

    /// Fails if `call` has timed out, and warns of it if it is time to.
    pub fn check(&self, call: &str, context: &Context) -> Result<()> {
        self.publish(context);
        if self.has_timed_out() {
            return Err(self.timeout_error(call, &self.culprits(context), context));
        }
        if self.is_warning_due(context) { self.warn(call, context) } else { Ok(()) }
    }

    /// Tells the ranks that wait for this one whom it waits for.
    pub fn publish(&self, context: &Context) {
        let culprit = |peer| match &context.exec.router {
            Some(router) => remote::culprit(context, &router.control, peer),
            None => peer,
        };
        if let Some(peer) = self.peer {
            publish_for_transfer(context, context.has_waiting_caller(), Blame::Rank(culprit(peer)));
        }
    }

    /// What follows "waiting for".
    pub fn culprits(&self, context: &Context) -> String {
        let Some(peer) = self.peer else { return "any rank".into() };
        let query = &|ranks: &[usize]| peer_status::query(context, ranks);
        Diagnosis { rank: context.rank, collective: None, suspects: &[peer], awaited: self.peer, query }
            .conclude()
    }

    pub fn timeout_error(&self, call: &str, culprits: &str, context: &Context) -> Error {
        let (rank, timeout) = (context.rank, pretty_duration(self.tick.timeout));
        error!(
            Timeout,
            "rank {rank} timed out after {timeout} (OXCCL_TIMEOUT) in {call}, waiting for {culprits}"
        )
    }

    pub fn warn(&self, call: &str, context: &Context) -> Result<()> {
        let (waited, culprits) =
            (warning_time(context.warn_after, self.tick.timeout), self.culprits(context));
        context.segment.check()?;
        log!(
            Level::Warn,
            "rank {} has waited {} in {call}, for {culprits}",
            context.rank,
            pretty_duration(waited)
        );
        Ok(())
    }

    /// Whether `peer` is on another host and has gone, although its last data may still be on its way.
    pub fn is_leaving(&self, peer: usize, context: &Context) -> bool {
        let router = context.exec.router.as_ref();
        router.is_some_and(|router| router.control.ask(peer, RAREST_QUESTION).gone_since.is_some())
    }
}

/// A rank that is known to have died.
pub(in crate::runtime) fn first_death(context: &Context) -> Option<usize> {
    let has_died = |&index: &usize| context.segment.absence(index) == Some(Absence::Died);
    let on_host = (0..context.segment.ranks()).find(has_died).map(|index| context.exec.rank_at(index));
    on_host.or_else(|| context.exec.router.as_ref()?.control.dead())
}

/// How `peer` has gone, once nothing more can come on its tagged stream. `fault` is that of a transfer with it.
pub(in crate::runtime) fn departure(
    peer: usize,
    &PeerWait { stalled, .. }: &PeerWait,
    fault: Option<&Fault>,
    context: &mut Context,
) -> Result<Option<Departure>> {
    if let Some(index) = context.exec.index_on_host(peer) {
        return Ok(context.segment.absence(index).map(Departure::from));
    }
    let router = context.exec.router.as_mut().expect("the peer is on another host");
    let control = Arc::clone(&router.control);
    let news = control.ask(peer, (stalled / 8).clamp(TICK / 2, RAREST_QUESTION));
    let mut wait = remote::Wait { silence: stalled.min(router.quiet_for()), router, stream: Stream::Tagged };
    let has_ended = wait.has_ended(peer, &news)?;
    Ok(match (fault, news.absence) {
        _ if stalled < FOR_THE_CAUSE => None,
        (Some(Fault::Unexpected), _) => {
            return Err(error!(Internal, "rank {peer} sent a tagged message out of turn"));
        }
        (fault, Some(absence)) if has_ended || fault.is_some() => Some(absence.into()),
        // A goodbye reaches only the ranks that had a link to the peer, but news of a death is passed on.
        _ if has_ended => {
            Some(if control.dead().is_none() { Departure::Left } else { Departure::Lost(None) })
        }
        // A goodbye may come well after the end of the data.
        (Some(Fault::Lost(cause)), _) if stalled >= control.host_timeout.max(FOR_A_DISTANT_CAUSE) => {
            Some(Departure::Lost(Some(cause.clone())))
        }
        _ => None,
    })
}
