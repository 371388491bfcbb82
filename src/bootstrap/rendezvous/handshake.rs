//! How the two ends of a link prove that they hold the id's secret, without sending it.
//!
//! The listener sends a nonce. The caller answers with a [`Hello`], which has a nonce of its own, and a
//! MAC over both. The listener answers with another MAC over both. A caller may get this far by several
//! routes at once, so nothing counts until it has sent its request over one of them.
//!
//! With encryption, the caller's MAC is followed by the offer of that handshake, and the listener's by the answer. All
//! later frames are encrypted.

use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::Key;
use oxccl_backend::{Error, error};

use super::proof::{Proof, Purpose};
use crate::config::settings::{ENCRYPT, show_switch};

/// This release's three numbers, in 16 bits each. All ranks must have the same: any release may change the
/// frames, the segment's layout or a choice of algorithm. The handshake itself never changes, so that any two
/// can tell that they differ.
pub(super) const RELEASE: u64 = number(env!("CARGO_PKG_VERSION_MAJOR")) << 32
    | number(env!("CARGO_PKG_VERSION_MINOR")) << 16
    | number(env!("CARGO_PKG_VERSION_PATCH"));

const fn number(digits: &str) -> u64 {
    match u16::from_str_radix(digits, 10) {
        Ok(number) => number as u64,
        Err(_) => panic!("a number of the version does not fit 16 bits"),
    }
}

/// A [`RELEASE`], as in `1.2.3`.
pub(super) fn release_name(release: u64) -> String {
    format!("{}.{}.{}", release >> 32, release >> 16 & 0xffff, release & 0xffff)
}

/// The [`Hello::callee`] that is no rank.
pub(super) const ADDRESS_SERVER: u64 = u64::MAX;

pub(super) type Nonce = [u8; 16];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    pub release: u64,
    pub rank: u64,
    pub size: u64,
    /// The id's, by which a address server finds the secret.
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

/// The caller has the opposite of `callee_encrypts`.
pub(super) fn encryption_mismatch(Hello { rank, callee, .. }: Hello, callee_encrypts: bool) -> Error {
    let [callee_has, caller_has] = [callee_encrypts, !callee_encrypts].map(show_switch);
    error!(Mismatch, "{ENCRYPT} is {callee_has} on rank {callee}, but {caller_has} on rank {rank}")
}

/// The key of the start-up for which the root drew `nonce`.
pub(super) fn key(secret: u128, nonce: &Nonce) -> Key {
    let proof = Hello::zeroed().proof(secret, Purpose::Key, nonce).bytes();
    bytemuck::pod_read_unaligned(&proof[..size_of::<Key>()])
}
