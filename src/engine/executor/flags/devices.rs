//! What ranks tell each other, beside their messages, when they use each other's device memory.

use std::sync::atomic::{Ordering, fence};

use oxccl_backend::Result;
use oxccl_shm::Stamp;

use super::Mailboxes;
use crate::engine::{Channel, Context};

impl Mailboxes {
    pub fn note_mapping(&mut self, rank: usize, addresses: [*mut u8; 2]) {
        self.mappings.resize(self.peers.len(), addresses);
        self.mappings[rank & self.index_mask] = addresses;
    }

    /// The input and the output of a peer. One that it does not have is null.
    pub fn mapping_of(&self, rank: usize) -> [*mut u8; 2] {
        self.mappings[rank]
    }

    /// Either this sees the error, or whoever has seen the error sees the message.
    pub fn seize(&self, message: usize, stamp: Stamp) -> Result<()> {
        self.signal(message, stamp);
        fence(Ordering::SeqCst);
        self.segment.check()
    }

    /// After an error: whether `rank` has [seized](Self::seize) the buffers with `message`.
    pub fn has_seized(&self, rank: usize, message: usize) -> bool {
        fence(Ordering::SeqCst);
        let number = self.base + message as u64;
        self.peers[rank].ring.header(number).holds(number)
    }

    /// Answers the listing that opened call number `call` of this lane.
    pub fn give_verdict(&self, call: u64, verdict: u8) {
        self.own.verdict().set(call << 8 | u64::from(verdict));
        self.segment.wake_watchers();
    }

    pub fn await_verdict(&mut self, call: u64, context: &Context) -> Option<u8> {
        let has_come = self.await_each(0..1, context, |ring| ring.verdict().get() >> 8 == call);
        has_come.then(|| self.own.verdict().get() as u8)
    }

    /// After an error: tells lenders that this rank reads no more.
    pub fn give_up(&self) {
        if !matches!(self.channel, Channel::To(_)) {
            self.own.has_given_up().set(1);
        }
    }

    /// Whether a peer, by its index, may still use what this rank has lent in a plan of `messages`.
    pub fn may_still_use(&self, index: usize, messages: usize) -> bool {
        self.is_unfinished(index, messages) && self.segment.absence(self.first_rank + index).is_none()
    }

    /// Likewise, even if the peer has gone.
    pub fn is_unfinished(&self, index: usize, messages: usize) -> bool {
        let ring = self.peers[index].ring;
        index != self.own_index
            && ring.released().get() < self.base + messages as u64
            && ring.has_given_up().get() == 0
    }
}
