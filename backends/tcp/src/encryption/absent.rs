//! Takes the place of `noise.rs` in a build without encryption. No handshake can begin, so the rest is never reached.

use super::PreSharedKey;

pub(super) enum Handshake {}

impl Handshake {
    pub fn new(_: &PreSharedKey, _: bool) -> Option<Self> {
        None
    }

    pub fn write(&mut self, _: &[u8], _: &mut [u8]) -> Option<()> {
        match *self {}
    }

    pub fn read(&mut self, _: &[u8], _: &mut [u8]) -> Option<()> {
        match *self {}
    }

    pub fn into_keys(self) -> Option<Keys> {
        match self {}
    }
}

pub(super) enum Keys {}

impl Keys {
    pub fn encrypt(&mut self, _: &[u8], _: &mut [u8]) {
        match *self {}
    }

    pub fn decrypt(&mut self, _: &[u8], _: &mut [u8]) -> Option<usize> {
        match *self {}
    }
}
