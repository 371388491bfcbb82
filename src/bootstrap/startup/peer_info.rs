//! What each rank says first: where it runs, and the settings that all must share.

use std::fs;

use crate::config::backends::shm::{Process, Ticket};
use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::Locality;
use oxccl_backend::{PciAddress, Result, error};
use oxccl_os::net;
use sha2::{Digest, Sha256};

use super::cores::{self, Cores};
use super::text::Text;
use crate::Settings;
use crate::config::backends::Allowance;
use crate::config::settings::SHARED;

type Label = [u8; 16];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PeerInfo {
    /// From rank 0, for the segment of a single host.
    pub ticket: Ticket,
    pub process: Process,
    cores: Cores,
    /// Zeroes if the rank's GPU is not known.
    device: PciAddress,
    /// Equal for ranks that compete for the same cores.
    kernel: Label,
    /// Equal for ranks that should share memory.
    host: Label,
    settings: [Text<16>; SHARED.len()],
}

fn label(parts: &[&[u8]]) -> Label {
    let hash =
        parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0])).finalize();
    *hash.first_chunk().expect("a hash is longer than a label")
}

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// Equal for threads that can meet under a [local](crate::UniqueId::local) id. `None` if that is unknown.
pub fn host_label() -> Option<u128> {
    Some(u128::from_le_bytes(label(&[&fs::read(BOOT_ID).ok()?, &net::namespace()?.to_le_bytes()])))
}

impl PeerInfo {
    pub fn new(rank: usize, settings: &Settings, ticket: Ticket) -> Self {
        let kernel = fs::read(BOOT_ID);
        let kernel = kernel.unwrap_or_else(|_| rustix::system::uname().nodename().to_bytes().to_vec());
        // Descriptors pass through abstract sockets, of which each network namespace has its own.
        let namespace = net::namespace().unwrap_or(0);
        let mut info = Self {
            ticket,
            process: Process::own(),
            cores: Cores::own(),
            device: settings.device().unwrap_or(PciAddress::zeroed()),
            kernel: label(&[&kernel]),
            host: label(&[&kernel, &namespace.to_le_bytes(), settings.host_id.as_bytes()]),
            settings: SHARED.map(|name| Text::new(&settings.show(name))),
        };
        if settings.transport.is_some() {
            info.isolate(rank);
        }
        info
    }

    /// Makes `rank`, whose record this is, a host of its own.
    pub fn isolate(&mut self, rank: usize) {
        self.host = (rank as u128).to_le_bytes();
    }

    pub fn host(&self) -> u128 {
        u128::from_le_bytes(self.host)
    }
}

pub(super) fn compare_settings(peers: &[PeerInfo]) -> Result<()> {
    for (index, name) in SHARED.into_iter().enumerate() {
        if let Some(rank) = peers.iter().position(|info| info.settings[index] != peers[0].settings[index]) {
            let [first, other] = [0, rank].map(|rank| peers[rank].settings[index].read());
            return Err(error!(Mismatch, "{name} is {first} on rank 0, but {other} on rank {rank}"));
        }
    }
    Ok(())
}

/// Where each rank runs that shares a kernel with `rank`, and so its NICs, and the index of `rank` among them.
pub(super) fn localities(peers: &[PeerInfo], rank: usize) -> (Vec<Locality>, usize) {
    let here = peers.iter().filter(|info| info.kernel == peers[rank].kernel).map(|info| Locality {
        cpus: info.cores.affinity().into(),
        device: Some(info.device).filter(|&device| device != PciAddress::zeroed()),
    });
    (here.collect(), co_located(&peers[..=rank], rank).count() - 1)
}

/// Whether the ranks that share a kernel with `rank` are more than their cores.
pub(super) fn is_crowded(peers: &[PeerInfo], rank: usize) -> bool {
    co_located(peers, rank).count() > cores::usable(co_located(peers, rank))
}

/// The threads that `rank` may use.
pub(super) fn allowance(peers: &[PeerInfo], rank: usize, settings: &Settings) -> Allowance {
    peers[rank].cores.allowance(co_located(peers, rank), settings)
}

fn co_located(peers: &[PeerInfo], rank: usize) -> impl Iterator<Item = &Cores> {
    peers.iter().filter(move |info| info.kernel == peers[rank].kernel).map(|info| &info.cores)
}
