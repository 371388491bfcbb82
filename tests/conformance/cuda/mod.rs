//! The set-ups on the first NVIDIA GPU.

mod application;
mod pending;

use std::sync::Arc;

use oxccl::backend::{self, MemoryKind, Reuse};
use oxccl::cuda::{Device, Stream};

use crate::memory::{Allocator, Memory, Side, host};
use crate::setup::{Setup, Variables};
use crate::{scenarios, uneven_hosts};

const SIZES: &[usize] = &[2, 3, 4];

scenarios::for_each_setup! {
    #[ignore = "needs an NVIDIA GPU"]
    as_processes: Setup::new(|_, _| plain).only_at(SIZES),
    #[ignore = "needs an NVIDIA GPU"]
    as_threads: Setup::new(|_, _| plain).only_at(SIZES).as_threads(),
    #[ignore = "needs an NVIDIA GPU"]
    with_cpu_ranks: Setup::new(|rank, _| [plain, host, host][rank % 3]).only_at(SIZES),
    #[ignore = "needs an NVIDIA GPU"]
    on_one_connection: Setup::new(|_, _| plain).only_at(SIZES).env(one_connection).with_dependent_streams(),
    #[ignore = "needs an NVIDIA GPU"]
    as_threads_on_one_connection: Setup::new(|_, _| plain).only_at(&[3]).env(one_connection).as_threads(),
    #[ignore = "needs an NVIDIA GPU"]
    with_device_synchronise: Setup::new(|_, _| synchronised).only_at(SIZES).with_dependent_streams(),
    #[ignore = "needs an NVIDIA GPU"]
    in_every_kind_of_memory: Setup::new(mixed).only_at(&[4]).env(|_| shared("on")),
    #[ignore = "needs an NVIDIA GPU"]
    on_uneven_hosts: Setup::new(|_, _| plain).only_at(&[3]).env(|rank| [uneven_hosts(rank), shared("on")].concat()).in_any_order(),
    // Each rank then does as it would on a GPU of its own.
    #[ignore = "needs an NVIDIA GPU"]
    as_if_apart: Setup::new(|_, _| synchronised).only_at(&[2]).env(|rank| [one_connection(rank), shared("off")].concat()).with_dependent_streams(),
}

fn one_connection(_: usize) -> Variables {
    vec![("CUDA_DEVICE_MAX_CONNECTIONS", "1".into())]
}

fn shared(value: &str) -> Variables {
    vec![("OXCCL_DEVICE_SHARING", value.into())]
}

fn gpu() -> Device {
    Device::numbered(0).unwrap()
}

fn plain(bytes: usize) -> Box<dyn Memory> {
    Box::new(OnGpu::of_kind(MemoryKind::Device, bytes))
}

fn synchronised(bytes: usize) -> Box<dyn Memory> {
    Box::new(OnGpu { synchronises: true, ..OnGpu::of_kind(MemoryKind::Device, bytes) })
}

fn mixed(rank: usize, side: Side) -> Allocator {
    match (rank % 4, side) {
        (0, Side::Input) | (2, Side::Output) => plain,
        (0, Side::Output) => |bytes| Box::new(OnGpu::of_kind(MemoryKind::Shared, bytes)),
        (1, Side::Input) => |bytes| Box::new(OnGpu::at(application::from_pool(bytes))),
        (1, Side::Output) => |bytes| Box::new(OnGpu::of_kind(MemoryKind::Host, bytes)),
        (2, Side::Input) => host,
        _ => |bytes| {
            Box::new(OnGpu::at(application::virtual_memory(bytes.div_ceil(application::PAGE), 1, true)))
        },
    }
}

/// It is never freed. That would wait for every stream of the process, and keep other threads from theirs.
struct OnGpu {
    address: *mut u8,
    device: Arc<dyn backend::Device>,
    synchronises: bool,
}

impl OnGpu {
    fn at(address: *mut u8) -> Self {
        Self { address, device: gpu().shared(), synchronises: false }
    }

    fn of_kind(kind: MemoryKind, bytes: usize) -> Self {
        Self::at(std::mem::ManuallyDrop::new(gpu().shared().allocate(kind, bytes).unwrap()).address())
    }

    fn copy(&self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the tests keep within the allocation, and this waits.
        unsafe { self.device.copy(from, to, bytes, Reuse::Soon) }.unwrap();
        if let Some(mark) = self.device.mark().unwrap() {
            while !self.device.has_reached(mark).unwrap() {
                std::thread::yield_now();
            }
        }
    }
}

impl Memory for OnGpu {
    fn address(&self) -> *mut u8 {
        self.address
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.copy(bytes.as_ptr(), self.address.wrapping_add(offset), bytes.len());
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.copy(self.address.wrapping_add(offset), bytes.as_mut_ptr(), len);
        bytes
    }

    fn guard(&self, _: usize) {}

    fn device(&self) -> Option<Arc<dyn backend::Device>> {
        Some(Arc::clone(&self.device))
    }

    fn stream(&self) -> Option<Box<dyn backend::Stream>> {
        Some(Box::new(Stream::new(&gpu()).unwrap()))
    }

    fn synchronise(&self) {
        if self.synchronises {
            application::synchronise();
        }
    }
}
