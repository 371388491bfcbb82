//! The protocol, from `snow`.

use snow::params::{
    BaseChoice, CipherChoice, DHChoice, HandshakeChoice, HandshakeModifier, HandshakeModifierList,
    HandshakePattern, HashChoice, NoiseParams,
};

use super::PreSharedKey;
use super::algorithms::Algorithms;

const NAME: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// That is 4 GiB at most, well within what one key of AES-GCM may encrypt.
pub(super) const RECORDS_PER_KEY: u64 = 1 << 16;

/// Its methods give `None` for a message that is not genuine.
pub(super) struct Handshake(Box<snow::HandshakeState>);

impl Handshake {
    pub fn new(key: &PreSharedKey, is_initiator: bool) -> Option<Self> {
        let modifiers = HandshakeModifierList { list: vec![HandshakeModifier::Psk(0)] };
        let pattern = HandshakeChoice { pattern: HandshakePattern::NN, modifiers };
        let (dh, cipher, hash) = (DHChoice::Curve25519, CipherChoice::AESGCM, HashChoice::SHA256);
        let parameters = NoiseParams::new(NAME.into(), BaseChoice::Noise, pattern, dh, cipher, hash);
        let builder = snow::Builder::with_resolver(parameters, Box::new(Algorithms)).psk(0, key).ok()?;
        let state = if is_initiator { builder.build_initiator() } else { builder.build_responder() };
        state.ok().map(|state| Self(state.into()))
    }

    pub fn write(&mut self, payload: &[u8], message: &mut [u8]) -> Option<()> {
        (self.0.write_message(payload, message).ok()? == message.len()).then_some(())
    }

    pub fn read(&mut self, message: &[u8], payload: &mut [u8]) -> Option<()> {
        (self.0.read_message(message, payload).ok()? == payload.len()).then_some(())
    }

    pub fn into_keys(self) -> Option<Keys> {
        self.0.into_transport_mode().ok().map(|state| Keys(state.into()))
    }
}

pub(super) struct Keys(Box<snow::TransportState>);

impl Keys {
    pub fn encrypt(&mut self, plain: &[u8], message: &mut [u8]) {
        self.0.write_message(plain, message).expect("a record fits a message");
        if self.0.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.0.rekey_outgoing();
        }
    }

    /// `plain` is as long as `message`, or else `ring` would allocate.
    pub fn decrypt(&mut self, message: &[u8], plain: &mut [u8]) -> Option<usize> {
        let bytes = self.0.read_message(message, plain).ok()?;
        if self.0.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.0.rekey_incoming();
        }
        Some(bytes)
    }
}
