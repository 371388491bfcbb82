//! How a guest learns rank 0's addresses.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oxccl_backend::Result;
use oxccl_shm::process;

use super::link::Watch;
use super::search::{ADVICE, Search};
use super::{Meeting, porter};
use crate::deadline::Deadline;
use crate::id::{Reach, Venue};

/// How long a guest tries only the Unix socket, which is all that most jobs on one host need.
const LOCAL_FIRST: Duration = Duration::from_millis(10);

/// The time between look-ups of a name, which may not exist yet or may move.
const RESOLVE_AGAIN: Duration = Duration::from_millis(500);

type Resolved = OnceLock<io::Result<Vec<SocketAddr>>>;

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
    Resolving {
        pending: Option<Arc<Resolved>>,
        failure: Option<String>,
    },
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
            (State::Idle, Venue::At { host, port }) => match host.parse::<IpAddr>() {
                Ok(ip) => {
                    hub.add_address(SocketAddr::new(ip.to_canonical(), *port));
                    self.state = State::Complete;
                }
                Err(_) => self.state = State::Resolving { pending: None, failure: None },
            },
            (State::Asking { porter, was_answered }, _) => {
                let Some((_, answer)) = porter.poll()? else { return Ok(()) };
                *was_answered = true;
                if let Some(reach) = Reach::from_bytes(&answer) {
                    hub.add_reach(&reach);
                    self.state = State::Confirmed;
                }
            }
            (State::Resolving { pending, failure }, Venue::At { host, port }) => {
                let Some(lookup) = pending else {
                    *pending = Some(resolve(host.clone(), *port)?);
                    return Ok(());
                };
                let Some(outcome) = lookup.get() else { return Ok(()) };
                outcome.iter().flatten().for_each(|&address| hub.add_address(address));
                *failure = outcome.as_ref().err().map(|cause| format!("cannot resolve {host}: {cause}"));
                (*pending, self.pause) =
                    (None, Deadline::after(RESOLVE_AGAIN + self.meeting.deadline.elapsed() / 8));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn watch<'w>(&'w self, watch: &mut Watch<'w>) {
        match &self.state {
            State::Asking { porter, .. } => porter.watch(watch),
            State::Resolving { pending: Some(_), .. } => watch.wake_in(Duration::from_millis(5)),
            State::Idle | State::Resolving { .. } => watch.wake_in(self.pause.left()),
            State::Confirmed | State::Complete => {}
        }
    }

    /// What has kept this guest from its callee, if the network may be to blame.
    pub fn trouble(&self, callee: &Search) -> Option<String> {
        match (&self.state, &self.meeting.id.venue) {
            (State::Asking { porter, was_answered: false }, _) => maker_trouble(porter),
            (State::Resolving { failure: Some(failure), .. }, _) => Some(failure.clone()),
            (State::Resolving { .. }, Venue::At { host, .. }) if callee.account().is_none() => {
                Some(format!("the look-up of {host} has not ended"))
            }
            _ => callee.account().map(|account| format!("it cannot be reached ({account}); {ADVICE}")),
        }
    }
}

pub(super) fn maker_trouble(porter: &Search) -> Option<String> {
    let account = porter.account()?;
    Some(format!(
        "ranks on different hosts meet through the id's maker, which has ended, has served the id already, \
         or cannot be reached ({account}); {ADVICE}"
    ))
}

/// In a thread, since a resolver can outlast any deadline.
fn resolve(host: String, port: u16) -> Result<Arc<Resolved>> {
    let lookup = Arc::new(Resolved::new());
    let outcome = Arc::clone(&lookup);
    let run = move || drop(outcome.set((host, port).to_socket_addrs().map(Vec::from_iter)));
    process::spawn("oxccl-resolve", Box::new(run)).map(|_| lookup)
}
