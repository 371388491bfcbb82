//! The exchange behind a [`UniqueId`].
//!
//! Rank 0, the root, listens on a Unix socket named after the id. The socket is in the abstract namespace,
//! so it needs no file and no network interface. Unless the id is local, the root listens on TCP too, at
//! a port that the id names, or that clients on other hosts learn from the [`address_server`] of the id's maker.
//!
//! The root gives each client a place in a [`tree`], over which the exchanges then run.

mod address_server;
mod client;
mod connector;
mod discovery;
mod frame;
#[cfg(fuzzing)]
pub mod fuzz;
mod handshake;
mod link;
mod listener;
mod network;
mod proof;
mod resolver;
mod root;
mod root_address;
#[cfg(test)]
mod tests;
mod tree;
mod user;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use oxccl_backend::transport::Key;
use oxccl_backend::{ErrorKind, Result};

use super::startup::{Abort, Exchange};
use crate::bootstrap::id::{RootLocation, encryption_needs_secret};
use crate::config::deadline::Deadline;
use crate::{Settings, UniqueId};
use tree::Tree;

/// The least time for which an unused id stays good across hosts.
const ID_LIFETIME: Duration = Duration::from_secs(60 * 60);

/// What one rank brings to a start-up.
#[derive(Clone, Copy)]
struct Participant<'a> {
    id: &'a UniqueId,
    rank: usize,
    size: usize,
    settings: &'a Settings,
    deadline: Deadline,
    abort: Option<&'a Arc<Abort>>,
    /// What ranks prove to each other.
    secret: u128,
    /// Anyone could work that out, so both ends of each link must be this user, on this host.
    is_one_user: bool,
}

impl<'a> Participant<'a> {
    fn new(id: &'a UniqueId, rank: usize, size: usize, settings: &'a Settings, deadline: Deadline) -> Self {
        let (secret, is_one_user) = (id.ranks_secret(), id.admits_only_its_user(settings));
        Self { id, rank, size, settings, deadline, abort: None, secret, is_one_user }
    }

    /// The secret that a caller must prove which gives this name for its id. Ranks that are given rank 0's
    /// host may spell it differently, and so differ in the name.
    fn secret_for(&self, name: u64) -> Option<u128> {
        (name == self.id.name || matches!(self.id.root_location, RootLocation::At { .. }))
            .then_some(self.secret)
    }
}

pub(crate) struct Rendezvous {
    tree: Tree,
    key: Key,
    own_ip: IpAddr,
}

impl Rendezvous {
    /// Makes a local id good for other hosts too, if any could reach this one.
    pub fn announce(id: UniqueId, settings: &Settings) -> Result<UniqueId> {
        let advertised = address_server::register(&id, settings, settings.timeout.max(ID_LIFETIME))?;
        Ok(UniqueId { root_location: advertised.map_or(RootLocation::Local, RootLocation::AskMaker), ..id })
    }

    /// Stops answering for an id that this process has announced.
    pub fn retire(id: &UniqueId) {
        address_server::retire(id);
    }

    /// Returns once every rank has come.
    pub fn meet(
        id: &UniqueId,
        rank: usize,
        size: usize,
        settings: &Settings,
        deadline: Deadline,
        abort: Option<&Arc<Abort>>,
    ) -> Result<Self> {
        if settings.encrypts && !id.has_secret() {
            return Err(encryption_needs_secret());
        }
        let participant = Participant { abort, ..Participant::new(id, rank, size, settings, deadline) };
        let chosen_ip = network::chosen_ips(settings)?.map(|ips| ips[0]);
        let listener = if rank == 0 { network::listen_locally(&network::socket_name(id, 0))? } else { None };
        let (tree, start) = match listener {
            Some(listener) => root::gather(participant, listener)?,
            // A second rank 0 goes as a client, so that the first tells every rank of it.
            None => client::enter(participant).map_err(|error| match id.root_location {
                RootLocation::At { port, .. } if rank == 0 && error.kind() == ErrorKind::InvalidArgument => {
                    network::port_in_use(port)
                }
                _ => error,
            })?,
        };
        let key = handshake::key(participant.secret, &start.nonce);
        Ok(Self { tree, key, own_ip: chosen_ip.unwrap_or(start.ip()) })
    }
}

impl Exchange for Rendezvous {
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        self.tree.all_gather(own).inspect_err(|error| self.tree.report(error))
    }

    fn key(&self) -> Key {
        self.key
    }

    fn own_ip(&self) -> IpAddr {
        self.own_ip
    }

    fn check(&self) -> Result<()> {
        self.tree.check_abort()
    }
}
