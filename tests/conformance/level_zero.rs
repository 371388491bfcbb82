//! The set-ups on the first two Level Zero devices, or on the only one.

use std::sync::Arc;

use oxccl::DeviceBuffer;
use oxccl::backend::{self, MemoryKind};
use oxccl::level_zero::{Device, Stream};

use crate::memory::{Allocator, Memory, Side, host, on_device};
use crate::setup::Setup;
use crate::support::Job;
use crate::{scenarios, uneven_hosts};

scenarios::for_each_setup! {
    #[ignore = "needs a Level Zero driver"]
    in_device_memory: Setup::new(in_turn).only_at(&[2, 3]),
    #[ignore = "needs a Level Zero driver"]
    in_mixed_memory: Setup::new(mixed).only_at(&[4]),
    #[ignore = "needs a Level Zero driver"]
    on_uneven_hosts: Setup::new(in_turn).only_at(&[3]).env(uneven_hosts).in_any_order(),
}

fn numbered(number: usize) -> Arc<dyn backend::Device> {
    Device::all().unwrap().iter().cycle().nth(number).unwrap().shared()
}

fn open_stream(shared: &Arc<dyn backend::Device>) -> Box<dyn backend::Stream> {
    let device = Device::all().unwrap().into_iter().find(|device| Arc::ptr_eq(&device.shared(), shared));
    Box::new(Stream::new(&device.unwrap()).unwrap())
}

fn allocate(number: usize, kind: MemoryKind, bytes: usize) -> Box<dyn Memory> {
    on_device(&numbered(number), open_stream, kind, bytes)
}

fn in_turn(rank: usize, _: Side) -> Allocator {
    match rank % 2 {
        0 => |bytes| allocate(0, MemoryKind::Device, bytes),
        _ => |bytes| allocate(1, MemoryKind::Device, bytes),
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
