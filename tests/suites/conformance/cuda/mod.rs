//! The set-ups on the first NVIDIA GPU. Ranks that are processes take turns on it, unless they run under MPS.
//! `tests/nvidia/cuda.sh` knows which set-up suits which.

mod application;
mod freeing;
mod pending;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use oxccl::backend::{self, MemoryKind, Reuse};
use oxccl::cuda::Device;
use oxccl_tests::conformance::memory::{Allocator, Memory, Side, host};
use oxccl_tests::conformance::setup::{Setup, Variables};
use oxccl_tests::conformance::user_stream::UserStream;

use crate::caller::{Caller, SUM};
use crate::{kernels, on_host_number, one_sided, uneven_hosts, without_mapping};

for_each_setup! {
    #[ignore = "needs an NVIDIA GPU"]
    as_threads [kernels, arithmetic, graphs, ordered_replays, streams, one_sided, buffering, failures]: threads().only_at(&[2, 3, 8]),
    #[ignore = "needs an NVIDIA GPU"]
    as_threads_on_one_connection [results]: threads().only_at(&[3]).env(|_| connections("1")),
    #[ignore = "needs an NVIDIA GPU"]
    as_processes [kernels, graphs, ordered_replays, streams, one_sided, buffering, failures, deaths]: on_gpu(|_, _| plain).only_at(&[2, 3]),
    #[ignore = "needs an NVIDIA GPU"]
    with_device_synchronise [results]: on_gpu(|_, _| synchronised).only_at(&[4]).env(|_| connections("1")),
    #[ignore = "needs an NVIDIA GPU"]
    on_pinned_memory [kernels, graphs, buffering, failures]: on_gpu(|_, _| plain).only_at(&[3]).env(|_| without_mapping()),
    #[ignore = "needs an NVIDIA GPU"]
    with_cpu_ranks [kernels, graphs]: on_gpu(|rank, _| [plain, host, host, plain][rank % 4]).only_at(&[2, 4]),
    #[ignore = "needs an NVIDIA GPU"]
    in_every_kind_of_memory [kernels, graphs]: on_gpu(mixed).only_at(&[4]),
    #[ignore = "needs an NVIDIA GPU"]
    in_windows [kernels, graphs]: on_gpu(|_, _| registered).only_at(&[3]),
    #[ignore = "needs an NVIDIA GPU"]
    on_uneven_hosts [kernels, graphs, compression]: on_gpu(|_, _| plain).only_at(&[3]).env(uneven_hosts).in_any_order(),
    #[ignore = "needs an NVIDIA GPU"]
    on_two_hosts [host_stages]: on_gpu(|_, _| plain).env(|rank| on_host_number(rank % 2)).in_any_order(),
    #[ignore = "needs an NVIDIA GPU"]
    across_hosts [ordered_replays, streams, one_sided, failures, deaths]: on_gpu(|_, _| plain).env(on_host_number).in_any_order(),
}

/// Any two streams of a process may share a hardware queue.
fn on_gpu(memory: fn(usize, Side) -> Allocator) -> Setup {
    Setup::new(memory)
        .on_kernels()
        .ordering_replays()
        .with_dependent_streams()
        .timing_out_after(Duration::from_secs(15))
}

/// Loading a kernel lazily would wait for the other ranks' kernels.
fn threads() -> Setup {
    let eagerly = |_| [connections("32"), vec![("CUDA_MODULE_LOADING", "EAGER".into())]].concat();
    on_gpu(|_, _| plain).env(eagerly).as_threads()
}

fn connections(count: &str) -> Variables {
    vec![("CUDA_DEVICE_MAX_CONNECTIONS", count.into())]
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn as_threads_the_most_ranks_that_run_programs_and_one_more() {
    kernels::the_most_ranks_that_run_programs_and_one_more(&threads());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn across_hosts_a_wait_holds_up_no_put_on_one_connection() {
    let setup = on_gpu(|_, _| plain).env(|rank| [on_host_number(rank), connections("1")].concat());
    one_sided::a_signal_does_not_overtake_a_put_in_another_stream(&setup.in_any_order());
}

/// As when one thread makes the calls of both.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn as_threads_a_first_call_returns_before_another_thread_has_made_its_own() {
    let setup = threads();
    setup.run(setup.job(2), |rank| {
        let (caller, comm) = (Caller::new(&setup, rank, 8), rank.join());
        caller.write(0, &[1]);
        rank.meet();
        for turn in 0..2 {
            (0..3).filter(|_| turn == rank.index).for_each(|_| caller.enqueue(&comm, SUM, 1).unwrap());
            rank.meet();
        }
        caller.stream.finish(&comm).unwrap();
        assert_eq!(caller.read(0, 1), [8]);
        caller.assert_works(&comm);
    });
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

fn registered(bytes: usize) -> Box<dyn Memory> {
    Box::new(OnGpu { is_window: true, ..OnGpu::of_kind(MemoryKind::Device, bytes) })
}

fn mixed(rank: usize, side: Side) -> Allocator {
    match (rank % 4, side) {
        (0, Side::Input) | (2, Side::Output) => plain,
        (0, Side::Output) => |bytes| Box::new(OnGpu::of_kind(MemoryKind::Shared, bytes)),
        (1, Side::Input) => |bytes| Box::new(OnGpu::at(application::from_pool(bytes))),
        (1, Side::Output) => |bytes| Box::new(OnGpu::of_kind(MemoryKind::Host, bytes)),
        (2, Side::Input) => host,
        _ => |bytes| {
            Box::new(OnGpu::at(application::virtual_memory(1, bytes.div_ceil(application::PAGE), false)))
        },
    }
}

/// It is never freed. That would wait for every stream of the process, and keep other threads from theirs.
struct OnGpu {
    address: *mut u8,
    device: Arc<dyn backend::Device>,
    synchronises: bool,
    is_window: bool,
}

impl OnGpu {
    fn at(address: *mut u8) -> Self {
        // Before any call, since to load them may wait for one.
        application::Kernels::loaded();
        Self { address, device: gpu().shared(), synchronises: false, is_window: false }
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

    fn stream(&self) -> Option<Box<dyn UserStream>> {
        Some(Box::new(stream::OwnStream::new()))
    }

    fn is_window(&self) -> bool {
        self.is_window
    }

    fn synchronise(&self) {
        if self.synchronises {
            application::synchronise();
        }
    }
}
