//! The set-ups on the first OpenCL device.

use std::sync::LazyLock;

use oxccl::backend::MemoryKind;
use oxccl::opencl::{Arithmetic, Device, Stream};
use oxccl_tests::conformance::memory::{Allocator, Memory, OnDevice, Side, host};
use oxccl_tests::conformance::setup::Setup;
use oxccl_tests::conformance::user_stream::HostOrdered;

use crate::uneven_hosts;

for_each_setup! {
    #[ignore = "needs an OpenCL device"]
    in_device_memory [all]: Setup::new(|_, _| device).only_at(&[2, 3]),
    #[ignore = "needs an OpenCL device"]
    in_mixed_memory [all]: Setup::new(mixed).only_at(&[3, 4]),
    #[ignore = "needs an OpenCL device"]
    on_uneven_hosts [all]: Setup::new(|_, _| device).only_at(&[3]).env(uneven_hosts).in_any_order(),
    #[ignore = "needs an OpenCL device"]
    with_floats_on_the_host [all]: Setup::new(|_, _| without_floats).only_at(&[3]),
    #[ignore = "needs an OpenCL device"]
    in_order [streams, failures, deaths]: Setup::new(|_, _| device),
}

static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::all().unwrap().remove(0));
static WITHOUT_FLOATS: LazyLock<Device> = LazyLock::new(|| DEVICE.limited(Arithmetic::NONE));

fn allocate(kind: MemoryKind, bytes: usize) -> Box<dyn Memory> {
    let open = |_: &_| Box::new(HostOrdered::new(Stream::new(&DEVICE).unwrap())) as _;
    Box::new(OnDevice::new(&DEVICE.shared(), open, kind, bytes))
}

fn device(bytes: usize) -> Box<dyn Memory> {
    allocate(MemoryKind::Device, bytes)
}

fn without_floats(bytes: usize) -> Box<dyn Memory> {
    let open = |_: &_| Box::new(HostOrdered::new(Stream::new(&WITHOUT_FLOATS).unwrap())) as _;
    Box::new(OnDevice::new(&WITHOUT_FLOATS.shared(), open, MemoryKind::Device, bytes))
}

fn mixed(rank: usize, side: Side) -> Allocator {
    match (rank % 4, side) {
        (0, Side::Input) | (2, Side::Output) => device,
        (0, Side::Output) | (1, Side::Input) => |bytes| allocate(MemoryKind::Shared, bytes),
        (1, Side::Output) => |bytes| allocate(MemoryKind::Host, bytes),
        _ => host,
    }
}
