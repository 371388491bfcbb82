//! The backend on the first NVIDIA GPU: `cargo test -p oxccl-cuda -- --include-ignored`.

#[path = "../../gpu/tests/contract/mod.rs"]
mod contract;

use std::sync::Mutex;

use oxccl_backend::{Device as AnyDevice, ErrorKind, MemoryKind, Neighbours, Stream as _};
use oxccl_cuda::{Device, Stream};

/// To free memory waits for every worker, so they take turns with all other tests.
static GPU: Mutex<()> = Mutex::new(());

fn launched(check: impl FnOnce(&dyn AnyDevice)) {
    let _alone = GPU.lock();
    check(&*Device::numbered(0).unwrap().shared());
}

/// The worker stands in its stream for each piece of work, and is let go before any memory is freed.
fn in_a_worker(check: impl FnOnce(&dyn AnyDevice)) {
    let _alone = GPU.lock();
    let stream = Stream::new(&Device::numbered(0).unwrap()).unwrap();
    contract::around_each_run(Box::new(move |run| {
        let hold = stream.hold_among(Neighbours::None).unwrap();
        while !hold.is_reached().unwrap() {}
        run(hold.worker().unwrap());
    }));
    check(&*Device::numbered(0).unwrap().shared());
}

macro_rules! checks {
    ($($way:ident),*) => {$(
        mod $way {
            use super::*;

            checks!(@ $way; every_fold_gives_the_cpus_bits, buffers_lie_anywhere_at_any_alignment);
            checks!(@ $way; every_half_is_exact, long_buffers_go_in_pieces, conversions_give_the_cpus_bits);
            checks!(@ $way; mirrors_get_the_result_too);

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn work_seems_to_run_in_order() {
                $way(|device| (0..3).for_each(|seed| contract::work_seems_to_run_in_order(device, seed)));
            }
        }
    )*};
    (@ $way:ident; $($check:ident),*) => {$(
        #[test]
        #[ignore = "needs an NVIDIA GPU"]
        fn $check() {
            $way(contract::$check);
        }
    )*};
}

checks!(launched, in_a_worker);

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn memory_is_as_promised() {
    launched(contract::memory_is_as_promised);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_holder_of_an_address_is_found() {
    launched(|device| {
        for (kind, holder) in
            [(MemoryKind::Device, Some(0)), (MemoryKind::Shared, Some(0)), (MemoryKind::Host, None)]
        {
            let region = device.allocate(kind, 100).unwrap();
            assert_eq!(Device::holding(region.address()).map(|device| device.ordinal()), holder);
        }
    });
}

#[test]
fn without_a_driver_or_a_gpu_the_error_says_which() {
    assert!(Device::holding([0].as_ptr()).is_none());
    assert!(Device::current().unwrap().is_none());
    // SAFETY: the driver's initialisers are harmless.
    let has_driver = !unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null();
    let Err(error) = Device::numbered(1000) else { panic!("there is no such device") };
    let expected: &[_] = match has_driver {
        false => &[(ErrorKind::Device, "CUDA needs NVIDIA's driver, which cannot be loaded (libcuda.so.1: ")],
        true => &[
            (ErrorKind::InvalidArgument, "CUDA device 1000 is not among the "),
            (ErrorKind::Device, "cuInit failed"),
        ],
    };
    assert!(
        expected.iter().any(|&(kind, start)| error.kind() == kind && error.message().starts_with(start)),
        "{error}"
    );
}
