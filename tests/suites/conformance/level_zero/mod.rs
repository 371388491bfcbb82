//! The set-ups on the first two Level Zero devices, or on the only one.

mod list;
mod recorder;

use std::sync::Arc;

use oxccl::DeviceBuffer;
use oxccl::backend::{self, MemoryKind};
use oxccl::level_zero::Device;
use oxccl_tests::Job;
use oxccl_tests::conformance::memory::{Allocator, Memory, OnDevice, Side, host};
use oxccl_tests::conformance::setup::Setup;
use oxccl_tests::conformance::user_stream::UserStream;

use crate::{on_host_number, uneven_hosts, without_mapping};

for_each_setup! {
    #[ignore = "needs a Level Zero driver"]
    in_device_memory [kernels, arithmetic, graphs, unordered_replays, streams, one_sided, buffering, failures, deaths]: on_gpus(in_turn).only_at(&[2, 3]),
    #[ignore = "needs a Level Zero driver"]
    on_pinned_memory [kernels, graphs, failures]: on_gpus(in_turn).only_at(&[3]).env(|_| without_mapping()),
    #[ignore = "needs a Level Zero driver"]
    in_windows [kernels, graphs]: on_gpus(registered).only_at(&[3]),
    #[ignore = "needs a Level Zero driver"]
    in_mixed_memory [kernels, graphs]: on_gpus(mixed).only_at(&[4]),
    #[ignore = "needs a Level Zero driver"]
    with_cpu_ranks [kernels]: on_gpus(|rank, side| if rank % 3 == 1 { host } else { in_turn(rank, side) }).only_at(&[3]),
    #[ignore = "needs a Level Zero driver"]
    as_threads [kernels]: on_gpus(in_turn).only_at(&[2, 3]).as_threads(),
    #[ignore = "needs a Level Zero driver"]
    on_uneven_hosts [kernels, graphs, compression]: on_gpus(in_turn).only_at(&[3]).env(uneven_hosts).in_any_order(),
    #[ignore = "needs a Level Zero driver"]
    on_two_hosts [host_stages]: on_gpus(in_turn).env(|rank| on_host_number(rank % 2)).in_any_order(),
    #[ignore = "needs a Level Zero driver"]
    across_hosts [unordered_replays, streams, failures, deaths]: on_gpus(in_turn).env(on_host_number).in_any_order(),
    #[ignore = "needs a Level Zero driver, and the strict stand-in for libfabric"]
    with_fi_hmem [over_nics, kernels, deaths]: on_gpus(in_turn).only_at(&[3]).env(|_| oxccl_tests::over_libfabric()).in_any_order(),
}

/// A kernel that waits holds up every other queue on its engine.
fn on_gpus(memory: fn(usize, Side) -> Allocator) -> Setup {
    Setup::new(memory).on_kernels().with_dependent_streams()
}

fn numbered(number: usize) -> Arc<dyn backend::Device> {
    Device::all().unwrap().iter().cycle().nth(number).unwrap().shared()
}

fn open_stream(shared: &Arc<dyn backend::Device>) -> Box<dyn UserStream> {
    let device = Device::all().unwrap().into_iter().find(|device| Arc::ptr_eq(&device.shared(), shared));
    Box::new(list::List::new(&device.unwrap()))
}

fn on(number: usize, kind: MemoryKind, bytes: usize) -> OnDevice {
    OnDevice::new(&numbered(number), open_stream, kind, bytes)
}

fn allocate(number: usize, kind: MemoryKind, bytes: usize) -> Box<dyn Memory> {
    Box::new(on(number, kind, bytes))
}

fn in_turn(rank: usize, _: Side) -> Allocator {
    match rank % 2 {
        0 => |bytes| allocate(0, MemoryKind::Device, bytes),
        _ => |bytes| allocate(1, MemoryKind::Device, bytes),
    }
}

fn registered(rank: usize, _: Side) -> Allocator {
    match rank % 2 {
        0 => |bytes| Box::new(on(0, MemoryKind::Device, bytes).registered()),
        _ => |bytes| Box::new(on(1, MemoryKind::Device, bytes).registered()),
    }
}

fn mixed(rank: usize, side: Side) -> Allocator {
    match (rank % 4, side) {
        (0, Side::Input) | (3, Side::Output) => |bytes| allocate(0, MemoryKind::Device, bytes),
        (0, Side::Output) | (1, Side::Input) => |bytes| allocate(0, MemoryKind::Shared, bytes),
        (1, Side::Output) | (2, Side::Input) => |bytes| allocate(0, MemoryKind::Host, bytes),
        _ => host,
    }
}

#[test]
#[ignore = "needs a Level Zero driver whose queues run side by side"]
fn replays_that_overlap_another_call_are_named() {
    let side_by_side = |_| vec![("ZE_TEST_DRIVER_WITHOUT", "shared-rings".into())];
    crate::graphs::replays_that_overlap_another_call_are_named(&on_gpus(in_turn).env(side_by_side));
}

#[test]
#[ignore = "needs a Level Zero driver with two devices"]
fn devices_have_their_own_places_on_the_pci_bus() {
    assert_ne!(numbered(0).pci_address().unwrap(), numbered(1).pci_address().unwrap());
}

/// The set-ups pass whether data is mapped or staged.
#[test]
#[ignore = "needs a Level Zero driver that shares memory"]
fn another_process_s_device_memory_is_mapped() {
    Job::new(2).run(|rank| {
        let (comm, device) = (rank.join(), numbered(0));
        let buffer = DeviceBuffer::from_slice(&device, &[0u8; 100]).unwrap();
        let window = comm.register_on(Some(&*device), buffer.as_raw(), buffer.len()).unwrap();
        assert!(window.peer_pointer(1 - rank.index, 0).unwrap().is_some());
        comm.barrier().unwrap();
    });
}
