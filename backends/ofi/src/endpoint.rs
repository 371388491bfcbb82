//! Opening a rank's endpoint, and turning it into a transport.

use std::env;
use std::net::IpAddr;

use oxccl_backend::transport::{Endpoint, Key, Transport};
use oxccl_backend::{Error, Result, error};

use crate::choice::{choose, uses_sockets};
use crate::domain::{Domain, Port};
use crate::guest::Manners;
use crate::library::{Library, Offer, Offers};
use crate::memory::Registry;
use crate::peers::{self, Peers, Tags};
use crate::quirks::Quirks;
use crate::resources::{Owner, Resources};
use crate::slots::Slots;
use crate::transport::OfiTransport;

/// The most sends, and the most receives, that one stream has pending.
const MAX_DEPTH: usize = 1024;

/// How to choose and use a provider. libfabric's own variables, such as `FI_PROVIDER`, apply as well.
#[derive(Clone, Debug)]
pub struct Options {
    /// Providers that run over IP sockets listen here, and nowhere else.
    pub address: IpAddr,
    /// Takes only a real fabric: nothing that runs over sockets or shared memory.
    pub fast_only: bool,
    /// The rank's index on its host. Ranks take the NICs in turn.
    pub local_rank: usize,
    /// The NICs to choose from, separated by commas. A name may end in `*`.
    pub nics: Option<String>,
    /// Registers memory even if the provider does not ask for it, so that tests take a real fabric's path.
    pub always_register: bool,
}

impl Options {
    /// Takes any provider and NIC.
    pub fn new(address: IpAddr) -> Self {
        Self { address, fast_only: false, local_rank: 0, nics: None, always_register: false }
    }
}

/// A libfabric endpoint that does not know its peers yet.
pub struct OfiEndpoint {
    pub(crate) owner: Owner,
    provider: String,
    description: String,
    address: Vec<u8>,
}

impl OfiEndpoint {
    /// Loads libfabric and opens the best provider. The error says in one line why there is none.
    pub fn open(options: &Options) -> Result<Self> {
        Self::open_with(options, Quirks::of, MAX_DEPTH)
    }

    pub(crate) fn open_with(options: &Options, quirks_of: fn(&str) -> Quirks, depth: usize) -> Result<Self> {
        let _manners = Manners::keep();
        let library = Library::get()?;
        let (offers, offer) = select(library, options)?;
        let mut place = format!("provider {} on {}", offer.provider, offer.nic);
        if uses_sockets(&offer) {
            place += &format!(" ({})", options.address);
        }
        let in_place = |cause: Error| Error::new(cause.kind(), format!("{cause}, with {place}"));

        let quirks = quirks_of(&offer.provider);
        // SAFETY: the offer is one of the list.
        let domain = unsafe { Domain::open(offers, &offer, quirks, options.always_register, depth) }
            .map_err(in_place)?;
        // SAFETY: the ports are dropped before the domain, here and in `Resources`.
        let ports = (0..quirks.endpoints()).map(|_| unsafe { Port::open(&domain, &offer) }.map_err(in_place));
        let ports = ports.collect::<Result<Vec<_>>>()?;
        let address = peers::encode(domain.dialect, &ports).map_err(in_place)?;

        let memory = if domain.registers() { ", registered memory" } else { "" };
        let description = format!("{}, {place}{memory}", library.name());
        let slots = Slots::new(domain.depth);
        let resources = Resources { ports, registry: Registry::default(), domain, slots, quirks };
        Ok(Self { owner: Owner::new(resources, &address), provider: offer.provider, description, address })
    }

    /// The provider's name, such as `verbs;ofi_rxm`. All ranks must have the same.
    pub fn provider(&self) -> &str {
        &self.provider
    }
}

/// The providers of reliable tagged messages on this host. It loads libfabric.
pub fn providers() -> Result<Vec<String>> {
    let _manners = Manners::keep();
    let mut providers: Vec<_> =
        Library::get()?.offers(None)?.list().into_iter().map(|offer| offer.provider).collect();
    providers.sort();
    providers.dedup();
    Ok(providers)
}

/// The offer to open, with the list that it is part of.
fn select(library: &'static Library, options: &Options) -> Result<(Offers, Offer)> {
    let refusal = |reason: String| refusal(library, &reason);
    let offers = library.offers(None)?;
    let best = choose(&offers.list(), options).map_err(refusal)?.clone();
    if !uses_sockets(&best) {
        return Ok((offers, best));
    }
    let offers = library.offers(Some(options.address))?;
    match offers.list().into_iter().find(|offer| offer.provider == best.provider) {
        Some(bound) => Ok((offers, bound)),
        None => Err(refusal(format!("cannot use provider {} on {}", best.provider, options.address))),
    }
}

pub(crate) fn refusal(library: &Library, reason: &str) -> Error {
    match env::var("FI_PROVIDER") {
        Ok(providers) => error!(System, "{} {reason} (FI_PROVIDER is {providers:?})", library.name()),
        Err(_) => error!(System, "{} {reason}", library.name()),
    }
}

impl Endpoint for OfiEndpoint {
    fn describe(&self) -> String {
        self.description.clone()
    }

    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn connect(self: Box<Self>, rank: usize, addresses: &[&[u8]], key: Key) -> Result<Box<dyn Transport>> {
        let mut owner = self.owner;
        let mut peers = Peers::decode(owner.domain.dialect, owner.ports.len(), addresses)?;
        owner.hold_neighbours(addresses)?;
        if !owner.quirks.meets_peers_late {
            for port in 0..owner.ports.len() {
                for peer in 0..addresses.len() {
                    peers.resolve(peer, &owner.ports, port)?;
                }
            }
        }
        Ok(Box::new(OfiTransport::new(owner, peers, Tags::new(key), Some(rank))))
    }
}
