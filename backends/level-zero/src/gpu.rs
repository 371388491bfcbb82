//! A device in a context, as the core sees it.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use oxccl_backend::gpu::{self, KernelQueue, Limits};
use oxccl_backend::{
    Allocation, Conversion, Device, DeviceMemory, DmaBuf, Export, Exporter, Identity, Mark, MemoryKind,
    PciAddress, Queue, Reduction, Region, Result, Reuse,
};

use crate::batches::{Batch, Batches};
use crate::call::{check, lock};
use crate::context::Context;
use crate::engines::{Engine, OwnSink, Sink};
use crate::kernels::Kernels;
use crate::scratch::Scratch;
use crate::sys::*;
use crate::{ipc, memory, stream};

/// How often a device is asked whether it has hung, which takes a system call for each engine.
const HEALTH_INTERVAL: Duration = Duration::from_millis(100);

pub struct Gpu {
    pub context: Context,
    scratch: Scratch,
    /// When the device was last asked, and its answer.
    health: Mutex<(Option<Instant>, ze_result_t)>,
    /// If a command never ends, they are leaked.
    objects: ManuallyDrop<Objects>,
    this: Weak<Self>,
}

/// What commands use.
#[derive(Default)]
struct Objects {
    /// The library's own lists and queues that have no user now. Their commands may still be running.
    spare_sinks: Mutex<Vec<(Placement, OwnSink)>>,
    batches: Batches,
    kernels: OnceLock<Result<Kernels>>,
}

/// An engine and a priority.
pub type Placement = (Engine, ze_command_queue_priority_t);

impl Gpu {
    pub fn new(context: Context) -> Arc<Self> {
        let (scratch, health, objects) = Default::default();
        Arc::new_cyclic(|this| Self { context, scratch, health, objects, this: this.clone() })
    }

    pub fn kernels(&self) -> Result<&Kernels> {
        let load = || {
            // Now, while no kernel of the library waits on this device.
            if self.context.is_recent {
                self.context.peers();
            }
            Kernels::load(&self.context)
        };
        self.objects.kernels.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    pub fn batches(&self) -> &Batches {
        &self.objects.batches
    }

    pub fn take_sink(&self, placement: Placement) -> Result<OwnSink> {
        let mut spare = lock(&self.objects.spare_sinks);
        match spare.iter().position(|(known, _)| *known == placement) {
            Some(index) => Ok(spare.swap_remove(index).1),
            None => OwnSink::open(&self.context, placement.0, placement.1),
        }
    }

    /// A batch must follow its last command.
    pub fn return_sink(&self, placement: Placement, sink: OwnSink) {
        lock(&self.objects.spare_sinks).push((placement, sink));
    }

    /// A batch that ends when all that `sink` has now has finished.
    ///
    /// # Safety
    /// As for [`Batches::submit`].
    pub unsafe fn end_of(&self, sink: Sink) -> Result<Arc<Batch>> {
        // SAFETY: the contract is the caller's.
        unsafe { self.batches().submit(&self.context, sink, None, &mut |_| Ok(())) }
    }

    /// Waits for the batch that `submit` gives to a list or queue of the library's own.
    fn run(&self, placement: Placement, submit: impl FnOnce(Sink) -> Result<Arc<Batch>>) -> Result<()> {
        let own = self.take_sink(placement)?;
        let outcome = submit(own.sink()).and_then(|batch| batch.wait());
        self.return_sink(placement, own);
        outcome
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.context.is_in_its_process() && self.batches().settle() {
            // SAFETY: this is their last use.
            unsafe { ManuallyDrop::drop(&mut self.objects) };
        }
    }
}

// SAFETY: all work has finished when its method returns.
unsafe impl Queue for Gpu {
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, _: Reuse) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        if self.is_host_memory(source) && self.is_host_memory(destination) {
            // SAFETY: the host can use both ranges, which do not overlap.
            unsafe { ptr::copy_nonoverlapping(source, destination, bytes) };
            return Ok(());
        }
        let (to, from, none) = (destination.cast(), source.cast(), ptr::null_mut());
        // SAFETY: this thread alone has the sink, and the caller vouches for the memory.
        self.run((self.context.engines.copy, ZE_COMMAND_QUEUE_PRIORITY_NORMAL), |sink| unsafe {
            self.batches().submit(&self.context, sink, None, &mut |list| {
                call!(zeCommandListAppendMemoryCopy(list, to, from, bytes, none, 0, ptr::null_mut()))
            })
        })
    }

    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()> {
        // SAFETY: the contract is the caller's, and copies block.
        unsafe { oxccl_gpu::reduce_on_host(self, reduction) }
    }

    unsafe fn convert(&self, conversion: &Conversion) -> Result<()> {
        // SAFETY: as for a reduction.
        unsafe { oxccl_gpu::convert_on_host(self, conversion) }
    }

    fn mark(&self) -> Result<Option<Mark>> {
        Ok(None)
    }

    fn has_reached(&self, _: Mark) -> Result<bool> {
        Ok(true)
    }
}

// SAFETY: regions and ids are the driver's own, and each context has a number of its own.
unsafe impl DeviceMemory for Gpu {
    fn name(&self) -> &str {
        &self.context.name
    }

    /// Memory is only for the context and device that it was allocated with. Others must import it.
    fn identity(&self) -> Identity {
        Identity::new(*b"ze\0\0\0\0\0\0", self.context.number)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        memory::allocate(&self.context, kind, bytes)
    }

    fn chip(&self) -> u64 {
        oxccl_backend::chip_of(self.context.uuid)
    }

    fn pci_address(&self) -> Option<PciAddress> {
        self.context.pci_address().ok()
    }

    fn locate(&self, address: *const u8, bytes: usize) -> Option<Allocation> {
        ipc::locate(&self.context, address, bytes)
    }

    unsafe fn export(&self, allocation: Allocation) -> Result<Export> {
        ipc::export(&self.context, &self.scratch, allocation)
    }

    unsafe fn import(&self, export: Export) -> Result<Region> {
        ipc::import(&self.context, export)
    }
}

// SAFETY: the driver says where an address lies.
unsafe impl Device for Gpu {
    fn is_host_memory(&self, address: *const u8) -> bool {
        memory::is_on_host(&self.context, address)
    }

    fn gpu(&self) -> Option<&dyn gpu::Gpu> {
        Some(self)
    }
}

// SAFETY: the kernels have indirect access to all types of memory, and imports are made resident.
unsafe impl gpu::Gpu for Gpu {
    fn prepare(&self) -> Result<Limits> {
        self.kernels().map(|kernels| kernels.limits)
    }

    fn allocate_scratch(&self, bytes: usize) -> Result<Region> {
        ipc::require_support(&self.context)?;
        self.scratch.allocate(&self.context, bytes)
    }

    fn allocate_dma_buf(&self, bytes: usize) -> Result<(Region, Result<DmaBuf>)> {
        let region = self.allocate_scratch(bytes)?;
        let address = region.address();
        let file = self.scratch.descriptor_of(address).expect("it is scratch memory");
        let exporter = Exporter::LevelZero;
        Ok((region, file.map(|file| DmaBuf { file: file.into(), offset: 0, address, bytes, exporter })))
    }

    unsafe fn pin(&self, address: *mut u8, bytes: usize) -> Result<Region> {
        // SAFETY: the contract is the caller's.
        unsafe { memory::pin(&self.context, address, bytes) }
    }

    fn reaches(&self, address: *const u8) -> bool {
        memory::is_reachable(&self.context, address)
    }

    /// On the last compute engine, which the application is least likely to be using.
    fn open_queue(&self) -> Result<Arc<dyn KernelQueue>> {
        let this = self.this.upgrade().expect("the caller has a reference");
        let last = *self.context.engines.compute.last().expect("a device has a compute engine");
        Ok(stream::Commands::open(this, last)?)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: any thread may wait.
        let status = unsafe { status!(zeDeviceSynchronize(self.context.device())) };
        if matches!(status, ZE_RESULT_SUCCESS | ZE_RESULT_ERROR_DEVICE_LOST) {
            return check("zeDeviceSynchronize", status);
        }
        // Before Level Zero 1.14, a barrier in each ring does it. Not every device has one of low priority.
        let engines = &self.context.engines.compute;
        // SAFETY: this thread alone has the sink.
        let drain = |placement| self.run(placement, |sink| unsafe { self.end_of(sink) });
        _ = drain((engines[0], ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW));
        engines.iter().try_for_each(|&engine| drain((engine, ZE_COMMAND_QUEUE_PRIORITY_NORMAL)))
    }

    fn check(&self) -> Result<()> {
        let Ok(mut health) = self.health.try_lock() else { return Ok(()) };
        let (asked, status) = &mut *health;
        if *status != ZE_RESULT_ERROR_DEVICE_LOST && asked.is_none_or(|at| at.elapsed() >= HEALTH_INTERVAL) {
            // SAFETY: any thread may ask.
            (*asked, *status) =
                (Some(Instant::now()), unsafe { status!(zeDeviceGetStatus(self.context.device())) });
        }
        if *status == ZE_RESULT_ERROR_DEVICE_LOST { check("zeDeviceGetStatus", *status) } else { Ok(()) }
    }
}
