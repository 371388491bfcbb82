//! A link's unfinished sends.

use std::collections::VecDeque;
use std::slice;

use oxccl_backend::transport::{Completion, Transfer};
use rustix::io::Result;

use crate::connection::{Connection, HEADER, Header};

#[derive(Default)]
pub(crate) struct Outbox {
    pub queue: VecDeque<Transfer>,
    /// How much of the first message has gone, header included.
    written: usize,
    sequence: u32,
}

impl Outbox {
    pub fn is_between_messages(&self) -> bool {
        self.written == 0
    }

    /// Writes what fits of `send`, which is or will be first in the queue. Returns whether it has finished.
    pub fn write(&mut self, connection: &Connection, send: &Transfer) -> Result<bool> {
        let header = Header { tag: send.tag, bytes: send.bytes as u32, sequence: self.sequence };
        let payload = match send.bytes {
            0 => &[],
            // SAFETY: whoever posted the send vouches for its memory until it finishes.
            bytes => unsafe { slice::from_raw_parts(send.address, bytes) },
        };
        self.written += connection.write(&header, payload, self.written)?;
        let is_finished = self.written == HEADER + send.bytes;
        if is_finished {
            self.written = 0;
            self.sequence = self.sequence.wrapping_add(1);
        }
        Ok(is_finished)
    }

    /// Writes until the socket is full. Returns whether any byte moved.
    pub fn flush(&mut self, connection: &Connection, finished: &mut Vec<Completion>) -> Result<bool> {
        let before = (self.sequence, self.written);
        while let Some(&send) = self.queue.front()
            && self.write(connection, &send)?
        {
            self.queue.pop_front();
            finished.push(Completion { token: send.token, outcome: Ok(()) });
        }
        Ok(before != (self.sequence, self.written))
    }
}
