//! libfabric's objects on one NIC, behind a few operations and a queue of events. It knows no ranks and no tags.
//!
//! There are two ports. Messages use only this module's buffers, so their port never has to stop. RDMA writes use the
//! callers' memory, and the only way to stop one is to close its endpoint, so they have a port of their own.

mod device_memory;
mod domain;
mod endpoints;
mod library;
mod memory;
mod object;
mod pool;
mod port;
mod process_guard;
mod progress;
mod quirks;
mod sys;
mod writes;

use std::collections::VecDeque;
use std::slice;

use oxccl_backend::Result;

use device_memory::Loopback;
pub use device_memory::Place;
use domain::Domain;
pub use endpoints::Address;
pub use library::{Info, Library, explain};
use memory::Registry;
pub use memory::{Memory, MemoryId};
use pool::Pool;
use port::Port;
pub use process_guard::ProcessGuard;
pub use quirks::{Quirks, is_switched_on};
pub use sys::{FI_SOCKADDR, FI_SOCKADDR_IN6};
pub use writes::{Source, Target};

/// A message has room for this beside a segment: for its header, and for what callers add to a power of two.
pub const SPARE_BYTES: usize = 128;

pub enum Event<T> {
    /// A message, which [`Fabric::message`] reads and [`Fabric::repost`] ends.
    Received { buffer: usize, bytes: usize },
    /// The end of a send or a write. An error is libfabric's code.
    Finished(T, Result<(), i32>),
    /// A peer's write with that signal has arrived.
    Written(u32),
    /// The link to the port with that id has failed, and all that it brought has been reported.
    Lost(u64, i32),
}

#[derive(Clone, Copy)]
enum Role {
    Messages,
    Writes,
}

/// `T` says whose each operation is. Fields are dropped in this order.
pub struct Fabric<T> {
    messages: Port<T>,
    /// `None` if RDMA writes cannot be used.
    writes: Option<Port<T>>,
    pub memory: Registry,
    loopback: Loopback,
    /// Whether a copy of device memory has failed, and so has stopped all writes.
    pub has_stopped_writes: bool,
    pub events: VecDeque<Event<T>>,
    receives: Pool,
    /// Receive buffers that the provider has yet to take.
    unposted: Vec<usize>,
    polls: u32,
    domain: Domain,
}

// SAFETY: `FI_THREAD_DOMAIN` lets any one thread at a time use a domain's objects, and the memory is this type's own.
unsafe impl<T: Send> Send for Fabric<T> {}

impl<T> Fabric<T> {
    pub fn open(info: Info, always_register: bool) -> Result<Self> {
        let mut domain = Domain::open(info, always_register)?;
        let bytes = domain.quirks.segment_bytes() + SPARE_BYTES;
        let mut fabric = Self {
            // SAFETY: the domain is dropped last.
            messages: unsafe { Port::open(&mut domain, bytes, false)? },
            writes: None,
            memory: Registry::default(),
            loopback: Loopback::default(),
            has_stopped_writes: false,
            events: VecDeque::new(),
            receives: Pool::new(bytes),
            unposted: Vec::new(),
            polls: 0,
            domain,
        };
        for _ in 0..fabric.quirks().receive_slabs() {
            // SAFETY: the endpoints are closed before the pool is dropped, and the domain after.
            let buffers =
                unsafe { fabric.receives.grow(&mut fabric.domain, fabric.messages.endpoints.only())? };
            buffers.for_each(|buffer| fabric.repost(buffer));
        }
        if fabric.domain.can_signal_writes() && !fabric.quirks().peers_read_memory {
            fabric.writes = Some(fabric.open_write_port()?);
        }
        Ok(fabric)
    }

    pub fn quirks(&self) -> Quirks {
        self.domain.quirks
    }

    pub fn info(&self) -> &Info {
        &self.domain.info
    }

    pub fn address(&self) -> Address {
        self.messages.address
    }

    /// Whether the NIC reads only registered memory.
    pub fn registers(&self) -> bool {
        self.domain.registers()
    }

    /// Whether a registration pins nothing, and so is cheap enough to make for one transfer.
    pub fn registers_for_free(&self) -> bool {
        self.quirks().is_tcp && !self.registers()
    }

    pub fn can_write(&self) -> bool {
        self.writes.is_some()
    }

    pub fn has_link(&mut self, peer: &Address) -> bool {
        self.messages.has_link(peer.id)
    }

    /// Sends a copy of `header` and `data`. With `is_confirmed`, it finishes only once the peer's provider has it, which
    /// holds anyway for all but tcp. Returns false if it must be tried again.
    #[inline]
    pub fn send(&mut self, peer: &Address, [header, data]: [&[u8]; 2], is_confirmed: bool, owner: T) -> bool {
        let bytes = header.len() + data.len();
        assert!(bytes <= self.quirks().segment_bytes() + SPARE_BYTES);
        // SAFETY: the buffer has room, and stays the provider's until the operation has finished.
        self.messages.post(&mut self.domain, peer, owner, |route, mut buffer| unsafe {
            buffer.start.copy_from_nonoverlapping(header.as_ptr(), header.len());
            buffer.start.add(header.len()).copy_from_nonoverlapping(data.as_ptr(), data.len());
            let calls = &*(*route.endpoint).msg;
            if !is_confirmed {
                return (calls.send)(
                    route.endpoint,
                    buffer.start,
                    bytes,
                    buffer.descriptor,
                    route.target,
                    buffer.context,
                );
            }
            let message = sys::fi_msg {
                msg_iov: &libc::iovec { iov_base: buffer.start.cast(), iov_len: bytes },
                desc: &mut buffer.descriptor,
                iov_count: 1,
                addr: route.target,
                context: buffer.context,
                data: 0,
            };
            (calls.sendmsg)(route.endpoint, &message, sys::FI_COMPLETION | sys::FI_TRANSMIT_COMPLETE)
        })
    }

    /// # Safety
    /// These came with an [`Event::Received`], and the result is not used after the buffer has been posted again.
    pub unsafe fn message<'a>(&self, buffer: usize, bytes: usize) -> &'a [u8] {
        // SAFETY: the provider has written so many bytes, and has finished with the buffer.
        unsafe { slice::from_raw_parts(self.receives.buffer(buffer).start, bytes) }
    }

    pub fn repost(&mut self, index: usize) {
        let shared = self.domain.connected.as_ref().map(|(receives, _)| receives);
        let Some(endpoint) = shared.or(self.messages.endpoints.only()).map(|endpoint| endpoint.get()) else {
            return;
        };
        let (buffer, bytes) = (self.receives.buffer(index), self.quirks().segment_bytes() + SPARE_BYTES);
        // SAFETY: the buffer has that room, and is left alone until its completion.
        let status = unsafe {
            let recv = (*(*endpoint).msg).recv;
            recv(endpoint, buffer.start, bytes, buffer.descriptor, sys::FI_ADDR_UNSPEC, buffer.context)
        };
        if status != 0 {
            self.unposted.push(index);
        }
    }
}

impl<T> Drop for Fabric<T> {
    fn drop(&mut self) {
        self.close_write_port();
        self.messages.endpoints.close(|| {
            self.domain.connected = None;
            self.messages.pool.deregister();
            self.receives.deregister();
        });
        if self.quirks().peers_read_memory && !self.messages.is_idle() {
            self.messages.pool.leak();
        }
    }
}
