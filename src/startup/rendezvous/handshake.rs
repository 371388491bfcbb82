//! How a guest and the hub prove to each other that they hold the id's secret, without sending it.
//!
//! The hub sends a nonce. The guest answers with a [`Hello`], which has a nonce of its own, and a MAC
//! over both. The hub answers with another MAC over both.

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::UniqueId;

/// Covers the frames, the cards and the layout of the segment. The handshake itself never changes, so
/// that any two versions can tell that they differ.
pub(super) const WIRE_VERSION: u64 = 1;

pub(super) type Nonce = [u8; 16];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    pub version: u64,
    pub rank: u64,
    pub size: u64,
    pub nonce: Nonce,
}

#[derive(Clone, Copy)]
pub(super) enum Speaker {
    Guest,
    Hub,
}

pub(super) struct Proof(Hmac<Sha256>);

impl Proof {
    pub fn new(id: &UniqueId, speaker: Speaker, challenge: &[u8], hello: &Hello) -> Self {
        let mac = Hmac::<Sha256>::new_from_slice(&id.secret.to_le_bytes()).expect("HMAC takes any key");
        Self(
            mac.chain_update([speaker as u8]).chain_update(bytemuck::bytes_of(hello)).chain_update(challenge),
        )
    }

    pub fn bytes(self) -> [u8; 32] {
        self.0.finalize().into_bytes().into()
    }

    /// In constant time.
    pub fn matches(self, shown: &[u8]) -> bool {
        self.0.verify_slice(shown).is_ok()
    }
}

pub(super) fn key(id: &UniqueId, nonces: &[u8]) -> oxccl_backend::transport::Key {
    let mac = Hmac::<Sha256>::new_from_slice(&id.secret.to_le_bytes()).expect("HMAC takes any key");
    bytemuck::pod_read_unaligned(&mac.chain_update("key").chain_update(nonces).finalize().into_bytes()[..16])
}
