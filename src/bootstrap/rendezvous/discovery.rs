//! How a client learns rank 0's addresses.

use std::time::Duration;

use oxccl_backend::Result;

use super::connector::Connector;
use super::link::PollSet;
use super::resolver::Resolver;
use super::{Participant, address_server};
use crate::bootstrap::id::{Addresses, RootLocation};
use crate::config::deadline::Deadline;

/// How long a client tries only the Unix socket, which is all that most jobs on one host need.
const LOCAL_FIRST: Duration = Duration::from_millis(10);

pub(super) struct Discovery<'a> {
    participant: Participant<'a>,
    pause: Deadline,
    state: State,
}

enum State {
    Idle,
    Asking {
        address_server: Connector,
        was_answered: bool,
    },
    Resolving(Resolver),
    /// The callee was listening at the addresses that the connector has.
    Confirmed,
    /// The connector has all that there is to know.
    Complete,
}

impl<'a> Discovery<'a> {
    pub fn to_root(participant: Participant<'a>) -> Self {
        Self { participant, pause: Deadline::after(LOCAL_FIRST), state: State::Idle }
    }

    pub fn confirmed(participant: Participant<'a>) -> Self {
        Self { state: State::Confirmed, ..Self::to_root(participant) }
    }

    pub fn are_confirmed(&self) -> bool {
        matches!(self.state, State::Confirmed)
    }

    /// Adds to `root` what can be learnt without waiting.
    pub fn poll(&mut self, root: &mut Connector) -> Result<()> {
        if !self.pause.left().is_zero() {
            return Ok(());
        }
        match (&mut self.state, &self.participant.id.root_location) {
            (State::Idle, RootLocation::Local) => self.state = State::Complete,
            (State::Idle, RootLocation::AskMaker(maker)) => {
                let address_server = address_server::ask(self.participant, maker, Vec::new());
                self.state = State::Asking { address_server, was_answered: false };
            }
            (State::Idle, RootLocation::At { host, port }) => {
                self.state = State::Resolving(Resolver::new(host, *port))
            }
            (State::Asking { address_server, was_answered }, _) => {
                let Some((_, answer)) = address_server.poll()? else { return Ok(()) };
                *was_answered = true;
                if let Some(advertised) = Addresses::from_bytes(&answer) {
                    root.add_addresses(&advertised);
                    self.state = State::Confirmed;
                }
            }
            (State::Resolving(resolver), _) => {
                resolver.poll()?.into_iter().for_each(|address| root.add_address(address));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn watch<'w>(&'w self, watch: &mut PollSet<'w>) {
        match &self.state {
            State::Asking { address_server, .. } => address_server.watch(watch),
            State::Resolving(resolver) => resolver.watch(watch),
            State::Idle => watch.wake_in(self.pause.left()),
            State::Confirmed | State::Complete => {}
        }
    }

    /// What has kept this client from its callee, if the network may be to blame.
    pub fn diagnosis(&self, callee: &Connector) -> Option<String> {
        let advice = self.participant.settings.network_advice();
        match &self.state {
            State::Asking { address_server, was_answered: false } => {
                address_server_diagnosis(address_server, &advice)
            }
            State::Resolving(resolver) if let Some(diagnosis) = resolver.diagnosis() => Some(diagnosis),
            _ => callee
                .describe_routes()
                .map(|describe_routes| format!("it cannot be reached ({describe_routes}); {advice}")),
        }
    }
}

pub(super) fn address_server_diagnosis(address_server: &Connector, advice: &str) -> Option<String> {
    let describe_routes = address_server.describe_routes()?;
    Some(format!(
        "ranks on different hosts meet through the id's maker, which has ended, has served the id already, \
         or cannot be reached ({describe_routes}); {advice}"
    ))
}
