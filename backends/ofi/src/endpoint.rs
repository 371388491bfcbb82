//! A rank's channels before it knows its peers: opening them, their address, and the proof that they work.

use std::iter;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_backend::transport::{Endpoint, Key, MAX_ADDRESS, Transport};
use oxccl_backend::{Error, Result, error};

use crate::Options;
use crate::channel::Channel;
use crate::fabric::{Address, Library, ProcessGuard};
use crate::node::Node;
use crate::peer::Remote;
use crate::selection::{MAX_RAILS, select};
use crate::transport::OfiTransport;

/// How long a NIC has to carry its first message.
pub const PROOF_TIME: Duration = Duration::from_secs(8);

/// A libfabric endpoint that does not know its peers yet.
pub struct OfiEndpoint {
    /// One on each of the rank's NICs. There is at least one, and all have the same id.
    pub(crate) rails: Vec<Channel>,
}

impl OfiEndpoint {
    /// Loads libfabric and opens the best provider. The error says in one line why there is none.
    pub fn open(options: &Options) -> Result<Self> {
        let id = oxccl_os::random()?;
        let mut endpoint =
            Self { rails: nodes(options)?.into_iter().map(|node| Channel::new(node, id)).collect() };
        while endpoint.address().len() > MAX_ADDRESS {
            endpoint.rails.pop();
        }
        Ok(endpoint)
    }

    /// The provider's name, such as `verbs`. All ranks must have the same.
    pub fn provider(&self) -> &str {
        &self.rails[0].node.provider
    }

    fn wire_format(&self) -> [u8; 2] {
        self.rails[0].node.lock().fabric.info().wire_format()
    }

    /// One for each of a peer's rails, if its address is of this endpoint's kind.
    pub(crate) fn decode(&self, address: &[u8]) -> Option<Vec<Remote>> {
        decode(self.wire_format(), address)
    }

    fn decode_rank(&self, rank: usize, address: &[u8]) -> Result<Vec<Remote>> {
        self.decode(address)
            .ok_or_else(|| error!(Mismatch, "rank {rank} uses another libfabric provider or address family"))
    }
}

/// Those of the rank's NICs. There is at least one.
fn nodes(options: &Options) -> Result<Vec<Arc<Node>>> {
    let (infos, share) = select(options)?;
    let open: Vec<_> = infos.iter().filter_map(|info| Node::find(info, options)).take(MAX_RAILS).collect();
    // A part of a job cannot see the host's other ranks, which still need their NICs.
    if open.iter().any(|node| node.local_ranks > options.localities.len()) {
        return Ok(open);
    }
    let mut new = share.into_iter().map(|index| Node::get(infos[index].clone(), options));
    match new.next().expect("a share is not empty") {
        Ok(first) => Ok(iter::once(first).chain(new.map_while(Result::ok)).collect()),
        Err(cause) if open.is_empty() => Err(cause),
        // There may be no locked memory left for another NIC's buffers.
        Err(_) => Ok(open),
    }
}

fn decode(wire_format: [u8; 2], address: &[u8]) -> Option<Vec<Remote>> {
    let (channel, mut rest) = address.strip_prefix(&wire_format)?.split_first_chunk()?;
    let mut remotes = Vec::new();
    while remotes.is_empty() || !rest.is_empty() {
        let (id, [bytes, tail @ ..]) = rest.split_first_chunk()? else { return None };
        let name;
        (name, rest) = tail.split_at_checked((*bytes).into())?;
        let port = Address::new(u64::from_le_bytes(*id), name)?;
        remotes.push(Remote { port, channel: u64::from_le_bytes(*channel) });
    }
    Some(remotes)
}

/// The providers of reliable messages on this host. It loads libfabric.
pub fn providers() -> Result<Vec<String>> {
    let _guard = ProcessGuard::new();
    let mut providers: Vec<_> = Library::get()?.infos(None)?.into_iter().map(|info| info.provider).collect();
    providers.sort();
    providers.dedup();
    Ok(providers)
}

impl Endpoint for OfiEndpoint {
    fn describe(&self) -> String {
        let library = Library::get().map(Library::name).unwrap_or_default();
        let nics: Vec<_> = self.rails.iter().map(|rail| &*rail.node.location).collect();
        let fabric = &self.rails[0].node.lock().fabric;
        let memory = if fabric.registers() { ", registered memory" } else { "" };
        let device = if fabric.takes_device_memory() { ", FI_HMEM" } else { "" };
        format!("{library}, provider {} on {}{memory}{device}", self.provider(), nics.join(" and "))
    }

    /// The wire format and the channel's id, and then for each rail its port's id and its name, after that name's length.
    fn address(&self) -> Vec<u8> {
        let mut address = [&self.wire_format()[..], &self.rails[0].id().to_le_bytes()].concat();
        for rail in &self.rails {
            let port = rail.node.lock().fabric.address();
            address.extend([&port.id.to_le_bytes()[..], &[port.name().len() as u8], port.name()].concat());
        }
        address
    }

    /// A NIC that fails, and those after it, are given up if the first one works.
    fn prove(&mut self, peers: &[(usize, &[u8])]) -> Result<Option<Error>> {
        let (id, mut probes) = (oxccl_os::random()?, Vec::new());
        for (index, rail) in self.rails.iter().enumerate() {
            let mut remotes = Vec::new();
            for &(rank, address) in peers {
                remotes.resize(remotes.len().max(rank + 1), None);
                // No channel has that id, so the peer's node drops the message.
                remotes[rank] = self
                    .decode_rank(rank, address)?
                    .get(index)
                    .map(|&remote| Remote { channel: 0, ..remote });
            }
            let probe = probes.push_mut(Channel::new(rail.node.clone(), id));
            probe.connect(0, remotes);
            probe.say_goodbye(false);
        }
        let (deadline, seconds) = (Instant::now() + PROOF_TIME, PROOF_TIME.as_secs());
        for (index, probe) in probes.iter().enumerate() {
            let nic = &probe.node.location;
            let cause = match probe.await_goodbyes(deadline) {
                Ok(None) => continue,
                Ok(Some(rank)) => error!(
                    System,
                    "libfabric cannot reach rank {rank} from NIC {nic}: no answer in {seconds} s"
                ),
                Err(cause) => error!(System, "{}", cause.message()),
            };
            if index == 0 {
                return Err(cause);
            }
            self.rails.truncate(index);
            return Ok(Some(cause));
        }
        Ok(None)
    }

    /// The ids in the addresses keep strangers out, in place of the key.
    fn connect(self: Box<Self>, rank: usize, addresses: &[&[u8]], _: Key) -> Result<Box<dyn Transport>> {
        let decode = |(rank, address): (usize, &&[u8])| self.decode_rank(rank, address);
        let remotes = addresses.iter().enumerate().map(decode).collect::<Result<Vec<_>>>()?;
        for (index, rail) in self.rails.iter().enumerate() {
            rail.connect(rank as u32, remotes.iter().map(|rails| rails.get(index).copied()).collect());
        }
        Ok(Box::new(OfiTransport::new(self.rails, remotes.iter().map(Vec::len))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_address_of_the_same_format_is_taken() {
        let good = [&[2, 11][..], &[7; 8], &[8; 8], &[1, 9], &[5; 8], &[2, 3, 4]].concat();
        let remotes = decode([2, 11], &good).unwrap();
        assert_eq!(remotes.iter().map(|remote| remote.port.name()).collect::<Vec<_>>(), [&[9][..], &[3, 4]]);
        assert!(decode([3, 11], &good).is_none());
        let whole: Vec<_> = (0..=good.len()).filter(|&end| decode([2, 11], &good[..end]).is_some()).collect();
        assert_eq!(whole, [20, good.len()]);
    }
}
