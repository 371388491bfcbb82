//! libfabric's objects on one NIC, behind a few operations and a queue of events. It knows no ranks and no tags.
//!
//! There are two ports. Messages use only this module's buffers, so their port never has to stop. RDMA writes use the
//! callers' memory, and the only way to stop one is to close its endpoint, so they have a port of their own.

mod domain;
mod endpoints;
mod library;
mod memory;
mod object;
mod pool;
mod port;
mod process_guard;
mod quirks;
mod sys;

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::RawFd;
use std::{ptr, slice};

use bytemuck::{Pod, Zeroable};
use oxccl_backend::Result;

use domain::{Completions, ConnectionEvent, Domain};
pub use endpoints::Address;
use library::locked_memory_limit;
pub use library::{Info, Library, explain};
pub use memory::MemoryId;
use memory::Registry;
use pool::{Pool, SLAB_BUFFERS};
use port::Port;
pub use process_guard::ProcessGuard;
pub use quirks::{Quirks, is_switched_on};
pub use sys::{FI_SOCKADDR, FI_SOCKADDR_IN6};

/// A message has room for this beside a segment: for its header, and for what callers add to a power of two.
pub const SPARE_BYTES: usize = 128;

const HEADROOM_BYTES: usize = 2 << 20;

/// Completions taken in one read.
const BATCH: usize = 16;

/// A read of the event queue is a system call, so only one in so many polls makes it.
const POLLS_PER_EVENT_READ: u32 = 64;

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

/// Where a peer may write.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Target {
    pub port: Address,
    pub address: u64,
    key: u64,
    /// What the write tells the target's owner.
    pub signal: u64,
}

/// Where a write's data comes from.
#[derive(Clone, Copy)]
pub enum Source {
    /// It is copied to a registered buffer, and has at most a segment's length.
    Staged,
    /// The NIC reads it in place, with that registration if it needs one.
    InPlace(Option<MemoryId>),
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

    fn open_write_port(&mut self) -> Result<Port<T>> {
        let bytes = self.quirks().segment_bytes();
        // SAFETY: the domain is dropped last.
        unsafe { Port::open(&mut self.domain, bytes, true) }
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

    /// See [`Domain::wire_format`].
    pub fn wire_format(&self) -> [u8; 2] {
        self.domain.wire_format()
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

    /// Registers memory for many transfers. There is no registration if they would not gain by it.
    ///
    /// # Safety
    /// As for [`Registry::add`].
    pub unsafe fn register(&mut self, range: Range<*mut u8>) -> Result<Option<MemoryId>> {
        let is_free = self.registers_for_free();
        let Some(port) = self.writes.as_ref().filter(|_| !is_free) else { return Ok(None) };
        // Locked memory must be left for later connections and buffers. Only the driver knows how much is left, so some
        // is held meanwhile.
        let mut headroom = Pool::new(HEADROOM_BYTES / SLAB_BUFFERS);
        if locked_memory_limit().is_some() {
            // SAFETY: the pool is never used, and is dropped at once.
            unsafe { headroom.grow(&mut self.domain, None)? };
        }
        // SAFETY: guaranteed by the caller. The regions are closed with the port.
        unsafe {
            let id = self.memory.add(range);
            let registered =
                self.memory.region(id, &mut self.domain, port.endpoints.only()).map(|_| Some(id));
            registered.inspect_err(|_| self.memory.release(id))
        }
    }

    /// Where a peer may write to reach `address`, which lies in `memory`.
    pub fn target(&mut self, memory: MemoryId, address: *mut u8, signal: u32) -> Option<Target> {
        let port = self.writes.as_ref()?;
        // SAFETY: the regions are closed with the port, and the domain is dropped last.
        let region = unsafe { self.memory.region(memory, &mut self.domain, port.endpoints.only()) }.ok()?;
        let (address, key) = region.remote(address);
        Some(Target { port: port.address, address, key, signal: signal.into() })
    }

    /// How many signals a transfer of so many writes gives. On a connection, the last write arrives last.
    pub fn signals(&self, writes: usize) -> usize {
        if self.info().is_connected { 1 } else { writes }
    }

    /// Starts one write of a transfer. Returns whether it has started, or `None` if it never can.
    ///
    /// # Safety
    /// In place, `data` is valid and lies in its registration until the write has finished.
    pub unsafe fn write(
        &mut self,
        (data, source): (&[u8], Source),
        (target, offset): (&Target, usize),
        is_last: bool,
        owner: T,
    ) -> Option<bool> {
        let (signals, most) = (is_last || !self.info().is_connected, self.quirks().segment_bytes());
        let port = self.writes.as_mut()?;
        let own_descriptor = match source {
            Source::InPlace(Some(id)) => {
                // SAFETY: as in `target`.
                unsafe { self.memory.region(id, &mut self.domain, port.endpoints.only()) }.ok()?.descriptor()
            }
            _ => ptr::null_mut(),
        };
        // SAFETY: the caller vouches for its memory, and the buffer is the provider's until the write has finished.
        Some(port.post(&mut self.domain, &target.port, owner, |route, buffer| unsafe {
            let (start, descriptor) = match source {
                Source::InPlace(_) => (data.as_ptr(), own_descriptor),
                Source::Staged => {
                    assert!(data.len() <= most);
                    buffer.start.copy_from_nonoverlapping(data.as_ptr(), data.len());
                    (buffer.start.cast_const(), buffer.descriptor)
                }
            };
            let (calls, endpoint, peer) = (&*(*route.endpoint).rma, route.endpoint, route.target);
            let (bytes, address, key) = (data.len(), target.address.wrapping_add(offset as u64), target.key);
            if signals {
                (calls.writedata)(
                    endpoint,
                    start,
                    bytes,
                    descriptor,
                    target.signal,
                    peer,
                    address,
                    key,
                    buffer.context,
                )
            } else {
                (calls.write)(endpoint, start, bytes, descriptor, peer, address, key, buffer.context)
            }
        }))
    }

    /// Ends every write from and to this process. Afterwards the NIC touches no caller's memory, and every earlier
    /// [`Target`] is void.
    #[cold]
    pub fn stop_writes(&mut self) -> Result<()> {
        let mut new = None;
        let closed = if self.info().is_connected {
            // The listener stays, since tcp (2.6) crashes if one closes while a request is coming in.
            self.writes.iter_mut().for_each(Port::renumber);
            self.close_connections(Role::Writes, None)
        } else {
            // While the old endpoint is open, the new one cannot get its name.
            let _guard = ProcessGuard::new();
            new = Some(self.writes.is_some().then(|| self.open_write_port().ok()).flatten());
            self.close_write_port();
            self.drain()
        };
        if let Some(port) = &mut self.writes {
            self.events.extend(port.cancel(None, libc::ECANCELED));
        }
        if let Some(new) = new {
            self.writes = new;
        }
        closed
    }

    fn close_write_port(&mut self) {
        if let Some(port) = &mut self.writes {
            port.endpoints.close(|| {
                port.pool.deregister();
                self.memory.deregister();
            });
        }
    }

    /// Makes progress, and adds to the events. The caller has handled all earlier ones.
    #[inline]
    pub fn poll(&mut self) -> Result<()> {
        for _ in 0..self.unposted.len() {
            let buffer = self.unposted.remove(0);
            self.repost(buffer);
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_EVENT_READ) {
            self.poll_connections();
        }
        if self.read_completions()? {
            return Ok(());
        }
        for role in [Role::Messages, Role::Writes] {
            if let Some((remote, code)) = self.port(role).and_then(|port| port.broken.pop()) {
                return self.close_link(role, remote, code);
            }
        }
        Ok(())
    }

    fn port(&mut self, role: Role) -> Option<&mut Port<T>> {
        match role {
            Role::Messages => Some(&mut self.messages),
            Role::Writes => self.writes.as_mut(),
        }
    }

    /// Returns whether there were any.
    fn read_completions(&mut self) -> Result<bool> {
        let mut room = [sys::fi_cq_data_entry::default(); BATCH];
        match self.domain.read(&mut room)? {
            Completions::Finished([]) => return Ok(false),
            Completions::Finished(entries) => {
                for entry in entries {
                    self.report(entry);
                }
            }
            // A receive fails with its connection, or with a stranger's message.
            Completions::Failed(entry) => match self.receives.index_of(entry.op_context) {
                Some(buffer) => self.unposted.push(buffer),
                // shm (2.6) negates some codes.
                None => _ = self.finish(entry.op_context, Err(entry.err.abs())),
            },
        }
        Ok(true)
    }

    /// The context says what has finished, since flags are unreliable: verbs does not mark a signal as a write's, and
    /// sockets marks the write itself as a signal.
    fn report(&mut self, entry: &sys::fi_cq_data_entry) {
        let receive = self.receives.index_of(entry.op_context);
        if receive.is_none() && self.finish(entry.op_context, Ok(())) {
            return;
        }
        if entry.flags & sys::FI_REMOTE_CQ_DATA == 0 {
            return self.events.extend(receive.map(|buffer| Event::Received { buffer, bytes: entry.len }));
        }
        // With verbs, a signal takes a receive.
        receive.into_iter().for_each(|buffer| self.repost(buffer));
        self.events.push_back(Event::Written(entry.data as u32));
    }

    /// Returns whether a send or a write had that context.
    fn finish(&mut self, context: usize, outcome: Result<(), i32>) -> bool {
        let event =
            self.messages.finish(context, outcome).or_else(|| self.writes.as_mut()?.finish(context, outcome));
        event.map(|event| self.events.push_back(event)).is_some()
    }

    /// This ends, since no receive is posted again meanwhile.
    fn drain(&mut self) -> Result<()> {
        while self.read_completions()? {}
        Ok(())
    }

    /// Answers requests for connections, and notes those that have come up or ended.
    pub fn poll_connections(&mut self) {
        while let Some((fid, event)) = self.domain.next_event() {
            for port in [Some(&mut self.messages), self.writes.as_mut()].into_iter().flatten() {
                match event {
                    ConnectionEvent::Request { info, data } if port.endpoints.listens_on(fid) => {
                        // SAFETY: it is that listener's request.
                        unsafe { port.answer(&self.domain, info, data) }
                    }
                    ConnectionEvent::Request { .. } => {}
                    ConnectionEvent::Connected => port.note(fid, Ok(())),
                    ConnectionEvent::Ended(code) => port.note(fid, Err(code)),
                }
            }
            if let (ConnectionEvent::Request { info, .. }, Ok(library)) = (event, Library::get()) {
                // SAFETY: this is its last use.
                unsafe { library.free(info) };
            }
        }
    }

    #[cold]
    fn close_link(&mut self, role: Role, remote: u64, code: i32) -> Result<()> {
        self.port(role).into_iter().for_each(|port| port.forget(remote));
        // Without connections, the provider still has the link's operations.
        if self.info().is_connected {
            self.close_connections(role, Some(remote))?;
            let cancelled: Vec<_> =
                self.port(role).into_iter().flat_map(|port| port.cancel(Some(remote), code)).collect();
            self.events.extend(cancelled);
        }
        self.events.push_back(Event::Lost(remote, code));
        Ok(())
    }

    fn close_connections(&mut self, role: Role, remote: Option<u64>) -> Result<()> {
        let port = if let Role::Messages = role { Some(&mut self.messages) } else { self.writes.as_mut() };
        let connections = port.map(|port| port.endpoints.take_connections(&self.domain, remote));
        self.drain()?;
        // tcp (2.6) would keep their events, which a new endpoint at the same address would take for its own.
        self.poll_connections();
        drop(connections);
        self.drain()
    }

    /// See [`Domain::descriptors`].
    pub fn descriptors(&self) -> Option<[RawFd; 2]> {
        self.domain.descriptors()
    }

    /// Arms the descriptors. It returns false if a poll is needed first.
    pub fn try_wait(&mut self) -> bool {
        let has_broken = |role| self.port(role).is_some_and(|port| !port.broken.is_empty());
        ![Role::Messages, Role::Writes].into_iter().any(has_broken)
            && self.unposted.is_empty()
            && self.events.is_empty()
            && self.domain.try_wait()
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
