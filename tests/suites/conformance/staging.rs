//! How the host's algorithms reach the memory of a device that runs no kernels of the library's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use oxccl::backend::{Device, MemoryKind, Reuse};
use oxccl::{Communicator, DeviceBuffer, Op};
use oxccl_tests::Job;
use oxccl_tests::conformance::memory::{LateDevice, Sharing};

pub fn open(sharing: Sharing) -> (Arc<LateDevice>, Arc<dyn Device>) {
    let device = Arc::new(LateDevice::new(sharing));
    (Arc::clone(&device), device)
}

fn sum(comm: &Communicator, buffer: &mut DeviceBuffer<u32>, each: u32) {
    buffer.write(0, &vec![each; buffer.len()]).unwrap();
    comm.all_reduce(&mut *buffer, Op::Sum).unwrap();
    assert!(buffer.to_vec().unwrap().iter().all(|&sum| sum == each * comm.size() as u32));
}

/// To free memory that a peer has mapped is undefined, and allocators free whenever they like.
#[test]
fn memory_that_is_not_registered_is_never_mapped_and_nothing_stays_pinned() {
    Job::new(2).run(|rank| {
        let (comm, (late, device)) = (rank.join(), open(Sharing::Full));
        let mut buffer = DeviceBuffer::new(&device, MemoryKind::Device, 1 << 20).unwrap();
        (1..4).for_each(|each| sum(&comm, &mut buffer, each));
        if rank.index == 0 { comm.send(&buffer, 1) } else { comm.recv(&mut buffer, 0) }.unwrap();
        assert_eq!(late.tally.imports.load(Relaxed), 0);
        assert!(late.tally.pinned_bytes.load(Relaxed) > 0);
        drop(comm);
        assert_eq!(late.tally.pinned_bytes.load(Relaxed), 0);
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
        let (comm, (late, device)) = (rank.join(), open(Sharing::Full));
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
        drop((window, comm));
        assert_eq!(late.tally.open_imports.load(Relaxed), 0);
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
