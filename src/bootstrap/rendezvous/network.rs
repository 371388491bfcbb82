//! Where this host listens, and which addresses are its own.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use oxccl_backend::{Error, Result, error};
use oxccl_os::net::{self, Interface, Socket};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::bootstrap::id::Addresses;
use crate::config::log::{Level, log};
use crate::{Settings, UniqueId};

pub(super) const EVERYWHERE: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// The Unix socket on which `rank` listens.
pub(super) fn socket_name(id: &UniqueId, rank: usize) -> String {
    match rank {
        0 => format!("oxccl-{:016x}", id.name),
        _ => format!("oxccl-{:016x}-{rank}", id.name),
    }
}

/// `None` if the name is taken.
pub(super) fn listen_locally(name: &str) -> Result<Option<Socket>> {
    let listen = || {
        let (socket, address) = unix_socket(name)?;
        match rustix::net::bind(&socket, &address).and_then(|()| rustix::net::listen(&socket, i32::MAX)) {
            Err(Errno::ADDRINUSE) => Ok(None),
            outcome => Ok(outcome.map(|()| Some(socket))?),
        }
    };
    listen().map_err(|cause: io::Error| Error::system("listen on a Unix socket", cause))
}

pub(super) fn dial_locally(name: &str) -> io::Result<Socket> {
    let (socket, address) = unix_socket(name)?;
    rustix::net::connect(&socket, &address)?;
    Ok(socket)
}

fn unix_socket(name: &str) -> io::Result<(Socket, SocketAddrUnix)> {
    let socket =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    Ok((Socket::adopt(socket)?, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

/// The addresses that `OXCCL_IFACE` picks, if it is set. There is at least one.
pub(super) fn chosen_ips(settings: &Settings) -> Result<Option<Vec<IpAddr>>> {
    if let Some(ip) = settings.own_ip {
        return Ok(Some(vec![ip]));
    }
    let Some(filter) = &settings.iface else { return Ok(None) };
    Ok(Some(filter.select(&net::interfaces()?)?.iter().map(|interface| interface.address).collect()))
}

/// The addresses at which other hosts may reach this one, best first.
pub(super) fn offered_ips(settings: &Settings) -> Result<Vec<IpAddr>> {
    let mut ips = chosen_ips(settings)?.unwrap_or_else(|| {
        let mut all = all_interfaces();
        // A link-local route could win the race against one that more ranks share.
        if all.iter().any(|interface| !interface.is_virtual && !interface.is_loopback) {
            all.retain(|interface| !net::is_link_local(interface.address));
        }
        all.iter().map(|interface| interface.address).collect()
    });
    ips.retain(|ip| !ip.is_loopback());
    Ok(ips)
}

/// A sandbox may refuse to list them, and one host needs none.
fn all_interfaces() -> Vec<Interface> {
    net::interfaces().unwrap_or_default()
}

/// Whether this rank may listen only at its [`chosen_ips`].
pub(super) fn is_confined(settings: &Settings) -> bool {
    settings.iface.is_some() || settings.own_ip.is_some()
}

/// Listens for other hosts, if any could reach this one.
pub(super) fn listen(offered: &[IpAddr], settings: &Settings) -> Result<(Vec<Socket>, Addresses)> {
    let Some((&first, others)) = offered.split_first() else { return Ok(Default::default()) };
    if !is_confined(settings) {
        let (listener, address) = net::listen(EVERYWHERE, settings.ports.clone())?;
        return Ok((vec![listener], Addresses::new(address.port(), offered)));
    }
    let (listener, address) = net::listen(first, settings.ports.clone())?;
    let (mut listeners, mut ips, port) = (vec![listener], vec![first], address.port());
    for &ip in others {
        if let Ok((listener, _)) = net::listen(ip, Some(port..=port)) {
            listeners.push(listener);
            ips.push(ip);
        }
    }
    Ok((listeners, Addresses::new(port, &ips)))
}

/// Like [`listen`], for a rank whose peers may all turn out to be on this host.
pub(super) fn try_listen(settings: &Settings) -> (Vec<Socket>, Addresses) {
    offered_ips(settings).and_then(|offered| listen(&offered, settings)).unwrap_or_else(|error| {
        log!(Level::Warn, "ranks on other hosts will not reach this one: {error}");
        Default::default()
    })
}

pub(super) fn port_in_use(port: u16) -> Error {
    error!(System, "rank 0 cannot listen on port {port}: it is in use, or not allowed")
}

/// Whether a dial would stay on this host, as one to a container bridge's address does on every host.
pub(super) fn is_own(address: SocketAddr) -> bool {
    // This sends nothing. It finds the addresses of links without a carrier, which are not listed.
    let source = || {
        let socket =
            UdpSocket::bind((if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { EVERYWHERE }, 0))?;
        socket.connect(address)?;
        socket.local_addr()
    };
    let ip = address.ip();
    ip.is_loopback()
        || ip.is_unspecified()
        || all_interfaces().iter().any(|interface| interface.address == ip)
        || source().is_ok_and(|source| source.ip() == ip)
}
