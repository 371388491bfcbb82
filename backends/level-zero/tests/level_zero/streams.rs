//! Holding an application's queues, on a driver that executes commands.

use std::thread;
use std::time::Duration;

use oxccl_backend::{DataType, ErrorKind, Fold, MemoryKind, Reduction, Region, Reuse, Stream as _};
use oxccl_level_zero::{Device, HostEvent, Stream};
use oxccl_level_zero_sys::ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS;

use crate::application::*;

const BYTES: usize = 1 << 16;

/// Time for a queue that is not held to show it.
fn linger() {
    thread::sleep(Duration::from_millis(30));
}

fn double(device: &Device, region: &Region) {
    let (destination, sources) = (region.address(), &[region.address().cast_const(); 2]);
    let (data_type, fold, reuse) = (DataType::U8, Fold::Sum, Reuse::Soon);
    let reduction = Reduction { data_type, fold, sources, scales: &[], destination, count: BYTES, reuse };
    // SAFETY: the region is that long, and outlives the work.
    unsafe { device.shared().reduce(&reduction) }.unwrap();
    finish(device);
}

#[test]
#[ignore = "needs a driver"]
fn the_library_works_between_a_queue_s_earlier_and_later_commands() {
    let application = Application::new();
    let device = application.adopt(0);
    for kind in KINDS {
        let [input, output] = [21, 0].map(|value| filled(&device, MemoryKind::Host, BYTES, value));
        let buffer = filled(&device, MemoryKind::Device, BYTES, 0);
        let mut queue = application.queue(kind, ASYNCHRONOUS);
        queue.copy(&input, &buffer, BYTES);
        let hold = queue.stream(&device).unwrap().hold().unwrap();
        queue.copy(&buffer, &output, BYTES);

        wait_until(|| hold.is_reached().unwrap());
        assert_eq!(read(&device, buffer.address(), BYTES), [21; BYTES], "{kind:?}");
        double(&device, &buffer);
        linger();
        assert_eq!(peek(&output, BYTES), [0; BYTES], "{kind:?}");
        thread::spawn(|| drop(hold)).join().unwrap();
        queue.finish();
        assert_eq!(peek(&output, BYTES), [42; BYTES], "{kind:?}");
    }
}

#[test]
#[ignore = "needs a driver"]
fn holds_are_reached_in_order_however_they_are_released() {
    let application = Application::new();
    let device = application.adopt(0);
    for kind in KINDS {
        let queue = application.queue(kind, ASYNCHRONOUS);
        let stream = queue.stream(&device).unwrap();
        // Later rounds use the events of earlier ones, and each round needs several pools of them.
        for _ in 0..3 {
            let first = stream.hold().unwrap();
            (0..100).for_each(|_| drop(stream.hold().unwrap()));
            let last = stream.hold().unwrap();
            wait_until(|| first.is_reached().unwrap());
            linger();
            assert!(!last.is_reached().unwrap(), "{kind:?}");
            drop(first);
            wait_until(|| last.is_reached().unwrap());
        }
    }
}

#[test]
#[ignore = "needs a driver"]
fn a_released_hold_outlives_its_device_until_the_queue_gets_there() {
    let application = Application::new();
    let mut queue = application.queue(Kind::Immediate, ASYNCHRONOUS);
    let (first, second) = (application.adopt(0), application.adopt(1));
    let identity = first.shared().identity();
    let event = HostEvent::new(&second).unwrap();
    queue.wait_for(event.raw().cast());
    drop(queue.stream(&first).unwrap().hold().unwrap());
    drop(first);
    assert_ne!(application.adopt(0).shared().identity(), identity, "the device has been kept");
    event.signal();
    queue.finish();
}

#[test]
#[ignore = "needs a driver"]
fn a_hold_outlives_a_stream_of_the_library_s_own() {
    let application = Application::new();
    let device = application.adopt(0);
    let stream = Stream::new(&device).unwrap();
    let [first, second] = [(); 2].map(|()| stream.hold().unwrap());
    drop((stream, device, first));
    wait_until(|| second.is_reached().unwrap());
}

#[test]
#[ignore = "needs a driver that tells a queue's mode"]
fn a_queue_that_cannot_be_held_is_refused() {
    let application = Application::new();
    let device = application.adopt(0);
    for kind in KINDS {
        let error = application.queue(kind, ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS).stream(&device).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.message().contains("ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS"), "{error}");
    }
}
