//! What `snow` runs on: the AES-GCM of `ring`, the X25519 of `curve25519-dalek` and the SHA-256 of `sha2`.
//!
//! Its own adapters would link 50 kB more: a second SHA-256, and Edwards arithmetic only to derive a public key.

use curve25519_dalek::MontgomeryPoint;
use curve25519_dalek::constants::X25519_BASEPOINT;
use sha2::Digest;
use snow::Error;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, RingResolver};
use snow::types::{Cipher, Dh, Hash, Random};

const KEY_BYTES: usize = 32;

/// It names each algorithm, so that the linker drops all others.
pub(super) struct Algorithms;

impl CryptoResolver for Algorithms {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        RingResolver.resolve_rng()
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::<X25519>::default())
    }

    fn resolve_hash(&self, _: &HashChoice) -> Option<Box<dyn Hash>> {
        Some(Box::<Sha256>::default())
    }

    fn resolve_cipher(&self, _: &CipherChoice) -> Option<Box<dyn Cipher>> {
        RingResolver.resolve_cipher(&CipherChoice::AESGCM)
    }
}

#[derive(Default)]
struct X25519 {
    private: [u8; KEY_BYTES],
    public: MontgomeryPoint,
}

impl Dh for X25519 {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        KEY_BYTES
    }

    fn priv_len(&self) -> usize {
        KEY_BYTES
    }

    fn set(&mut self, private: &[u8]) {
        self.private.copy_from_slice(private);
        self.public = X25519_BASEPOINT.mul_clamped(self.private);
    }

    fn generate(&mut self, random: &mut dyn Random) -> Result<(), Error> {
        let mut private = [0; KEY_BYTES];
        random.try_fill_bytes(&mut private).map(|()| self.set(&private))
    }

    fn pubkey(&self) -> &[u8] {
        self.public.as_bytes()
    }

    fn privkey(&self) -> &[u8] {
        &self.private
    }

    fn dh(&self, public: &[u8], secret: &mut [u8]) -> Result<(), Error> {
        let public = MontgomeryPoint(*public.first_chunk().ok_or(Error::Dh)?);
        *secret.first_chunk_mut().ok_or(Error::Dh)? = public.mul_clamped(self.private).to_bytes();
        Ok(())
    }
}

#[derive(Default)]
struct Sha256(sha2::Sha256);

impl Hash for Sha256 {
    fn name(&self) -> &'static str {
        "SHA256"
    }

    fn block_len(&self) -> usize {
        64
    }

    fn hash_len(&self) -> usize {
        sha2::Sha256::output_size()
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn input(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    fn result(&mut self, digest: &mut [u8]) {
        digest[..self.hash_len()].copy_from_slice(&self.0.finalize_reset());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_exchange_agrees_with_the_edwards_form() {
        let [mut ours, mut theirs] = [X25519::default(), X25519::default()];
        let mut random = Algorithms.resolve_rng().unwrap();
        ours.generate(&mut *random).unwrap();
        theirs.generate(&mut *random).unwrap();
        assert_ne!(ours.pubkey(), theirs.pubkey());
        assert_eq!(ours.public, MontgomeryPoint::mul_base_clamped(ours.private));

        let mut secrets = [[0; KEY_BYTES]; 2];
        ours.dh(theirs.pubkey(), &mut secrets[0]).unwrap();
        theirs.dh(ours.pubkey(), &mut secrets[1]).unwrap();
        assert!(secrets[0] == secrets[1] && secrets[0] != [0; KEY_BYTES]);
    }

    #[test]
    fn keys_are_derived_as_with_the_hash_of_ring() {
        let derive = |resolver: &dyn CryptoResolver| {
            let [mut first, mut second] = [[0; KEY_BYTES]; 2];
            let mut hash = resolver.resolve_hash(&HashChoice::SHA256).unwrap();
            hash.hkdf(&[1; KEY_BYTES], &[2; 100], 2, &mut first, &mut second, &mut []);
            [first, second]
        };
        assert_eq!(derive(&Algorithms), derive(&RingResolver));
    }
}
