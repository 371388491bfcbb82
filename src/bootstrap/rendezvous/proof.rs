//! Showing that one holds a secret, without sending it.

use hmac::{Hmac, Mac};
use oxccl_backend::transport::Key;
use sha2::Sha256;

/// Keeps each use of a secret apart from the others.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Caller,
    Listener,
    Key,
    Encryption,
}

pub(super) const PROOF: usize = 32;

pub(super) struct Proof(Hmac<Sha256>);

impl Proof {
    /// For any one purpose, every `claim` has the same length.
    pub fn new(secret: &Key, purpose: Purpose, claim: &[u8], challenge: &[u8]) -> Self {
        let mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes any key");
        Self(mac.chain_update([purpose as u8]).chain_update(claim).chain_update(challenge))
    }

    pub fn bytes(self) -> [u8; PROOF] {
        self.0.finalize().into_bytes().into()
    }

    /// In constant time.
    pub fn matches(self, shown: &[u8]) -> bool {
        self.0.verify_slice(shown).is_ok()
    }
}
