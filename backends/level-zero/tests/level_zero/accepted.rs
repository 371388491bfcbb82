//! That a driver accepts every kind of call. Nothing here looks at a result, so it also runs on Intel's
//! driver in capture mode, which executes nothing.

use std::sync::Arc;

use oxccl_backend::{DataType, ErrorKind, Fold, MemoryKind, Reduction, Region, Reuse, Stream as _};
use oxccl_level_zero::{Device, HostEvent};

use crate::application::{ASYNCHRONOUS, Application, KINDS};

const BYTES: usize = 1 << 16;
const MEMORIES: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Shared, MemoryKind::Host];

#[test]
#[ignore = "needs a driver"]
fn listed_devices_are_those_that_adopting_gives() {
    let (application, listed) = (Application::new(), Device::all().unwrap());
    assert_eq!(listed.iter().map(|device| device.id().cast()).collect::<Vec<_>>(), application.devices);
    for (index, device) in listed.iter().enumerate() {
        assert!(!device.shared().name().is_empty());
        // SAFETY: a listed device's context is never destroyed.
        let same = unsafe { Device::adopt(device.context(), device.id()) }.unwrap();
        assert!(Arc::ptr_eq(&same.shared(), &device.shared()));
        assert_ne!(application.adopt(index).shared().identity(), device.shared().identity());
    }
    // SAFETY: the device is looked up, and not followed.
    let error = unsafe { Device::adopt(listed[0].context(), listed[0].context()) }.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
}

#[test]
#[ignore = "needs a driver"]
fn both_kinds_of_queue_take_holds() {
    let application = Application::new();
    let device = application.adopt(0);
    for kind in KINDS {
        let queue = application.queue(kind, ASYNCHRONOUS);
        let stream = queue.stream(&device).unwrap();
        for hold in [(); 3].map(|()| stream.hold().unwrap()) {
            hold.is_reached().unwrap();
        }
    }
}

/// It gives each device 47 commands or more, but fewer than may be under way at once: in capture mode
/// none ever finishes.
#[test]
#[ignore = "needs a driver"]
fn two_devices_take_every_command() {
    let application = Application::new();
    for index in 0..2 {
        let mut pages = Box::new([Page([0; BYTES]); 2]);
        let device = application.adopt(index);
        let shared = device.shared();
        let regions = MEMORIES.map(|kind| shared.allocate(kind, BYTES).unwrap());
        // SAFETY: the pages are dropped last.
        let pinned = unsafe { shared.pin(pages[0].0.as_mut_ptr(), BYTES) }.expect("the driver pins memory");
        let [on_device, in_shared, on_host] = regions.each_ref().map(Region::address);
        let addresses = [on_device, in_shared, on_host, pinned.address(), pages[1].0.as_mut_ptr()];
        let is_on_host = addresses.map(|address| shared.is_host_memory(address.wrapping_add(BYTES - 1)));
        assert_eq!(is_on_host, [false, false, true, true, true]);

        give_commands(&*shared, addresses);
        // While a queue may be held, they take other ways.
        let event = HostEvent::new(&device).unwrap();
        give_commands(&*shared, addresses);
        // Last, since on some chips the host does it, and waits for the device.
        fold(&*shared, DataType::F64, Fold::Sum, &addresses[1..3], on_device);
        // The device waits for its commands, so it goes before their memory.
        drop((event, shared, device));
    }
}

#[derive(Clone, Copy)]
#[repr(align(65536))]
struct Page([u8; BYTES]);

fn give_commands(device: &dyn oxccl_backend::Device, addresses: [*mut u8; 5]) {
    for (index, &one) in addresses[..2].iter().enumerate() {
        for &other in &addresses[index + 1..] {
            for (from, to) in [(one, other), (other, one)] {
                // From one half to the other: an upload is held back until what it reads has been written.
                // SAFETY: the memory outlives the device.
                unsafe { device.copy(from.add(1), to.add(BYTES / 2 + 2), BYTES / 2 - 2, Reuse::Soon) }
                    .unwrap();
            }
        }
    }
    let (output, inputs) = (addresses[0], &addresses[1..3]);
    for data_type in
        [DataType::U8, DataType::I16, DataType::U32, DataType::I64, DataType::Bf16, DataType::F32]
    {
        fold(device, data_type, Fold::Sum, inputs, output);
    }
    fold(device, DataType::I64, Fold::Average, inputs, output);
    // More sources than one launch takes.
    fold(device, DataType::F16, Fold::Sum, &inputs.repeat(5), output);
}

fn fold(
    device: &dyn oxccl_backend::Device,
    data_type: DataType,
    fold: Fold,
    inputs: &[*mut u8],
    output: *mut u8,
) {
    let sources = &inputs.iter().map(|input| input.wrapping_add(1).cast_const()).collect::<Vec<_>>();
    let (destination, count, reuse) = (output.wrapping_add(3), 1001, Reuse::Soon);
    // SAFETY: the memory outlives the device.
    unsafe { device.reduce(&Reduction { data_type, fold, sources, scales: &[], destination, count, reuse }) }
        .unwrap();
    // Each of these starts at least one command, if any is left.
    for _ in 0..16 {
        device.mark().unwrap();
    }
}
