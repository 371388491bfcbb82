//! How a guest learns rank 0's addresses.

use std::time::Duration;

use oxccl_backend::Result;

use super::link::Watch;
use super::resolver::Resolver;
use super::search::Search;
use super::{Meeting, porter};
use crate::bootstrap::id::{Reach, Venue};
use crate::config::deadline::Deadline;

/// How long a guest tries only the Unix socket, which is all that most jobs on one host need.
const LOCAL_FIRST: Duration = Duration::from_millis(10);

pub(super) struct Directions<'a> {
    meeting: Meeting<'a>,
    pause: Deadline,
    state: State,
}

enum State {
    Idle,
    Asking {
        porter: Search,
        was_answered: bool,
    },
    Resolving(Resolver),
    /// The callee was listening at the addresses that the search has.
    Confirmed,
    /// The search has all that there is to know.
    Complete,
}

impl<'a> Directions<'a> {
    pub fn to_hub(meeting: Meeting<'a>) -> Self {
        Self { meeting, pause: Deadline::after(LOCAL_FIRST), state: State::Idle }
    }

    pub fn confirmed(meeting: Meeting<'a>) -> Self {
        Self { state: State::Confirmed, ..Self::to_hub(meeting) }
    }

    pub fn are_confirmed(&self) -> bool {
        matches!(self.state, State::Confirmed)
    }

    /// Adds to `hub` what can be learnt without waiting.
    pub fn poll(&mut self, hub: &mut Search) -> Result<()> {
        if !self.pause.left().is_zero() {
            return Ok(());
        }
        match (&mut self.state, &self.meeting.id.venue) {
            (State::Idle, Venue::Local) => self.state = State::Complete,
            (State::Idle, Venue::AskMaker(maker)) => {
                let porter = porter::ask(self.meeting, maker, Vec::new());
                self.state = State::Asking { porter, was_answered: false };
            }
            (State::Idle, Venue::At { host, port }) => {
                self.state = State::Resolving(Resolver::new(host, *port))
            }
            (State::Asking { porter, was_answered }, _) => {
                let Some((_, answer)) = porter.poll()? else { return Ok(()) };
                *was_answered = true;
                if let Some(reach) = Reach::from_bytes(&answer) {
                    hub.add_reach(&reach);
                    self.state = State::Confirmed;
                }
            }
            (State::Resolving(resolver), _) => {
                resolver.poll()?.into_iter().for_each(|address| hub.add_address(address));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn watch<'w>(&'w self, watch: &mut Watch<'w>) {
        match &self.state {
            State::Asking { porter, .. } => porter.watch(watch),
            State::Resolving(resolver) => resolver.watch(watch),
            State::Idle => watch.wake_in(self.pause.left()),
            State::Confirmed | State::Complete => {}
        }
    }

    /// What has kept this guest from its callee, if the network may be to blame.
    pub fn trouble(&self, callee: &Search) -> Option<String> {
        let advice = self.meeting.settings.network_advice();
        match &self.state {
            State::Asking { porter, was_answered: false } => maker_trouble(porter, &advice),
            State::Resolving(resolver) if let Some(trouble) = resolver.trouble() => Some(trouble),
            _ => callee.account().map(|account| format!("it cannot be reached ({account}); {advice}")),
        }
    }
}

pub(super) fn maker_trouble(porter: &Search, advice: &str) -> Option<String> {
    let account = porter.account()?;
    Some(format!(
        "ranks on different hosts meet through the id's maker, which has ended, has served the id already, \
         or cannot be reached ({account}); {advice}"
    ))
}
