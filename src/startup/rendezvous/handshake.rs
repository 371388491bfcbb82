//! How the two ends of a link prove that they hold the id's secret, without sending it.
//!
//! The listener sends a nonce. The caller answers with a [`Hello`], which has a nonce of its own, and a
//! MAC over both. The listener answers with another MAC over both. A caller may get this far by several
//! routes at once, so nothing counts until it has sent its request over one of them.

use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::Key;

use crate::wire::{Proof, Purpose};

/// Covers the frames, the cards and the layout of the segment. The handshake itself never changes, so
/// that any two versions can tell that they differ.
pub(super) const WIRE_VERSION: u64 = 1;

/// The [`Hello::callee`] that is no rank.
pub(super) const PORTER: u64 = u64::MAX;

pub(super) type Nonce = [u8; 16];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    pub version: u64,
    pub rank: u64,
    pub size: u64,
    /// The id's, by which a porter finds the secret.
    pub name: u64,
    /// The rank that is wanted, since another may listen on the same port of another host.
    pub callee: u64,
    pub nonce: Nonce,
}

impl Hello {
    pub fn proof(&self, secret: u128, purpose: Purpose, challenge: &[u8]) -> Proof {
        Proof::new(&secret.to_le_bytes(), purpose, bytemuck::bytes_of(self), challenge)
    }
}

/// The key of the start-up for which the hub drew `nonce`.
pub(super) fn key(secret: u128, nonce: &Nonce) -> Key {
    let proof = Hello::zeroed().proof(secret, Purpose::Key, nonce).bytes();
    bytemuck::pod_read_unaligned(&proof[..size_of::<Key>()])
}
