//! The set-ups on the first OpenCL device.

use std::sync::LazyLock;

use oxccl::backend::MemoryKind;
use oxccl::opencl::{Arithmetic, Device, Stream};

use crate::memory::{Allocator, Memory, Side, host, on_device};
use crate::setup::Setup;
use crate::{scenarios, uneven_hosts};

scenarios::for_each_setup! {
    #[ignore = "needs an OpenCL device"]
    in_device_memory: Setup::new(|_, _| device).only_at(&[2, 3]),
    #[ignore = "needs an OpenCL device"]
    in_mixed_memory: Setup::new(mixed).only_at(&[3, 4]),
    #[ignore = "needs an OpenCL device"]
    on_uneven_hosts: Setup::new(|_, _| device).only_at(&[3]).env(uneven_hosts).in_any_order(),
    #[ignore = "needs an OpenCL device"]
    with_floats_on_the_host: Setup::new(|_, _| without_floats).only_at(&[3]),
}

static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::all().unwrap().remove(0));
static WITHOUT_FLOATS: LazyLock<Device> = LazyLock::new(|| DEVICE.limited(Arithmetic::NONE));

fn allocate(kind: MemoryKind, bytes: usize) -> Box<dyn Memory> {
    on_device(&DEVICE.shared(), |_| Box::new(Stream::new(&DEVICE).unwrap()), kind, bytes)
}

fn device(bytes: usize) -> Box<dyn Memory> {
    allocate(MemoryKind::Device, bytes)
}

fn without_floats(bytes: usize) -> Box<dyn Memory> {
    let open = |_: &_| Box::new(Stream::new(&WITHOUT_FLOATS).unwrap()) as _;
    on_device(&WITHOUT_FLOATS.shared(), open, MemoryKind::Device, bytes)
}

fn mixed(rank: usize, side: Side) -> Allocator {
    match (rank % 4, side) {
        (0, Side::Input) | (2, Side::Output) => device,
        (0, Side::Output) | (1, Side::Input) => |bytes| allocate(MemoryKind::Shared, bytes),
        (1, Side::Output) => |bytes| allocate(MemoryKind::Host, bytes),
        _ => host,
    }
}
