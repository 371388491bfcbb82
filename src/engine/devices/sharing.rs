//! Mapping the device memory of the other ranks of a host.
//!
//! Exports and imports are slow, so both are kept, by the driver's id for the allocation. They also keep
//! freed memory alive. So an exporter that meets a new allocation looks for ones that have gone, and if it
//! forgets any it starts a new *edition* of its listings, at which its peers forget all theirs.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Allocation, Device, ErrorKind, Export, Identity, Region, Result};
use oxccl_shm::{Keeper, Offer, Segment, Ticket};

use crate::Settings;
use crate::buffer::Span;
use crate::engine::fetch_from;
use crate::log::{Level, log};

/// Each holds a descriptor, so there is a limit for a rank and one for its process.
const MAX_EXPORTS: usize = 64;
const MAX_OFFERS: usize = 256;

/// How a peer can reach one buffer of a rank. All zeros is a buffer with no bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Listing {
    backend: [u8; 8],
    process: u64,
    address_space: u64,
    edition: u64,
    address: u64,
    allocation: u64,
    offset: u64,
    is_exported: u32,
    has_file: u32,
    ticket: Ticket,
    handle: [u8; Export::HANDLE_BYTES],
}

impl Listing {
    pub fn is_empty(&self) -> bool {
        self.address == 0
    }
}

/// A listing, which holds for as long as this is kept.
pub(crate) struct Listed {
    pub listing: Listing,
    _offer: Option<Arc<Offer>>,
}

/// A peer's buffer, at an address that a device can use for as long as this is kept.
pub(crate) struct Borrowed {
    pub address: *mut u8,
    /// The address is the peer's own, so nothing keeps its memory alive.
    pub is_unprotected: bool,
    _import: Option<Arc<Region>>,
}

// SAFETY: the address is only handed out, never followed.
unsafe impl Send for Borrowed {}

struct Exported {
    device: Identity,
    allocation: Allocation,
    /// `None` if the driver refused.
    means: Option<([u8; Export::HANDLE_BYTES], Option<Arc<Offer>>)>,
}

struct Imported {
    device: Identity,
    seat: usize,
    edition: u64,
    /// With its address space.
    allocation: (u64, u64),
    /// `None` if the driver refused.
    region: Option<Arc<Region>>,
}

pub(crate) struct Sharing {
    is_allowed: bool,
    delegates: bool,
    edition: u64,
    exports: Vec<Exported>,
    imports: Vec<Imported>,
    keeper: Arc<Keeper>,
}

// SAFETY: the addresses are only compared, and shown to their device.
unsafe impl Send for Sharing {}

impl Sharing {
    pub fn new(keeper: Arc<Keeper>, settings: &Settings) -> Self {
        Self {
            is_allowed: settings.device_mapping,
            delegates: settings.device_sharing != Some(false),
            edition: 0,
            exports: Vec::new(),
            imports: Vec::new(),
            keeper,
        }
    }

    /// Whether this rank lends and borrows at all.
    pub fn is_allowed(&self) -> bool {
        self.is_allowed
    }

    /// Whether one rank may work for all that are on its chip.
    pub fn delegates(&self) -> bool {
        self.delegates
    }

    pub fn list(&mut self, device: &dyn Device, buffer: Span) -> Listed {
        let mut listed = Listed { listing: Listing::zeroed(), _offer: None };
        if buffer.bytes == 0 {
            return listed;
        }
        let (listing, identity) = (&mut listed.listing, device.identity());
        (listing.backend, listing.address_space) = (identity.backend, identity.address_space);
        (listing.process, listing.address) = (self.keeper.name(), buffer.address.expose_provenance() as u64);
        if let Some(allocation) = device.locate(buffer.address, buffer.bytes)
            && let Some((handle, offer)) = &self.export(device, allocation).means
        {
            listing.allocation = allocation.id;
            listing.offset = (buffer.address.addr() - allocation.start.addr()) as u64;
            (listing.is_exported, listing.has_file, listing.handle) = (1, offer.is_some().into(), *handle);
            listing.ticket = offer.as_ref().map(|offer| offer.ticket()).unwrap_or_default();
            listed._offer = offer.clone();
        }
        listing.edition = self.edition;
        listed
    }

    fn export(&mut self, device: &dyn Device, allocation: Allocation) -> &Exported {
        let identity = device.identity();
        let is_it = |known: &Exported| (known.device, known.allocation) == (identity, allocation);
        if let Some(index) = self.exports.iter().position(is_it) {
            return &self.exports[index];
        }
        let before = self.exports.len();
        let has_room = before < MAX_EXPORTS && self.keeper.offers() < MAX_OFFERS;
        self.exports.retain(|known| {
            let is_alive = || device.locate(known.allocation.start, 1) == Some(known.allocation);
            has_room && (known.device != identity || is_alive())
        });
        self.edition += u64::from(self.exports.len() < before);
        // SAFETY: the device has just located it, under a buffer that is in use.
        let means = unsafe { device.export(allocation) }.and_then(|Export { handle, file, .. }| {
            let offer = file.map(|file| self.keeper.offer(Arc::new(file))).transpose()?;
            Ok((handle, offer.map(Arc::new)))
        });
        let means = means.inspect_err(|cause| log!(Level::Info, "a buffer will be staged: {cause}")).ok();
        self.exports.push(Exported { device: identity, allocation, means });
        &self.exports[self.exports.len() - 1]
    }

    /// The buffer of `rank`, which has `seat` in the segment, if `device` can reach it. It fails if the
    /// descriptor cannot be had within `patience`, or for want of memory: both are worth another try.
    pub fn borrow(
        &mut self,
        device: &dyn Device,
        listing: &Listing,
        (rank, seat): (usize, usize),
        segment: &Segment,
        patience: Duration,
    ) -> Result<Option<Borrowed>> {
        let identity = device.identity();
        let theirs = Identity::new(listing.backend, listing.address_space);
        if listing.is_empty() || (listing.process, theirs) == (self.keeper.name(), identity) {
            let address = ptr::with_exposed_provenance_mut(listing.address as usize);
            return Ok(Some(Borrowed { address, is_unprotected: !listing.is_empty(), _import: None }));
        }
        self.imports.retain(|known| known.seat != seat || known.edition >= listing.edition);
        if listing.is_exported == 0 || theirs.backend != identity.backend {
            return Ok(None);
        }
        let allocation = (listing.address_space, listing.allocation);
        let is_it =
            |known: &&Imported| (known.device, known.seat, known.allocation) == (identity, seat, allocation);
        let region = match self.imports.iter().find(is_it) {
            Some(known) => known.region.clone(),
            None => {
                let fetch = || fetch_from(listing.ticket, (rank, seat), segment, patience);
                let file = (listing.has_file != 0).then(fetch).transpose()?;
                let explain =
                    |cause: &_| log!(Level::Info, "a buffer of rank {rank} will be staged: {cause}");
                // SAFETY: the peer has listed what a device of the same backend exported.
                let region = unsafe { device.import(Export::new(listing.handle, file)) };
                if let Err(passing) = &region
                    && passing.kind() == ErrorKind::OutOfMemory
                {
                    return Err(passing.clone());
                }
                let (region, edition) = (region.inspect_err(explain).ok().map(Arc::new), listing.edition);
                self.imports.push(Imported {
                    device: identity,
                    seat,
                    edition,
                    allocation,
                    region: region.clone(),
                });
                region
            }
        };
        Ok(region.map(|region| {
            let address = region.address().wrapping_add(listing.offset as usize);
            // Within a process, a driver may just hand out the same address.
            let is_unprotected =
                (listing.process, listing.address) == (self.keeper.name(), address.addr() as u64);
            Borrowed { address, is_unprotected, _import: Some(region) }
        }))
    }
}
