//! The windows of C programs, which their kernels can use too.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Device, MemoryKind, Region, Result, error};
use oxccl_os::process::lock;

use super::{Step, unmapped};
use crate::api::window::Access;
use crate::memory::copy_and_wait;
use crate::plan::call::{Purpose, Span};
use crate::runtime::gpu::retire_views;
use crate::{Communicator, Window};

/// What a window's handle points to on a GPU. A [`Part`] for each rank follows, and then the table of `pointers`. Up to
/// `local_size` it is what kernels that were compiled with Intel's header read.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Descriptor {
    /// The address of a pointer for each rank of this host.
    pointers: u64,
    pointer_count: u64,
    /// How many bytes there are behind each of those.
    bytes: u64,
    local_rank: i32,
    /// Intel's header takes the ranks of a host to be consecutive. If they are not, this makes it find no peer.
    world_rank: i32,
    local_size: i32,
    size: i32,
    /// Of the communicator.
    name: u64,
    serial: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Part {
    /// 0 unless this rank's GPU can use it.
    address: u64,
    bytes: u64,
}

/// A window whose memory the application answers for.
pub struct ForeignWindow {
    window: Window,
    device: Option<Arc<dyn Device>>,
    descriptor: Option<Retiring>,
}

impl ForeignWindow {
    /// A collective. The first window that takes the host's puts and gets sets up the communicator's signals.
    /// If kernels are to use the window, and `device` runs kernels, it gets a [handle](Self::device_handle).
    ///
    /// # Safety
    /// If any rank makes a one-sided call on the window, the memory stays valid until the window is dropped.
    pub unsafe fn register(
        comm: &Communicator,
        device: Option<Arc<dyn Device>>,
        (address, bytes): (*mut u8, usize),
        takes_host_calls: bool,
        is_for_kernels: bool,
    ) -> Result<Self> {
        comm.driver()?;
        let _one_at_a_time = lock(&comm.one_sided().setting_up);
        let kernels_device = comm.one_sided().device.get();
        // A rank with no part of its own may still use the others'.
        let device = device.or_else(|| kernels_device.filter(|_| bytes == 0).cloned());
        let access = if takes_host_calls { Access::Foreign } else { Access::None };
        let window = comm.expose(access, device.clone(), Span { address, bytes })?;
        let has_device_memory = window.has_device_memory();
        if takes_host_calls {
            comm.set_up_signals()?;
        }
        if has_device_memory && kernels_device.is_some() {
            require_mapped(comm, &window)?;
        }
        let device = device.filter(|_| has_device_memory);
        let gpu = device.as_deref().filter(|device| is_for_kernels && device.gpu().is_some());
        let descriptor =
            gpu.map(|device| describe(comm, &window, device).inspect_err(|error| comm.poison(error)));
        Ok(Self { descriptor: descriptor.transpose()?, window, device })
    }

    /// The window itself.
    pub fn window(&self) -> &Window {
        &self.window
    }

    /// The address, in device memory, by which kernels know the window.
    pub fn device_handle(&self) -> Option<*mut u8> {
        self.descriptor.as_ref().map(Retiring::address)
    }

    /// The device that makes the copies of steps that are given no stream.
    pub fn device(&self) -> Option<&dyn Device> {
        self.device.as_deref()
    }

    /// Checks the arguments of a put from a buffer, or of a get into it, at a peer and an offset.
    pub fn transfer_step(
        &self,
        comm: &Communicator,
        is_put: bool,
        place: (usize, usize),
        (address, bytes): (*mut u8, usize),
    ) -> Result<Step> {
        if !self.window.takes_host_calls {
            return Err(error!(InvalidArgument, "the window was not registered for one-sided calls"));
        }
        comm.transfer_step(is_put, &self.window, place, Span { address, bytes })
    }
}

/// A collective, which fails on every rank unless each GPU can use all the parts on its host.
pub(super) fn require_mapped(comm: &Communicator, window: &Window) -> Result<()> {
    let is_unmapped = |&peer: &usize| window.sizes[peer] > 0 && window.device_pointer(peer).is_none();
    let own = window.neighbours().iter().copied().find(is_unmapped).unwrap_or(usize::MAX);
    let all = comm.all_gather_values(Purpose::RegisterWindow, own as u64)?;
    all.iter()
        .position(|&peer| peer != u64::MAX)
        .map_or(Ok(()), |rank| Err(unmapped(rank, all[rank] as usize)))
}

/// The address by which this rank's kernels reach a rank's part, or 0.
pub(super) fn address_of(window: &Window, rank: usize) -> u64 {
    window.device_pointer(rank).map_or(0, |address| address.expose_provenance() as u64)
}

pub(super) fn are_consecutive(ranks: &[usize]) -> bool {
    ranks[ranks.len() - 1] - ranks[0] + 1 == ranks.len()
}

fn describe(comm: &Communicator, window: &Window, device: &dyn Device) -> Result<Retiring> {
    let (neighbours, size) = (window.neighbours(), comm.size());
    let table = size_of::<Descriptor>() + size * size_of::<Part>();
    let memory =
        Retiring::new(device.allocate(MemoryKind::Device, table + neighbours.len() * size_of::<u64>())?);
    let part = |rank| Part { address: address_of(window, rank), bytes: window.sizes[rank] as u64 };
    let usable = |&rank| if part(rank).address == 0 { 0 } else { part(rank).bytes };
    let descriptor = Descriptor {
        pointers: (memory.address().expose_provenance() + table) as u64,
        pointer_count: neighbours.len() as u64,
        bytes: neighbours.iter().map(usable).fold(u64::MAX, u64::min),
        local_rank: comm.driver()?.gpu.index as i32,
        world_rank: if are_consecutive(neighbours) { comm.rank() as i32 } else { i32::MAX / 2 },
        local_size: neighbours.len() as i32,
        size: size as i32,
        name: comm.name(),
        serial: window.serial,
    };
    let mut image = bytemuck::bytes_of(&descriptor).to_vec();
    (0..size).for_each(|rank| image.extend_from_slice(bytemuck::bytes_of(&part(rank))));
    neighbours.iter().for_each(|&rank| image.extend_from_slice(&part(rank).address.to_ne_bytes()));
    // SAFETY: the allocation is as long as the image.
    unsafe { copy_and_wait(device, image.as_ptr(), memory.address(), image.len()) }.map(|()| memory)
}

/// A GPU's memory. To free it may wait for the whole device, so that is put off while calls are pending.
pub(super) struct Retiring(Option<Region>);

impl Retiring {
    pub fn new(region: Region) -> Self {
        Self(Some(region))
    }

    pub fn address(&self) -> *mut u8 {
        self.0.as_ref().map_or(std::ptr::null_mut(), Region::address)
    }
}

impl Drop for Retiring {
    fn drop(&mut self) {
        retire_views(Arc::new([self.0.take().map(Into::into)]));
    }
}
