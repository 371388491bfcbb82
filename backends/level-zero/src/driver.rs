//! A context, as `oxccl_gpu` sees it.

use std::sync::Arc;

use oxccl_backend::{Allocation, DeviceMemory, Export, Identity, MemoryKind, Region, Result};
use oxccl_gpu::{Arithmetic, Driver, Engines, Module, Place};

use crate::context::Context;
use crate::engines::Lanes;
use crate::{ipc, memory};

pub struct LevelZero(pub Arc<Context>);

// SAFETY: regions and ids are the driver's own, and each context has a number of its own.
unsafe impl DeviceMemory for LevelZero {
    fn name(&self) -> &str {
        &self.0.name
    }

    /// Memory is only for the context and device that it was allocated with. Others must import it.
    fn identity(&self) -> Identity {
        Identity::new(*b"ze\0\0\0\0\0\0", self.0.number)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        memory::allocate(&self.0, kind, bytes)
    }

    fn chip(&self) -> u64 {
        oxccl_backend::chip_of(self.0.uuid)
    }

    unsafe fn pin(&self, address: *mut u8, bytes: usize) -> Option<Region> {
        // SAFETY: the contract is the caller's.
        unsafe { memory::pin(&self.0, address, bytes) }
    }

    fn locate(&self, address: *const u8, bytes: usize) -> Option<Allocation> {
        ipc::locate(&self.0, address, bytes)
    }

    unsafe fn export(&self, allocation: Allocation) -> Result<Export> {
        ipc::export(&self.0, allocation)
    }

    unsafe fn import(&self, export: Export) -> Result<Region> {
        ipc::import(&self.0, export)
    }
}

// SAFETY: the driver says where an address lies.
unsafe impl Driver for LevelZero {
    fn arithmetic(&self) -> Arithmetic {
        self.0.arithmetic
    }

    fn place_of(&self, address: *const u8) -> Place {
        memory::place_of(&self.0, address)
    }

    fn start(&self, arithmetic: Arithmetic) -> Result<Box<dyn Engines>> {
        if self.0.has_ipc {
            // Now, while no stream of this device is held.
            ipc::peers(&self.0);
        }
        Ok(Box::new(Lanes::new(&self.0, Module::all(arithmetic))?))
    }
}
