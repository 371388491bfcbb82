//! The backend on the first NVIDIA GPU: `cargo test -p oxccl-cuda -- --include-ignored`.

use std::alloc::{self, Layout};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use cudarc::driver::sys::{self, CUstreamCaptureMode};
use oxccl_backend::{Device as AnyDevice, ErrorKind, MemoryKind, Reuse, Stream as _};
use oxccl_cuda::{Device, Stream};
use oxccl_testkit::device as contract;

/// To free memory waits for every stream, so the tests take turns.
static GPU: Mutex<()> = Mutex::new(());

fn alone(check: impl FnOnce(&Arc<dyn AnyDevice>)) {
    let _alone = GPU.lock();
    check(&Device::numbered(0).unwrap().shared());
}

macro_rules! checks {
    ($($check:ident),*) => {$(
        #[test]
        #[ignore = "needs an NVIDIA GPU"]
        fn $check() {
            alone(|device| contract::$check(&**device));
        }
    )*};
}

checks!(every_reduction_gives_the_cpus_bits, buffers_lie_anywhere_at_any_alignment, every_half_is_exact);
checks!(long_buffers_go_in_pieces, conversions_give_the_cpus_bits, memory_is_as_promised);

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn work_seems_to_run_in_order() {
    alone(|device| contract::work_seems_to_run_in_order(&**device, 0));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_kernels_load_and_reach_the_gpu_s_memory() {
    alone(|device| {
        let gpu = device.gpu().unwrap();
        let limits = gpu.prepare().unwrap();
        println!("{}: {limits:?}", device.name());
        assert!(limits.threads > 0 && limits.threads.is_multiple_of(64) && limits.blocks > 0);
        for kind in [MemoryKind::Device, MemoryKind::Shared, MemoryKind::Host] {
            assert!(gpu.reaches(device.allocate(kind, 100).unwrap().address()), "{kind:?}");
        }
        assert!(gpu.reaches(gpu.allocate_scratch(100).unwrap().address()));
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_stream_says_whether_it_records_and_whether_it_holds_up_others() {
    alone(|_| {
        let device = Device::numbered(0).unwrap();
        let state = |stream: &Stream| stream.kernels().unwrap().state().unwrap();
        let [first, second] = [(); 2].map(|()| Stream::new(&device).unwrap());
        // SAFETY: the legacy default stream is always alive, and the first outlives its twin.
        let [legacy, twin] =
            [ptr::null_mut(), first.raw()].map(|raw| unsafe { Stream::adopt(&device, raw) }.unwrap());
        assert!(state(&legacy).is_shared && !state(&first).is_shared);
        assert!(state(&first).id == state(&twin).id && state(&first).id != state(&second).id);

        let (raw, mut graph) = (first.raw().cast(), ptr::null_mut());
        // SAFETY: the stream is alive, and the graph is ours.
        unsafe {
            sys::cuStreamBeginCapture_v2(raw, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
                .result()
                .unwrap();
            assert!(state(&first).is_recording && !state(&second).is_recording);
            sys::cuStreamEndCapture(raw, &mut graph).result().unwrap();
            sys::cuGraphDestroy(graph).result().unwrap();
        }
        assert!(!state(&first).is_recording);
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_queue_waits_for_a_pinned_word_while_copies_go_on() {
    alone(|device| {
        let (gpu, layout) = (device.gpu().unwrap(), Layout::from_size_align(1 << 16, 1 << 16).unwrap());
        gpu.prepare().unwrap();
        let (queue, on_device) = (gpu.open_queue().unwrap(), device.allocate(MemoryKind::Device, 4).unwrap());
        // SAFETY: the pages are new, and are never freed.
        let (word, pinned) = unsafe {
            let pages = alloc::alloc_zeroed(layout);
            (AtomicU32::from_ptr(pages.cast()), gpu.pin(pages, layout.size()).unwrap())
        };
        word.store(1, Ordering::SeqCst);
        // SAFETY: the queue is finished before the word is unpinned.
        unsafe { queue.wait_for_zero(pinned.address().cast()) }.unwrap();
        let (has_finished, mut copied) = (AtomicBool::new(false), [0u8; 4]);
        thread::scope(|scope| {
            scope.spawn(|| (queue.finish().unwrap(), has_finished.store(true, Ordering::SeqCst)));
            thread::sleep(Duration::from_millis(50));
            for (from, to) in
                [(b"word".as_ptr(), on_device.address()), (on_device.address(), copied.as_mut_ptr())]
            {
                // SAFETY: each range has four bytes, and the copy is waited for.
                unsafe { device.copy(from, to, 4, Reuse::Soon) }.unwrap();
                contract::wait(&**device);
            }
            let was_early = has_finished.load(Ordering::SeqCst);
            word.store(0, Ordering::SeqCst);
            assert!(!was_early && copied == *b"word");
        });
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_holder_of_an_address_is_found() {
    alone(|device| {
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
