//! A short text, or any few bytes, in a fixed space.

use bytemuck::{Pod, Zeroable};

/// The first byte is the length.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    /// Cuts off what does not fit.
    pub fn new(text: &str) -> Self {
        Self::of_bytes(&text.as_bytes()[..text.floor_char_boundary(N - 1)])
    }

    /// # Panics
    /// If they do not fit.
    pub fn of_bytes(bytes: &[u8]) -> Self {
        const { assert!(N <= 256) };
        let mut space = [0; N];
        space[0] = bytes.len() as u8;
        space[1..=bytes.len()].copy_from_slice(bytes);
        Self(space)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0[1..=usize::from(self.0[0]).min(N - 1)]
    }

    pub fn read(&self) -> String {
        crate::config::format::printable(self.bytes())
    }
}
