//! The provider's endpoints behind one address: a listener and its connections, or one endpoint that reaches any peer.
//!
//! verbs and tcp get connections. libfabric would layer ofi_rxm on them, which (1.17 to 2.6) can crash after a peer's
//! death, buffers early messages without limit, locks some 64 MB, and never reports a connection that fails.

use std::mem;
use std::ptr::{null, null_mut};

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Result, error};

use super::domain::Domain;
use super::library::check;
use super::object::Object;
use super::sys::{self, fi_addr_t};

/// The most operations that are pending for one peer. It keeps a stopped peer from taking every buffer.
pub const LINK_DEPTH: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    /// A random number. Names are used again, and a connection is accepted only from a peer that knows this.
    pub id: u64,
    /// In the provider's format, and padded with zeroes, since the provider decides how much of it to read.
    name: [u8; 63],
    name_bytes: u8,
}

impl Address {
    pub fn new(id: u64, name: &[u8]) -> Option<Self> {
        let mut address = Self { id, name_bytes: name.len() as u8, ..Self::zeroed() };
        address.name.get_mut(..name.len())?.copy_from_slice(name);
        Some(address)
    }

    pub fn name(&self) -> &[u8] {
        &self.name[..self.name.len().min(self.name_bytes.into())]
    }
}

/// How to post an operation for one peer.
#[derive(Clone, Copy)]
pub struct Route {
    pub endpoint: *mut sys::fid_ep,
    pub target: fi_addr_t,
}

pub struct Connection {
    pub endpoint: Object<sys::fid_ep>,
    /// The id of the peer's address.
    pub remote: u64,
    pub was_dialled: bool,
}

/// Fields are closed in this order.
pub enum Endpoints {
    Connected { connections: Vec<Connection>, listener: Object<sys::fid_pep> },
    Connectionless { endpoint: Object<sys::fid_ep>, vector: Object<sys::fid_av> },
    Closed,
}

impl Endpoints {
    /// # Safety
    /// `domain` outlives the result, and is the one that its methods get.
    pub unsafe fn open(domain: &Domain) -> Result<(Self, Address)> {
        let (fabric, parent, info) = (domain.fabric.get(), domain.handle.get(), domain.info.raw);
        // SAFETY: guaranteed by the caller.
        unsafe {
            if let Some((_, events)) = &domain.connected {
                let listener = Object::open("open a listener", |out| {
                    ((*(*fabric).ops).passive_ep)(fabric, info, out, null_mut())
                })?;
                listener.bind("bind an event queue", events, 0)?;
                let calls = &*(*listener.get()).cm;
                check("listen", (calls.listen)(listener.get()))?;
                let address = address_of(listener.fid(), calls)?;
                return Ok((Self::Connected { connections: Vec::new(), listener }, address));
            }
            let mut attributes =
                sys::fi_av_attr { r#type: (*(*info).domain_attr).av_type, ..Default::default() };
            let vector = Object::open("open an address vector", |out| {
                ((*(*parent).ops).av_open)(parent, &mut attributes, out, null_mut())
            })?;
            let endpoint = Object::open("open an endpoint", |out| {
                ((*(*parent).ops).endpoint)(parent, info, out, null_mut())
            })?;
            endpoint.bind("bind an address vector", &vector, 0)?;
            endpoint.bind("bind a completion queue", &domain.completions, sys::FI_SEND | sys::FI_RECV)?;
            if domain.info.has_device_memory {
                // A call of CUDA's may wait for a kernel that waits for the transfer. verbs makes none.
                let (set, is_permitted) = ((*(*endpoint.get()).ops).setopt, false);
                let option = sys::FI_OPT_CUDA_API_PERMITTED;
                check(
                    "do without CUDA's calls",
                    set(endpoint.fid(), sys::FI_OPT_ENDPOINT, option, &is_permitted, 1),
                )?;
            }
            endpoint.enable("enable an endpoint")?;
            let address = address_of(endpoint.fid(), &*(*endpoint.get()).cm)?;
            Ok((Self::Connectionless { endpoint, vector }, address))
        }
    }

    /// The endpoint to which registered memory is bound, if there is only one.
    pub fn only(&self) -> Option<&Object<sys::fid_ep>> {
        match self {
            Self::Connectionless { endpoint, .. } => Some(endpoint),
            _ => None,
        }
    }

    pub fn connections(&self) -> &[Connection] {
        match self {
            Self::Connected { connections, .. } => connections,
            _ => &[],
        }
    }

    /// Starts to reach `peer`. With connections, the route comes with a later event. An error is libfabric's code.
    pub fn dial(&mut self, domain: &Domain, own: u64, peer: &Address) -> Result<Option<Route>, i32> {
        match self {
            Self::Connected { connections, .. } => {
                let (info, ids) = (domain.info.raw, [peer.id, own]);
                // SAFETY: the entry is the domain's own, and has its old destination back before the address goes.
                let endpoint = unsafe {
                    let old = ((*info).dest_addr, (*info).dest_addrlen);
                    ((*info).dest_addr, (*info).dest_addrlen) = (peer.name.as_ptr(), peer.name().len());
                    let endpoint = open_connection(domain, info);
                    ((*info).dest_addr, (*info).dest_addrlen) = old;
                    endpoint?
                };
                // SAFETY: the endpoint is open, and copies the name and the ids.
                code(unsafe {
                    let connect = (*(*endpoint.get()).cm).connect;
                    connect(endpoint.get(), peer.name.as_ptr(), ids.as_ptr().cast(), size_of_val(&ids))
                })?;
                connections.push(Connection { endpoint, remote: peer.id, was_dialled: true });
                Ok(None)
            }
            Self::Connectionless { endpoint, vector } => {
                let (vector, mut target) = (vector.get(), sys::FI_ADDR_NOTAVAIL);
                // SAFETY: the vector is open, and no provider's names are longer than its own, which fitted.
                let inserted = unsafe {
                    ((*(*vector).ops).insert)(vector, peer.name.as_ptr(), 1, &mut target, 0, null_mut())
                };
                if inserted != 1 || target == sys::FI_ADDR_NOTAVAIL {
                    return Err(libc::EADDRNOTAVAIL);
                }
                Ok(Some(Route { endpoint: endpoint.get(), target }))
            }
            Self::Closed => Err(libc::EBADF),
        }
    }

    pub fn listens_on(&self, fid: *mut sys::fid) -> bool {
        matches!(self, Self::Connected { listener, .. } if listener.fid() == fid)
    }

    /// Accepts a connection from `remote`, or rejects it if there is none. Returns whether it has accepted.
    ///
    /// # Safety
    /// `request` came with an event of this listener.
    pub unsafe fn answer(
        &mut self,
        domain: &Domain,
        request: *mut sys::fi_info,
        remote: Option<u64>,
    ) -> bool {
        let Self::Connected { connections, listener } = self else { return false };
        // SAFETY: guaranteed by the caller. Once an endpoint has been asked for, the request is the provider's.
        unsafe {
            let Some(remote) = remote else {
                ((*(*listener.get()).cm).reject)(listener.get(), (*request).handle, null(), 0);
                return false;
            };
            let Ok(endpoint) = open_connection(domain, request) else { return false };
            let is_accepted = ((*(*endpoint.get()).cm).accept)(endpoint.get(), null(), 0) == 0;
            connections.extend(is_accepted.then_some(Connection { endpoint, remote, was_dialled: false }));
            is_accepted
        }
    }

    /// Takes the connections with `remote`, or else all. Each closes when it is dropped.
    pub fn take_connections(&mut self, domain: &Domain, remote: Option<u64>) -> Vec<Connection> {
        let Self::Connected { connections, .. } = self else { return Vec::new() };
        let taken: Vec<_> =
            connections.extract_if(.., |each| remote.is_none_or(|id| id == each.remote)).collect();
        // A NIC forgets a closed connection's completions, and with them the shared receives that it took. This stops
        // the connection, so that they can be read first.
        for Connection { endpoint, .. } in taken.iter().filter(|_| !domain.quirks.is_tcp) {
            // SAFETY: the endpoint is open.
            unsafe { ((*(*endpoint.get()).cm).shutdown)(endpoint.get(), 0) };
        }
        taken
    }

    /// Ends every operation. `deregister` closes the regions that are bound to the endpoint: after it, since
    /// operations refer to them. But cxi (2.6) refuses to close an endpoint until they have gone.
    pub fn close(&mut self, deregister: impl FnOnce()) {
        let rest = match mem::replace(self, Self::Closed) {
            Self::Connectionless { endpoint, vector } => Some((endpoint.close().err(), vector)),
            _ => None,
        };
        deregister();
        drop(rest);
    }
}

/// # Safety
/// The domain has connected endpoints and outlives this one, and `info` describes one of them.
unsafe fn open_connection(domain: &Domain, info: *mut sys::fi_info) -> Result<Object<sys::fid_ep>, i32> {
    let (parent, (receives, events)) = (domain.handle.get(), domain.connected.as_ref().ok_or(libc::EINVAL)?);
    // SAFETY: guaranteed by the caller.
    unsafe {
        (*(*info).tx_attr).size = LINK_DEPTH;
        (*(*info).ep_attr).rx_ctx_cnt = sys::FI_SHARED_CONTEXT;
        let endpoint = Object::try_open(|out| ((*(*parent).ops).endpoint)(parent, info, out, null_mut()))?;
        let bind = (*(*endpoint.fid()).ops).bind;
        let queues =
            [(events.fid(), 0), (receives.fid(), 0), (domain.completions.fid(), sys::FI_SEND | sys::FI_RECV)];
        queues.into_iter().try_for_each(|(queue, flags)| code(bind(endpoint.fid(), queue, flags)))?;
        code(endpoint.control(sys::FI_ENABLE, null_mut()))?;
        Ok(endpoint)
    }
}

/// # Safety
/// `fid` is an open endpoint or listener, and `calls` are its own.
unsafe fn address_of(fid: *mut sys::fid, calls: &sys::fi_ops_cm) -> Result<Address> {
    let mut name = [0; 256];
    let mut bytes = name.len();
    // SAFETY: guaranteed by the caller, and `bytes` is the room in `name`.
    check("name an endpoint", unsafe { (calls.getname)(fid, name.as_mut_ptr(), &mut bytes) })?;
    Address::new(oxccl_os::random()?, &name[..bytes.min(name.len())])
        .ok_or_else(|| error!(System, "libfabric's addresses are too long, at {bytes} bytes"))
}

fn code(status: i32) -> Result<(), i32> {
    if status == 0 { Ok(()) } else { Err(status.abs()) }
}
