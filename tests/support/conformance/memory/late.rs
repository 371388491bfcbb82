//! A backend that is as awkward as a GPU: work finishes late, and the host cannot touch the memory.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, RwLock};

use oxccl::Result;
use oxccl::backend::{
    Allocation, Conversion, Device, DeviceMemory, Export, Hold, Identity, Mark, MemoryKind, Queue, Reduction,
    Region, Reuse, Stream,
};
use oxccl_os::Mapping;
use rustix::fs::{self, MemfdFlags};

use super::{LateQueue, Memory, Pages, pages};
use crate::conformance::case::seeded;
use crate::conformance::user_stream::{HostOrdered, UserStream};

/// Device memory: addresses that fault, and the file that holds their bytes.
struct Placed {
    addresses: Range<usize>,
    contents: Mapping,
    /// Unless it is an import.
    origin: Option<(u64, OwnedFd)>,
}

static PLACED: RwLock<Vec<Placed>> = RwLock::new(Vec::new());

/// Where the device finds `address`. As a number, it can go to a worker.
pub fn resolve(address: *const u8) -> usize {
    let (address, placed) = (address as usize, PLACED.read().unwrap());
    let found = placed.iter().find(|placed| placed.addresses.contains(&address));
    found.map_or(address, |placed| placed.contents.address() as usize + (address - placed.addresses.start))
}

fn place(file: OwnedFd, id: Option<u64>, on_release: impl FnOnce() + Send + Sync + 'static) -> Region {
    let bytes = fs::fstat(&file).unwrap().st_size as usize;
    let (pages, contents) = (Pages::new(bytes), Mapping::new(&file, 0, bytes).unwrap());
    // SAFETY: the pages are new.
    unsafe { pages::forbid(pages.address(), bytes) };
    let start = pages.address() as usize;
    PLACED.write().unwrap().push(Placed {
        addresses: start..start + bytes,
        contents,
        origin: id.zip(Some(file)),
    });
    Region::new(pages.address(), move || {
        PLACED.write().unwrap().retain(|placed| placed.addresses.start != start);
        drop(pages);
        on_release();
    })
}

/// How far a device goes along with sharing memory between processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    None,
    Full,
}

#[derive(Default)]
pub struct Tally {
    pub imports: AtomicUsize,
    pub open_imports: AtomicUsize,
    pub pinned_bytes: AtomicUsize,
}

pub struct LateDevice {
    pub queue: LateQueue,
    pub tally: Arc<Tally>,
    pub identity: Identity,
    pub sharing: Sharing,
}

impl LateDevice {
    pub fn new(sharing: Sharing) -> Self {
        let identity = Identity::new(*b"late\0\0\0\0", 0);
        Self { queue: LateQueue::new(seeded(std::process::id())), tally: Arc::default(), identity, sharing }
    }
}

// SAFETY: the queue inside promises the same.
unsafe impl Queue for LateDevice {
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, reuse: Reuse) -> Result<()> {
        // SAFETY: the conditions are the same.
        unsafe { self.queue.copy(source, destination, bytes, reuse) }
    }

    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()> {
        // SAFETY: the conditions are the same.
        unsafe { self.queue.reduce(reduction) }
    }

    unsafe fn convert(&self, conversion: &Conversion) -> Result<()> {
        // SAFETY: the conditions are the same.
        unsafe { self.queue.convert(conversion) }
    }

    fn mark(&self) -> Result<Option<Mark>> {
        self.queue.mark()
    }

    fn has_reached(&self, mark: Mark) -> Result<bool> {
        self.queue.has_reached(mark)
    }
}

// SAFETY: each region is a mapping of its own, and ids are counted.
unsafe impl DeviceMemory for LateDevice {
    fn name(&self) -> &str {
        "a late device"
    }

    fn identity(&self) -> Identity {
        self.identity
    }

    fn allocate(&self, _: MemoryKind, bytes: usize) -> Result<Region> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let file = fs::memfd_create("late", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&file, bytes as u64).unwrap();
        Ok(place(file, Some(IDS.fetch_add(1, Ordering::Relaxed)), || ()))
    }

    unsafe fn pin(&self, address: *mut u8, bytes: usize) -> Option<Region> {
        assert!(address.addr().is_multiple_of(pages::size()) && bytes.is_multiple_of(pages::size()));
        let tally = Arc::clone(&self.tally);
        tally.pinned_bytes.fetch_add(bytes, Ordering::Relaxed);
        Some(Region::new(address, move || _ = tally.pinned_bytes.fetch_sub(bytes, Ordering::Relaxed)))
    }

    fn locate(&self, address: *const u8, bytes: usize) -> Option<Allocation> {
        let placed = PLACED.read().unwrap();
        let found = placed.iter().find(|placed| placed.addresses.contains(&address.addr()))?;
        assert!(address.addr() + bytes <= found.addresses.end);
        let (id, _) = found.origin.as_ref().filter(|_| self.sharing != Sharing::None)?;
        Some(Allocation::new(*id, found.addresses.start as *mut u8))
    }

    unsafe fn export(&self, allocation: Allocation) -> Result<Export> {
        let placed = PLACED.read().unwrap();
        let mut origins = placed.iter().flat_map(|placed| &placed.origin);
        let (_, file) = origins.find(|(id, _)| *id == allocation.id).unwrap();
        Ok(Export::new([7; Export::HANDLE_BYTES], Some(file.try_clone().unwrap())))
    }

    unsafe fn import(&self, export: Export) -> Result<Region> {
        assert_eq!(export.handle, [7; Export::HANDLE_BYTES]);
        let tally = Arc::clone(&self.tally);
        tally.imports.fetch_add(1, Ordering::Relaxed);
        tally.open_imports.fetch_add(1, Ordering::Relaxed);
        Ok(place(export.file.unwrap(), None, move || _ = tally.open_imports.fetch_sub(1, Ordering::Relaxed)))
    }
}

// SAFETY: `resolve` changes every address that the host cannot read.
unsafe impl Device for LateDevice {
    fn is_host_memory(&self, address: *const u8) -> bool {
        resolve(address) == address as usize
    }
}

/// A stream whose only work is its holds.
pub struct LateStream {
    device: Arc<dyn Device>,
    holds: Arc<Mutex<BTreeSet<u64>>>,
    taken: AtomicU64,
}

struct LateHold(Arc<Mutex<BTreeSet<u64>>>, u64);

impl LateStream {
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self { device, holds: Arc::default(), taken: AtomicU64::new(0) }
    }
}

// SAFETY: its only work is its holds, which are reached in order.
unsafe impl Stream for LateStream {
    fn device(&self) -> Arc<dyn Device> {
        Arc::clone(&self.device)
    }

    fn hold(&self) -> Result<Box<dyn Hold>> {
        let number = self.taken.fetch_add(1, Ordering::Relaxed);
        self.holds.lock().unwrap().insert(number);
        Ok(Box::new(LateHold(Arc::clone(&self.holds), number)))
    }
}

// SAFETY: it is reached only when every earlier hold has gone.
unsafe impl Hold for LateHold {
    fn is_reached(&self) -> Result<bool> {
        Ok(self.0.lock().unwrap().first() == Some(&self.1))
    }
}

impl Drop for LateHold {
    fn drop(&mut self) {
        self.0.lock().unwrap().remove(&self.1);
    }
}

/// Memory that peers cannot map.
pub fn late(bytes: usize) -> Box<dyn Memory> {
    LateMemory::on(Arc::new(LateDevice::new(Sharing::None)), bytes, false)
}

/// Memory that is registered, and that peers map.
pub fn late_window(bytes: usize) -> Box<dyn Memory> {
    static DEVICE: LazyLock<Arc<LateDevice>> = LazyLock::new(|| Arc::new(LateDevice::new(Sharing::Full)));
    LateMemory::on(DEVICE.clone(), bytes, true)
}

/// The tests read and write its bytes directly, which is quick.
struct LateMemory {
    region: Region,
    contents: *mut u8,
    device: Arc<dyn Device>,
    is_window: bool,
}

impl LateMemory {
    fn on(device: Arc<dyn Device>, bytes: usize, is_window: bool) -> Box<dyn Memory> {
        let region = device.allocate(MemoryKind::Device, bytes).unwrap();
        Box::new(Self { contents: resolve(region.address()) as *mut u8, region, device, is_window })
    }
}

impl Memory for LateMemory {
    fn address(&self) -> *mut u8 {
        self.region.address()
    }

    fn contents(&self) -> *mut u8 {
        self.contents
    }

    fn device(&self) -> Option<Arc<dyn Device>> {
        Some(Arc::clone(&self.device))
    }

    fn stream(&self) -> Option<Box<dyn UserStream>> {
        Some(Box::new(HostOrdered::new(LateStream::new(Arc::clone(&self.device)))))
    }

    fn is_window(&self) -> bool {
        self.is_window
    }
}
