//! What an application may do with CUDA while a call is in its stream.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use oxccl::backend::MemoryKind;
use oxccl::cuda::Stream;
use oxccl::{Communicator, DataType, ErrorKind, RawBuffers, Result};
use oxccl_tests::Job;
use oxccl_tests::conformance::memory::Memory;

use super::application::{self, Capture, Graph, Kernels, PAGE};
use super::{OnGpu, gpu};
use crate::caller::{SUM, await_error};

/// Two ranks that take turns on the GPU, that each behave as if they had their own, and that are on two hosts.
fn jobs() -> [Job; 3] {
    let job = || Job::new(2).env("OXCCL_TIMEOUT", "15s").env("CUDA_DEVICE_MAX_CONNECTIONS", "1");
    [job(), job().env("OXCCL_DEVICE_SHARING", "off"), job().rank_env(1, "OXCCL_HOST_ID", "another")]
}

fn sum(comm: &Communicator, stream: &Stream, address: *mut u8, count: usize) -> Result<()> {
    // SAFETY: no test frees a buffer before its stream has passed the call.
    comm.enqueue_in(stream, SUM, unsafe { RawBuffers::new(address, address, count, DataType::U32) })
}

/// Each of these waits inside the driver, and keeps other threads out of its context.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_application_waits_in_the_driver_for_a_call() {
    for job in jobs() {
        job.run(|rank| {
            let (comm, stream, kernels) = (rank.join(), Stream::new(&gpu()).unwrap(), Kernels::load());
            for round in 0..10 {
                let buffer = OnGpu::of_kind(MemoryKind::Device, 8).address;
                let garbage =
                    [MemoryKind::Device, MemoryKind::Host].map(|kind| gpu().shared().allocate(kind, PAGE));
                let [on_device, on_host] = garbage.map(Result::unwrap);
                if rank.index == round % 2 {
                    thread::sleep(Duration::from_millis(30));
                }
                kernels.set(&stream, buffer, round as u32);
                sum(&comm, &stream, buffer, 1).unwrap();
                match round / 2 {
                    0 => drop(on_device),
                    1 => drop(on_host),
                    2 => Kernels::load().set(&stream, buffer.wrapping_add(4), 0),
                    3 => (0..3000).for_each(|_| kernels.set(&stream, buffer.wrapping_add(4), 0)),
                    _ => {}
                }
                assert_eq!(application::fetch(&stream, buffer), 2 * round as u32);
            }
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn calls_in_the_default_streams_return_before_the_peer_has_come() {
    for job in jobs() {
        job.run(|rank| {
            let (comm, kernels) = (rank.join(), Kernels::load());
            let buffer = OnGpu::of_kind(MemoryKind::Device, 4).address;
            // SAFETY: these are the legacy and the per-thread default stream.
            let streams = [0, 2].map(|handle| unsafe { Stream::adopt(&gpu(), handle as _) }.unwrap());
            sum(&comm, &streams[0], buffer, 1).and_then(|()| streams[0].finish()).unwrap();
            for (number, stream) in streams.iter().enumerate() {
                if rank.index == 1 {
                    rank.wait_for(&number.to_string());
                }
                kernels.set(stream, buffer, 1);
                (0..20).for_each(|_| sum(&comm, stream, buffer, 1).unwrap());
                rank.signal(&number.to_string());
                assert_eq!(application::fetch(stream, buffer), 1 << 20);
            }
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn another_thread_frees_memory_all_the_while() {
    for job in jobs() {
        job.run(|rank| {
            let (comm, stream) = (rank.join(), Stream::new(&gpu()).unwrap());
            let (buffer, is_over) = (OnGpu::of_kind(MemoryKind::Device, 4).address, AtomicBool::new(false));
            thread::scope(|scope| {
                scope.spawn(|| {
                    while !is_over.load(Relaxed) {
                        drop(gpu().shared().allocate(MemoryKind::Device, PAGE).unwrap());
                    }
                });
                let outcome = (0..50).try_for_each(|_| sum(&comm, &stream, buffer, 1).and(stream.finish()));
                is_over.store(true, Relaxed);
                outcome.and(comm.status()).unwrap();
            });
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_application_can_map_its_peer_too_whoever_is_first() {
    for library_is_first in [true, false] {
        Job::new(2).run(|rank| {
            let (comm, stream) = (rank.join(), Stream::new(&gpu()).unwrap());
            let memory = OnGpu::of_kind(MemoryKind::Device, PAGE);
            memory.write(0, &[rank.index as u8 + 1, 0, 0, 0]);
            let register = || comm.register_on(Some(&*memory.device), memory.address, PAGE).unwrap();
            let early = library_is_first.then(register);
            let mut handles = [application::ipc_handle(memory.address); 2];
            comm.all_gather(handles.as_flattened_mut()).unwrap();
            let theirs = application::open_ipc_handle(handles[1 - rank.index]);
            assert_eq!(application::fetch(&stream, theirs), 2 - rank.index as u32);
            let window = early.unwrap_or_else(register);
            assert!(window.peer_pointer(1 - rank.index, 0).unwrap().is_some());
            comm.barrier().unwrap();
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn any_virtual_memory_works_and_a_window_in_it_is_mapped_if_it_can_be() {
    for job in jobs().into_iter().take(2) {
        job.run(|rank| {
            let (comm, stream) = (rank.join(), Stream::new(&gpu()).unwrap());
            for (pages, pieces, is_exportable) in [(4, 1, true), (1, 4, true), (4, 1, false)] {
                let memory = OnGpu::at(application::virtual_memory(pages, pieces, is_exportable));
                let (offset, bytes) = (PAGE / 2, 3 * PAGE);
                memory.write(offset, &vec![1 + rank.index as u8; bytes]);
                let address = memory.address.wrapping_add(offset);
                sum(&comm, &stream, address, bytes / 4).unwrap();
                stream.finish().unwrap();
                assert!(memory.read(offset, bytes) == vec![3; bytes]);
                let window = comm.register_on(Some(&*memory.device), address, bytes).unwrap();
                let is_mapped = window.peer_pointer(1 - rank.index, 0).unwrap().is_some();
                assert_eq!(is_mapped, is_exportable && pieces == 1);
                comm.barrier().unwrap();
            }
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_capture_that_forbids_most_of_the_driver_has_the_first_call() {
    for job in jobs() {
        job.run(|rank| {
            let (comm, kernels) = (rank.join(), Kernels::load());
            let [captured, other] = [(); 2].map(|()| Stream::new(&gpu()).unwrap());
            let buffer = OnGpu::of_kind(MemoryKind::Device, 4 << 20).address;
            // It is PyTorch's mode, and binds the library's threads too.
            let graph = Graph::capture(&captured, Capture::CU_STREAM_CAPTURE_MODE_GLOBAL, || {
                [1, 1 << 20].into_iter().for_each(|count| sum(&comm, &captured, buffer, count).unwrap());
                // This one is not recorded, and must not ruin the capture.
                kernels.set(&other, buffer, 7);
                sum(&comm, &other, buffer, 1).unwrap();
            });
            assert_eq!(application::fetch(&other, buffer), 14);
            for (round, stream) in [&captured, &other, &captured].into_iter().enumerate() {
                kernels.set(stream, buffer, round as u32 + 1);
                graph.replay(stream);
                sum(&comm, stream, buffer, 1).unwrap();
                graph.replay(stream);
                assert_eq!(application::fetch(stream, buffer), 32 * (round as u32 + 1));
            }
        });
    }
}

/// PyTorch records an asynchronous call in a stream of its own, and a later one in the current stream.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn calls_in_two_branches_of_a_graph_keep_their_order() {
    for job in jobs() {
        job.env("CUDA_DEVICE_MAX_CONNECTIONS", "8").run(|rank| {
            let (comm, kernels) = (rank.join(), Kernels::load());
            let [main, branch] = [(); 2].map(|()| Stream::new(&gpu()).unwrap());
            let [first, second] = [(); 2].map(|()| OnGpu::of_kind(MemoryKind::Device, 4).address);
            let graph = Graph::capture(&main, Capture::CU_STREAM_CAPTURE_MODE_GLOBAL, || {
                kernels.set(&main, first, 1);
                kernels.set(&main, second, 10);
                application::wait_for(&branch, &main);
                kernels.pause(&branch, Duration::from_millis(if rank.index == 0 { 20 } else { 0 }));
                sum(&comm, &branch, first, 1).unwrap();
                kernels.pause(&main, Duration::from_millis(if rank.index == 1 { 20 } else { 0 }));
                sum(&comm, &main, second, 1).unwrap();
                application::wait_for(&main, &branch);
            });
            for _ in 0..3 {
                graph.replay(&main);
                assert_eq!([first, second].map(|buffer| application::fetch(&main, buffer)), [2, 20]);
            }
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_replay_times_out_and_an_abort_ends_it() {
    for job in jobs() {
        job.run(|rank| {
            let (comm, stream) = (rank.join(), Stream::new(&gpu()).unwrap());
            let buffer = OnGpu::of_kind(MemoryKind::Device, 4).address;
            let mode = Capture::CU_STREAM_CAPTURE_MODE_GLOBAL;
            let graph = Graph::capture(&stream, mode, || sum(&comm, &stream, buffer, 1).unwrap());
            graph.replay(&stream);
            stream.finish().unwrap();
            rank.meet();
            if rank.index == 0 {
                comm.set_timeout(Duration::from_millis(200)).unwrap();
                (0..2).for_each(|_| graph.replay(&stream));
            }
            let error = await_error(&comm);
            let phrases = ["all_reduce(count=1, type=u32, op=sum)", "waiting for rank 1"];
            assert!(phrases.iter().all(|phrase| error.message().contains(phrase)), "{error}");
            assert_eq!(application::is_idle(&stream), rank.index == 1);
            comm.abort();
            stream.finish().unwrap();
            rank.meet();
        });
    }
}

/// Under MPS, the fault would end the other rank too.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_kernel_that_faults_before_a_call_ends_it_on_every_rank() {
    for job in jobs() {
        job.run(|rank| {
            let (comm, stream, kernels) = (rank.join(), Stream::new(&gpu()).unwrap(), Kernels::load());
            let buffer = OnGpu::of_kind(MemoryKind::Device, 4).address;
            sum(&comm, &stream, buffer, 1).and_then(|()| stream.finish()).unwrap();
            rank.meet();
            kernels.pause(&stream, Duration::from_millis(200));
            kernels.set(&stream, if rank.index == 1 { std::ptr::null_mut() } else { buffer }, 1);
            sum(&comm, &stream, buffer, 1).unwrap();
            let error = comm.flush().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Device, "{error}");
            assert!(error.message().contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{error}");
        });
    }
}
