//! What an application may do while a call is in its stream, whether the GPU is shared or not.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use oxccl::backend::{MemoryKind, Stream as _};
use oxccl::cuda::{Device, Stream};
use oxccl::{Communicator, DataType, DeviceBuffer, ErrorKind, Op, Operation, RawBuffers, Result, Turn};

use super::application::{self, Kernel, PAGE};
use super::{OnGpu, gpu};
use crate::memory::Memory;
use crate::support::Job;

/// Two ranks, which share the GPU and then behave as if each had its own.
fn jobs() -> impl Iterator<Item = Job> {
    let job = |sharing| Job::new(2).env("OXCCL_DEVICE_SHARING", sharing).env("OXCCL_TIMEOUT", "20s");
    ["auto", "off"].into_iter().map(move |sharing| job(sharing).env("CUDA_DEVICE_MAX_CONNECTIONS", "1"))
}

fn sum(comm: &Communicator, stream: &Stream, address: *mut u8, count: usize) -> Result<()> {
    sum_in(comm, &Turn::take(stream, &[comm])?, address, count)
}

fn sum_in(comm: &Communicator, turn: &Turn, address: *mut u8, count: usize) -> Result<()> {
    // SAFETY: no test frees a buffer before its stream has passed the call.
    let buffers = unsafe { RawBuffers::new(address, address, count, DataType::U32) };
    comm.enqueue(turn, Operation::AllReduce { op: Op::Sum }, buffers)
}

/// Each of these waits inside the driver, and keeps other threads out of its context.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_application_waits_in_the_driver_for_a_call_that_has_yet_to_map_its_buffers() {
    // The last is as on a GPU in exclusive mode, which no other process could share.
    for (job, has_one_context) in jobs().chain(jobs().skip(1)).zip([false, false, true]) {
        job.run(|rank| {
            if has_one_context {
                gpu().forbid_second_context();
            }
            let (comm, stream, kernel) = (rank.join(), Stream::new(&gpu()).unwrap(), Kernel::load());
            for round in 0..10 {
                let buffer = OnGpu::of_kind(MemoryKind::Device, 8).address;
                let garbage =
                    [MemoryKind::Device, MemoryKind::Host].map(|kind| gpu().shared().allocate(kind, PAGE));
                let [on_device, on_host] = garbage.map(Result::unwrap);
                if rank.index == round % 2 {
                    thread::sleep(Duration::from_millis(30));
                }
                kernel.set(&stream, buffer, round as u32);
                sum(&comm, &stream, buffer, 1).unwrap();
                match round / 2 {
                    0 => drop(on_device),
                    1 => drop(on_host),
                    2 => Kernel::load().set(&stream, buffer.wrapping_add(4), 0),
                    3 => (0..3000).for_each(|_| kernel.set(&stream, buffer.wrapping_add(4), 0)),
                    _ => {}
                }
                assert_eq!(application::fetch(&stream, buffer), 2 * round as u32);
            }
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn calls_return_before_the_peer_has_come_and_keep_their_order_in_any_stream() {
    for job in jobs() {
        job.run(|rank| {
            let (comm, kernel) = (rank.join(), Kernel::load());
            let buffer = OnGpu::of_kind(MemoryKind::Device, 4).address;
            // SAFETY: these are the legacy and the per-thread default stream.
            let defaults = [0, 2].map(|handle| unsafe { Stream::adopt(&gpu(), handle as _) }.unwrap());
            for (number, stream) in [Stream::new(&gpu()).unwrap()].iter().chain(&defaults).enumerate() {
                if rank.index == 1 {
                    rank.wait_for(&number.to_string());
                }
                kernel.set(stream, buffer, 1);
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
                let outcome = (0..200).try_for_each(|_| sum(&comm, &stream, buffer, 1).and(stream.finish()));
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

/// Each stream's second call comes after every other's first, so all their workers must run at once.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn more_workers_than_fit_on_the_gpu_still_finish() {
    const COUNT: usize = 1 << 20;
    for (sharing, streams) in [("auto", 2), ("off", 5)] {
        let job = Job::new(2).env("OXCCL_DEVICE_SHARING", sharing).env("OXCCL_TIMEOUT", "20s");
        job.env("CUDA_DEVICE_MAX_CONNECTIONS", "32").run(|rank| {
            let (comm, memory) = (rank.join(), OnGpu::of_kind(MemoryKind::Device, 4 * COUNT));
            memory.write(0, bytemuck::cast_slice(&vec![1u32; COUNT]));
            let streams: Vec<_> = (0..streams).map(|_| Stream::new(&gpu()).unwrap()).collect();
            sum(&comm, &streams[0], memory.address, COUNT).unwrap();
            streams[0].finish().unwrap();
            let turns: Vec<_> = streams.iter().map(|stream| Turn::take(stream, &[&comm]).unwrap()).collect();
            turns.iter().chain(&turns).for_each(|turn| sum_in(&comm, turn, memory.address, COUNT).unwrap());
            drop(turns);
            comm.flush().unwrap();
            assert!(
                memory.read(0, 4 * COUNT) == bytemuck::cast_slice(&vec![2u32 << (2 * streams.len()); COUNT])
            );
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn virtual_memory_is_mapped_if_it_can_be_and_else_staged() {
    for job in jobs() {
        job.env("OXCCL_LOG", "info").run(|rank| {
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
fn freed_memory_whose_address_comes_again_is_mapped_again() {
    for job in jobs() {
        job.run(|rank| {
            let (comm, device) = (rank.join(), gpu().shared());
            let _neighbour = device.allocate(MemoryKind::Device, 512).unwrap();
            for (round, count) in [100, 100, 100, 1 << 20, 1 << 20, 100].into_iter().enumerate() {
                let mut buffer = DeviceBuffer::from_slice(&device, &vec![round as u32; count]).unwrap();
                assert_eq!(Device::holding(buffer.as_raw().cast()).unwrap().ordinal(), 0);
                comm.all_reduce(&mut buffer, Op::Sum).unwrap();
                assert!(buffer.to_vec().unwrap() == vec![2 * round as u32; count]);
            }
            // In a stream, the old memory is unmapped only after the call that finds it gone.
            let stream = Stream::new(&gpu()).unwrap();
            for round in 0..4 {
                let buffer = DeviceBuffer::from_slice(&device, &vec![round; 1 << 20]).unwrap();
                for _ in 0..2 {
                    sum(&comm, &stream, buffer.as_raw().cast(), buffer.len()).unwrap();
                    comm.flush().unwrap();
                }
                assert!(buffer.to_vec().unwrap() == vec![4u32 * round; 1 << 20]);
            }
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn capture_is_refused_and_a_call_in_another_stream_does_not_ruin_it() {
    for job in jobs() {
        job.run(|rank| {
            let (comm, kernel) = (rank.join(), Kernel::load());
            let [captured, other] = [(); 2].map(|()| Stream::new(&gpu()).unwrap());
            let buffer = OnGpu::of_kind(MemoryKind::Device, 4).address;
            kernel.set(&other, buffer, 1);
            application::capture(&captured, || {
                let refusal = sum(&comm, &captured, buffer, 1).unwrap_err();
                assert!(
                    refusal.message().starts_with("a call cannot be captured into a CUDA graph"),
                    "{refusal}"
                );
                (0..2).for_each(|_| sum(&comm, &other, buffer, 1).unwrap());
                comm.flush().unwrap();
            });
            assert_eq!(application::fetch(&other, buffer), 4);
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_dead_peer_lets_the_stream_go_on() {
    for job in jobs() {
        job.supervise(
            |rank| {
                let (comm, stream) = (rank.join(), Stream::new(&gpu()).unwrap());
                let buffer = OnGpu::of_kind(MemoryKind::Device, 4).address;
                (0..3).for_each(|_| sum(&comm, &stream, buffer, 1).unwrap());
                stream.finish().unwrap();
                if rank.index == 0 {
                    rank.hang();
                }
                (0..3).for_each(|_| sum(&comm, &stream, buffer, 1).unwrap());
                rank.signal("enqueued");
                stream.finish().unwrap();
                assert_eq!(comm.status().unwrap_err().kind(), ErrorKind::RankLost);
            },
            |job| {
                job.wait_for("enqueued");
                job.kill(0);
            },
        );
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_kernel_that_faults_before_a_call_ends_it_on_every_rank() {
    for job in jobs() {
        job.run(|rank| {
            let (comm, stream, kernel) = (rank.join(), Stream::new(&gpu()).unwrap(), Kernel::load());
            let buffer = OnGpu::of_kind(MemoryKind::Device, 4).address;
            let earlier_work = stream.hold().unwrap();
            kernel.set(&stream, if rank.index == 1 { std::ptr::null_mut() } else { buffer }, 1);
            sum(&comm, &stream, buffer, 1).unwrap();
            drop(earlier_work);
            let error = comm.flush().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Device, "{error}");
            assert!(error.message().contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{error}");
        });
    }
}
