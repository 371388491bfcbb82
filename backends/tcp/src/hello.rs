//! The first bytes of a connection. Nothing answers them, so a send can finish while its peer computes.

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, Mac};
use oxccl_backend::transport::{Key, Stream};
use sha2::Sha256;

/// Ends in the version of this transport's wire format.
const MAGIC: [u8; 4] = *b"oxT1";

/// A rank of a communicator.
pub(crate) struct Identity {
    pub rank: usize,
    pub size: usize,
    pub key: Key,
}

/// A peer and a stream, as an index below [`Stream::COUNT`] times the number of ranks.
#[derive(Clone, Copy)]
pub(crate) struct Route(pub usize);

impl Route {
    pub fn new(peer: usize, stream: Stream) -> Self {
        Self(Stream::COUNT * peer + stream as usize)
    }

    pub fn peer(self) -> usize {
        self.0 / Stream::COUNT
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Claim {
    magic: [u8; 4],
    from: u32,
    to: u32,
    stream: u32,
}

impl Claim {
    fn mac(&self, key: &Key) -> Hmac<Sha256> {
        Hmac::new_from_slice(key)
            .map(|mac: Hmac<_>| mac.chain_update(bytemuck::bytes_of(self)))
            .expect("HMAC takes any key")
    }
}

/// Who calls whom, and the proof.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Hello {
    claim: Claim,
    proof: [u8; 32],
}

impl Hello {
    pub fn new(me: &Identity, route: Route) -> Self {
        let claim = Claim {
            magic: MAGIC,
            from: me.rank as u32,
            to: route.peer() as u32,
            stream: (route.0 % Stream::COUNT) as u32,
        };
        Self { claim, proof: claim.mac(&me.key).finalize().into_bytes().into() }
    }

    /// The way back to the caller, if it is a peer that meant to call `me`.
    pub fn verify(&self, me: &Identity) -> Option<Route> {
        let Claim { magic, from, to, stream } = self.claim;
        let fits = magic == MAGIC
            && to as usize == me.rank
            && (from as usize) < me.size
            && (stream as usize) < Stream::COUNT;
        (fits && self.claim.mac(&me.key).verify_slice(&self.proof).is_ok())
            .then_some(Route(Stream::COUNT * from as usize + stream as usize))
    }
}
