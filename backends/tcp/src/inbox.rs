//! A link's unfinished receives.

use std::collections::VecDeque;
use std::ops::Range;
use std::slice;

use oxccl_backend::transport::{Completion, Fault, Transfer};
use rustix::io::Result;

use crate::connection::Connection;

#[derive(Default)]
pub(crate) struct Inbox {
    pub queue: VecDeque<Transfer>,
    /// The part of the first receive that is still to come, once its header has been read.
    missing: Option<Range<usize>>,
    /// How many headers have been read.
    pub headers: u64,
    /// How many bytes of payload have been read.
    pub bytes: u64,
}

/// Why reading stopped.
#[derive(PartialEq)]
pub(crate) enum Pause {
    /// There is no more data, or no more receive.
    Dry,
    /// This connection's next message comes after some on the other.
    OutOfTurn,
}

impl Inbox {
    pub fn is_between_messages(&self) -> bool {
        self.missing.is_none()
    }

    /// Reads for as long as there are receives and data.
    pub fn fill(&mut self, connection: &mut Connection, finished: &mut Vec<Completion>) -> Result<Pause> {
        while let Some(&receive) = self.queue.front() {
            let missing = match &mut self.missing {
                Some(missing) => missing,
                None => {
                    let Some(header) = connection.peek(receive.bytes)? else { break };
                    if header.sequence != self.headers as u32 {
                        return Ok(Pause::OutOfTurn);
                    }
                    if header.tag != receive.tag || header.bytes as usize > receive.bytes {
                        fail(&mut self.queue, &Fault::Unexpected, finished);
                        break;
                    }
                    connection.skip_header();
                    self.headers += 1;
                    self.missing.insert(0..header.bytes as usize)
                }
            };
            if missing.start < missing.end {
                // SAFETY: the range lies within the receive, whose poster vouches for its memory.
                let place = unsafe {
                    slice::from_raw_parts_mut(receive.address.add(missing.start).cast(), missing.len())
                };
                let bytes = connection.read(place)?;
                self.bytes += bytes as u64;
                missing.start += bytes;
                if missing.start < missing.end {
                    break;
                }
            }
            self.missing = None;
            self.queue.pop_front();
            finished.push(Completion { token: receive.token, outcome: Ok(()) });
        }
        Ok(Pause::Dry)
    }
}

/// Ends every transfer in `queue` with `fault`.
#[cold]
pub(crate) fn fail(queue: &mut VecDeque<Transfer>, fault: &Fault, finished: &mut Vec<Completion>) {
    finished.extend(
        queue.drain(..).map(|transfer| Completion { token: transfer.token, outcome: Err(fault.clone()) }),
    );
}
