//! A GPU, as the core sees it.

use std::sync::Arc;

use oxccl_backend::gpu::{Gpu, KernelQueue, Limits};
use oxccl_backend::{
    Allocation, Conversion, Device, DeviceMemory, DmaBuf, Export, Identity, Mark, MemoryKind, PciAddress,
    Queue, Reduction, Region, Result, Reuse,
};

use crate::call::number_of;
use crate::chip::Chip;
use crate::memory::Kind;
use crate::{Stream, ipc, memory};

/// The threads of a block, and the blocks that fit a multiprocessor, as the PTX states them.
pub const THREADS: usize = 256;
const BLOCKS_A_PROCESSOR: usize = 2;

pub struct Cuda(pub &'static Chip);

// SAFETY: regions and ids are the driver's own, and a chip has one address space.
unsafe impl DeviceMemory for Cuda {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn identity(&self) -> Identity {
        Identity::new(*b"cuda\0\0\0\0", self.0.ordinal as u64)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        memory::allocate(self.0.primary()?, kind, bytes)
    }

    fn chip(&self) -> u64 {
        self.0.number
    }

    fn pci_address(&self) -> Option<PciAddress> {
        self.0.pci_address().ok()
    }

    fn locate(&self, address: *const u8, bytes: usize) -> Option<Allocation> {
        ipc::locate(self.0, address, bytes)
    }

    unsafe fn export(&self, allocation: Allocation) -> Result<Export> {
        ipc::export(self.0, allocation)
    }

    unsafe fn import(&self, export: Export) -> Result<Region> {
        ipc::import(self.0, export)
    }
}

// SAFETY: each copy has finished when it returns.
unsafe impl Queue for Cuda {
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, _: Reuse) -> Result<()> {
        let (stream, _entered) = (self.0.copy_stream()?, self.0.primary()?.enter()?);
        // SAFETY: the caller vouches for the ranges, and the stream is of this context.
        unsafe {
            call!(cuMemcpyAsync(number_of(destination), number_of(source), bytes, stream))?;
            call!(cuStreamSynchronize(stream))
        }
    }

    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { oxccl_gpu::reduce_on_host(self, reduction) }
    }

    unsafe fn convert(&self, conversion: &Conversion) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { oxccl_gpu::convert_on_host(self, conversion) }
    }

    fn mark(&self) -> Result<Option<Mark>> {
        Ok(None)
    }

    fn has_reached(&self, _: Mark) -> Result<bool> {
        Ok(true)
    }
}

// SAFETY: the driver says where an address lies.
unsafe impl Device for Cuda {
    fn is_host_memory(&self, address: *const u8) -> bool {
        matches!(Kind::of(address), Kind::Pinned | Kind::Pageable)
    }

    fn gpu(&self) -> Option<&dyn Gpu> {
        Some(self)
    }
}

// SAFETY: under unified addressing, kernels use all such memory at the addresses that the driver gives.
unsafe impl Gpu for Cuda {
    fn prepare(&self) -> Result<Limits> {
        self.0.kernels(self.0.primary()?)?;
        self.0.copy_stream()?;
        Ok(Limits {
            threads: THREADS,
            blocks: self.0.processors * BLOCKS_A_PROCESSOR,
            blocks_run_together: true,
            free_waits: true,
            has_long_arguments: true,
            has_one_queue: *crate::stream::HAS_ONE_CONNECTION,
            has_exact_f32: true,
            orders_replays: true,
            is_time_sliced: !self.0.is_under_mps()?,
        })
    }

    fn allocate_scratch(&self, bytes: usize) -> Result<Region> {
        ipc::allocate_shareable(self.0, bytes)
    }

    fn allocate_dma_buf(&self, bytes: usize) -> Result<(Region, Result<DmaBuf>)> {
        memory::allocate_dma_buf(self.0, bytes)
    }

    unsafe fn pin(&self, address: *mut u8, bytes: usize) -> Result<Region> {
        // SAFETY: the contract is the caller's.
        unsafe { memory::pin(self.0.primary()?, address, bytes) }
    }

    fn reaches(&self, address: *const u8) -> bool {
        match Kind::of(address) {
            Kind::Device(ordinal) => ordinal == self.0.ordinal || ipc::is_on_peer(self.0, address),
            Kind::Managed(_) | Kind::Pinned => true,
            // The driver gives pinned memory's address on the device only for the current context.
            Kind::Pageable => {
                let entered = self.0.primary().and_then(|context| context.enter());
                entered.is_ok_and(|_entered| Kind::of(address) == Kind::Pinned)
            }
            Kind::Unknown => false,
        }
    }

    fn reached_around(&self, address: *const u8) -> Option<std::ops::Range<usize>> {
        let own = crate::memory::mapping_on(self.0.ordinal, address);
        own.or_else(|| self.reaches(address).then(|| address.addr()..address.addr() + 1))
    }

    fn open_queue(&self) -> Result<Arc<dyn KernelQueue>> {
        Ok(Arc::new(Stream::new(&crate::Device::numbered(self.0.ordinal)?)?))
    }

    fn synchronize(&self) -> Result<()> {
        let _entered = self.0.primary()?.enter()?;
        // SAFETY: a context is current.
        unsafe { call!(cuCtxSynchronize()) }
    }

    fn check(&self) -> Result<()> {
        self.0.watch.check(self.0)
    }
}
