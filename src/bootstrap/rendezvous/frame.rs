//! Frames on a stream: a tag, a length of four bytes, and a body.

use std::io::{self, Read};
use std::mem;

const HEADER: usize = 5;

/// The longest body that a tag can have, or `None` if it is no tag.
pub(super) type Limit<'a> = &'a dyn Fn(u8) -> Option<usize>;

pub(super) fn encode(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32).to_le_bytes(), body].concat()
}

pub(super) fn gibberish() -> io::Error {
    io::Error::other("it does not speak oxccl")
}

/// As much of the next frame as has come.
#[derive(Default)]
pub(super) struct Reader {
    header: [u8; HEADER],
    body: Vec<u8>,
    received: usize,
}

impl Reader {
    /// The next tag and body, if all of it has come. Nothing past it is read, and a frame that is too
    /// long is refused on its header.
    pub fn next(&mut self, stream: &mut dyn Read, limit: Limit<'_>) -> io::Result<Option<(u8, Vec<u8>)>> {
        loop {
            let space = match self.received.checked_sub(HEADER) {
                None => &mut self.header[self.received..],
                Some(filled) => {
                    let [tag, length @ ..] = self.header;
                    let length = u32::from_le_bytes(length) as usize;
                    limit(tag).filter(|&limit| length <= limit).ok_or_else(gibberish)?;
                    self.body.resize(length, 0);
                    if filled == length {
                        self.received = 0;
                        return Ok(Some((tag, mem::take(&mut self.body))));
                    }
                    &mut self.body[filled..]
                }
            };
            match stream.read(space) {
                Ok(0) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up")),
                Ok(bytes) => self.received += bytes,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(cause) => return Err(cause),
            }
        }
    }
}
