//! Everything that the provider may refer to, and when it can be freed.

use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::process;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use oxccl_backend::{Result, error};

use crate::domain::{Domain, Port};
use crate::memory::Registry;
use crate::quirks::Quirks;
use crate::slots::Slots;

/// Fields are dropped in this order, so contexts and bounce buffers outlive the provider's threads.
pub struct Resources {
    pub ports: Vec<Port>,
    pub registry: Registry,
    pub domain: Domain,
    pub slots: Slots,
    pub quirks: Quirks,
}

impl Resources {
    /// Ends every transfer: `fi_cancel` can stop neither a send, nor a receive that has begun.
    fn close_ports(&mut self) {
        // Regions go after the endpoints, whose transfers refer to them. But cxi (2.6) refuses to close an
        // endpoint while regions are bound to it.
        let rest: Vec<_> =
            self.ports.drain(..).map(|port| (port.endpoint.close().err(), port.vector)).collect();
        self.slots.deregister();
        self.registry.clear();
        drop(rest);
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.close_ports();
        if self.quirks.copies_everything {
            self.slots.leak_pending_sends();
        }
    }
}

/// Keeps a closed rank's resources until the ranks of this process that point into them have closed too.
type SharedResources = Mutex<Option<Resources>>;

/// This process's endpoints that other endpoints can point into, by address.
static SHARED_RESOURCES: Mutex<Vec<(Vec<u8>, Weak<SharedResources>)>> = Mutex::new(Vec::new());

/// Owns a rank's resources.
pub struct Owner {
    resources: ManuallyDrop<Resources>,
    process: u32,
    /// Its own entry, and then those of its peers in this process. See [`Quirks::shares_mappings`].
    shared: Vec<Arc<SharedResources>>,
}

impl Owner {
    pub fn new(resources: Resources, address: &[u8]) -> Self {
        let mut shared = Vec::new();
        if resources.quirks.shares_mappings {
            let own = Arc::default();
            SHARED_RESOURCES
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push((address.into(), Arc::downgrade(&own)));
            shared.push(own);
        }
        Self { resources: ManuallyDrop::new(resources), process: process::id(), shared }
    }

    /// Keeps alive the resources of those peers that are in this process.
    pub fn retain_local_peers(&mut self, addresses: &[&[u8]]) -> Result<()> {
        for (address, resources) in SHARED_RESOURCES.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            if let Some(rank) = addresses.iter().position(|other| other == address) {
                self.shared
                    .push(resources.upgrade().ok_or_else(|| error!(RankLost, "rank {rank} has left"))?);
            }
        }
        Ok(())
    }

    /// Afterwards nothing touches the memory of any transfer.
    pub fn abandon(&mut self) {
        // A provider that only ever saw copies needs no stopping.
        if !self.is_forked() && !self.quirks.copies_everything {
            self.close_ports();
        }
    }

    /// In a forked child, closing anything would shut down the parent's connections.
    fn is_forked(&self) -> bool {
        self.process != process::id()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.is_forked() {
            return mem::forget(mem::take(&mut self.shared));
        }
        // SAFETY: this is their last use.
        let resources = unsafe { ManuallyDrop::take(&mut self.resources) };
        if let Some(own) = self.shared.first() {
            *own.lock().unwrap_or_else(PoisonError::into_inner) = Some(resources);
        }
    }
}

impl Deref for Owner {
    type Target = Resources;

    fn deref(&self) -> &Resources {
        &self.resources
    }
}

impl DerefMut for Owner {
    fn deref_mut(&mut self) -> &mut Resources {
        &mut self.resources
    }
}
