//! RDMA writes from and to the callers' memory, and stopping them.

use std::ops::Range;
use std::ptr;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::Result;

use super::domain::Region;
use super::library::{failure, locked_memory_limit};
use super::pool::{Pool, SLAB_BUFFERS};
use super::port::Port;
use super::{Address, Fabric, Memory, MemoryId, ProcessGuard, Role};

const HEADROOM_BYTES: usize = 2 << 20;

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

impl<T> Fabric<T> {
    pub(super) fn open_write_port(&mut self) -> Result<Port<T>> {
        let bytes = self.quirks().segment_bytes();
        // SAFETY: the domain is dropped last.
        unsafe { Port::open(&mut self.domain, bytes, true) }
    }

    /// Registers memory for many transfers. There is no registration if they would not gain by it.
    ///
    /// # Safety
    /// As for `Registry::add`.
    pub unsafe fn register(&mut self, range: Range<*mut u8>) -> Result<Option<MemoryId>> {
        let is_free = self.registers_for_free();
        if is_free || self.writes.is_none() {
            return Ok(None);
        }
        // Locked memory must be left for later connections and buffers. Only the driver knows how much is left, so some
        // is held meanwhile.
        let mut headroom = Pool::new(HEADROOM_BYTES / SLAB_BUFFERS);
        if locked_memory_limit().is_some() {
            // SAFETY: the pool is never used, and is dropped at once.
            unsafe { headroom.grow(&mut self.domain, None)? };
        }
        // SAFETY: guaranteed by the caller.
        unsafe { self.register_now(range, Memory::Host) }.map(Some)
    }

    /// # Safety
    /// As for `Registry::add`.
    pub(super) unsafe fn register_now(&mut self, range: Range<*mut u8>, memory: Memory) -> Result<MemoryId> {
        // SAFETY: guaranteed by the caller.
        let id = unsafe { self.memory.add(range, memory) };
        self.region(id).map(|_| id).inspect_err(|_| self.memory.release(id))
    }

    pub(super) fn region(&mut self, id: MemoryId) -> Result<&Region> {
        let port = self.writes.as_ref().ok_or_else(|| failure("write", libc::EOPNOTSUPP))?;
        // SAFETY: the regions are closed with the port, and the domain is dropped last.
        unsafe { self.memory.region(id, &mut self.domain, port.endpoints.only()) }
    }

    /// Where a peer may write to reach `address`, which lies in `memory`.
    pub fn target(&mut self, memory: MemoryId, address: *mut u8, signal: u32) -> Option<Target> {
        let (address, key) = self.region(memory).ok()?.remote(address);
        Some(Target { port: self.writes.as_ref()?.address, address, key, signal: signal.into() })
    }

    /// How many signals a transfer of so many writes gives. On a connection, the last write arrives last.
    pub fn signals(&self, writes: usize) -> usize {
        if self.info().is_connected { 1 } else { writes }
    }

    /// Starts one write of a transfer. Returns whether it has started, or `None` if it never can.
    ///
    /// # Safety
    /// `data` is valid. In place, it stays so and lies in its registration until the write has finished.
    pub unsafe fn write(
        &mut self,
        (data, source): (*const [u8], Source),
        (target, offset): (&Target, usize),
        is_last: bool,
        owner: T,
    ) -> Option<bool> {
        // Until every peer has given up the writes that were lost, a last write could signal a message with a hole.
        if self.has_stopped_writes {
            return Some(false);
        }
        let (signals, most) = (is_last || !self.info().is_connected, self.quirks().segment_bytes());
        let own_descriptor = match source {
            Source::InPlace(Some(id)) => self.region(id).ok()?.descriptor(),
            _ => ptr::null_mut(),
        };
        let port = self.writes.as_mut()?;
        // SAFETY: the caller vouches for its memory, and the buffer is the provider's until the write has finished.
        Some(port.post(&mut self.domain, &target.port, owner, |route, buffer| unsafe {
            let (start, descriptor) = match source {
                Source::InPlace(_) => (data.cast(), own_descriptor),
                Source::Staged => {
                    assert!(data.len() <= most);
                    buffer.start.copy_from_nonoverlapping(data.cast(), data.len());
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

    pub(super) fn close_write_port(&mut self) {
        if let Some(port) = &mut self.writes {
            port.endpoints.close(|| {
                port.pool.deregister();
                self.memory.deregister();
            });
        }
    }
}
