//! Posting transfers, and collecting their completions.

use std::mem;
use std::os::fd::BorrowedFd;

use oxccl_backend::transport::{Completion, Delivery, Fault, Posted, Rest, Stream, Transfer, Transport};
use oxccl_backend::{Error, Result, error};

use crate::buffers::ProviderBuffer;
use crate::domain::Events;
use crate::library::{explain, failure};
use crate::peers::{Peers, Tags};
use crate::resources::Owner;
use crate::slots::Direction;
use crate::sys;

/// Completions taken in one read.
const BATCH: usize = 16;

pub struct OfiTransport {
    pub owner: Owner,
    peers: Peers,
    tags: Tags,
    /// The ends of a [`Pair`](crate::Pair) have none.
    rank: Option<usize>,
    /// Whether the provider has been too busy for a transfer since the last call of `rest`.
    refused: bool,
}

impl OfiTransport {
    pub fn new(owner: Owner, peers: Peers, tags: Tags, rank: Option<usize>) -> Self {
        Self { owner, peers, tags, rank, refused: false }
    }

    /// # Safety
    /// As for [`Transport::send`] or [`Transport::receive`].
    pub unsafe fn post(&mut self, transfer: Transfer, direction: Direction) -> Result<Posted> {
        let Some(index) = self.owner.slots.take(transfer.stream, direction) else {
            return Ok(Posted::Busy);
        };
        // SAFETY: guaranteed by the caller.
        let posted = unsafe { self.post_in(index, transfer, direction) };
        match posted {
            Ok(Posted::Pending) => self.owner.slots.get(index).transfer = Some(transfer),
            _ => self.owner.slots.release(index),
        }
        posted
    }

    /// # Safety
    /// As for [`Self::post`].
    unsafe fn post_in(&mut self, index: usize, transfer: Transfer, direction: Direction) -> Result<Posted> {
        let Transfer { peer, stream, tag, .. } = transfer;
        let port = if self.owner.quirks.endpoint_per_stream { stream as usize } else { 0 };
        let (endpoint, context) = (self.owner.ports[port].endpoint.get(), self.owner.slots.context(index));
        // SAFETY: the caller vouches for its memory, and the slot is left alone until the completion.
        let status = unsafe {
            let ProviderBuffer { buffer, bytes, descriptor } =
                self.owner.prepare_buffer(index, port, transfer, direction)?;
            let calls = &*(*endpoint).tagged;
            match direction {
                Direction::Send => {
                    let target = self.peers.resolve(peer, &self.owner.ports, port)?;
                    let tag = self.tags.on_wire(tag, self.rank.unwrap_or(0), stream);
                    (calls.send)(endpoint, buffer, bytes, descriptor, target, tag, context)
                }
                Direction::Receive => {
                    let tag = self.tags.on_wire(tag, peer, stream);
                    (calls.recv)(endpoint, buffer, bytes, descriptor, sys::FI_ADDR_UNSPEC, tag, 0, context)
                }
            }
        };
        match -status as i32 {
            0 => Ok(Posted::Pending),
            code if code == sys::FI_EAGAIN || code == libc::ENOMEM && self.owner.quirks.full_is_enomem => {
                self.refused = true;
                Ok(Posted::Busy)
            }
            code => Err(self.lost(peer, direction, code)),
        }
    }

    /// Ends the transfer with that context. `result` is the length of a receive, or an error code.
    fn finish(&mut self, context: usize, result: Result<usize, i32>) -> Result<Completion> {
        let Some((index, transfer)) = self.owner.slots.pending(context) else {
            return Err(match result {
                Ok(_) => error!(Internal, "libfabric finished a transfer that was not pending"),
                Err(code) => failure("make progress", code),
            });
        };
        let direction = self.owner.slots.direction(index);
        let outcome = match (direction, result) {
            (Direction::Send, Ok(_)) => Ok(()),
            (Direction::Receive, Ok(bytes)) if bytes <= transfer.bytes => {
                let slot = self.owner.slots.get(index);
                if slot.uses_bounce && bytes > 0 {
                    // SAFETY: the provider has written these bytes, and the caller's memory has room.
                    unsafe { transfer.address.copy_from_nonoverlapping(slot.bounce.as_ptr(), bytes) };
                }
                Ok(())
            }
            (Direction::Receive, Ok(_) | Err(sys::FI_ETRUNC)) => Err(Fault::Unexpected),
            (_, Err(code)) => Err(Fault::Lost(self.lost(transfer.peer, direction, code))),
        };
        self.owner.slots.release(index);
        Ok(Completion { token: transfer.token, outcome })
    }

    /// Makes progress, and reports each transfer that has finished, with its length if it is a receive.
    #[inline]
    pub fn collect(&mut self, mut report: impl FnMut(Completion, usize)) -> Result<()> {
        let mut room = [sys::fi_cq_msg_entry::default(); BATCH];
        loop {
            match self.owner.domain.read(&mut room)? {
                Events::Finished(entries) => {
                    for entry in entries {
                        report(self.finish(entry.op_context, Ok(entry.len))?, entry.len);
                    }
                    if entries.len() < BATCH {
                        return Ok(());
                    }
                }
                Events::Failed(entry)
                    if entry.op_context == 0 && self.owner.quirks.reports_spurious_errors => {}
                // shm (2.6) negates some codes.
                Events::Failed(entry) => report(self.finish(entry.op_context, Err(entry.err.abs()))?, 0),
            }
        }
    }

    /// Whether `peer` may have received a message whose acknowledgement is still on its way. The same
    /// acknowledgements mean that all of the peer's own finished sends are here.
    pub fn awaits_acknowledgement(&self, peer: usize, stream: Stream) -> bool {
        !self.owner.quirks.shares_mappings && self.owner.slots.has_pending_send(peer, stream)
    }

    #[cold]
    fn lost(&self, peer: usize, direction: Direction, code: i32) -> Error {
        let verb = if direction == Direction::Send { "send" } else { "receive" };
        let action = match (self.rank, direction) {
            (None, _) => verb.into(),
            (_, Direction::Send) => format!("{verb} to rank {peer}"),
            (_, Direction::Receive) => format!("{verb} from rank {peer}"),
        };
        match code {
            libc::ENOMEM | libc::EINVAL | libc::EFAULT => failure(&action, code),
            _ => error!(RankLost, "libfabric cannot {action}: {}", explain(code)),
        }
    }
}

// SAFETY: a transfer is reported once, when the provider has done with it, or is given up by `abandon`.
unsafe impl Transport for OfiTransport {
    unsafe fn send(&mut self, transfer: Transfer) -> Result<Posted> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.post(transfer, Direction::Send) }
    }

    unsafe fn receive(&mut self, transfer: Transfer) -> Result<Posted> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.post(transfer, Direction::Receive) }
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<bool> {
        let before = finished.len();
        self.collect(|completion, _| finished.push(completion))?;
        Ok(finished.len() > before)
    }

    fn rest(&mut self) -> Rest {
        // No completion announces that a connection is ready, or that the provider has room again.
        if mem::take(&mut self.refused) || self.owner.domain.wakeup().is_none() {
            return Rest::Briefly;
        }
        match -self.owner.domain.try_wait() {
            0 => Rest::UntilWoken,
            sys::FI_EAGAIN => Rest::No,
            _ => Rest::Briefly,
        }
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        self.owner.domain.wakeup()
    }

    unsafe fn register(&mut self, address: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.owner.register(address, bytes) }
    }

    fn delivery(&mut self, peer: usize, stream: Stream) -> Result<Delivery> {
        Ok(if self.awaits_acknowledgement(peer, stream) { Delivery::Unknown } else { Delivery::Ended })
    }

    fn abandon(&mut self) {
        self.owner.abandon();
    }
}
