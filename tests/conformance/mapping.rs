//! When ranks read each other's device memory where it lies, and what they keep for that.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use oxccl::backend::{Device, MemoryKind, Reuse};
use oxccl::{Communicator, DeviceBuffer, ErrorKind, Op, Operation};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::memory::{LateDevice, Sharing};
use crate::runner::as_threads;
use crate::support::Job;

/// Longer than a lane, and shorter than what makes ranks look for devices.
const COUNT: usize = 200_000;

pub fn open(sharing: Sharing) -> (Arc<LateDevice>, Arc<dyn Device>) {
    let device = Arc::new(LateDevice::new(sharing));
    (Arc::clone(&device), device)
}

fn sum(comm: &Communicator, buffer: &mut DeviceBuffer<u32>, each: u32) {
    buffer.write(0, &vec![each; buffer.len()]).unwrap();
    comm.all_reduce(&mut *buffer, Op::Sum).unwrap();
    assert!(buffer.to_vec().unwrap().iter().all(|&sum| sum == each * comm.size() as u32));
}

/// Whether the calls of `body` took data from the host. A test's own write is one upload.
fn stages(late: &LateDevice, body: impl FnOnce()) -> bool {
    let before = late.tally.uploads.load(Relaxed);
    body();
    late.tally.uploads.load(Relaxed) > before + 1
}

#[test]
fn every_call_after_the_first_is_mapped_with_one_import_for_each_peer() {
    Job::new(3).run(|rank| {
        let (comm, (late, device)) = (rank.join(), open(Sharing::Full));
        let mut buffer = DeviceBuffer::new(&device, MemoryKind::Device, COUNT).unwrap();
        assert!(stages(&late, || sum(&comm, &mut buffer, 1)));
        for each in 2..6 {
            comm.barrier().unwrap();
            assert!(!stages(&late, || sum(&comm, &mut buffer, each)));
            assert!(!stages(&late, || comm.broadcast(&mut buffer, 1).unwrap()));
        }
        assert_eq!(late.tally.imports.load(Relaxed), 2);
        drop(comm);
        assert_eq!(
            [&late.tally.open_imports, &late.tally.pinned_bytes].map(|left| left.load(Relaxed)),
            [0, 0]
        );
    });
}

#[test]
fn a_long_first_call_and_a_long_send_are_mapped() {
    Job::new(2).run(|rank| {
        let (comm, (late, device)) = (rank.join(), open(Sharing::Full));
        for count in [COUNT, 1 << 20] {
            let mut buffer = DeviceBuffer::from_slice(&device, &vec![7 * rank.index as u32; count]).unwrap();
            late.tally.uploads.store(0, Relaxed);
            match (count, rank.index) {
                (COUNT, 0) => comm.recv(&mut buffer, 1).unwrap(),
                (COUNT, _) => comm.send(&buffer, 0).unwrap(),
                _ => comm.broadcast(&mut buffer, 1).unwrap(),
            }
            assert_eq!(late.tally.uploads.load(Relaxed), 0);
            assert_eq!(buffer.to_vec().unwrap(), vec![7; count]);
        }
    });
}

#[test]
fn an_address_that_is_used_again_is_mapped_again_and_freed_memory_is_let_go() {
    Job::new(2).run(|rank| {
        let (comm, (late, device)) = (rank.join(), open(Sharing::Full));
        let mut addresses = Vec::new();
        for each in 1..10 {
            let mut buffer = DeviceBuffer::new(&device, MemoryKind::Device, COUNT).unwrap();
            sum(&comm, &mut buffer, each);
            addresses.push(buffer.as_raw());
            assert!(late.tally.open_imports.load(Relaxed) <= 1);
        }
        assert!((1..addresses.len()).any(|at| addresses[..at].contains(&addresses[at])), "none was reused");
        assert_eq!(late.tally.imports.load(Relaxed), 8);
    });
}

#[test]
fn many_live_buffers_keep_few_imports_open() {
    Job::new(2).run(|rank| {
        let (comm, (late, device)) = (rank.join(), open(Sharing::Full));
        let new = |_| DeviceBuffer::new(&device, MemoryKind::Device, 16).unwrap();
        for buffer in &mut (0..150).map(new).collect::<Vec<_>>() {
            sum(&comm, buffer, 3);
            assert!(late.tally.open_imports.load(Relaxed) <= 65);
        }
    });
}

#[test]
fn one_rank_that_cannot_or_will_not_map_makes_all_stage() {
    for (sharing, allowed) in [(Sharing::None, "on"), (Sharing::ExportsOnly, "on"), (Sharing::Full, "off")] {
        Job::new(3).rank_env(1, "OXCCL_DEVICE_MAPPING", allowed).run(|rank| {
            let (comm, (late, device)) =
                (rank.join(), open(if rank.index == 1 { sharing } else { Sharing::Full }));
            let mut buffer = DeviceBuffer::new(&device, MemoryKind::Device, COUNT).unwrap();
            for each in 1..5 {
                assert!(stages(&late, || sum(&comm, &mut buffer, each)));
            }
            assert!(late.tally.imports.load(Relaxed) <= 2, "a refusal is not remembered");
            assert!(late.tally.pinned_bytes.load(Relaxed) > 0);
            buffer.write(0, &vec![rank.index as u32; COUNT]).unwrap();
            match rank.index {
                0 => comm.send(&buffer, 1).unwrap(),
                1 => comm.recv(&mut buffer, 0).unwrap(),
                _ => return,
            }
            assert_eq!(buffer.to_vec().unwrap(), vec![0; COUNT]);
        });
    }
}

#[test]
fn a_rank_with_no_descriptor_to_spare_stages_until_it_has() {
    Job::new(2).run(|rank| {
        let (comm, (late, device)) = (rank.join(), open(Sharing::Full));
        let mut buffer = DeviceBuffer::new(&device, MemoryKind::Device, COUNT).unwrap();
        sum(&comm, &mut buffer, 1);
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) }).unwrap();
        let mut hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        // Enough to export with.
        hoard.pop();
        assert!(stages(&late, || sum(&comm, &mut buffer, 2)));
        drop(hoard);
        assert!(!stages(&late, || sum(&comm, &mut buffer, 3)));
    });
}

#[test]
fn between_hosts_a_longer_call_pins_no_more() {
    Job::new(3).env("OXCCL_TRANSPORT", "tcp").run(|rank| {
        let (comm, (late, device)) = (rank.join(), open(Sharing::Full));
        let pinned = [4 << 20, 12 << 20].map(|count| {
            sum(&comm, &mut DeviceBuffer::new(&device, MemoryKind::Device, count).unwrap(), 5);
            late.tally.pinned_bytes.load(Relaxed)
        });
        assert!((4 << 20..16 << 20).contains(&pinned[0]) && pinned[1] == pinned[0], "{pinned:?}");
    });
}

#[test]
fn a_window_gives_the_device_its_peers_memory() {
    Job::new(3).run(|rank| {
        let (comm, (_, device)) = (rank.join(), open(Sharing::Full));
        let buffer = DeviceBuffer::from_slice(&device, &[0, 0, 0, 10 + rank.index as u8]).unwrap();
        let (address, is_on_device) = (buffer.as_raw().wrapping_add(1), rank.index < 2);
        let window = match is_on_device {
            true => comm.register_on(Some(&*device), address, 3),
            false => comm.register(&[0u8; 3]),
        };
        let (window, mut byte) = (window.unwrap(), 0u8);
        for peer in (0..3).filter(|&peer| peer != rank.index) {
            let pointer = window.peer_pointer(peer, 2).unwrap();
            assert_eq!(pointer.is_some(), is_on_device && peer < 2);
            let Some(pointer) = pointer else { continue };
            // SAFETY: the peer keeps its buffer until the barrier, and the read below waits for the device.
            unsafe { device.copy(pointer, &raw mut byte, 1, Reuse::Soon) }.unwrap();
            buffer.to_vec().unwrap();
            assert_eq!(byte, 10 + peer as u8);
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_failed_call_keeps_its_buffer_while_another_thread_s_device_reads_it() {
    let devices = [(); 2].map(|()| open(Sharing::None));
    let reader = &devices[1].0;
    as_threads(2, |comm| {
        let mut buffer = DeviceBuffer::from_slice(&devices[comm.rank()].1, &vec![1u32; COUNT]).unwrap();
        if comm.rank() == 1 {
            comm.barrier().unwrap();
            comm.barrier().unwrap();
            return assert_eq!(comm.recv(&mut buffer, 0).unwrap_err().kind(), ErrorKind::Aborted);
        }
        comm.barrier().unwrap();
        let hold = reader.queue.hold();
        comm.barrier().unwrap();
        let request = comm.start(Operation::Send { to: 1 }, oxccl::Input(buffer));
        while reader.queue.is_idle() {
            thread::yield_now();
        }
        comm.abort();
        // Time for a call that does not wait to show it.
        thread::sleep(Duration::from_millis(50));
        assert!(!request.is_done());
        drop(hold);
        assert_eq!(request.wait().unwrap_err().error.kind(), ErrorKind::Aborted);
    });
}

#[test]
fn a_device_s_buffer_pairs_with_a_slice_but_not_with_another_device_s() {
    let (comm, (_, device)) = (Communicator::local(1).unwrap().remove(0), open(Sharing::None));
    let (input, mut output) = (DeviceBuffer::from_slice(&device, &[1.5f32, 2.5]).unwrap(), [0f32; 2]);
    comm.all_reduce((&input, &mut output), Op::PreMulSum(2f32.into())).unwrap();
    assert_eq!(output, [3.0, 5.0]);

    let mut other = LateDevice::new(Sharing::None);
    other.identity.address_space += 1;
    let mut elsewhere = DeviceBuffer::from_slice(&(Arc::new(other) as _), &output).unwrap();
    let error = comm.all_reduce((&input, &mut elsewhere), Op::Sum).unwrap_err();
    assert_eq!(error.message(), "all_reduce: the input and the output are on different devices");
    assert_eq!(elsewhere.write(1, &output).unwrap_err().message(), "2 elements from 1 on are not among 2");
}
