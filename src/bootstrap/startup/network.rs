//! The part of a start-up that only several hosts need: choosing a transport, and linking the ranks.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::config::backends::shm::Ticket;
use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::{Endpoint, Key, MAX_ADDRESS, Transport};
use oxccl_backend::{Error, ErrorKind, Result, error};
use oxccl_os::net::{self, Socket, WireAddress};

use super::text::Text;
use super::{Exchange, Joiner, Setback, SharedMemory, all_gather};
use crate::Settings;
use crate::config::backends::{self, MAX_CANDIDATES, Opened, Site};
use crate::config::log::{Level, log};
use crate::control::{self, Control, Departure, Directory};
use crate::plan::{Hosts, Topology};

/// What a rank has for reaching other hosts.
pub(crate) struct Network {
    pub topology: Arc<Topology>,
    pub transport: Box<dyn Transport>,
    pub control: control::Running,
    pub own_ip: IpAddr,
    pub description: String,
}

impl Network {
    /// Follows a start-up that has succeeded on every rank.
    pub(super) fn open(&self, &Settings { timeout, warn_after, .. }: &Settings) {
        self.control.control.set_departure(Departure { drain: self.transport.drain(), timeout, warn_after });
    }
}

/// How to reach one rank.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Contact {
    /// From the first rank of a host, for its segment.
    ticket: Ticket,
    control: WireAddress,
    padding: [u8; 6],
    endpoints: [Listing; MAX_CANDIDATES],
}

/// One of the transports that a rank has tried.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Listing {
    /// Ranks can talk if this is the same. Empty if the transport is of no use.
    flavour: Text<32>,
    /// The address, or why there is none.
    detail: Text<200>,
}

/// Everything is open, and every address is known.
pub(super) struct Plan {
    rank: usize,
    hosts: Hosts,
    contacts: Vec<Contact>,
    listener: Result<Option<Socket>>,
    endpoint: Option<Box<dyn Endpoint>>,
    /// Which of each rank's listings is for that endpoint.
    chosen: usize,
    key: Key,
    own_ip: IpAddr,
    description: String,
}

/// Opens the transports that may serve, and takes the first that every rank has. Every rank fails if
/// there is none.
pub(super) fn exchange_addresses(
    exchange: &mut dyn Exchange,
    joiner: &Joiner<'_>,
    hosts: Hosts,
    ticket: Ticket,
) -> Result<Plan> {
    const { assert!(MAX_ADDRESS < 200) };
    let (rank, settings, own_ip) = (joiner.rank, joiner.settings, exchange.own_ip());
    let mut own = Contact { ticket, ..Contact::zeroed() };
    let listener = net::listen(own_ip, settings.ports.clone()).map(|(listener, address)| {
        own.control = address.into();
        Some(listener)
    });
    let site = Site { settings, own_ip, index_on_host: hosts.place(rank).1 };
    let mut candidates: Vec<_> =
        backends::candidates(settings).map(|network| (network.name, (network.open)(&site))).collect();
    for ((_, opened), listing) in candidates.iter().zip(&mut own.endpoints) {
        *listing = match opened {
            Ok(Opened { endpoint, flavour }) => {
                Listing { flavour: Text::new(flavour), detail: Text::of_bytes(&endpoint.address()) }
            }
            Err(error) => Listing { flavour: Text::new(""), detail: Text::new(error.message()) },
        };
    }
    let contacts = all_gather(exchange, own)?;

    let level = if rank == 0 { Level::Info } else { Level::Debug };
    let mut objection = String::new();
    for (chosen, (name, opened)) in candidates.drain(..).enumerate() {
        match (find_objection(&contacts, chosen), opened) {
            (None, Ok(Opened { endpoint, .. })) => {
                let (others, description) = (hosts.count() - 1, format!("{name}: {}", endpoint.describe()));
                let plural = if others == 1 { "" } else { "s" };
                log!(level, "rank {rank} reaches {others} other host{plural} by {description}");
                return Ok(Plan {
                    rank,
                    hosts,
                    contacts,
                    listener,
                    endpoint: Some(endpoint),
                    chosen,
                    key: exchange.key(),
                    own_ip,
                    description,
                });
            }
            (reason, _) => {
                objection = format!("the {name} transport is of no use: {}", reason.unwrap_or_default())
            }
        }
        log!(level, "{objection}");
    }
    Err(Error::new(ErrorKind::System, objection))
}

fn find_objection(contacts: &[Contact], candidate: usize) -> Option<String> {
    let listing = |rank: usize| &contacts[rank].endpoints[candidate];
    if let Some(rank) = (0..contacts.len()).find(|&rank| listing(rank).flavour.bytes().is_empty()) {
        return Some(format!("on rank {rank}, {}", listing(rank).detail.read()));
    }
    let other = (0..contacts.len()).find(|&rank| listing(rank).flavour != listing(0).flavour)?;
    Some(format!(
        "rank 0 has {}, but rank {other} has {}",
        listing(0).flavour.read(),
        listing(other).flavour.read()
    ))
}

impl Plan {
    /// The first rank of this host, and the ticket for its segment.
    pub fn leader(&self) -> (usize, Ticket) {
        let leader = self.hosts.members(self.hosts.place(self.rank).0)[0];
        (leader, self.contacts[leader].ticket)
    }

    pub fn connect(
        &mut self,
        exchange: &dyn Exchange,
        joiner: &Joiner<'_>,
        seat: Result<SharedMemory, Setback>,
    ) -> Result<(SharedMemory, Option<Network>), Setback> {
        let Self { rank, ref contacts, key, own_ip, .. } = *self;
        // Even a rank with no seat does this, since a transport may wait for all ranks.
        let addresses: Vec<_> =
            contacts.iter().map(|contact| contact.endpoints[self.chosen].detail.bytes()).collect();
        let transport = self.endpoint.take().expect("it connects once").connect(rank, &addresses, key);
        let (listener, transport, seat) =
            (self.listener.as_mut().map_err(|error| error.clone())?, transport?, seat?);

        let addresses: Vec<SocketAddr> =
            contacts.iter().map(|contact| contact.control.seen_from(own_ip)).collect();
        if let Some(deaf) = addresses.iter().position(|address| address.port() == 0) {
            // That rank's own verdict says why.
            return Err(Setback::CutOff(error!(System, "rank {deaf} cannot listen")));
        }
        let settings = joiner.settings;
        let directory = Directory { rank, addresses, key, host_timeout: settings.host_timeout };
        let listener = listener.take().expect("it connects once");
        let keep_waiting = |peer| joiner.keep_waiting(exchange, peer);
        let control = Control::start(
            listener,
            directory,
            Arc::clone(&seat.segment),
            &settings.network_advice(),
            &keep_waiting,
        )?;
        let topology =
            Arc::new(Topology::new(std::mem::take(&mut self.hosts), settings.chunk, settings.reproducible));
        let description = std::mem::take(&mut self.description);
        Ok((seat, Some(Network { topology, transport, control, own_ip, description })))
    }
}
