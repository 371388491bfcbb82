//! The part of a start-up that only several hosts need: choosing a transport, and linking the ranks.

use std::net::IpAddr;
use std::sync::{Arc, Once, OnceLock};

use crate::config::backends::shm::Ticket;
use crate::config::if_built::IfNetwork;
use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::{Endpoint, Key, Locality, MAX_ADDRESS, Transport};
use oxccl_backend::{Error, ErrorKind, Result, error};

use super::interfaces::other_ips;
use super::text::Text;
use super::{Exchange, JoinError, Joiner, SharedMemory, all_gather};
use crate::Settings;
use crate::config::backends::{self, MAX_CANDIDATES, Opened, Site, tcp};
use crate::config::log::{Level, log};
use crate::config::settings::ENCRYPT;
use crate::control::{self, Control, Departure, Directory};
use crate::plan::{Hosts, Link, Topology};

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
pub(super) struct PeerAddresses {
    /// From the first rank of a host, for its segment.
    ticket: Ticket,
    control: tcp::Address,
    endpoints: [Candidate; MAX_CANDIDATES],
}

/// One of the transports that a rank has tried.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    /// Ranks can talk if this is the same. Empty if the transport is of no use.
    flavour: Text<32>,
    /// The address, or why there is none.
    detail: Text<200>,
}

impl Candidate {
    fn of(opened: &Result<Opened>) -> Self {
        match opened {
            Ok(Opened { endpoint, flavour, .. }) => {
                Self { flavour: Text::new(flavour), detail: Text::of_bytes(&endpoint.address()) }
            }
            Err(error) => Self { flavour: Text::new(""), detail: Text::new(error.message()) },
        }
    }
}

/// Why this process has fallen back from a network whose hardware it has. Later start-ups do not wait for it again.
static FALLBACK: OnceLock<(&str, Error)> = OnceLock::new();

/// Everything is open, and every address is known.
pub(super) struct Plan {
    rank: usize,
    hosts: Hosts,
    peers: Vec<PeerAddresses>,
    member: Result<Option<tcp::Member>>,
    endpoint: Option<Box<dyn Endpoint>>,
    /// Which of each rank's candidates is for that endpoint.
    chosen: usize,
    link: Link,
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
    (localities, index_on_host): (Vec<Locality>, usize),
) -> Result<Plan> {
    const { assert!(MAX_ADDRESS < 200) };
    let (rank, settings, own_ip) = (joiner.rank, joiner.settings, exchange.own_ip());
    let mut own = PeerAddresses { ticket, ..PeerAddresses::zeroed() };
    let options = tcp::Options {
        ip: own_ip,
        other_ips: other_ips(settings, own_ip),
        ports: settings.ports.clone(),
        host_timeout: settings.host_timeout,
        encrypts: settings.encrypts,
    };
    let member = tcp::Member::new(&options, exchange.key()).inspect(|member| own.control = member.address());
    let site = Site { settings, own_ip, member: &member, index_on_host, localities };
    let open = |network: &'static backends::Network| {
        let detected = match FALLBACK.get() {
            _ if settings.encrypts && !network.can_encrypt => {
                Err(error!(InvalidUsage, "it cannot encrypt, and {ENCRYPT} is on"))
            }
            _ if settings.transport.is_some() => Ok(()),
            Some((name, cause)) if *name == network.name => Err(cause.clone()),
            _ => (network.detect)(),
        };
        (network, detected.is_ok(), detected.and_then(|()| (network.open)(&site)))
    };
    let candidates: Vec<_> = backends::candidates(settings).map(open).collect();
    own.endpoints
        .iter_mut()
        .zip(&candidates)
        .for_each(|(entry, (.., opened))| *entry = Candidate::of(opened));
    let mut peers = all_gather(exchange, own)?;

    let level = if rank == 0 { Level::Info } else { Level::Debug };
    let (mut rejection, last) = (String::new(), candidates.len() - 1);
    for (chosen, (&backends::Network { name, needs_proof, .. }, is_detected, mut opened)) in
        candidates.into_iter().enumerate()
    {
        if needs_proof && find_rejection(&peers, chosen).is_none() {
            opened = opened.and_then(|opened| prove(opened, rank, &hosts, &peers, chosen));
            let proved = all_gather(exchange, Candidate::of(&opened))?;
            peers.iter_mut().zip(proved).for_each(|(peer, candidate)| peer.endpoints[chosen] = candidate);
        }
        let reason = match (find_rejection(&peers, chosen), opened) {
            (None, Ok(Opened { endpoint, link, .. })) => {
                let (others, description) = (hosts.count() - 1, format!("{name}: {}", endpoint.describe()));
                let plural = if others == 1 { "" } else { "s" };
                log!(level, "rank {rank} reaches {others} other host{plural} by {description}");
                let is_loopback = peers.iter().all(|peer| peer.control.listener().ip().is_loopback());
                let link = if link == Link::SOCKETS && !is_loopback { Link::ETHERNET } else { link };
                let (member, endpoint, key) = (member.map(Some), Some(endpoint), exchange.key());
                return Ok(Plan {
                    rank,
                    hosts,
                    peers,
                    member,
                    endpoint,
                    chosen,
                    link,
                    key,
                    own_ip,
                    description,
                });
            }
            (reason, _) => reason.unwrap_or_default(),
        };
        rejection = format!("the {name} transport is of no use: {reason}");
        let is_fallback =
            is_detected && chosen < last && FALLBACK.set((name, error!(System, "{reason}"))).is_ok();
        match is_fallback && rank == 0 {
            true => log!(Level::Warn, "{rejection}; a slower transport takes its place"),
            false => log!(level, "{rejection}"),
        }
    }
    Err(Error::new(ErrorKind::System, rejection))
}

/// Tries two ranks of the next host. Those pairs join all ranks, so if each pair can talk then all NICs are on one network.
fn prove(
    mut opened: Opened,
    rank: usize,
    hosts: &Hosts,
    peers: &[PeerAddresses],
    candidate: usize,
) -> Result<Opened> {
    let (host, index) = hosts.place(rank);
    let next = hosts.members((host + 1) % hosts.count());
    let partners = [index, index + 1].map(|index| next[index % next.len()]);
    if let Some(cause) = opened
        .endpoint
        .prove(&partners.map(|peer| (peer, peers[peer].endpoints[candidate].detail.bytes())))?
    {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| log!(Level::Warn, "rank {rank} goes on with fewer NICs: {cause}"));
    }
    Ok(opened)
}

fn find_rejection(peers: &[PeerAddresses], candidate: usize) -> Option<String> {
    let entry = |rank: usize| &peers[rank].endpoints[candidate];
    if let Some(rank) = (0..peers.len()).find(|&rank| entry(rank).flavour.bytes().is_empty()) {
        return Some(format!("on rank {rank}, {}", entry(rank).detail.read()));
    }
    let other = (0..peers.len()).find(|&rank| entry(rank).flavour != entry(0).flavour)?;
    Some(format!(
        "rank 0 has {}, but rank {other} has {}",
        entry(0).flavour.read(),
        entry(other).flavour.read()
    ))
}

impl Plan {
    /// The first rank of this host, and the ticket for its segment.
    pub fn leader(&self) -> (usize, Ticket) {
        let leader = self.hosts.members(self.hosts.place(self.rank).0)[0];
        (leader, self.peers[leader].ticket)
    }

    pub fn connect(
        &mut self,
        exchange: &dyn Exchange,
        joiner: &Joiner<'_>,
        memory: Result<SharedMemory, JoinError>,
    ) -> Result<(SharedMemory, Option<IfNetwork<Network>>), JoinError> {
        let Self { rank, ref peers, key, own_ip, .. } = *self;
        // Even a rank that holds no liveness lock does this, since a transport may wait for all ranks.
        let addresses: Vec<_> = peers.iter().map(|peer| peer.endpoints[self.chosen].detail.bytes()).collect();
        let transport = self.endpoint.take().expect("it connects once").connect(rank, &addresses, key);
        let (member, transport, memory) =
            (self.member.as_mut().map_err(|error| error.clone())?, transport?, memory?);

        let addresses: Vec<_> = peers.iter().map(|peer| peer.control).collect();
        if let Some(deaf) = addresses.iter().position(|address| address.listener().port() == 0) {
            // That rank's own report says why.
            return Err(JoinError::CutOff(error!(System, "rank {deaf} cannot listen")));
        }
        let settings = joiner.settings;
        let directory = Directory { rank, addresses, host_timeout: settings.host_timeout };
        let member = member.take().expect("it connects once");
        let keep_waiting = |peer| joiner.keep_waiting(exchange, peer);
        let control = Control::start(
            member,
            directory,
            Arc::clone(&memory.segment),
            &settings.network_advice(),
            &keep_waiting,
        )?;
        let topology = Arc::new(Topology {
            compression: settings.compression,
            ..Topology::new(std::mem::take(&mut self.hosts), self.link, settings.chunk, settings.reproducible)
        });
        let description = std::mem::take(&mut self.description);
        Ok((memory, Some(IfNetwork::new(|| Network { topology, transport, control, own_ip, description }))))
    }
}
