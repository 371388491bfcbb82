//! Opening a rank's endpoint, and turning it into a transport.

use std::env;
use std::net::IpAddr;

use oxccl_backend::transport::{Endpoint, Key, Transport};
use oxccl_backend::{Error, Result, error};

use crate::domain::{Domain, Port};
use crate::library::{Info, InfoList, Library};
use crate::memory::Registry;
use crate::peers::{self, Peers, Tags};
use crate::process_guard::ProcessGuard;
use crate::quirks::Quirks;
use crate::resources::{Owner, Resources};
use crate::selection::{choose, uses_sockets};
use crate::slots::Slots;
use crate::transport::OfiTransport;

/// The most sends, and the most receives, that one stream has pending.
const MAX_DEPTH: usize = 1024;

/// How to choose and use a provider. libfabric's own variables, such as `FI_PROVIDER`, apply as well.
#[derive(Clone, Debug)]
pub struct Options {
    /// Providers that run over IP sockets listen here, and nowhere else.
    pub address: IpAddr,
    /// Accepts only a hardware fabric: nothing that runs over sockets or shared memory.
    pub fast_only: bool,
    /// The rank's index on its host. NICs are assigned to ranks round-robin.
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
        let _guard = ProcessGuard::new();
        let library = Library::get()?;
        let (infos, info) = select(library, options)?;
        let mut location = format!("provider {} on {}", info.provider, info.nic);
        if uses_sockets(&info) {
            location += &format!(" ({})", options.address);
        }
        let with_location = |cause: Error| Error::new(cause.kind(), format!("{cause}, with {location}"));

        let quirks = quirks_of(&info.provider);
        // SAFETY: `info` is an entry of `infos`.
        let domain = unsafe { Domain::open(infos, &info, quirks, options.always_register, depth) }
            .map_err(with_location)?;
        // SAFETY: the ports are dropped before the domain, here and in `Resources`.
        let ports =
            (0..quirks.endpoints()).map(|_| unsafe { Port::open(&domain, &info) }.map_err(with_location));
        let ports = ports.collect::<Result<Vec<_>>>()?;
        let address = peers::encode(domain.wire_format, &ports).map_err(with_location)?;

        let memory = if domain.registers() { ", registered memory" } else { "" };
        let description = format!("{}, {location}{memory}", library.name());
        let slots = Slots::new(domain.depth);
        let resources = Resources { ports, registry: Registry::default(), domain, slots, quirks };
        Ok(Self { owner: Owner::new(resources, &address), provider: info.provider, description, address })
    }

    /// The provider's name, such as `verbs;ofi_rxm`. All ranks must have the same.
    pub fn provider(&self) -> &str {
        &self.provider
    }
}

/// The providers of reliable tagged messages on this host. It loads libfabric.
pub fn providers() -> Result<Vec<String>> {
    let _guard = ProcessGuard::new();
    let mut providers: Vec<_> =
        Library::get()?.infos(None)?.list().into_iter().map(|info| info.provider).collect();
    providers.sort();
    providers.dedup();
    Ok(providers)
}

/// The entry to open, and the list that owns it.
fn select(library: &'static Library, options: &Options) -> Result<(InfoList, Info)> {
    let refusal = |reason: String| refusal(library, &reason);
    let infos = library.infos(None)?;
    let best = choose(&infos.list(), options).map_err(refusal)?.clone();
    if !uses_sockets(&best) {
        return Ok((infos, best));
    }
    let infos = library.infos(Some(options.address))?;
    match infos.list().into_iter().find(|info| info.provider == best.provider) {
        Some(bound) => Ok((infos, bound)),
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
        let mut peers = Peers::decode(owner.domain.wire_format, owner.ports.len(), addresses)?;
        owner.retain_local_peers(addresses)?;
        if !owner.quirks.allows_lazy_insert {
            for port in 0..owner.ports.len() {
                for peer in 0..addresses.len() {
                    peers.resolve(peer, &owner.ports, port)?;
                }
            }
        }
        Ok(Box::new(OfiTransport::new(owner, peers, Tags::new(key), Some(rank))))
    }
}
