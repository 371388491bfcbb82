//! What is compiled in: the backends, and tracing.

pub(crate) mod inventory;

use std::net::IpAddr;
use std::sync::Arc;

use oxccl_backend::transport::{Endpoint, Locality};
use oxccl_backend::{Device, PciAddress, Result, error};
use oxccl_os::net::interfaces;

pub(crate) use oxccl_cpu::{
    Allowance, Caches, Cpu as Host, Decompression, Elements, Isa, Remote, work_alone,
};
pub(crate) use oxccl_gpu::{convert_on_host, reduce_on_host};
#[cfg(feature = "mpi")]
pub(crate) use oxccl_mpi as mpi;
/// The transport inside a host. It is chosen when compiling, since a short call cannot afford a virtual call for a flag.
pub(crate) use oxccl_shm as shm;
/// It carries the control links, whichever transport carries the data.
pub(crate) use oxccl_tcp as tcp;

#[cfg(feature = "cuda")]
pub use oxccl_cuda as cuda;
#[cfg(feature = "level-zero")]
pub use oxccl_level_zero as level_zero;
#[cfg(feature = "opencl")]
pub use oxccl_opencl as opencl;

use crate::Settings;
use crate::config::format::quoted;
use crate::config::settings::{Setting, switch};
use crate::plan::Link;

/// Keeps an item only in a build with MPI.
macro_rules! with_mpi {
    ($item:item) => {
        #[cfg(feature = "mpi")]
        $item
    };
}
pub(crate) use with_mpi;

/// The backends that every build has: one for host memory, and one between the ranks of a host.
const HOST_NAME: &str = "cpu";
const LOCAL_TRANSPORT_NAME: &str = "shm";

/// The transports between hosts. Unless one is named, those that are `automatic` are tried in order.
pub(crate) static NETWORKS: &[Network] = &[
    Network { detect: detect_ofi, needs_proof: true, ..Network::new("ofi", ABOUT_OFI, open_ofi) },
    Network { can_encrypt: true, ..Network::new("tcp", ABOUT_TCP, open_tcp) },
    Network { automatic: false, survives_deaths: false, ..Network::new("mpi", ABOUT_MPI, open_mpi) },
];

/// The backends of devices. Each opens its vendor's library only when it is asked to list them.
static DEVICES: &[(&str, ListDevices)] = &[
    #[cfg(feature = "cuda")]
    ("cuda", oxccl_cuda::devices),
    #[cfg(feature = "level-zero")]
    ("level-zero", oxccl_level_zero::devices),
    #[cfg(feature = "opencl")]
    ("opencl", oxccl_opencl::devices),
];

/// The backends' own settings. They keep their values in [`Options`].
pub(crate) static SETTINGS: &[Setting] = &[
    Setting {
        name: NICS,
        meaning: "the NICs among which libfabric chooses",
        accepts: || "auto, or names and patterns such as mlx5_0,mlx5_2, cxi* or ^mlx5_1".into(),
        parse: |settings, text| {
            settings.backends.ofi_nics = (!text.eq_ignore_ascii_case("auto")).then(|| text.into());
            Some(())
        },
        show: |settings| settings.backends.ofi_nics.as_deref().map_or("auto".into(), quoted),
    },
    switch!(
        "OXCCL_OFI_FORCE_REGISTRATION",
        backends.ofi_register,
        "whether memory is registered with libfabric even if the provider does not ask for it"
    ),
    switch!(
        "OXCCL_OFI_DEVICE_MEMORY",
        backends.ofi_device_memory,
        "whether a NIC reads and writes device memory, where libfabric can"
    ),
];

/// The setting that chooses among a host's NICs.
pub(crate) const NICS: &str = "OXCCL_OFI_NICS";

#[derive(Clone)]
pub(crate) struct Options {
    ofi_nics: Option<String>,
    ofi_register: bool,
    ofi_device_memory: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { ofi_nics: None, ofi_register: false, ofi_device_memory: true }
    }
}

type ListDevices = fn() -> Result<Vec<Arc<dyn Device>>>;

pub(crate) const HAS_HELPERS: bool = cfg!(feature = "rayon");
pub(crate) const CAN_TRACE: bool = cfg!(feature = "trace");

/// Whether a communicator can span hosts.
pub(crate) const HAS_NETWORK: bool =
    cfg!(any(not(feature = "one-host"), feature = "encryption", feature = "mpi", feature = "ofi"));

/// Whether a rank can use streams and device memory. Its peers in other builds may do so in any case.
pub(crate) const HAS_DEVICES: bool =
    cfg!(any(not(feature = "cpu-only"), feature = "cuda", feature = "level-zero", feature = "opencl"));

pub(crate) const NO_DEVICES: &str =
    "this build of oxccl is for host memory only (it has the feature cpu-only)";

#[inline(always)]
pub(crate) fn require_devices() -> Result<()> {
    if HAS_DEVICES { Ok(()) } else { Err(error!(InvalidArgument, "{NO_DEVICES}")) }
}

/// The most networks that are ever tried: those that are `automatic`.
pub(crate) const MAX_CANDIDATES: usize = {
    let (mut count, mut rest) = (0, NETWORKS);
    while let [network, others @ ..] = rest {
        (count, rest) = (count + network.automatic as usize, others);
    }
    count
};

pub(crate) struct Network {
    pub name: &'static str,
    automatic: bool,
    /// It can go on without one of its processes, so a communicator can shrink.
    survives_deaths: bool,
    about: &'static str,
    /// Fails if this host lacks its hardware. It is asked only if no network has been named.
    pub detect: fn() -> Result<()>,
    pub open: fn(&Site<'_>) -> Result<Opened>,
    /// It may not reach the hosts that the ranks' own addresses do, so its endpoints are asked to prove it.
    pub needs_proof: bool,
    pub can_encrypt: bool,
}

impl Network {
    const fn new(name: &'static str, about: &'static str, open: fn(&Site<'_>) -> Result<Opened>) -> Self {
        Self {
            name,
            automatic: true,
            survives_deaths: true,
            about,
            detect: || Ok(()),
            open,
            needs_proof: false,
            can_encrypt: false,
        }
    }
}

/// What a network needs to open an endpoint.
pub(crate) struct Site<'a> {
    #[cfg_attr(not(feature = "ofi"), expect(dead_code, reason = "no other network has settings here"))]
    pub settings: &'a Settings,
    /// An address that peers are known to reach.
    #[cfg_attr(not(feature = "ofi"), expect(dead_code, reason = "no other network binds to it"))]
    pub own_ip: IpAddr,
    /// The communicator's place on the process's TCP node.
    pub member: &'a Result<tcp::Member>,
    #[cfg_attr(not(feature = "ofi"), expect(dead_code, reason = "no other network chooses among NICs"))]
    pub index_on_host: usize,
    /// One for each rank of this host.
    #[cfg_attr(not(feature = "ofi"), expect(dead_code, reason = "no other network chooses among NICs"))]
    pub localities: Vec<Locality>,
}

pub(crate) struct Opened {
    pub endpoint: Box<dyn Endpoint>,
    /// Of 1 to 32 bytes. Two endpoints can communicate if it is the same, as a libfabric provider's name is.
    pub flavour: String,
    /// The costs by which algorithms are chosen. They must follow from the flavour, which all ranks share.
    pub link: Link,
}

const ABOUT_OFI: &str =
    if cfg!(feature = "ofi") { "libfabric, opened at run time" } else { "libfabric is not in this build" };

fn detect_ofi() -> Result<()> {
    #[cfg(feature = "ofi")]
    return oxccl_ofi::require_fast_fabric();
    #[cfg(not(feature = "ofi"))]
    Err(error!(System, "{ABOUT_OFI}"))
}

#[cfg(feature = "ofi")]
fn open_ofi(site: &Site<'_>) -> Result<Opened> {
    let endpoint = oxccl_ofi::OfiEndpoint::open(&oxccl_ofi::Options {
        address: site.own_ip,
        fast_only: site.settings.transport.is_none(),
        localities: site.localities.clone(),
        local_rank: site.index_on_host,
        nics: site.settings.backends.ofi_nics.clone(),
        always_register: site.settings.backends.ofi_register,
        device_memory: site.settings.backends.ofi_device_memory,
    })?;
    let has_sockets =
        ["tcp", "udp", "net", "sockets"].iter().any(|name| endpoint.provider().starts_with(name));
    let link = if has_sockets { Link::SOCKETS } else { Link::RDMA };
    Ok(Opened { link, flavour: endpoint.provider().into(), endpoint: Box::new(endpoint) })
}

/// The network is listed without the feature too, so that builds with and without it can agree on another.
#[cfg(not(feature = "ofi"))]
fn open_ofi(_: &Site<'_>) -> Result<Opened> {
    Err(error!(System, "{ABOUT_OFI}"))
}

const ABOUT_TCP: &str =
    if tcp::encryption::IS_AVAILABLE { "IPv4 and IPv6, encrypted on request" } else { "IPv4 and IPv6" };

fn open_tcp(site: &Site<'_>) -> Result<Opened> {
    // The list names this function in every build.
    if !HAS_NETWORK {
        unreachable!("a job across hosts has been refused");
    }
    let endpoint = tcp::TcpEndpoint::new(site.member.as_ref().map_err(Clone::clone)?);
    Ok(Opened { endpoint: Box::new(endpoint), flavour: "tcp".into(), link: Link::SOCKETS })
}

const ABOUT_MPI: &str = if cfg!(feature = "mpi") { "the application's MPI" } else { "not in this build" };

fn open_mpi(_: &Site<'_>) -> Result<Opened> {
    #[cfg(feature = "mpi")]
    return Ok(Opened {
        endpoint: Box::new(mpi::MpiEndpoint::open()?),
        flavour: "mpi".into(),
        link: Link::RDMA,
    });
    #[cfg(not(feature = "mpi"))]
    Err(error!(InvalidUsage, "oxccl was built without MPI: build the crate with `--features mpi`"))
}

/// The networks to try, the best first.
pub(crate) fn candidates(settings: &Settings) -> impl Iterator<Item = &'static Network> {
    NETWORKS
        .iter()
        .filter(|network| settings.transport.map_or(network.automatic, |name| name == network.name))
}

/// The names that [`devices`] takes in this build.
pub fn device_backends() -> impl Iterator<Item = &'static str> {
    DEVICES.iter().map(|&(name, _)| name)
}

/// The devices of a backend such as `level-zero` or `opencl`, each in a context of the library's own. If
/// there are none, the error says what to install.
pub fn devices(backend: &str) -> Result<Vec<Arc<dyn Device>>> {
    let letters = |name: &str| name.replace(['-', '_', ' '], "").to_ascii_lowercase();
    match DEVICES.iter().find(|(name, _)| letters(name) == letters(backend)) {
        Some((_, list)) => list(),
        None if DEVICES.is_empty() => Err(error!(InvalidArgument, "this build has no backend for devices")),
        None => {
            let names: Vec<_> = device_backends().collect();
            Err(error!(
                InvalidArgument,
                "{backend:?} is not a backend for devices: this build has {}",
                names.join(", ")
            ))
        }
    }
}

/// The GPU that this thread has chosen with its driver. It loads no library.
pub(crate) fn current_device() -> Option<PciAddress> {
    #[cfg(feature = "cuda")]
    return cuda::Device::current().ok()??.shared().pci_address();
    #[cfg(not(feature = "cuda"))]
    None
}

/// Fails if the network cannot go on without one of its processes.
pub(crate) fn require_survival(settings: &Settings) -> Result<()> {
    match candidates(settings).find(|network| !network.survives_deaths) {
        Some(Network { name, .. }) => {
            Err(error!(InvalidUsage, "a communicator cannot shrink over the {name} transport"))
        }
        None => Ok(()),
    }
}

/// It loads libfabric.
fn fabric_providers() -> Result<Vec<String>> {
    #[cfg(feature = "ofi")]
    return oxccl_ofi::providers();
    #[cfg(not(feature = "ofi"))]
    Err(error!(System, "{ABOUT_OFI}"))
}
