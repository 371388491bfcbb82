//! Encrypting a byte stream, by the Noise protocol `Noise_NNpsk0_25519_AESGCM_SHA256`. Nothing here does I/O.
//!
//! Both ends hold a pre-shared key. One sends an [`Offer`] and the other an [`Answer`], and each then has a [`Cipher`].
//! The stream is cut into *records*: a length, its complement, and one Noise message.

#[cfg(feature = "encryption")]
mod algorithms;
#[cfg_attr(not(feature = "encryption"), path = "absent.rs")]
mod noise;

use std::io;
use std::mem::MaybeUninit;

use oxccl_backend::transport::Key;
use oxccl_os::net::Socket;
use rustix::io::{Errno, Result};

use crate::byte_queue::ByteQueue;
use crate::wire::{as_output, receive};

/// Whether this build can encrypt.
pub const IS_AVAILABLE: bool = cfg!(feature = "encryption");

/// The error for bytes that the peer has not sent in that place.
pub const FORGED: Errno = Errno::BADMSG;

/// The most plain bytes in a record. With its overhead, the kernel takes it as one packet.
pub(crate) const RECORD: usize = 63 << 10;

const PREFIX: usize = 4;
const TAG: usize = 16;
const PUBLIC_KEY: usize = 32;

/// What both ends must hold.
pub type PreSharedKey = [u8; 32];

/// The first message of the handshake.
pub type Offer = [u8; PUBLIC_KEY + TAG];

/// The second. It carries a random secret, which a holder of the pre-shared key cannot learn by listening.
pub type Answer = [u8; PUBLIC_KEY + size_of::<Key>() + TAG];

/// What a failure of the connection to `peer` with [`FORGED`] means.
pub fn forgery(peer: usize) -> oxccl_backend::Error {
    oxccl_backend::error!(System, "traffic from rank {peer} was changed or replayed on its way")
}

/// The end that has made an [`Offer`].
pub struct Initiator(noise::Handshake);

impl Initiator {
    /// `None` if this build cannot encrypt, or the system gives no random numbers.
    pub fn new(key: &PreSharedKey) -> Option<(Self, Offer)> {
        let (mut handshake, mut offer) = (noise::Handshake::new(key, true)?, [0; size_of::<Offer>()]);
        handshake.write(&[], &mut offer)?;
        Some((Self(handshake), offer))
    }

    /// The cipher and the answer's secret, unless the answer is not genuine.
    pub fn finish(mut self, answer: &[u8]) -> Option<(Cipher, Key)> {
        let mut secret = Key::default();
        self.0.read(answer, &mut secret)?;
        Some((Cipher::new(self.0)?, secret))
    }
}

/// The cipher, and the answer with its secret, unless the offer is not genuine.
pub fn respond(key: &PreSharedKey, offer: &[u8]) -> Option<(Cipher, Key, Answer)> {
    let (mut handshake, mut answer) = (noise::Handshake::new(key, false)?, [0; size_of::<Answer>()]);
    let secret: Key = oxccl_os::random().ok()?;
    handshake.read(offer, &mut [])?;
    handshake.write(&secret, &mut answer)?;
    Some((Cipher::new(handshake)?, secret, answer))
}

/// One end of an encrypted stream, for both directions.
pub struct Cipher {
    keys: noise::Keys,
    /// Records that have not been decrypted, of which the last may be incomplete.
    input: ByteQueue,
    /// What is left of the last record that has.
    plain: ByteQueue,
    /// Why no more can be read.
    error: Option<Errno>,
}

impl Cipher {
    fn new(handshake: noise::Handshake) -> Option<Self> {
        let (input, plain) = Default::default();
        Some(Self { keys: handshake.into_keys()?, input, plain, error: None })
    }

    /// The records for `plain`.
    pub fn encrypt(&mut self, plain: &[u8]) -> Vec<u8> {
        let mut records = ByteQueue::default();
        self.encrypt_into(plain, &mut records);
        records.bytes().into()
    }

    pub(crate) fn encrypt_into(&mut self, plain: &[u8], records: &mut ByteQueue) {
        for part in plain.chunks(RECORD) {
            let length = (part.len() + TAG) as u16;
            let (prefix, message) = records.room(PREFIX + usize::from(length)).split_at_mut(PREFIX);
            prefix.copy_from_slice([length, !length].map(u16::to_le_bytes).as_flattened());
            self.keys.encrypt(part, message);
            records.commit(PREFIX + usize::from(length));
        }
    }

    /// The plain bytes of `socket`. It reads no record before that is needed, so a reader that has taken whole records
    /// can sleep until the socket is readable.
    pub fn reader<'a>(&'a mut self, socket: &'a Socket) -> impl io::Read {
        Reader(self, socket)
    }

    /// Fills the front of `output` with bytes that have proved genuine. `source` gives the stream, and 0 bytes where it
    /// would have to wait. It is asked for at most `read_ahead` bytes beyond the records that are needed.
    pub(crate) fn read(
        &mut self,
        output: &mut [MaybeUninit<u8>],
        read_ahead: usize,
        source: &mut dyn FnMut(&mut [u8]) -> Result<usize>,
    ) -> Result<usize> {
        let (mut filled, mut is_dry) = (0, false);
        while filled < output.len() {
            let bytes = self.plain.len().min(output.len() - filled);
            output[filled..][..bytes].write_copy_of_slice(&self.plain.bytes()[..bytes]);
            self.plain.consume(bytes);
            filled += bytes;
            if bytes > 0 {
                continue;
            }
            let outcome = match self.error.map_or_else(|| self.record_length(), Err) {
                Ok(length) if length <= self.input.len() => self.decrypt(length),
                Ok(_) if is_dry => break,
                Ok(length) => {
                    let room = length - self.input.len() + read_ahead;
                    source(self.input.room(room)).map(|bytes| {
                        self.input.commit(bytes);
                        is_dry = bytes < room;
                    })
                }
                Err(cause) => return if filled > 0 { Ok(filled) } else { Err(cause) },
            };
            self.error = outcome.err();
        }
        Ok(filled)
    }

    /// Whether [`read`](Self::read) would give bytes or an error, although its source has nothing.
    pub(crate) fn has_buffered(&self) -> bool {
        !self.plain.is_empty()
            || self.error.is_some()
            || !self.record_length().is_ok_and(|length| length > self.input.len())
    }

    /// That of the first record, or of its prefix until that has come. A length that had grown on its way would make this
    /// end wait for bytes that never come, so it has a check of its own.
    fn record_length(&self) -> Result<usize> {
        let Some(&[a, b, c, d]) = self.input.bytes().first_chunk() else { return Ok(PREFIX) };
        let length = u16::from_le_bytes([a, b]);
        if length == !u16::from_le_bytes([c, d]) { Ok(PREFIX + usize::from(length)) } else { Err(FORGED) }
    }

    fn decrypt(&mut self, length: usize) -> Result<()> {
        let message = &self.input.bytes()[PREFIX..length];
        let bytes = self.keys.decrypt(message, self.plain.room(message.len())).ok_or(FORGED)?;
        self.plain.commit(bytes);
        self.input.consume(length);
        Ok(())
    }
}

struct Reader<'a>(&'a mut Cipher, &'a Socket);

impl io::Read for Reader<'_> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        match self.0.read(as_output(output), 0, &mut |room| receive(self.1, as_output(room))) {
            Ok(0) => Err(Errno::AGAIN.into()),
            Err(Errno::PIPE) => Ok(0),
            outcome => Ok(outcome?),
        }
    }
}

#[cfg(all(test, feature = "encryption"))]
mod tests {
    use super::*;
    use crate::fuzz::{ciphers, decrypt_all};

    #[test]
    fn a_handshake_needs_the_key_and_every_bit_of_its_messages() {
        let (_, offer) = Initiator::new(&[1; 32]).unwrap();
        assert!(respond(&[2; 32], &offer).is_none() && respond(&[1; 32], &offer[1..]).is_none());
        for at in [0, PUBLIC_KEY, size_of::<Offer>() - 1] {
            let (initiator, mut offer) = Initiator::new(&[1; 32]).unwrap();
            let (.., mut answer) = respond(&[1; 32], &offer).unwrap();
            (offer[at], answer[at]) = (offer[at] ^ 1, answer[at] ^ 1);
            assert!(respond(&[1; 32], &offer).is_none() && initiator.finish(&answer).is_none());
        }
    }

    #[test]
    fn a_stream_arrives_however_it_is_cut() {
        let plain: Vec<_> = (0..200_000_u32).map(|index| (index % 251) as u8).collect();
        for step in [1, 7, RECORD, usize::MAX] {
            let [mut sender, mut receiver] = ciphers();
            let records = [sender.encrypt(&plain[..5]), sender.encrypt(&plain[5..])].concat();
            assert!(!records.windows(16).any(|run| run == &plain[..16]));
            assert!(decrypt_all(&mut receiver, &records, step) == (plain.clone(), Errno::PIPE), "{step}");
        }
    }

    #[test]
    fn a_record_that_is_changed_replayed_dropped_or_reflected_ends_the_stream() {
        type Records = [Vec<u8>; 3];
        let check = |forge: &dyn Fn(Records, &mut Cipher) -> Vec<u8>| {
            let [mut sender, mut receiver] = ciphers();
            let records = [b"one", b"two", b"end"].map(|plain| sender.encrypt(plain));
            let stream = [records[0].clone(), forge(records, &mut receiver)].concat();
            assert_eq!(decrypt_all(&mut receiver, &stream, usize::MAX), (b"one".into(), FORGED));
        };
        check(&|[first, ..], _| first);
        check(&|[.., last], _| last);
        check(&|_, own| [b"one", b"two"].map(|plain| own.encrypt(plain))[1].clone());
        for at in 0..PREFIX + 3 + TAG {
            check(&|[_, mut second, _], _| {
                second[at] ^= 0x40;
                second
            });
        }
    }

    #[test]
    fn both_ends_change_their_keys_at_the_same_record() {
        let [mut sender, mut receiver] = ciphers();
        let records: Vec<_> = (0..noise::RECORDS_PER_KEY + 2).flat_map(|_| sender.encrypt(b"x")).collect();
        let (plain, end) = decrypt_all(&mut receiver, &records, usize::MAX);
        assert_eq!((plain.len() as u64, end), (noise::RECORDS_PER_KEY + 2, Errno::PIPE));
    }
}
