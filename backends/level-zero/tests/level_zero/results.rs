//! What the first device computes, and what happens when it is lost.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use oxccl_backend::{ErrorKind, MemoryKind, Reuse, Stream as _};
use oxccl_level_zero::{Device, HostEvent, Stream};

use crate::application::wait_until;
use crate::contract;

fn first() -> Device {
    Device::all().unwrap().remove(0)
}

macro_rules! checks {
    ($($check:ident),*) => {$(
        #[test]
        #[ignore = "needs a driver"]
        fn $check() {
            contract::$check(&*first().shared());
        }
    )*};
}

checks!(every_fold_gives_the_cpus_bits, buffers_lie_anywhere_at_any_alignment, every_half_is_exact);
checks!(long_buffers_go_in_pieces, conversions_give_the_cpus_bits, memory_is_as_promised);

/// While a gate is closed, commands may go to other engines.
#[test]
#[ignore = "needs a driver"]
fn work_stays_in_order_while_gates_open_and_close() {
    let (device, running) = (first(), Arc::new(()));
    thread::scope(|scope| {
        let (device, watch) = (&device, Arc::downgrade(&running));
        scope.spawn(move || {
            let pause = || thread::sleep(Duration::from_millis(2));
            while watch.strong_count() > 0 {
                let event = HostEvent::new(device).unwrap();
                pause();
                drop(event);
                pause();
            }
        });
        let _running = running;
        (0..3).for_each(|seed| contract::work_seems_to_run_in_order(&*device.shared(), seed));
    });
}

#[test]
#[ignore = "needs a driver whose device gets lost"]
fn a_lost_device_fails_its_work_and_its_holds() {
    let (device, shared) = (first(), first().shared());
    let stream = Stream::new(&device).unwrap();
    let [_first, behind] = [(); 2].map(|()| stream.hold().unwrap());
    let [from, to] = [(); 2].map(|()| shared.allocate(MemoryKind::Device, 1).unwrap());
    let mut failure = None;
    wait_until(|| {
        // SAFETY: a queue that fails has stopped touching memory.
        failure = unsafe { shared.copy(from.address(), to.address(), 1, Reuse::Soon) }.err();
        failure.is_some()
    });
    let mut failures = vec![failure.unwrap(), shared.mark().unwrap_err()];
    wait_until(|| behind.is_reached().map_err(|error| failures.push(error)).is_err());
    for error in failures {
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.message().contains("hung, been reset or been removed"), "{error}");
    }
}
