//! This host's network interfaces.

use std::ffi::CStr;
use std::net::IpAddr;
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
    /// Never a link-local IPv6 address, which means nothing without its interface.
    pub address: IpAddr,
    /// Only this host can reach it.
    pub is_loopback: bool,
    /// It looks like a container bridge, a tunnel or a link-local network: other hosts rarely reach it.
    pub is_virtual: bool,
}

impl Interface {
    /// # Safety
    /// `entry` is in a live list from `getifaddrs`.
    unsafe fn from_entry(entry: &libc::ifaddrs) -> Option<Self> {
        let has = |flag: libc::c_int| entry.ifa_flags & flag as u32 != 0;
        // SAFETY: an address is null or has the type of its family, and a name is a C string.
        let (address, name) = unsafe {
            let address = match entry.ifa_addr.as_ref()?.sa_family.into() {
                libc::AF_INET => {
                    IpAddr::from((*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes())
                }
                libc::AF_INET6 => {
                    IpAddr::from((*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr)
                }
                _ => return None,
            };
            (address, CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned())
        };
        let is_virtual = match address {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => return None,
            IpAddr::V4(ip) if ip.is_link_local() => true,
            _ => starts_with_any(&name, VIRTUAL),
        };
        let is_loopback = has(libc::IFF_LOOPBACK);
        (has(libc::IFF_UP) && has(libc::IFF_RUNNING)).then_some(Self {
            name,
            address,
            is_loopback,
            is_virtual,
        })
    }

    /// Less is better.
    fn preference(&self) -> [bool; 4] {
        [self.is_loopback, self.is_virtual, !starts_with_any(&self.name, FAST), self.address.is_ipv6()]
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
    let mut list = ptr::null_mut();
    // SAFETY: it only writes the pointer.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(Error::system("list the network interfaces", io::Error::last_os_error()));
    }
    let mut found = Vec::<Interface>::new();
    // SAFETY: the list is live until it is freed, and nothing borrows from it after that.
    unsafe {
        let entries = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref());
        for interface in entries.filter_map(|entry| Interface::from_entry(entry)) {
            let place = found.partition_point(|other| other.preference() <= interface.preference());
            found.insert(place, interface);
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}
