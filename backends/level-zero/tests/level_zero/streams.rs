//! Kernels in an application's lists and queues.

use std::thread;
use std::time::Duration;

use oxccl_backend::{ErrorKind, MemoryKind, Stream as _};
use oxccl_level_zero::Stream;
use oxccl_level_zero_sys::ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS;

use crate::application::*;
use crate::server::Server;

const BYTES: usize = 1 << 16;

/// Time for a command that should be waiting to show that it is not.
fn linger() {
    thread::sleep(Duration::from_millis(30));
}

#[test]
#[ignore = "needs a driver that executes"]
fn a_kernel_runs_between_a_queue_s_earlier_and_later_commands() {
    let application = Application::new();
    let device = application.adopt(0);
    for kind in KINDS {
        let mut queue = application.queue(kind, ASYNCHRONOUS, 0);
        let stream = queue.stream(&device).unwrap();
        let output = filled(&device, MemoryKind::Host, BYTES, 0);
        let [first, second] = [0; 2].map(|value| filled(&device, MemoryKind::Device, BYTES, value));
        // The queue keeps no order of its own. Later rounds use the lists and events of earlier ones.
        for round in 1..=20 {
            let input = filled(&device, MemoryKind::Host, BYTES, round);
            queue.copy(&input, &first, BYTES);
            let server = Server::launch(&stream);
            queue.copy(&second, &output, BYTES);
            server.copy(&first, &second, BYTES);
            assert_eq!(peek(&output, BYTES), [round - 1; BYTES], "{kind:?}");
            drop(server);
            assert_eq!(peek(&output, BYTES), [round; BYTES], "{kind:?}");
        }
    }
}

#[test]
#[ignore = "needs a driver that executes, with two compute engines"]
fn a_stream_waits_for_the_marker_of_another() {
    let application = Application::new();
    let (device, other) = (application.adopt(0), application.adopt(1));
    for kind in KINDS {
        let queues = [0, 1].map(|engine| application.queue(kind, ASYNCHRONOUS, engine));
        let [first, second] = queues.each_ref().map(|queue| queue.stream(&device).unwrap());
        let earlier = Server::launch(&first);
        let marker = first.record().unwrap().unwrap();
        assert!(
            second.wait_for(&marker).unwrap() && !Stream::new(&other).unwrap().wait_for(&marker).unwrap()
        );
        drop(marker);
        let later = Server::launch(&second);
        earlier.wait_for_start();
        linger();
        assert!(!later.has_started(), "{kind:?}");
        earlier.end();
        later.wait_for_start();
    }
}

#[test]
#[ignore = "needs a driver that executes"]
fn synchronize_waits_for_the_kernels_of_every_queue() {
    let application = Application::new();
    let device = application.adopt(0).shared();
    let gpu = device.gpu().unwrap();
    let queue = application.queue(Kind::Immediate, ASYNCHRONOUS, 0);
    let stream = queue.stream(&application.adopt(0)).unwrap();
    for queue in [stream.kernels().unwrap().retain(), gpu.open_queue().unwrap()] {
        let server = Server::launch_in(&*queue);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| gpu.synchronize().unwrap());
            server.wait_for_start();
            linger();
            let has_returned = waiter.is_finished();
            server.end();
            assert!(!has_returned);
        });
    }
}

#[test]
#[ignore = "needs a driver"]
fn streams_over_one_queue_have_one_id() {
    let application = Application::new();
    let device = application.adopt(0);
    let queues = KINDS.map(|kind| application.queue(kind, ASYNCHRONOUS, 0));
    let state = |index: usize| queues[index].stream(&device).unwrap().kernels().unwrap().state().unwrap();
    assert!(state(0) == state(0) && state(0).id != state(1).id);
    assert!(state(0).is_shared && !state(0).is_recording);
}

/// Intel's driver in capture mode executes nothing, but refuses what it could not run.
#[test]
#[ignore = "needs Intel's driver in capture mode"]
fn a_driver_that_executes_nothing_takes_each_kernel() {
    use oxccl_backend::abi::{GeneralArguments, SPIRV_INLINE_WORDS, ShortArguments};
    use oxccl_backend::gpu::{Kernel, Launch};

    let application = Application::new();
    let device = application.adopt(0);
    let shared = device.shared();
    let limits = shared.gpu().unwrap().prepare().unwrap();
    assert!(limits.threads >= 256 && limits.blocks > 1 && limits.has_exact_f32, "{limits:?}");
    let memory = filled(&device, MemoryKind::Device, BYTES, 0);
    let mut pointers = [std::ptr::null_mut(); 34];
    pointers[1] = memory.address().wrapping_add(128);
    for kind in KINDS {
        let queue = application.queue(kind, ASYNCHRONOUS, 0);
        let stream = queue.stream(&device).unwrap();
        let launch = |kernel, count: usize, bytes: usize| {
            let launch =
                Launch { kernel, blocks: 1, pointers: &pointers[..count], structure: &[0; 128][..bytes / 8] };
            // SAFETY: nothing runs.
            unsafe { stream.kernels().unwrap().launch(&launch) }
        };
        launch(Kernel::Short, 18, size_of::<ShortArguments>()).unwrap();
        launch(Kernel::General, 34, std::mem::offset_of!(GeneralArguments, inline) + 8 * SPIRV_INLINE_WORDS)
            .unwrap();
        launch(Kernel::Short, 34, 8).unwrap_err();
        launch(Kernel::Serve, 1, 8).unwrap();
    }
}

#[test]
#[ignore = "needs a driver that tells a queue's mode"]
fn a_queue_that_cannot_take_calls_is_refused() {
    let application = Application::new();
    let device = application.adopt(0);
    for kind in KINDS {
        let queue = application.queue(kind, ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS, 0);
        let error = queue.stream(&device).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.message().contains("ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS"), "{error}");
    }
    let error = application.with_copy_queue(|queue| {
        // SAFETY: the queue is of the device, and outlives the stream.
        unsafe { Stream::adopt_queue(&device, queue.cast(), 1) }.err().unwrap()
    });
    assert!(error.message().contains("cannot run kernels"), "{error}");
}
