//! The transfers in one direction, with one peer, on one stream.
//!
//! They share an MPI tag, so MPI keeps them in order. A transfer's own tag has too many bits for an MPI tag,
//! so it is sent at the start of the message.

use std::collections::VecDeque;
use std::{ptr, slice};

use oxccl_backend::Result;
use oxccl_backend::transport::{Completion, Fault, MAX_TRANSFER, Stream, Transfer};

use crate::group::Group;
use crate::message::{BufferPool, Envelope, Message};

/// A queue posts nothing more while it has this many messages, or bytes, in flight.
const WINDOW_MESSAGES: usize = 16;
const WINDOW_BYTES: usize = 2 * MAX_TRANSFER;

/// What a sender may send between two markers, and what each message counts for beside its bytes.
const MARKER_INTERVAL: usize = 256 << 10;
const MESSAGE_COST: usize = 256;

/// Keeps a sender from running far ahead, since MPI would buffer its short messages without limit. An empty message
/// marks each interval, and the sender waits until the one before it has been received.
#[derive(Default)]
pub(crate) struct FlowControl {
    cost: usize,
    marker: Option<Box<Message>>,
}

impl FlowControl {
    /// Whether a message of so many bytes may be sent now. It must then be.
    fn admits(&mut self, bytes: usize, group: Group, to: Envelope) -> Result<bool> {
        if self.cost >= MARKER_INTERVAL {
            if let Some(marker) = &mut self.marker
                && marker.test()?.is_none()
            {
                return Ok(false);
            }
            let marker = Message::send(group, to, [&[], &[]], &mut BufferPool::default())?;
            *self = Self { cost: 0, marker: Some(Box::new(marker)) };
        }
        // MPI itself has a long message wait for its receive.
        self.cost += (bytes + MESSAGE_COST).min(MARKER_INTERVAL / WINDOW_MESSAGES);
        Ok(true)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    To(Envelope),
    From(Envelope),
}

#[derive(Default)]
pub(crate) struct TransferQueue {
    transfers: VecDeque<Transfer>,
    /// The messages of the first transfers, which have been started.
    messages: VecDeque<Message>,
}

impl TransferQueue {
    /// # Safety
    /// The transfer's memory stays valid until it has finished, or the queue has been dropped.
    pub unsafe fn push(&mut self, transfer: Transfer) {
        self.transfers.push_back(transfer);
    }

    pub fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    /// Starts what the window has room for. Returns whether there was anything. `flows` is by peer.
    pub fn start(
        &mut self,
        group: Group,
        route: Route,
        pool: &mut BufferPool,
        flows: &mut [[FlowControl; Stream::COUNT]],
    ) -> Result<bool> {
        let before = self.messages.len();
        while let Some(transfer) = self.transfers.get(self.messages.len())
            && self.messages.len() < WINDOW_MESSAGES
            && self.messages.iter().map(Message::bytes).sum::<usize>() < WINDOW_BYTES
        {
            let message = match route {
                Route::To(to)
                    if !flows[transfer.peer][transfer.stream as usize].admits(
                        transfer.bytes,
                        group,
                        to,
                    )? =>
                {
                    None
                }
                Route::To(to) => {
                    // SAFETY: by the condition of `push`.
                    let payload = unsafe { payload(transfer) };
                    Some(Message::send(group, to, [&transfer.tag.to_le_bytes(), payload], pool)?)
                }
                Route::From(from) => Message::receive(group, from, pool)?,
            };
            let Some(message) = message else { break };
            // A marker belongs to no transfer.
            self.messages.extend((message.bytes() > 0).then_some(message));
        }
        Ok(self.messages.len() > before)
    }

    /// Ends the oldest transfer, if MPI has finished with it.
    pub fn finish(&mut self, route: Route, pool: &mut BufferPool) -> Result<Option<Completion>> {
        let Some(bytes) = self.messages.front_mut().map_or(Ok(None), Message::test)? else { return Ok(None) };
        let transfer = self.transfers.pop_front().expect("a message has a transfer");
        let outcome = match route {
            Route::To(_) => Ok(()),
            // SAFETY: by the condition of `push`.
            Route::From(_) => unsafe { deliver(bytes, &transfer) },
        };
        pool.reclaim(self.messages.pop_front().expect("it has just been tested"));
        Ok(Some(Completion { token: transfer.token, outcome }))
    }
}

/// # Safety
/// The transfer's memory can be read.
unsafe fn payload(send: &Transfer) -> &[u8] {
    // SAFETY: guaranteed by the caller. Only an empty transfer may have no address.
    if send.bytes == 0 { &[] } else { unsafe { slice::from_raw_parts(send.address, send.bytes) } }
}

/// # Safety
/// The transfer's memory can be written.
unsafe fn deliver(message: &[u8], receive: &Transfer) -> Result<(), Fault> {
    let payload = message.strip_prefix(&receive.tag.to_le_bytes());
    let payload = payload.filter(|payload| payload.len() <= receive.bytes).ok_or(Fault::Unexpected)?;
    // SAFETY: guaranteed by the caller, and the payload fits.
    unsafe { ptr::copy_nonoverlapping(payload.as_ptr(), receive.address, payload.len()) };
    Ok(())
}
