//! Moves the messages of sends and receives: through a shared ring within a host, and over the transport
//! between hosts.
//!
//! A [`Sender`] and its peer's [`Receiver`] carry one message at a time, in order. Each message starts with an
//! [`Envelope`], which the receiver sees before it chooses a buffer. Two ranks need to agree on nothing else, so
//! there is no plan.

mod bounce;
mod network;
mod shared;

use std::ptr;

use oxccl_backend::transport::{Completion, Fault, Stream};
use oxccl_backend::{Device, Result, Reuse};

use super::host::{Progress, Resources};
use crate::config::if_built::IfNetwork;
use crate::plan::call::Call;
use bounce::BounceBuffers;
use network::{NetReceiver, NetSender};
use shared::{RingReceiver, RingSender};

pub(crate) use network::Token;

/// What a receiver learns of a message before it takes it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Envelope {
    /// The number of a plain send, or the tag of a tagged one.
    pub key: u64,
    /// The length in bytes, above a byte for the element type.
    shape: u64,
}

impl Envelope {
    #[inline(always)]
    pub fn new(key: u64, call: &Call) -> Self {
        let bytes = call.input.bytes | call.output.bytes;
        Self { key, shape: (bytes as u64) << 8 | call.data_type as u64 }
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        (self.shape >> 8) as usize
    }

    /// The discriminant of the element type.
    pub fn data_type(self) -> u8 {
        self.shape as u8
    }

    #[inline(always)]
    fn to_words(self) -> [u64; 2] {
        [self.key, self.shape]
    }

    #[inline(always)]
    fn from_words([key, shape]: [u64; 2]) -> Self {
        Self { key, shape }
    }
}

/// The part of a message that is in host memory: byte `i` lies at `base + i`, from the first that has not been
/// moved up to `end`. A link reports [`Progress::Finished`] once it has moved all of that part.
/// The part of a long message to or from another host may also be in device memory that the network has registered.
#[derive(Clone, Copy)]
struct HostPart {
    base: *mut u8,
    end: usize,
}

enum Link<Ring, Net> {
    Ring(Ring),
    Net(IfNetwork<Box<Net>>),
}

/// This rank's end of one stream of messages to one peer.
pub(crate) struct Sender {
    link: Link<RingSender, NetSender>,
    bytes: usize,
    bounce: Option<Box<BounceBuffers>>,
}

impl Sender {
    pub fn new(stream: Stream, peer: usize, resources: &mut Resources) -> Self {
        let link = match resources.index_on_host(peer) {
            Some(index) => Link::Ring(RingSender::new(stream, index, resources)),
            None => Link::Net(IfNetwork::new(|| Box::new(NetSender::new(stream, peer)))),
        };
        Self { link, bytes: 0, bounce: None }
    }

    /// Starts on the input of `call`. `is_alone` says that this rank has no other data to move meanwhile.
    #[inline(always)]
    pub fn start(&mut self, envelope: Envelope, call: &Call, is_alone: bool, resources: &Resources) {
        self.bytes = envelope.bytes();
        match &mut self.link {
            Link::Ring(ring) => ring.start(envelope, call, is_alone, resources),
            Link::Net(net) => net.start(envelope),
        }
    }

    /// Moves some of the message.
    ///
    /// # Safety
    /// `call` is the one that was started. Its input stays valid until this reports [`Progress::Finished`], or
    /// until the transport has been abandoned and the device is idle.
    #[inline(always)]
    pub unsafe fn poll(&mut self, call: &Call, resources: &mut Resources) -> Result<Progress> {
        let Self { link, bytes, bounce } = self;
        // SAFETY: the caller guarantees the input, and the bounce buffers outlive the transport.
        unsafe {
            match call.device() {
                None => link.send(HostPart { base: call.input.address, end: *bytes }, resources),
                Some(device) => bounce.get_or_insert_default().send(link, device, call.input, resources),
            }
        }
    }

    /// Prepares the caches for another message like the last.
    #[inline(always)]
    pub fn prefetch(&mut self) {
        if let Link::Ring(ring) = &mut self.link {
            ring.prefetch();
        }
    }

    /// The locator of the input, while the peer may read that in place. Otherwise 0.
    pub fn locator(&self) -> u64 {
        if let Link::Ring(ring) = &self.link { ring.locator() } else { 0 }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.link, Link::Net(_))
    }

    /// Takes note of a transfer that the transport has finished.
    pub fn settle(&mut self, completion: Completion) {
        if let Link::Net(net) = &mut self.link {
            net.transfers.settle(completion);
        }
    }

    /// Whether the transport has finished with the message's memory, well or badly.
    pub fn is_quiet(&self) -> bool {
        !matches!(&self.link, Link::Net(net) if !net.transfers.is_quiet())
    }

    /// Why a transfer failed. The message then stays pending, so that the cause can be looked for.
    pub fn fault(&self) -> Option<&Fault> {
        if let Link::Net(net) = &self.link { net.transfers.fault.as_ref() } else { None }
    }
}

impl Link<RingSender, NetSender> {
    /// # Safety
    /// `part` can be read until this reports [`Progress::Finished`], or the transport has been abandoned.
    #[inline(always)]
    unsafe fn send(&mut self, part: HostPart, resources: &mut Resources) -> Result<Progress> {
        // SAFETY: the caller guarantees it.
        unsafe {
            match self {
                Self::Ring(ring) => Ok(ring.poll(part, resources)),
                Self::Net(net) => net.poll(part, resources),
            }
        }
    }
}

/// This rank's end of one stream of messages from one peer.
pub(crate) struct Receiver {
    link: Link<RingReceiver, NetReceiver>,
    bytes: usize,
    bounce: Option<Box<BounceBuffers>>,
}

impl Receiver {
    pub fn new(stream: Stream, peer: usize, resources: &Resources) -> Self {
        let link = match resources.index_on_host(peer) {
            Some(index) => Link::Ring(RingReceiver::new(stream, peer, index, &resources.segment)),
            None => Link::Net(IfNetwork::new(|| Box::new(NetReceiver::new(stream, peer)))),
        };
        Self { link, bytes: 0, bounce: None }
    }

    /// The envelope of the next message, if it has come.
    #[inline(always)]
    pub fn probe(&mut self, resources: &mut Resources) -> Result<Option<Envelope>> {
        match &mut self.link {
            Link::Ring(ring) => Ok(ring.probe(resources)),
            Link::Net(net) => net.probe(resources),
        }
    }

    /// Whether a peer on this host has yet to publish its next message. If it has, that starts on its way
    /// into the cache.
    #[inline(always)]
    pub fn awaits_neighbour(&self, resources: &Resources) -> bool {
        matches!(&self.link, Link::Ring(ring) if !ring.has_message(resources))
    }

    /// Whether nothing will happen until the transport completes a receive for the next envelope.
    pub fn awaits_transport(&self) -> bool {
        matches!(&self.link, Link::Net(net) if net.awaits_envelope())
    }

    /// Starts on the message whose `envelope` the last probe has returned.
    #[inline(always)]
    pub fn start(&mut self, envelope: Envelope, reuse: Reuse, resources: &Resources) -> Result<()> {
        self.bytes = envelope.bytes();
        match &mut self.link {
            Link::Ring(ring) => ring.start(self.bytes, reuse, resources),
            Link::Net(net) => {
                net.start(self.bytes);
                Ok(())
            }
        }
    }

    /// Moves some of the message to `output`, which is `device`'s memory or the host's.
    ///
    /// # Safety
    /// `output` has room for the message, and is the same in each poll. It stays valid until this reports
    /// [`Progress::Finished`], or until the transport has been abandoned and the device is idle.
    #[inline(always)]
    pub unsafe fn poll(
        &mut self,
        output: *mut u8,
        device: Option<&dyn Device>,
        resources: &mut Resources,
    ) -> Result<Progress> {
        let Self { link, bytes, bounce } = self;
        // SAFETY: the caller guarantees the output, and the bounce buffers outlive the transport.
        unsafe {
            match device {
                None => link.receive(HostPart { base: output, end: *bytes }, resources),
                Some(device) => {
                    bounce.get_or_insert_default().receive(link, device, (output, *bytes), resources)
                }
            }
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.link, Link::Net(_))
    }

    /// As [`Sender::settle`].
    pub fn settle(&mut self, completion: Completion) {
        if let Link::Net(net) = &mut self.link {
            net.transfers.settle(completion);
        }
    }

    /// As [`Sender::is_quiet`].
    pub fn is_quiet(&self) -> bool {
        !matches!(&self.link, Link::Net(net) if !net.transfers.is_quiet())
    }

    /// As [`Sender::fault`].
    pub fn fault(&self) -> Option<&Fault> {
        if let Link::Net(net) = &self.link { net.transfers.fault.as_ref() } else { None }
    }
}

impl Link<RingReceiver, NetReceiver> {
    /// # Safety
    /// `part` can be written until this reports [`Progress::Finished`], or the transport has been abandoned.
    #[inline(always)]
    unsafe fn receive(&mut self, part: HostPart, resources: &mut Resources) -> Result<Progress> {
        // SAFETY: the caller guarantees it.
        unsafe {
            match self {
                Self::Ring(ring) => ring.poll(part, resources),
                Self::Net(net) => net.poll(part, resources),
            }
        }
    }
}

/// Like [`ptr::copy_nonoverlapping`], but an empty buffer may have a null address.
///
/// # Safety
/// As for that function.
#[inline(always)]
unsafe fn copy(source: *const u8, destination: *mut u8, bytes: usize) {
    if bytes > 0 {
        // SAFETY: the caller guarantees it.
        unsafe { ptr::copy_nonoverlapping(source, destination, bytes) };
    }
}
