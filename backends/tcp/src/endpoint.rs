//! A rank's listener, before it knows its peers.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use oxccl_backend::transport::{Endpoint, Key, Transport};
use oxccl_backend::{Result, error};

use crate::hello::Identity;
use crate::lobby::Lobby;
use crate::transport::TcpTransport;
use oxccl_os::net::{self, WireAddress};

/// Where a rank can be reached by TCP.
pub struct TcpEndpoint {
    lobby: Lobby,
    address: SocketAddr,
}

impl TcpEndpoint {
    /// Listens at `ip`, which the peers must be able to reach, on one of `ports` or on any.
    pub fn open(ip: IpAddr, ports: Option<RangeInclusive<u16>>) -> Result<Self> {
        if ip.is_unspecified() {
            return Err(error!(InvalidArgument, "peers cannot reach {ip}: TCP needs an interface's address"));
        }
        let (listener, address) = net::listen(ip, ports)?;
        Ok(Self { lobby: Lobby::new(listener), address })
    }

    /// Where it listens.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }
}

impl Endpoint for TcpEndpoint {
    fn describe(&self) -> String {
        format!("TCP at {}", self.address)
    }

    fn address(&self) -> Vec<u8> {
        bytemuck::bytes_of(&WireAddress::from(self.address)).to_vec()
    }

    fn connect(self: Box<Self>, rank: usize, addresses: &[&[u8]], key: Key) -> Result<Box<dyn Transport>> {
        let mut peers = Vec::with_capacity(addresses.len());
        for (peer, bytes) in addresses.iter().enumerate() {
            let address = bytemuck::try_pod_read_unaligned(bytes);
            peers.push(address.map_err(|_| error!(Mismatch, "rank {peer} has no TCP address"))?);
        }
        let identity = Identity { rank, size: peers.len(), key };
        Ok(Box::new(TcpTransport::new(identity, self.address.ip(), peers, self.lobby)?))
    }
}
