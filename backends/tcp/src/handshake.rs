//! The first bytes of a connection, and the proofs that both ends hold a key.
//!
//! The dialling node sends a [`Hello`], and the other node's thread answers with a [`Reply`]. A control connection is
//! authenticated with the key of the communicator that first needs it. Its handshake yields the session's secret, which
//! authenticates the data connections, and to which each channel's proofs are bound. With encryption, the hello and the
//! reply also carry that handshake, and the session's secret is derived from the one that it yields.

use bytemuck::{Pod, Zeroable, bytes_of};
use hmac::{Hmac, Mac};
use oxccl_backend::transport::Key;
use oxccl_os::net::WireAddress;
use sha2::Sha256;

use crate::encryption::{Answer, Offer, PreSharedKey};

/// Ends in the version of the wire format.
pub(crate) const MAGIC: [u8; 4] = *b"oxT2";

/// A node's control listener, and a random number that tells the node from an earlier one on the same port.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, packed)]
pub(crate) struct NodeId {
    pub number: u64,
    pub listener: WireAddress,
    /// A listener on another interface, for when the first does not answer. Its port is 0 if there is none.
    pub fallback: WireAddress,
}

/// What peers need to open a channel to a [`Member`](crate::Member).
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Address {
    pub(crate) node: NodeId,
    pub(crate) member: u32,
}

impl Address {
    /// Where the member's process listens. Its port is 0 in an address that is all zeros.
    pub fn listener(self) -> std::net::SocketAddr {
        self.node.listener.into()
    }
}

/// Keeps each use of a key apart from the others.
#[derive(Clone, Copy)]
pub(crate) enum Label {
    Hello,
    Reply,
    Secret,
    Open,
    Accept,
    PreSharedKey,
}

pub(crate) type Proof = [u8; 32];

/// For any one label, `context` always has the same length.
fn mac(key: &Key, label: Label, context: &[u8], claim: &[u8]) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes any key");
    mac.chain_update(MAGIC).chain_update([label as u8]).chain_update(context).chain_update(claim)
}

pub(crate) fn prove(key: &Key, label: Label, context: &[u8], claim: &[u8]) -> Proof {
    mac(key, label, context, claim).finalize().into_bytes().into()
}

/// In constant time.
pub(crate) fn verify(key: &Key, label: Label, context: &[u8], claim: &[u8], proof: &[u8]) -> bool {
    mac(key, label, context, claim).verify_slice(proof).is_ok()
}

/// All of a message but the proof at its end.
fn claim_of<T: Pod>(message: &T) -> &[u8] {
    &bytes_of(message)[..size_of::<T>() - size_of::<Proof>()]
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(crate) struct Hello {
    pub magic: [u8; 4],
    pub from: NodeId,
    /// For a control connection, the member whose key the proof is made with.
    pub to: Address,
    /// Random, and the same for all connections of a session.
    pub session: u128,
    /// 0 for the control connection. Each data connection has a new number.
    pub serial: u32,
    /// If it takes over from a connection whose path has failed, one more than that one's serial. Else 0.
    pub replaces: u32,
    /// Zeros, without encryption.
    pub offer: Offer,
    pub proof: Proof,
}

impl Hello {
    pub fn pre_shared_key(&self, key: &Key) -> PreSharedKey {
        prove(key, Label::PreSharedKey, &{ self.session }.to_le_bytes(), &{ self.serial }.to_le_bytes())
    }

    pub fn signed(self, key: &Key) -> Self {
        Self { proof: prove(key, Label::Hello, &[], claim_of(&self)), ..self }
    }

    pub fn is_signed(&self, key: &Key) -> bool {
        verify(key, Label::Hello, &[], claim_of(self), &self.proof)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(crate) struct Reply {
    pub status: u8,
    pub data_port: u16,
    pub nonce: u128,
    pub answer: Answer,
    pub proof: Proof,
}

impl Reply {
    pub const ACCEPTED: u8 = 1;
    /// The node or the member has gone. Like a closed port, this has no proof.
    pub const REFUSED: u8 = 2;
    /// Both nodes have dialled at once, and the other connection is to be used.
    pub const CROSSED: u8 = 3;
    /// The process has no descriptor for the connection.
    pub const EXHAUSTED: u8 = 4;

    pub fn signed(self, key: &Key, hello: &Hello) -> Self {
        Self { proof: prove(key, Label::Reply, bytes_of(hello), claim_of(&self)), ..self }
    }

    pub fn is_signed(&self, key: &Key, hello: &Hello) -> bool {
        verify(key, Label::Reply, bytes_of(hello), claim_of(self), &self.proof)
    }

    /// The secret of the session that this reply to `hello` has started.
    pub fn secret(&self, key: &Key, hello: &Hello) -> Key {
        bytemuck::pod_read_unaligned(
            &prove(key, Label::Secret, bytes_of(hello), bytes_of(self))[..size_of::<Key>()],
        )
    }
}
