//! A GPU, as `oxccl_gpu` sees it.

use oxccl_backend::{Allocation, DeviceMemory, Export, Identity, MemoryKind, Region, Result};
use oxccl_gpu::{Arithmetic, Driver, Engines, Launch, Place};

use crate::chip::Chip;
use crate::desk::{Clerk, Desk};
use crate::launcher::Launcher;
use crate::worker::Courier;
use crate::{ipc, memory};

pub struct Cuda {
    pub chip: &'static Chip,
    /// If a kernel in a stream takes the commands.
    pub courier: Option<Courier>,
}

// SAFETY: regions and ids are the driver's own, and a chip has one address space.
unsafe impl DeviceMemory for Cuda {
    fn name(&self) -> &str {
        &self.chip.name
    }

    fn identity(&self) -> Identity {
        Identity::new(*b"cuda\0\0\0\0", self.chip.ordinal as u64)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        memory::allocate(self.chip.primary()?, kind, bytes)
    }

    fn chip(&self) -> u64 {
        self.chip.number
    }

    unsafe fn pin(&self, address: *mut u8, bytes: usize) -> Option<Region> {
        // SAFETY: the contract is the caller's.
        unsafe { memory::pin(self.chip, address, bytes) }
    }

    fn locate(&self, address: *const u8, bytes: usize) -> Option<Allocation> {
        ipc::locate(self.chip, address, bytes)
    }

    unsafe fn export(&self, allocation: Allocation) -> Result<Export> {
        ipc::export(self.chip, allocation)
    }

    unsafe fn import(&self, export: Export) -> Result<Region> {
        ipc::import(self.chip, export)
    }
}

// SAFETY: the driver says where an address lies.
unsafe impl Driver for Cuda {
    fn arithmetic(&self) -> Arithmetic {
        Arithmetic::EXACT
    }

    fn max_mirrors(&self) -> usize {
        Launch::MAX_MIRRORS
    }

    /// A copy of the application's memory goes through its context, whichever context asks for it.
    fn avoids_copies(&self) -> bool {
        true
    }

    fn place_of(&self, address: *const u8) -> Place {
        memory::place_of(self.chip, address)
    }

    fn allocate_own(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        memory::allocate(self.chip.sites()?.own.context, kind, bytes)
    }

    /// The kernels here are made from the same source as the modules.
    fn start(&self, _: Arithmetic) -> Result<Box<dyn Engines>> {
        let chip = self.chip;
        Ok(match &self.courier {
            Some(courier) => Box::new(Clerk::new(chip, courier.desk, courier.clone())),
            None => Box::new(Clerk::new(chip, Desk::new(chip)?, Launcher::new(chip)?)),
        })
    }
}
