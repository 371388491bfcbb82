//! How a rank names its device memory to the other ranks of its host, and how they map it.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use crate::config::backends::shm::{Offer, Segment, ServiceThread, Ticket};
use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Device, Export, Region, Result, error};

use super::fetch_from;
use crate::config::log::{Level, log};

/// A range of a device's memory. All zeros is no memory on no device.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Handle {
    backend: [u8; 8],
    process: u64,
    address_space: u64,
    /// In its owner's process, or 0 if it is not to be mapped.
    address: u64,
    /// In its allocation.
    offset: u64,
    is_exported: u32,
    has_file: u32,
    ticket: Ticket,
    driver_handle: [u8; Export::HANDLE_BYTES],
}

/// A peer's memory, at an address that a device can use for as long as this is kept.
pub(crate) struct PeerMemory {
    pub address: *mut u8,
    /// `None` if the address is the peer's own.
    _mapping: Option<Region>,
}

// SAFETY: the address is only handed out, never followed.
unsafe impl Send for PeerMemory {}
// SAFETY: as above.
unsafe impl Sync for PeerMemory {}

impl From<Region> for PeerMemory {
    fn from(region: Region) -> Self {
        Self { address: region.address(), _mapping: Some(region) }
    }
}

impl Handle {
    /// One that names only the device.
    pub fn empty(device: &dyn Device, service_thread: &ServiceThread) -> Self {
        let identity = device.identity();
        Self {
            backend: identity.backend,
            address_space: identity.address_space,
            process: service_thread.name(),
            ..Self::zeroed()
        }
    }

    /// Other processes can map the range for as long as the offer is kept, unless its allocator does not allow that.
    pub fn export(
        device: &dyn Device,
        service_thread: &ServiceThread,
        address: *mut u8,
        bytes: usize,
    ) -> (Self, Option<Offer>) {
        let own = Self { address: address.expose_provenance() as u64, ..Self::empty(device, service_thread) };
        let export = || -> Result<_> {
            let allocation = device
                .locate(address, bytes)
                .ok_or_else(|| error!(System, "its allocator does not allow it"))?;
            // SAFETY: the device has just located it, under memory that is in use.
            let Export { handle: driver_handle, file, .. } = unsafe { device.export(allocation) }?;
            let offer = file.map(|file| service_thread.offer(Arc::new(file))).transpose()?;
            let (offset, ticket) =
                ((address.addr() - allocation.start.addr()) as u64, offer.as_ref().map(Offer::ticket));
            let (has_file, ticket) = (ticket.is_some().into(), ticket.unwrap_or_default());
            Ok((Self { offset, is_exported: 1, has_file, ticket, driver_handle, ..own }, offer))
        };
        export().unwrap_or_else(|cause| {
            log!(Level::Info, "other processes cannot map memory of {}: {cause}", device.name());
            (own, None)
        })
    }

    pub fn is_in_process_of(&self, other: &Self) -> bool {
        self.process == other.process
    }

    pub fn shares_addresses_with(&self, other: &Self) -> bool {
        (self.backend, self.process, self.address_space)
            == (other.backend, other.process, other.address_space)
    }

    /// The memory at its owner's address, if that means the same to `own`.
    pub fn borrow(&self, own: &Self) -> Option<PeerMemory> {
        let address = ptr::with_exposed_provenance_mut(self.address as usize);
        (self.address != 0 && self.shares_addresses_with(own))
            .then_some(PeerMemory { address, _mapping: None })
    }

    /// Maps the memory of `rank`, which has `index` in the segment, if `device` can reach it.
    pub fn import(
        &self,
        device: &dyn Device,
        (rank, index): (usize, usize),
        segment: &Segment,
        timeout: Duration,
    ) -> Option<PeerMemory> {
        if self.is_exported == 0 || self.backend != device.identity().backend {
            return None;
        }
        let fetch = || fetch_from(self.ticket, (rank, index), segment, timeout);
        // SAFETY: the peer has sent what a device of the same backend exported.
        let import = |file| unsafe { device.import(Export::new(self.driver_handle, file)) };
        match (self.has_file != 0).then(fetch).transpose().and_then(import) {
            Ok(region) => Some(PeerMemory {
                address: region.address().wrapping_add(self.offset as usize),
                _mapping: Some(region),
            }),
            Err(cause) => {
                log!(Level::Info, "{} cannot map the memory of rank {rank}: {cause}", device.name());
                None
            }
        }
    }
}
