//! The ranks' addresses, and the tags that tell their messages apart.

use oxccl_backend::transport::{Key, MAX_ADDRESS, Stream, TAG_MASK};
use oxccl_backend::{Result, error};

use crate::domain::Port;
use crate::sys::{FI_ADDR_NOTAVAIL, fi_addr_t};

/// A rank's address: its wire format, and then each endpoint's name, prefixed with its length.
pub fn encode(wire_format: [u8; 2], ports: &[Port]) -> Result<Vec<u8>> {
    let mut address = wire_format.to_vec();
    for port in ports {
        let name = port.name()?;
        address.push(name.len() as u8);
        address.extend(name);
    }
    if address.len() > MAX_ADDRESS {
        return Err(error!(System, "libfabric's addresses are longer than {MAX_ADDRESS} bytes"));
    }
    Ok(address)
}

/// Every rank's endpoints, by rank and then by port.
pub struct Peers {
    names: Vec<u8>,
    entries: Vec<Entry>,
    ports: usize,
}

struct Entry {
    /// Where the name lies in `names`.
    start: u32,
    end: u32,
    inserted: fi_addr_t,
}

impl Peers {
    pub fn decode(wire_format: [u8; 2], ports: usize, addresses: &[&[u8]]) -> Result<Self> {
        let mut peers =
            Self { names: Vec::new(), entries: Vec::with_capacity(addresses.len() * ports), ports };
        for (rank, address) in addresses.iter().enumerate() {
            address.strip_prefix(&wire_format).and_then(|names| peers.add(names)).ok_or_else(|| {
                error!(Mismatch, "rank {rank} uses another libfabric provider or address family")
            })?;
        }
        Ok(peers)
    }

    fn add(&mut self, mut rest: &[u8]) -> Option<()> {
        for _ in 0..self.ports {
            let (&bytes, tail) = rest.split_first()?;
            let (name, tail) = tail.split_at_checked(bytes.into())?;
            let start = self.names.len() as u32;
            self.names.extend(name);
            self.entries.push(Entry { start, end: self.names.len() as u32, inserted: FI_ADDR_NOTAVAIL });
            rest = tail;
        }
        rest.is_empty().then_some(())
    }

    /// The provider's address for `rank` on port `port`. The first call inserts it into the address vector.
    pub fn resolve(&mut self, rank: usize, ports: &[Port], port: usize) -> Result<fi_addr_t> {
        let entry = &mut self.entries[rank * self.ports + port];
        if entry.inserted == FI_ADDR_NOTAVAIL {
            entry.inserted =
                ports[port].insert(rank, &self.names[entry.start as usize..entry.end as usize])?;
        }
        Ok(entry.inserted)
    }
}

/// Mixes the sender, the stream and the communicator into a tag, since cxi (2.6) matches only 48 bits
/// and not every provider can match the source.
#[derive(Clone, Copy)]
pub struct Tags(u64);

impl Tags {
    pub fn new(key: Key) -> Self {
        let key = u128::from_le_bytes(key);
        Self(key as u64 ^ (key >> 64) as u64)
    }

    pub fn on_wire(self, tag: u64, sender: usize, stream: Stream) -> u64 {
        // An odd factor maps distinct flows to distinct values, far apart.
        let flow = ((Stream::COUNT * sender + stream as usize) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (tag ^ flow ^ self.0) & TAG_MASK
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_flows_share_a_tag() {
        let (tags, mut seen) = (Tags::new([7; 16]), HashSet::new());
        for sender in 0..32_768 {
            for stream in [Stream::Collective, Stream::PointToPoint, Stream::Tagged] {
                for tag in [0, 1, 2, TAG_MASK] {
                    let on_wire = tags.on_wire(tag, sender, stream);
                    assert!(on_wire <= TAG_MASK && seen.insert(on_wire));
                }
            }
        }
    }

    #[test]
    fn a_foreign_or_damaged_address_names_its_rank() {
        let good: &[u8] = &[2, 11, 1, 9];
        assert!(Peers::decode([2, 11], 1, &[good, good]).is_ok());
        for bad in [&[][..], &[3, 11, 1, 9], &[2, 11], &[2, 11, 2, 9], &[2, 11, 1, 9, 1, 9]] {
            let refusal = Peers::decode([2, 11], 1, &[good, bad]).err().unwrap();
            assert!(refusal.message().starts_with("rank 1 uses another"), "{refusal}");
        }
    }
}
