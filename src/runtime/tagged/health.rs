//! Ends the tagged calls that can never finish, or have waited too long.
//!
//! A call fails alone if its peer has left, and so does a receive that times out with no message. Everything else ends
//! the communicator: a death, and a message that is stuck on its way.

use std::mem;
use std::time::Duration;

use oxccl_backend::{Error, Result, error};

use super::{Source, Tagged, Target, describe};
use crate::plan::call::ANY_RANK;
use crate::runtime::health::{Departure, PeerWait, Tick, departure, first_death};
use crate::runtime::{Context, Progress};

/// The time that this rank has spent with tagged calls pending. It advances at each tick.
#[derive(Default)]
pub(super) struct Clock {
    pub now: Duration,
}

impl Tagged {
    #[cold]
    pub fn examine(&mut self, context: &mut Context, tick: Tick) -> Result<Progress> {
        self.clock.now += tick.length;
        let mut progress = Progress::Blocked;
        for index in (0..self.sending.len()).rev() {
            progress = progress.max(self.examine_send(index, context, tick)?);
        }
        let is_awaited = |source: &Source| source.receives > 0 || source.matched_call().is_some();
        for peer in 0..context.size {
            if self.sources[peer].as_deref().is_some_and(is_awaited) {
                progress = progress.max(self.examine_source(peer, context, tick)?);
            }
        }
        if self.wildcards > 0 {
            progress = progress.max(self.examine_wildcards(context, tick)?);
        }
        Ok(progress)
    }

    fn examine_send(&mut self, index: usize, context: &mut Context, tick: Tick) -> Result<Progress> {
        let peer = self.sending[index];
        let destination = self.destinations[peer].as_mut().expect("it has sends");
        let Some(wait) = PeerWait::at(tick, &mut destination.stall, Some(peer)) else {
            return Ok(Progress::Blocked);
        };
        let (gone, call) =
            (departure(peer, &wait, destination.sender.fault(), context)?, *destination.sends[0].call());
        // The peer may have done its part just before it left.
        let progress = self.send(index, context)?;
        let is_quiet =
            self.destinations[peer].as_ref().is_some_and(|destination| destination.sender.is_quiet());
        match (progress, gone) {
            (Progress::Blocked, Some(Departure::Left)) if is_quiet => Ok(self.fail_sends(index, context)),
            (Progress::Blocked, Some(gone)) => Err(lost(peer, &gone, &describe(&call), context)),
            (Progress::Blocked, None) => wait.check(&describe(&call), context).map(|()| Progress::Blocked),
            (progress, _) => Ok(progress),
        }
    }

    /// Fails the sends to the peer at `index` in `sending`, which has left.
    #[cold]
    pub(super) fn fail_sends(&mut self, index: usize, context: &mut Context) -> Progress {
        let peer = self.sending.swap_remove(index);
        let destination = self.destinations[peer].as_mut().expect("it has sends");
        destination.has_left = true;
        destination.stall.end(&context.segment);
        for send in mem::take(&mut destination.sends) {
            let error = lost(peer, &Departure::Left, &describe(send.call()), context);
            self.complete(send, Err(error), context);
        }
        Progress::Finished
    }

    fn examine_source(&mut self, peer: usize, context: &mut Context, tick: Tick) -> Result<Progress> {
        let Some(wait) = PeerWait::at(tick, self.stall_of(peer, context), Some(peer)) else {
            return Ok(Progress::Blocked);
        };
        let progress = self.look_for_departure(peer, &wait, context)?;
        let source = self.source(peer, context);
        match source.matched_call() {
            _ if progress > Progress::Blocked => Ok(progress),
            Some(call) => wait.check(&call, context).map(|()| progress),
            None if source.has_left => {
                Ok(self.fail_receives(peer, Duration::ZERO, context, &|call, context| {
                    lost(peer, &Departure::Left, call, context)
                }))
            }
            None => self.check_receives(peer, &wait, context),
        }
    }

    fn examine_wildcards(&mut self, context: &mut Context, tick: Tick) -> Result<Progress> {
        let Some(wait) = PeerWait::at(tick, &mut self.wildcard_stall, None) else {
            return Ok(Progress::Blocked);
        };
        if let Some(dead) = first_death(context) {
            let progress = self.look_for_departure(dead, &wait, context)?;
            if progress > Progress::Blocked {
                return Ok(progress);
            }
        }
        // One rank that is still there is enough, and to ask another host takes a connection.
        let rank = context.rank;
        for peer in (rank + 1..context.size).chain(0..rank) {
            if !self.source(peer, context).has_left {
                let progress = self.look_for_departure(peer, &wait, context)?;
                if progress > Progress::Blocked {
                    return Ok(progress);
                } else if !self.source(peer, context).has_left && !wait.is_leaving(peer, context) {
                    break;
                }
            }
        }
        let has_left = |peer: usize| self.sources[peer].as_ref().is_some_and(|source| source.has_left);
        if self.sending.contains(&rank) || (0..context.size).any(|peer| peer != rank && !has_left(peer)) {
            return self.check_receives(ANY_RANK, &wait, context);
        }
        Ok(self.fail_receives(ANY_RANK, Duration::ZERO, context, &|call, _| {
            error!(
                RankLost,
                "every other rank has left, but one is needed for {call} (noticed by rank {rank})"
            )
        }))
    }

    /// Notes that `peer` has left, once all that it sent has been read. Fails if it has gone in any other way.
    fn look_for_departure(
        &mut self,
        peer: usize,
        wait: &PeerWait,
        context: &mut Context,
    ) -> Result<Progress> {
        // A transport says whether more can come only for a peer with which a receive is pending.
        self.announce(peer, context);
        let before = self.receive(peer, context)?;
        if before > Progress::Blocked {
            return Ok(before);
        }
        let gone = departure(peer, wait, self.source(peer, context).receiver.fault(), context)?;
        // It may have sent something just before it went.
        self.announce(peer, context);
        let progress = self.receive(peer, context)?;
        let source = self.source(peer, context);
        match gone {
            _ if progress > Progress::Blocked => {}
            Some(Departure::Left) if source.matched_call().is_none() => source.has_left = true,
            Some(Departure::Left) if source.receiver.is_quiet() => {
                source.has_left = true;
                let receive = source.incoming.take().and_then(|(_, target)| target.into_receive());
                let receive = receive.expect("it has been matched");
                let error = lost(peer, &Departure::Left, &describe(receive.call()), context);
                self.complete(receive, Err(error), context);
                return Ok(Progress::Finished);
            }
            Some(gone) => {
                let call =
                    source.matched_call().or_else(|| self.oldest_receive(wait.peer.unwrap_or(ANY_RANK)));
                return Err(lost(peer, &gone, &call.unwrap_or_default(), context));
            }
            None => {}
        }
        Ok(progress)
    }

    /// Warns of the posted receives that name `peer`, or fails those that have timed out.
    fn check_receives(&mut self, peer: usize, wait: &PeerWait, context: &mut Context) -> Result<Progress> {
        wait.publish(context);
        if wait.has_timed_out() {
            let culprits = std::cell::OnceCell::new();
            return Ok(self.fail_receives(peer, wait.timeout(), context, &|call, context| {
                wait.timeout_error(call, culprits.get_or_init(|| wait.culprits(context)), context)
            }));
        }
        // A receive may rightly stay posted for ever, as long as no thread waits for it.
        if wait.is_warning_due(context) && context.has_waiting_caller() {
            wait.warn(&self.oldest_receive(peer).unwrap_or_default(), context)?;
        }
        Ok(Progress::Blocked)
    }

    /// Fails each posted receive that names `peer` and has waited for `age`.
    fn fail_receives(
        &mut self,
        peer: usize,
        age: Duration,
        context: &mut Context,
        error: &dyn Fn(&str, &Context) -> Error,
    ) -> Progress {
        let is_due = |&id: &_| {
            let receive = self.matcher.receive(id).expect("it is posted");
            receive.call().peer == peer && self.clock.now - receive.posted_at >= age
        };
        let due: Vec<_> = self.matcher.receives().filter(is_due).collect();
        for &id in &due {
            let error = error(&describe(self.matcher.receive(id).expect("it is posted").call()), context);
            let receive = self.take_receive(id, context);
            self.complete(receive, Err(error), context);
        }
        if due.is_empty() { Progress::Blocked } else { Progress::Finished }
    }

    /// Describes the earliest posted receive that names `peer`.
    fn oldest_receive(&self, peer: usize) -> Option<String> {
        let receives = self.matcher.receives().filter_map(|id| self.matcher.receive(id));
        let oldest =
            receives.filter(|receive| receive.call().peer == peer).min_by_key(|receive| receive.number);
        oldest.map(|receive| describe(receive.call()))
    }
}

impl Source {
    /// Describes the receive that the incoming message has matched.
    fn matched_call(&self) -> Option<String> {
        match &self.incoming.as_ref()?.1 {
            Target::Receive(receive) | Target::Heap { too_short: Some(receive), .. } => {
                Some(describe(receive.call()))
            }
            Target::Heap { .. } => None,
        }
    }
}

fn lost(peer: usize, how: &Departure, call: &str, context: &Context) -> Error {
    error!(RankLost, "rank {peer} {how}, but is needed for {call} (noticed by rank {})", context.rank)
}
