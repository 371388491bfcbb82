//! Device memory, which only the NIC touches here.
//!
//! Where the protocol would copy with the CPU, the NIC reads the memory from its own address, through a bounce buffer.
//! Such a read also makes earlier writes visible. A write's completion goes to host memory, and PCIe does not keep it
//! behind the data, which goes to the GPU. But no read of the GPU's memory overtakes that data.

use std::time::Instant;
use std::{slice, thread};

use oxccl_backend::{DmaBuf, Result, error};

use super::library::failure;
use super::pool::Pages;
use super::{Fabric, Memory, MemoryId, SPARE_BYTES};
use crate::endpoint::PROOF_TIME;

/// An address, and the registration that it lies in.
pub type Place = (MemoryId, *mut u8);

#[derive(Default)]
pub struct Loopback {
    /// It has room for one message.
    bounce: Option<(MemoryId, Pages)>,
    /// The context of the read that is under way, and how that has ended.
    pub context: Option<usize>,
    pub outcome: Option<Result<(), i32>>,
}

impl<T: Default> Fabric<T> {
    pub fn takes_device_memory(&self) -> bool {
        self.info().has_device_memory && self.can_write()
    }

    /// It fails unless the NIC can read the memory, and finds `proof` at its start.
    ///
    /// # Safety
    /// As for `Registry::add`.
    pub unsafe fn register_device(&mut self, memory: &DmaBuf, proof: &[u8]) -> Result<MemoryId> {
        assert!(proof.len().max(1) <= memory.bytes);
        if !self.takes_device_memory() {
            return Err(error!(System, "libfabric takes no device memory on {}", self.info().nic));
        }
        let range = memory.address..memory.address.wrapping_add(memory.bytes);
        // SAFETY: guaranteed by the caller.
        let id = unsafe { self.register_now(range, Memory::Device(memory.clone())) }?;
        // SAFETY: the memory has that many bytes, and they are compared at once.
        match unsafe { self.read_device((id, memory.address), proof.len().max(1)) } {
            Ok(read) if read.starts_with(proof) => Ok(id),
            Ok(_) => Err(error!(System, "NIC {} does not read what the device has written", self.info().nic)),
            Err(cause) => Err(cause),
        }
        .inspect_err(|_| self.memory.release(id))
    }

    /// A copy of up to a message's length of device memory. All that the NIC has written to the device is then visible
    /// there.
    ///
    /// # Safety
    /// The range lies in its registration. The result is not used after the next copy.
    #[cold]
    pub unsafe fn read_device<'a>(&mut self, from: Place, bytes: usize) -> Result<&'a [u8]> {
        let bounce = self.bounce(bytes)?;
        // SAFETY: guaranteed by the caller, and the bounce buffer has room.
        unsafe { self.copy(from, bounce, bytes).map(|()| slice::from_raw_parts(bounce.1, bytes)) }
    }

    /// Copies up to a message's length to device memory, and makes it visible there.
    ///
    /// # Safety
    /// The range lies in its registration, and may be written.
    #[cold]
    pub unsafe fn write_device(&mut self, data: &[u8], to: Place) -> Result<()> {
        let bounce = self.bounce(data.len())?;
        // SAFETY: guaranteed by the caller, and the bounce buffer has room.
        unsafe {
            bounce.1.copy_from_nonoverlapping(data.as_ptr(), data.len());
            self.copy(bounce, to, data.len())?;
            self.copy(to, bounce, 1)
        }
    }

    fn bounce(&mut self, bytes: usize) -> Result<Place> {
        let room = self.quirks().segment_bytes() + SPARE_BYTES;
        assert!(bytes <= room);
        let (id, pages) = match self.loopback.bounce.take() {
            Some(bounce) => bounce,
            None => {
                let pages = Pages::new(room)?;
                // SAFETY: the pages are dropped after the registry.
                (unsafe { self.register_now(pages.0.clone(), Memory::Bounce) }?, pages)
            }
        };
        Ok((id, self.loopback.bounce.insert((id, pages)).1.0.start))
    }

    /// Waits for the NIC, but for no peer. What else finishes meanwhile joins the events. A read that fails is
    /// ended by stopping all writes.
    ///
    /// # Safety
    /// Both ranges lie in their registrations, and the second may be written.
    unsafe fn copy(&mut self, from: Place, to: Place, bytes: usize) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        let outcome = unsafe { self.read_from_itself(from, to, bytes) };
        (self.loopback.context, self.loopback.outcome) = (None, None);
        self.has_stopped_writes |= outcome.is_err();
        outcome.or_else(|cause| self.stop_writes().and(Err(cause)))
    }

    /// # Safety
    /// As for [`copy`](Self::copy). After an error, the read may still be under way.
    unsafe fn read_from_itself(&mut self, from: Place, to: Place, bytes: usize) -> Result<()> {
        let (address, key) = self.region(from.0)?.remote(from.1);
        let (descriptor, start) = (self.region(to.0)?.descriptor(), Instant::now());
        loop {
            let port = self.writes.as_mut().expect("it has regions");
            if self.loopback.context.is_none() {
                let (own, mut context) = (port.address, 0);
                // SAFETY: guaranteed by the caller.
                let is_posted = port.post(&mut self.domain, &own, T::default(), |route, buffer| unsafe {
                    context = buffer.context.addr();
                    let read = (*(*route.endpoint).rma).read;
                    read(route.endpoint, to.1, bytes, descriptor, route.target, address, key, buffer.context)
                });
                if is_posted {
                    self.loopback.context = Some(context);
                } else {
                    self.poll_connections();
                    thread::yield_now();
                }
            }
            // Before the queue is read, since the process may have been stopped.
            let is_late = start.elapsed() > PROOF_TIME;
            self.drain()?;
            if let Some(outcome) = self.loopback.outcome.or(is_late.then_some(Err(libc::ETIMEDOUT))) {
                return outcome.map_err(|code| failure("reach device memory", code));
            }
        }
    }
}
