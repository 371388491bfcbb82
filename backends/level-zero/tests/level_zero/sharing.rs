//! Exports and imports.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;
use std::{fs, thread};

use oxccl_backend::{Export, MemoryKind, Region};
use oxccl_level_zero::{Device, Stream};

use crate::application::{Application, copy, filled, read};
use crate::server::Server;

const BYTES: usize = 100_000;

fn open_files() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn export(device: &Device, region: &Region) -> oxccl_backend::Result<Export> {
    // SAFETY: the region keeps the allocation.
    unsafe { device.shared().export(device.shared().locate(region.address(), BYTES).unwrap()) }
}

#[test]
#[ignore = "needs a driver"]
fn only_whole_ranges_of_a_device_s_own_memory_are_located() {
    let application = Application::new();
    let (device, other) = (application.adopt(0).shared(), application.adopt(1).shared());
    let region = device.allocate(MemoryKind::Device, BYTES).unwrap();
    let (whole, inside) = (device.locate(region.address(), BYTES).unwrap(), region.address().wrapping_add(7));
    assert_eq!(whole.start, region.address());
    assert_eq!(device.locate(inside, BYTES - 7), Some(whole));
    assert_eq!(device.locate(inside, BYTES - 6), None);
    assert_eq!(other.locate(inside, 1), None);
    assert_eq!(device.locate([0].as_ptr(), 1), None);
    for kind in [MemoryKind::Shared, MemoryKind::Host] {
        assert_eq!(device.locate(device.allocate(kind, BYTES).unwrap().address(), 1), None);
    }
    drop(region);
    let next = device.allocate(MemoryKind::Device, BYTES).unwrap();
    assert_ne!(device.locate(next.address(), BYTES).unwrap().id, whole.id);
}

#[test]
#[ignore = "needs a driver"]
fn an_import_is_the_same_memory_and_leaves_no_descriptor() {
    let (exporter, importer) = (Application::new(), Application::new());
    let owner = exporter.adopt(0);
    let region = filled(&owner, MemoryKind::Device, BYTES, 5);
    for device in [0, 1].map(|index| importer.adopt(index)) {
        drop(filled(&device, MemoryKind::Device, 1, 0));
        let before = open_files();
        for keeps_its_number in [false, true] {
            let mut export = export(&owner, &region).unwrap();
            if keeps_its_number {
                // The driver has closed its own, which was the lowest that was free.
                let lowest = export.file.as_ref().unwrap().try_clone().unwrap();
                let file = export.file.insert(lowest);
                assert_eq!(export.handle[..size_of::<RawFd>()], file.as_raw_fd().to_ne_bytes());
            }
            // SAFETY: it is as it was exported, with a descriptor for the same file.
            let import = unsafe { device.shared().import(export) }.unwrap();
            assert_eq!(read(&device, import.address(), BYTES)[1..], [5; BYTES - 1]);
            copy(&device, [6 + u8::from(keeps_its_number)].as_ptr(), import.address(), 1);
            assert_eq!(read(&owner, region.address(), 1), [6 + u8::from(keeps_its_number)]);
        }
        assert_eq!(open_files(), before);
    }
}

#[test]
#[ignore = "needs two devices that execute"]
fn a_running_kernel_reaches_scratch_that_is_imported_later_and_outlives_its_owner() {
    let application = Application::new();
    let (owner, device) = (application.adopt(0), application.adopt(1));
    let output = filled(&device, MemoryKind::Host, BYTES, 0);
    drop(filled(&owner, MemoryKind::Device, 1, 0));
    let stream = Stream::new(&device).unwrap();
    let server = Server::launch(&stream);
    server.wait_for_start();
    let before = open_files();
    let scratch = owner.shared().gpu().unwrap().allocate_scratch(BYTES).unwrap();
    copy(&owner, [7; BYTES].as_ptr(), scratch.address(), BYTES);
    // SAFETY: it is as it was exported.
    let import = unsafe { device.shared().import(export(&owner, &scratch).unwrap()) }.unwrap();
    drop(scratch);
    assert_eq!(open_files(), before);
    server.copy(&import, &output, BYTES);
    assert_eq!(read(&device, output.address(), BYTES), [7; BYTES]);
}

#[test]
#[ignore = "needs two devices that execute"]
fn scratch_is_exported_and_imported_while_a_blocking_free_waits_for_a_kernel() {
    let application = Application::new();
    let (owner, device) = (application.adopt(0), application.adopt(1));
    let scratch = owner.shared().gpu().unwrap().allocate_scratch(BYTES).unwrap();
    let stream = Stream::new(&owner).unwrap();
    let free = application.prepare_blocking_free();
    let server = Server::launch(&stream);
    let freeing = thread::spawn(free);
    thread::sleep(Duration::from_millis(30));
    // SAFETY: it is as it was exported.
    let import = unsafe { device.shared().import(export(&owner, &scratch).unwrap()) };
    let has_freed = freeing.is_finished();
    server.end();
    freeing.join().unwrap();
    assert!(import.is_ok() && !has_freed);
}

#[test]
#[ignore = "needs a composite device"]
fn memory_that_spans_tiles_is_not_shared() {
    const SPREAD: usize = 1 << 20;
    let application = Application::new();
    let device = application.adopt(0);
    let error = device.shared().gpu().unwrap().allocate_scratch(SPREAD).unwrap_err();
    assert!(error.message().contains("ZE_FLAT_DEVICE_HIERARCHY=FLAT"), "{error}");
    let region = filled(&device, MemoryKind::Device, SPREAD, 5);
    // SAFETY: it is as it was exported.
    let error = unsafe { device.shared().import(export(&device, &region).unwrap()) }.unwrap_err();
    assert!(error.message().contains("only a part"), "{error}");
}

#[test]
#[ignore = "needs two devices without peer access"]
fn memory_that_a_device_cannot_reach_is_not_imported() {
    let application = Application::new();
    let (owner, other) = (application.adopt(0), application.adopt(1));
    let region = filled(&owner, MemoryKind::Device, BYTES, 5);
    // SAFETY: it is as it was exported.
    let error = unsafe { other.shared().import(export(&owner, &region).unwrap()) }.unwrap_err();
    assert!(error.message().contains("no peer access"), "{error}");
}

#[test]
#[ignore = "needs a driver from before Level Zero 1.6"]
fn an_old_driver_shares_nothing() {
    let application = Application::new();
    let device = application.adopt(0).shared();
    let region = device.allocate(MemoryKind::Device, BYTES).unwrap();
    assert_eq!(device.locate(region.address(), BYTES), None);
    // SAFETY: a device that cannot export never reads a handle.
    let error = unsafe { device.import(Export::new([0; _], None)) }.unwrap_err();
    assert!(error.message().contains("Level Zero 1.6"), "{error}");
}
