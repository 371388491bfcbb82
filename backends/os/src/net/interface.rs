//! This host's network interfaces.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::{fmt, io, iter, ptr};

use oxccl_backend::{Error, Result};

/// How the names start that container engines, hypervisors and VPNs give to their devices.
const VIRTUAL: &str = "docker br- virbr veth cni cbr podman lxc lxd flannel cali cilium kube- weave nodelocal \
                       vmnet vboxnet tun tap tailscale";

/// How the names start of IP over InfiniBand and Slingshot, which outrun a cluster's Ethernet.
const FAST: &str = "ib hsn";

/// One address of an interface that is up and has a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// It is a link-local IPv6 address only if the interface has no other.
    pub address: IpAddr,
    /// Only this host can reach it.
    pub is_loopback: bool,
    /// It looks like a container bridge, a tunnel or a link-local network: other hosts rarely reach it.
    pub is_virtual: bool,
}

impl Interface {
    /// With the interface's index.
    ///
    /// # Safety
    /// `entry` is in a live list from `getifaddrs`.
    unsafe fn from_entry(entry: &libc::ifaddrs) -> Option<(Self, u32)> {
        let has = |flag: libc::c_int| entry.ifa_flags & flag as u32 != 0;
        // SAFETY: an address is null or has the type of its family, and a name is a C string.
        let (address, name, index) = unsafe {
            let address = match entry.ifa_addr.as_ref()?.sa_family.into() {
                libc::AF_INET => {
                    IpAddr::from((*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes())
                }
                libc::AF_INET6 => {
                    IpAddr::from((*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr)
                }
                _ => return None,
            };
            let index = if is_link_local(address) { libc::if_nametoindex(entry.ifa_name) } else { 0 };
            (address, CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), index)
        };
        let is_virtual = match address {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => true,
            IpAddr::V4(ip) if ip.is_link_local() => true,
            _ => starts_with_any(&name, VIRTUAL),
        };
        let is_loopback = has(libc::IFF_LOOPBACK);
        (has(libc::IFF_UP) && has(libc::IFF_RUNNING))
            .then_some((Self { name, address, is_loopback, is_virtual }, index))
    }

    /// Less is better.
    fn preference(&self) -> [bool; 5] {
        let is_of_a_virtual_link = is_link_local(self.address) && starts_with_any(&self.name, VIRTUAL);
        [
            self.is_loopback,
            self.is_virtual,
            is_of_a_virtual_link,
            !starts_with_any(&self.name, FAST),
            self.address.is_ipv6(),
        ]
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.address)
    }
}

fn starts_with_any(name: &str, prefixes: &str) -> bool {
    prefixes.split(' ').any(|prefix| name.starts_with(prefix))
}

/// The addresses of this host, best first: fast fabrics, other real devices, virtual ones, loopback.
/// Within each, IPv4 comes before IPv6, and then the kernel's order holds.
pub fn interfaces() -> Result<Vec<Interface>> {
    let (all, mut found) = (all_addresses()?, Vec::<Interface>::new());
    let has_other_address =
        |name: &str| all.iter().any(|(other, _)| other.name == name && !is_link_local(other.address));
    for (interface, _) in &all {
        if !(is_link_local(interface.address) && has_other_address(&interface.name)) {
            let place = found.partition_point(|other| other.preference() <= interface.preference());
            found.insert(place, interface.clone());
        }
    }
    Ok(found)
}

/// Whether it is an IPv6 address that means nothing without its interface.
pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Each way to dial `address`. A link-local one that names no interface may be on any link.
pub fn on_every_link(address: SocketAddr) -> Vec<SocketAddr> {
    let SocketAddr::V6(mut scoped) = address else { return vec![address] };
    if !is_link_local(address.ip()) || scoped.scope_id() != 0 {
        return vec![address];
    }
    let mut links = all_addresses().unwrap_or_default();
    links.retain(|&(_, index)| index != 0);
    let (real, others): (Vec<_>, Vec<_>) =
        links.iter().partition(|(link, _)| !starts_with_any(&link.name, VIRTUAL));
    let on_link = |&(_, index): &(Interface, u32)| {
        scoped.set_scope_id(index);
        scoped.into()
    };
    real.into_iter().chain(others).map(on_link).collect()
}

/// Puts a link-local `address` on the link of the interface that has `own_ip`.
pub(super) fn with_scope_of(mut address: SocketAddr, own_ip: IpAddr) -> SocketAddr {
    if let (true, SocketAddr::V6(scoped)) = (is_link_local(address.ip()), &mut address) {
        let all = all_addresses().unwrap_or_default();
        let own = all.iter().find(|(interface, _)| interface.address == own_ip);
        let link =
            all.iter().find(|(link, index)| *index != 0 && own.is_some_and(|(own, _)| own.name == link.name));
        scoped.set_scope_id(link.map_or(0, |&(_, index)| index));
    }
    address
}

/// In the kernel's order. A link-local IPv6 address comes with its interface's index, and any other with 0.
fn all_addresses() -> Result<Vec<(Interface, u32)>> {
    let mut list = ptr::null_mut();
    // SAFETY: it only writes the pointer.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(Error::system("list the network interfaces", io::Error::last_os_error()));
    }
    // SAFETY: the list is live until it is freed, and nothing borrows from it after that.
    unsafe {
        let entries = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref());
        let found = entries.filter_map(|entry| Interface::from_entry(entry)).collect();
        libc::freeifaddrs(list);
        Ok(found)
    }
}
