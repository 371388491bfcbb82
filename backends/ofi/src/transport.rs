//! A rank's channels, one on each of its NICs, as a transport.

use std::sync::Arc;
use std::task::Waker;

use oxccl_backend::transport::{Completion, Delivery, Drain, Posted, Rest, Stream, Transfer, Transport};
use oxccl_backend::{DmaBuf, PciAddress, Result};

use crate::channel::Channel;
use crate::selection::Card;

pub struct OfiTransport {
    rails: Arc<Rails>,
    /// By rank. It is empty with one rail.
    rotations: Vec<Rotation>,
}

struct Rails(Vec<Channel>);

/// Two ranks use the rails that both have in turn. They post their transfers in the same order, so they agree.
#[derive(Clone, Copy)]
struct Rotation {
    rails: u8,
    /// By stream: the rail of the next receive, and of the next send.
    next: [[u8; 2]; Stream::COUNT],
}

impl OfiTransport {
    /// `counts` has each rank's number of rails.
    pub fn new(rails: Vec<Channel>, counts: impl Iterator<Item = usize>) -> Self {
        let rotation =
            |count: usize| Rotation { rails: count.min(rails.len()) as u8, next: Default::default() };
        let rotations = counts.filter(|_| rails.len() > 1).map(rotation).collect();
        Self { rails: Arc::new(Rails(rails)), rotations }
    }

    /// # Safety
    /// As for [`Transport::send`] or [`Transport::receive`].
    unsafe fn post(&mut self, transfer: Transfer, sends: bool) -> Result<Posted> {
        let rail = self.rotations.get_mut(transfer.peer).map_or(0, |Rotation { rails, next }| {
            let next = &mut next[transfer.stream as usize][usize::from(sends)];
            std::mem::replace(next, (*next + 1) % *rails)
        });
        // SAFETY: guaranteed by the caller. Dropping the transport stops its channels.
        unsafe { self.rails.0[usize::from(rail)].post(transfer, sends) };
        Ok(Posted::Pending)
    }
}

// SAFETY: a channel reports a transfer once, when the NIC has finished with it, and `abandon` stops every channel.
unsafe impl Transport for OfiTransport {
    unsafe fn send(&mut self, transfer: Transfer) -> Result<Posted> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.post(transfer, true) }
    }

    unsafe fn receive(&mut self, transfer: Transfer) -> Result<Posted> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.post(transfer, false) }
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<bool> {
        let mut has_moved = false;
        for rail in &self.rails.0 {
            has_moved |= rail.poll(|each| finished.push(each.completion))?;
        }
        Ok(has_moved)
    }

    fn rest(&mut self) -> Rest {
        self.rails
            .0
            .iter()
            .map(Channel::rest)
            .find(|&rest| rest != Rest::UntilWoken)
            .unwrap_or(Rest::UntilWoken)
    }

    fn set_waker(&mut self, waker: Waker) {
        self.rails.0.iter().for_each(|rail| rail.set_waker(waker.clone()));
    }

    unsafe fn register(&mut self, address: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        self.rails.0.iter().try_for_each(|rail| unsafe { rail.register(address, bytes) })
    }

    fn reaches_device(&self, place: Option<PciAddress>) -> bool {
        let is_close =
            |rail: &Channel| place.is_none_or(|place| !Card::read(&rail.node.location).is_far_from(place));
        self.rails.0.iter().all(|rail| rail.takes_device_memory() && is_close(rail))
    }

    unsafe fn register_device(&mut self, memory: &DmaBuf, proof: &[u8]) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        let outcome = self.rails.0.iter().try_for_each(|rail| unsafe { rail.register_device(memory, proof) });
        outcome.inspect_err(|_| self.deregister(memory.address, memory.bytes))
    }

    fn deregister(&mut self, address: *mut u8, bytes: usize) {
        self.rails.0.iter().for_each(|rail| rail.deregister(address, bytes));
    }

    fn delivery(&mut self, peer: usize, _: Stream) -> Result<Delivery> {
        let mut deliveries = self.rails.0.iter().map(|rail| rail.delivery(peer as u32));
        Ok(deliveries.find(|&delivery| delivery != Delivery::Ended).unwrap_or(Delivery::Ended))
    }

    fn drain(&self) -> Option<Arc<dyn Drain>> {
        self.rails.0[0].node.lock().fabric.quirks().is_tcp.then(|| Arc::clone(&self.rails) as _)
    }

    fn abandon(&mut self) {
        self.rails.0.iter().for_each(Channel::stop);
    }
}

impl Drop for OfiTransport {
    /// A [`Drain`] may keep the channels.
    fn drop(&mut self) {
        self.abandon();
    }
}

impl Drain for Rails {
    fn shut_down(&self) {
        self.0.iter().for_each(|rail| rail.say_goodbye(true));
    }

    /// The provider does not say how many bytes are missing.
    fn unacknowledged(&self) -> Vec<(usize, usize)> {
        let mut missing = Vec::new();
        for rail in &self.0 {
            // After an error, nothing more will arrive.
            let _ =
                rail.inspect(|peer| missing.extend(peer.awaits_goodbye.then_some((peer.rank() as usize, 1))));
        }
        missing
    }
}
