//! A socket address as bytes.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};

use super::interface::with_scope_of;

/// An IP address and a port in 18 bytes of any alignment. Every bit pattern is an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct WireAddress {
    /// IPv4 is mapped into IPv6.
    ip: [u8; 16],
    port: [u8; 2],
}

impl WireAddress {
    /// What a rank that listens at `own_ip` dials. A link-local address is taken to be on the same link.
    pub fn seen_from(self, own_ip: IpAddr) -> SocketAddr {
        with_scope_of(self.into(), own_ip)
    }
}

impl From<SocketAddr> for WireAddress {
    fn from(address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: address.port().to_le_bytes() }
    }
}

impl From<WireAddress> for SocketAddr {
    fn from(address: WireAddress) -> Self {
        Self::new(Ipv6Addr::from(address.ip).to_canonical(), u16::from_le_bytes(address.port))
    }
}
