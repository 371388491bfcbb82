//! Registers the proxy's memory with the network: its mirrors, and blocks of device memory for sends and receives.

use oxccl_backend::gpu::Limits;
use oxccl_backend::{Device, Identity, Region, Result};
use oxccl_os::process::lock;

use super::GpuRuntime;
use crate::config::log::{Level, log};
use crate::memory::{Block, DeviceBlocks, Mirror, copy_and_wait};
use crate::runtime::progress::Driver;

/// So many messages at once can use device memory. More pass through pinned memory.
const MESSAGES: usize = 8;
const MESSAGE_BYTES: usize = 2 * Block::BOUNCE_BYTES;

#[derive(Default)]
pub(super) struct NetworkMemory {
    /// The address and the length of all that has been registered.
    registered: Vec<(usize, usize)>,
    /// Each device that has been tried, and its memory.
    devices: Vec<(Identity, Option<Region>)>,
}

impl NetworkMemory {
    /// Does nothing for a mirror that it knows. A mirror lasts until the runtime is freed.
    pub fn add_mirror(&mut self, driver: &Driver, mirror: Mirror) {
        let span = mirror.whole();
        let range = (span.address.expose_provenance(), span.bytes);
        if driver.spans_hosts && !self.registered.contains(&range) {
            self.registered.push(range);
            driver.with_engine(|engine| {
                if let Some(router) = &mut engine.context.exec.router {
                    // SAFETY: the memory is deregistered before the runtime is freed.
                    unsafe { router.register(span.address, span.bytes) };
                }
            });
        }
    }

    /// Does nothing for a device that it knows. This comes before the device's first serving kernel, since the proxy
    /// thread may not enter the driver.
    pub fn add_device(&mut self, driver: &Driver, device: &dyn Device, limits: Limits) {
        if !driver.spans_hosts || self.devices.iter().any(|(known, _)| *known == device.identity()) {
            return;
        }
        let place = device.pci_address();
        // With one queue, the copy of the proof could wait for another communicator's kernel.
        let is_reached = !limits.has_one_queue
            && driver.with_engine(|engine| {
                engine.context.exec.router.as_ref().is_some_and(|router| router.reaches_device(place))
            });
        let mut memory = None;
        if is_reached && let Err(cause) = self.register_device(driver, device, &mut memory) {
            log!(Level::Info, "messages of {} pass through pinned memory: {cause}", device.name());
        }
        self.devices.push((device.identity(), memory));
    }

    /// The memory is `kept` even after an error, since to free it may wait for the whole device.
    fn register_device(
        &mut self,
        driver: &Driver,
        device: &dyn Device,
        kept: &mut Option<Region>,
    ) -> Result<()> {
        let gpu = device.gpu().expect("only a GPU has a proxy");
        let (region, memory) = gpu.allocate_dma_buf(MESSAGES * MESSAGE_BYTES)?;
        let address = kept.insert(region).address();
        let (memory, proof) = (memory?, oxccl_os::random::<[u8; 16]>()?);
        // SAFETY: the memory has room, and nothing else uses it yet.
        unsafe { copy_and_wait(device, proof.as_ptr(), address, proof.len()) }?;
        driver.with_engine(|engine| {
            let exec = &mut engine.context.exec;
            // SAFETY: the memory is deregistered once there are no jobs, and before the runtime is freed.
            unsafe { exec.router.as_mut().expect("it reaches the device").register_device(&memory, &proof) }?;
            exec.staging.device_blocks.extend((0..MESSAGES).map(|index| DeviceBlocks {
                device: device.identity(),
                address: address.expose_provenance() + index * MESSAGE_BYTES,
            }));
            self.registered.push((address.addr(), memory.bytes));
            Ok(())
        })
    }
}

impl GpuRuntime {
    /// Once the engine has no jobs, and before the runtime is retired.
    pub fn deregister(&self, driver: &Driver) {
        let registered = std::mem::take(&mut lock(&self.submitter).network_memory.registered);
        for (address, bytes) in registered {
            driver.with_engine(|engine| {
                let address = std::ptr::with_exposed_provenance_mut(address);
                engine.context.exec.router.iter_mut().for_each(|router| router.deregister(address, bytes));
            });
        }
    }
}
