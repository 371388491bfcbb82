//! What is known of one device in one context.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::{process, ptr};

use oxccl_backend::{PciAddress, Result, error};

use crate::call::{Handle, lock, text};
use crate::engines::Engines;
use crate::sys::*;

/// Names a device to other processes, whatever devices each of them sees.
pub type Uuid = [u8; 16];

pub struct Context {
    handle: Handle<_ze_context_handle_t>,
    device: Handle<_ze_device_handle_t>,
    driver: Handle<_ze_driver_handle_t>,
    pub name: String,
    pub uuid: Uuid,
    /// No other context or device in the process has it, even after this one has gone.
    pub number: u64,
    pub max_allocation: u64,
    pub hardware_threads: usize,
    pub engines: Engines,
    /// It is a composite device, which spreads its memory over its tiles.
    pub has_tiles: bool,
    /// Its tiles, or the composite device that has it. Their memory is resident for its kernels too.
    relatives: Vec<Handle<_ze_device_handle_t>>,
    /// The driver has Level Zero 1.6. Before that, Intel's never freed exported memory, waited for all kernels
    /// to close an import, and ran the immediate lists of some chips synchronously.
    pub is_recent: bool,
    peers: OnceLock<Vec<Uuid>>,
    process: u32,
}

/// A device or a part of one, as its driver lists it.
#[derive(Clone, Copy)]
pub struct Found {
    pub driver: ze_driver_handle_t,
    pub device: ze_device_handle_t,
    /// Of a tile: the composite device that has it.
    pub parent: Option<ze_device_handle_t>,
}

/// Every device of every driver, each followed by its parts.
pub fn find_all() -> Result<Vec<Found>> {
    fn add(found: Found, all: &mut Vec<Found>) {
        all.push(found);
        // SAFETY: the driver has just listed the device.
        let parts = unsafe { list!(zeDeviceGetSubDevices(found.device), ptr::null_mut()) };
        for device in parts.unwrap_or_default() {
            add(Found { device, parent: Some(found.device), ..found }, all);
        }
    }
    let mut all = Vec::new();
    // SAFETY: the loader has been started, and has just listed each driver.
    unsafe {
        for driver in list!(zeDriverGet(), ptr::null_mut())? {
            // A driver whose hardware is absent must not hide the others.
            for device in list!(zeDeviceGet(driver), ptr::null_mut()).unwrap_or_default() {
                add(Found { driver, device, parent: None }, &mut all);
            }
        }
    }
    Ok(all)
}

impl Found {
    pub fn properties(self) -> Result<ze_device_properties_t> {
        let empty =
            ze_device_properties_t { stype: ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, ..Default::default() };
        // SAFETY: a listed device lasts as long as the process.
        unsafe { get!(zeDeviceGetProperties(self.device), empty) }
    }
}

impl Context {
    /// # Safety
    /// `handle` is a context that can use the device, and outlives the result.
    pub unsafe fn new(handle: ze_context_handle_t, found: Found) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let properties = found.properties()?;
        let name = text(&properties.name);
        let engines = Engines::of(found)?.ok_or_else(|| error!(Device, "{name} cannot run kernels"))?;
        // SAFETY: a listed driver and its devices last as long as the process.
        let (version, tiles): (u32, Vec<_>) = unsafe {
            let tiles = list!(zeDeviceGetSubDevices(found.device), ptr::null_mut());
            (get!(zeDriverGetApiVersion(found.driver))?, tiles.unwrap_or_default())
        };
        let ze_device_properties_t { numSlices, numSubslicesPerSlice, numEUsPerSubslice, .. } = properties;
        let units = numSlices * numSubslicesPerSlice * numEUsPerSubslice;
        Ok(Self {
            handle: Handle::new(handle),
            device: Handle::new(found.device),
            driver: Handle::new(found.driver),
            name,
            uuid: properties.uuid.id,
            number: MADE.fetch_add(1, Ordering::Relaxed),
            max_allocation: properties.maxMemAllocSize,
            hardware_threads: (units * properties.numThreadsPerEU) as usize,
            engines,
            has_tiles: tiles.len() > 1,
            relatives: tiles.into_iter().chain(found.parent).map(Handle::new).collect(),
            is_recent: version >= (1 << 16) + 6,
            peers: OnceLock::new(),
            process: process::id(),
        })
    }

    pub fn raw(&self) -> ze_context_handle_t {
        self.handle.raw()
    }

    pub fn device(&self) -> ze_device_handle_t {
        self.device.raw()
    }

    pub fn pci_address(&self) -> Result<PciAddress> {
        let empty =
            ze_pci_ext_properties_t { stype: ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES, ..Default::default() };
        // SAFETY: a listed device lasts as long as the process.
        let ze_pci_address_ext_t { domain, bus, device, function } =
            unsafe { get!(zeDevicePciGetPropertiesExt(self.device()), empty) }?.address;
        Ok(PciAddress { domain, bus, device, function })
    }

    pub fn shares_memory_with(&self, device: ze_device_handle_t) -> bool {
        device == self.device() || self.relatives.iter().any(|relative| relative.raw() == device)
    }

    /// False in a forked child, where the driver's state is the parent's.
    pub fn is_in_its_process(&self) -> bool {
        self.process == process::id()
    }

    /// The other devices whose memory this one can reach.
    ///
    /// The first time, Intel's driver finds out by a copy on the first engine, which waits behind any kernel.
    /// Some versions note the answer with no lock.
    pub fn peers(&self) -> &[Uuid] {
        static ASKING: Mutex<()> = Mutex::new(());
        self.peers.get_or_init(|| {
            let _alone = lock(&ASKING);
            let mut all = find_all().unwrap_or_default();
            all.retain(|peer| {
                // SAFETY: both devices are of one driver, and last as long as the process.
                peer.driver == self.driver.raw()
                    && peer.device != self.device()
                    && unsafe { get!(zeDeviceCanAccessPeer(self.device(), peer.device)) }
                        .is_ok_and(|can| can != 0)
            });
            all.iter().filter_map(|peer| Some(peer.properties().ok()?.uuid.id)).collect()
        })
    }
}
