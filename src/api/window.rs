//! Windows: registered buffers that peers map, and read with no copy.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::config::backends::shm::{Allocation, Extent, Ticket, View};
use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Device, Result, error};
use oxccl_os::process::{Generation, lock};

use crate::config::log::{Level, log};
use crate::config::unwind;
use crate::memory::{DeviceViews, Handle, Serial, Target, Views, WindowNumber, check_range, fetch_from};
use crate::plan::call::{Purpose, Span};
use crate::runtime::gpu::retire_views;
use crate::runtime::progress::Driver;
use crate::{Communicator, Element, Operation};

/// What a rank tells the others about its buffer when a window is registered.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Registration {
    ticket: Ticket,
    extent: Extent,
    bytes: u64,
    /// How many windows the rank has closed since the last registration.
    closed: u64,
    /// Both are 0 for ordinary memory, which peers cannot map.
    is_shared: u16,
    is_on_device: u16,
    /// An [`Access`].
    access: u32,
}

/// Which one-sided calls of the host a window takes. All ranks must agree.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    None,
    /// Those of a C program, which answers for the memory.
    Foreign,
    /// Those of safe code. No reference to the memory exists on any rank.
    Safe,
}

/// A registered buffer. Dropping it needs no peer.
pub struct Window {
    driver: Weak<Driver>,
    generation: Generation,
    number: WindowNumber,
    pub(super) serial: Serial,
    pub(super) takes_host_calls: bool,
    rank: usize,
    pub(super) address: *mut u8,
    pub(super) sizes: Vec<usize>,
    neighbours: Vec<usize>,
    pub(super) views: Views,
    /// If any rank's buffer is on a device: each rank's mapping, and the window's key among the device
    /// windows.
    on_devices: Option<(DeviceViews, (usize, u32))>,
    /// Keeps the addresses from being used for other memory.
    allocation: Option<Arc<Allocation>>,
}

// SAFETY: the address is only handed out, never dereferenced.
unsafe impl Send for Window {}
// SAFETY: as above.
unsafe impl Sync for Window {}

impl Window {
    /// The address, in this process, of byte `offset` of the buffer that `rank` registered. `None` if
    /// that is another rank's ordinary memory, memory that this rank's device cannot map, or on another
    /// host. It is valid while both ranks keep the window, and
    /// access through it is the caller's to synchronise.
    pub fn peer_pointer(&self, rank: usize, offset: usize) -> Result<Option<*mut u8>> {
        check_peer(rank, self.sizes.len())?;
        let bytes = self.sizes[rank];
        if offset >= bytes {
            return Err(error!(
                InvalidArgument,
                "offset {offset} is outside the {bytes} bytes that rank {rank} registered"
            ));
        }
        self.locate(rank, offset, 0)
    }

    /// Like [`peer_pointer`](Self::peer_pointer), for a range, which may be empty.
    pub(super) fn locate(&self, rank: usize, offset: usize, bytes: usize) -> Result<Option<*mut u8>> {
        check_peer(rank, self.sizes.len())?;
        check_range(offset, bytes, self.sizes[rank], rank)?;
        let start = if rank == self.rank {
            Some(self.address)
        } else {
            self.views[rank].as_ref().map(View::address).or_else(|| self.device_pointer(rank))
        };
        Ok(start.map(|start| start.wrapping_add(offset)))
    }

    /// The start of a rank's part, if that is device memory which this rank's device can use.
    pub(super) fn device_pointer(&self, rank: usize) -> Option<*mut u8> {
        Some(self.on_devices.as_ref()?.0[rank].as_ref()?.address)
    }

    pub(super) fn belongs_to(&self, driver: &Arc<Driver>) -> bool {
        self.driver.as_ptr() == Arc::as_ptr(driver)
    }

    /// Whether any rank's part is on a device.
    pub(super) fn has_device_memory(&self) -> bool {
        self.on_devices.is_some()
    }

    /// The ranks of this host, in order: those whose buffers can have a pointer here.
    pub fn neighbours(&self) -> &[usize] {
        &self.neighbours
    }

    /// The rank that holds this handle.
    pub fn rank(&self) -> usize {
        self.rank
    }
}

pub(super) fn check_peer(peer: usize, size: usize) -> Result<()> {
    if peer < size {
        Ok(())
    } else {
        Err(error!(InvalidArgument, "peer {} is not among the {size} ranks", peer as isize))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Some(driver) = self.driver.upgrade().filter(|_| self.generation.is_current()) {
            driver.with_engine(|engine| {
                let exec = &mut engine.context.exec;
                exec.zero_copy.windows.close(self.number);
                if let Some(router) = exec.router.as_mut().filter(|_| self.allocation.is_some()) {
                    router.deregister(self.address, self.sizes[self.rank]);
                }
            });
            lock(&driver.gpu.targets).close(self.serial);
            self.on_devices.iter().for_each(|&(_, key)| lock(&driver.gpu.windows).close(key));
        }
        if let Some((views, _)) = self.on_devices.take().filter(|_| self.generation.is_current()) {
            retire_views(views);
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({} bytes at {:p})", self.sizes[self.rank], self.address)
    }
}

impl Communicator {
    /// Registers part of a [`SharedBuffer`](crate::SharedBuffer), so that peers can read inputs that lie
    /// in it with no copy. This is a collective. Ranks may give different sizes, and one that gives
    /// ordinary memory, or none, has its inputs copied as before.
    ///
    /// ```
    /// use oxccl::{Communicator, Op, SharedBuffer};
    ///
    /// let comm = Communicator::from_env()?;
    /// let mut gradient = SharedBuffer::<f32>::new(1 << 20)?;
    /// let _window = comm.register(&gradient)?;
    /// gradient.fill(1.0);
    /// comm.all_reduce(&mut gradient, Op::Sum)?;
    /// assert_eq!(gradient[0], comm.size() as f32);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn register<T: Element>(&self, buffer: &[T]) -> Result<Window> {
        self.register_raw(buffer.as_ptr().cast_mut().cast(), size_of_val(buffer))
    }

    /// Like [`register`](Self::register), for `bytes` at `address`, which it does not touch.
    pub fn register_raw(&self, address: *mut u8, bytes: usize) -> Result<Window> {
        self.register_on(None, address, bytes)
    }

    /// Like [`register_raw`](Self::register_raw), for memory that may be on `device`, which can then use
    /// the [pointers](Window::peer_pointer) to the others' device memory. If every rank's buffers of a long
    /// collective lie in such windows, its kernels use them in place. Free the memory only once every rank has dropped
    /// its window.
    pub fn register_on(&self, device: Option<&dyn Device>, address: *mut u8, bytes: usize) -> Result<Window> {
        self.register_for(Access::None, device, Span { address, bytes }, None)
    }

    /// `target` is what ranks on other hosts reach through the window.
    pub(super) fn register_for(
        &self,
        access: Access,
        device: Option<&dyn Device>,
        buffer: Span,
        target: Option<Target>,
    ) -> Result<Window> {
        let driver = self.driver()?;
        let target = target.filter(|_| !self.is_on_one_host());
        // Ranks agree on a window's number only if the collectives of two registrations do not interleave.
        let _one_at_a_time = lock(self.registering());
        // A rank that cannot go on must not leave the others waiting.
        unwind::as_error(self.rank(), || self.open_window(driver, access, device, buffer, target))
            .inspect_err(|error| self.poison(error))
    }

    fn open_window(
        &self,
        driver: &Arc<Driver>,
        access: Access,
        device: Option<&dyn Device>,
        buffer: Span,
        target: Option<Target>,
    ) -> Result<Window> {
        let Span { address, bytes } = buffer;
        let closed = driver.with_engine(|engine| engine.take_closed_windows());
        let mut own = Registration {
            bytes: bytes as u64,
            closed: closed.len() as u64,
            access: access as u32,
            ..Registration::default()
        };
        let (mut allocation, mut _offer) = (None, None);
        match Allocation::containing(address, bytes) {
            _ if bytes == 0 => {}
            Some((containing, extent)) => {
                let offer = self.service_thread().offer(Arc::clone(containing.file()))?;
                own = Registration { ticket: offer.ticket(), extent, is_shared: 1, ..own };
                (allocation, _offer) = (Some(containing), Some(offer));
            }
            None if device.is_some_and(|device| !device.is_host_memory(address)) => own.is_on_device = 1,
            None => log!(
                Level::Info,
                "rank {}: a window in ordinary memory is copied, not read in place",
                self.rank()
            ),
        }
        let registrations = self.all_gather_values(Purpose::RegisterWindow, own)?;
        if let Some(other) = registrations.iter().position(|theirs| theirs.access != registrations[0].access)
        {
            return Err(error!(
                Mismatch,
                "rank 0 and rank {other} disagree about whether a window takes one-sided calls"
            ));
        }
        let released = self.all_gather_closed(&closed, &registrations)?;

        let neighbours: Vec<_> = driver.with_engine(|engine| match &engine.context.exec.router {
            Some(router) => router.neighbours().into(),
            None => (0..self.size()).collect(),
        });
        let map = |(rank, registration): (usize, &Registration)| {
            let Some(local_rank) =
                neighbours.binary_search(&rank).ok().filter(|_| registration.is_shared != 0)
            else {
                return Ok(None);
            };
            let fetch = || {
                fetch_from(registration.ticket, (rank, local_rank), &driver.segment, self.settings().timeout)
            };
            View::new(registration.extent, &fetch).map(Some)
        };
        let views: Views = registrations.iter().enumerate().map(map).collect::<Result<Vec<_>>>()?.into();
        let number = driver.with_engine(|engine| {
            let windows = &mut engine.context.exec.zero_copy.windows;
            released.iter().for_each(|&number| windows.release(number));
            windows.install(Arc::clone(&views), self.size())
        })?;
        let (mut device_views, mut _device_offer) = (None, None);
        if registrations.iter().any(|registration| registration.is_on_device != 0) {
            let (device, mut handle) = (device.filter(|_| self.settings().device_mapping), Handle::zeroed());
            if let Some(device) = device.filter(|_| own.is_on_device != 0) {
                (handle, _device_offer) = Handle::export(device, self.service_thread(), address, bytes);
            }
            let map = |(rank, theirs): (usize, &Handle)| {
                let (device, index) = (device?, neighbours.binary_search(&rank).ok()?);
                let import =
                    || theirs.import(device, (rank, index), &driver.segment, self.settings().timeout);
                theirs.borrow(&Handle::empty(device, self.service_thread())).or_else(import)
            };
            let handles = self.all_gather_values(Purpose::RegisterWindow, handle)?;
            device_views = Some(handles.iter().enumerate().map(map).collect::<DeviceViews>());
        }
        // No rank reads from the window, or withdraws its descriptor, before all have mapped it.
        let can_share = registrations.iter().any(|registration| registration.is_shared != 0);
        let serial = lock(&driver.gpu.targets).open(target);
        let purpose = if can_share { Purpose::OpenWindow } else { Purpose::RegisterWindow };
        self.run_for(purpose, Operation::Barrier, ())
            .inspect_err(|_| lock(&driver.gpu.targets).close(serial))?;
        let shared = address.addr()..address.addr() + if allocation.is_some() { bytes } else { 0 };
        driver.with_engine(|engine| {
            let exec = &mut engine.context.exec;
            exec.zero_copy.windows.open(number, shared);
            // Ordinary memory may be freed while its window lasts, and a NIC would go on using the old pages.
            if let Some(router) = exec.router.as_mut().filter(|_| allocation.is_some()) {
                // SAFETY: the window keeps the allocation, and deregisters the memory when it is dropped.
                unsafe { router.register(address, bytes) };
            }
        });
        let on_devices = device_views.map(|views| {
            let key = lock(&driver.gpu.windows).open(buffer, &views);
            (views, key)
        });
        Ok(Window {
            driver: Arc::downgrade(driver),
            generation: Generation::current(),
            number,
            serial,
            takes_host_calls: access != Access::None,
            rank: self.rank(),
            address,
            sizes: registrations.iter().map(|registration| registration.bytes as usize).collect(),
            neighbours,
            views,
            on_devices,
            allocation,
        })
    }

    /// The windows that each rank has closed since the last registration, in rank order.
    fn all_gather_closed(
        &self,
        own: &[WindowNumber],
        registrations: &[Registration],
    ) -> Result<Vec<WindowNumber>> {
        let counts: Vec<_> = registrations.iter().map(|registration| registration.closed as usize).collect();
        let mut all = vec![0; counts.iter().sum()];
        if !all.is_empty() {
            self.run_for(
                Purpose::RegisterWindow,
                Operation::AllGatherV { counts: &counts },
                (own, &mut all),
            )?;
        }
        Ok(all)
    }
}
