//! Which ranks share a host, and what joins the hosts.

use oxccl_backend::Compression;

use super::Link;

/// Ranks in hosts of any sizes, in any order. Hosts are numbered in the order of their lowest ranks.
#[derive(Debug, Default)]
pub(crate) struct Hosts {
    /// The ranks, host by host.
    members: Vec<usize>,
    /// Where each host starts in `members`, and the last one ends.
    bounds: Vec<usize>,
    /// By rank: its host, and its index there.
    places: Vec<(u32, u32)>,
    /// The fewest ranks on any host.
    pub smallest: usize,
    /// The most ranks on any host.
    pub largest: usize,
}

impl Hosts {
    /// Ranks with equal labels share a host.
    pub fn new(labels: impl Iterator<Item = u128>) -> Self {
        let mut sorted = super::sorted(labels.zip(0..));
        // Each label gives way to the lowest rank that has it.
        for host in sorted.chunk_by_mut(|a, b| a.0 == b.0) {
            let lowest = host[0].1 as u128;
            host.iter_mut().for_each(|member| member.0 = lowest);
        }
        let sorted = super::sorted(sorted.into_iter());

        let mut hosts = Self {
            bounds: vec![0],
            places: vec![(0, 0); sorted.len()],
            smallest: usize::MAX,
            ..Self::default()
        };
        for (host, members) in sorted.chunk_by(|a, b| a.0 == b.0).enumerate() {
            for (index, &(_, rank)) in members.iter().enumerate() {
                hosts.places[rank] = (host as u32, index as u32);
                hosts.members.push(rank);
            }
            hosts.bounds.push(hosts.members.len());
            hosts.smallest = hosts.smallest.min(members.len());
            hosts.largest = hosts.largest.max(members.len());
        }
        hosts
    }

    pub fn count(&self) -> usize {
        self.bounds.len() - 1
    }

    /// In rank order.
    pub fn members(&self, host: usize) -> &[usize] {
        &self.members[self.bounds[host]..self.bounds[host + 1]]
    }

    /// The host of `rank`, and its index among that host's members.
    pub fn place(&self, rank: usize) -> (usize, usize) {
        let (host, index) = self.places[rank];
        (host as usize, index as usize)
    }
}

/// What the algorithms know of a communicator that spans hosts.
#[derive(Debug)]
pub(crate) struct Topology {
    pub hosts: Hosts,
    /// The same ranks, each as a host of its own.
    pub flat: Hosts,
    pub link: Link,
    /// The scratch memory for one chunk.
    pub workspace: usize,
    /// Every reduction must give the bits that it would on one host.
    pub reproducible: bool,
    /// For the calls that name none of their own.
    pub compression: Compression,
}

impl Topology {
    /// The scratch memory for all chunks that are under way.
    pub fn scratch(&self) -> usize {
        self.link.depth * self.workspace
    }

    pub fn new(hosts: Hosts, link: Link, chunk: usize, reproducible: bool) -> Self {
        let ranks = hosts.places.len();
        // Some algorithms need a few cache lines for each rank.
        let workspace = (4 * chunk).min(1 << 20).max(256 * ranks) / 256 * 256;
        let flat = Hosts::new(0..ranks as u128);
        Self { hosts, flat, link, workspace, reproducible, compression: Compression::Off }
    }
}
