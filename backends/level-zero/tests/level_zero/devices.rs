//! Listing devices, their memory, and the library's own copies.

use std::sync::Arc;

use oxccl_backend::{DataType, ErrorKind, MemoryKind, ReduceOp, Reduction, Reuse};
use oxccl_level_zero::Device;

use crate::application::{Application, copy, filled, read, wait_until};
use crate::server::Server;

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
#[ignore = "needs two devices"]
fn kinds_of_memory_are_told_apart() {
    let application = Application::new();
    let (device, other) = (application.adopt(0).shared(), application.adopt(1).shared());
    let regions = MEMORIES.map(|kind| device.allocate(kind, BYTES).unwrap());
    let foreign = other.allocate(MemoryKind::Device, BYTES).unwrap();
    let [on_device, shared, pinned] =
        regions.each_ref().map(|region| region.address().wrapping_add(BYTES - 1));
    let addresses = [on_device, shared, pinned, foreign.address(), &raw const device as *mut u8];
    assert_eq!(addresses.map(|address| device.is_host_memory(address)), [false, false, true, false, true]);
    assert_eq!(
        addresses.map(|address| device.gpu().unwrap().reaches(address)),
        [true, true, true, false, false]
    );
}

#[test]
#[ignore = "needs a driver that executes"]
fn copies_and_reductions_reach_each_kind_of_memory() {
    let application = Application::new();
    let device = application.adopt(0);
    let sources = [3, 4, 5].map(|value| filled(&device, MEMORIES[value as usize % 3], BYTES, value));
    for kind in MEMORIES {
        let target = filled(&device, kind, BYTES, 0);
        for (source, value) in sources.iter().zip(3..) {
            copy(&device, source.address(), target.address().wrapping_add(1), BYTES - 2);
            assert_eq!(
                read(&device, target.address(), BYTES),
                [&[0][..], &[value; BYTES - 2], &[0]].concat()
            );
        }
        let (destination, sources) =
            (target.address(), &sources.each_ref().map(|it| it.address().cast_const()));
        let (data_type, op, reuse) = (DataType::U8, ReduceOp::Sum, Reuse::Soon);
        let reduction = Reduction { data_type, op, sources, scales: &[], destination, count: BYTES, reuse };
        // SAFETY: each region is that long.
        unsafe { device.shared().reduce(&reduction) }.unwrap();
        assert_eq!(read(&device, destination, BYTES), [12; BYTES]);
    }
}

#[test]
#[ignore = "needs a driver that executes, with a second engine"]
fn a_copy_runs_while_a_kernel_waits() {
    let application = Application::new();
    let device = application.adopt(0);
    let stream = oxccl_level_zero::Stream::new(&device).unwrap();
    let server = Server::launch(&stream);
    server.wait_for_start();
    let region = filled(&device, MemoryKind::Device, BYTES, 9);
    assert_eq!(read(&device, region.address(), BYTES), [9; BYTES]);
}

#[test]
#[ignore = "needs a composite device"]
fn a_device_that_spans_tiles_and_its_tile_reach_each_other() {
    let application = Application::new();
    let (whole, tile) = (application.adopt(0), application.adopt_first_tile());
    for (user, owner) in [(&whole, &tile), (&tile, &whole)] {
        let (input, output) =
            (filled(owner, MemoryKind::Device, BYTES, 4), filled(user, MemoryKind::Host, BYTES, 0));
        assert!(user.shared().gpu().unwrap().reaches(input.address()));
        Server::launch(&oxccl_level_zero::Stream::new(user).unwrap()).copy(&input, &output, BYTES);
        assert_eq!(read(user, output.address(), BYTES), [4; BYTES]);
    }
}

#[test]
#[ignore = "needs a driver that loses its devices"]
fn a_lost_device_is_reported() {
    let application = Application::new();
    let device = application.adopt(0).shared();
    let region = device.allocate(MemoryKind::Device, 1).unwrap();
    device.gpu().unwrap().check().unwrap();
    // SAFETY: both ranges have a byte.
    let error = (0..1000).find_map(|_| unsafe { device.copy(&0, region.address(), 1, Reuse::Soon) }.err());
    wait_until(|| device.gpu().unwrap().check().is_err());
    for error in [error.unwrap(), device.gpu().unwrap().check().unwrap_err()] {
        assert!(error.kind() == ErrorKind::Device && error.message().contains("has hung"), "{error}");
    }
}

#[test]
#[ignore = "needs a driver"]
fn every_device_reaches_pinned_memory() {
    let application = Application::new();
    for device in (0..application.devices.len()).map(|index| application.adopt(index).shared()) {
        let server = Server::new(Arc::clone(&device)).unwrap();
        let address = server.pinned.address();
        assert!(device.gpu().unwrap().reaches(address) && device.is_host_memory(address));
        drop(server);
        assert!(!device.gpu().unwrap().reaches(address));
    }
}

#[test]
#[ignore = "needs a driver that ignores host pointers"]
fn a_driver_that_cannot_pin_is_noticed() {
    let application = Application::new();
    let error = Server::new(application.adopt(0).shared()).err().unwrap();
    assert!(error.message().contains("cannot pin"), "{error}");
}
