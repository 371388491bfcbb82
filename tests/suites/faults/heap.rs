//! Shared buffers and windows give back what they took.

use std::{fs, ptr};

use oxccl::{Communicator, DataType, Input, Op, Operation, RawBuffers, SharedBuffer};
use oxccl_tests::Job;
use oxccl_tests::process::{assert_succeeds, descriptors, fork, mappings};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::allocator::HEAP;
use crate::{LARGE, run};

const ARENAS: &str = "oxccl-heap";

/// Of the files behind this process's shared buffers.
fn file_bytes() -> u64 {
    let files = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let files =
        files.filter(|file| fs::read_link(file).is_ok_and(|to| to.to_string_lossy().contains(ARENAS)));
    files.map(|file| fs::metadata(file).unwrap().len()).sum()
}

/// Each buffer is too large to share an arena, and so has mappings of its own.
fn open_and_close_windows(comm: &Communicator, count: usize) {
    for _ in 0..count {
        drop(comm.register(&SharedBuffer::<u8>::new(64 << 20).unwrap()).unwrap());
    }
}

#[test]
fn closed_windows_are_unmapped_while_a_send_and_a_receive_are_pending() {
    run(2, |rank| {
        let (comm, peer) = (rank.join(), 1 - rank.index);
        let mut input = SharedBuffer::<u32>::new(LARGE).unwrap();
        input.fill(7);
        let window = comm.register(&input).unwrap();
        let send = comm.start(Operation::Send { to: peer }, Input(input));
        let receive = comm.start(Operation::Recv { from: rank.index }, [0u8]);
        // The send has offered its buffer by then, and so its window must stay.
        comm.barrier().unwrap();
        drop(window);

        open_and_close_windows(&comm, 10);
        let (mapped, heap) = (mappings(ARENAS), HEAP.bytes());
        open_and_close_windows(&comm, 300);
        assert_eq!(mappings(ARENAS), mapped);
        assert!(HEAP.bytes() < heap + 20_000, "{heap} bytes became {}", HEAP.bytes());

        rank.meet_at("counted");
        let mut received = vec![0u32; LARGE];
        comm.recv(&mut received, peer).unwrap();
        assert!(received.iter().all(|&word| word == 7));
        comm.send([1u8], rank.index).unwrap();
        drop((send.wait().unwrap(), receive.wait().unwrap()));
        comm.barrier().unwrap();

        drop(comm.register(&[0u8]).unwrap());
        assert_eq!(mappings(ARENAS), 0);
    });
}

#[test]
fn ranks_number_windows_alike_although_they_close_them_at_different_times() {
    Job::new(3).run(|rank| {
        let (comm, mut kept) = (rank.join(), Vec::new());
        for round in 0..60 {
            let buffer = SharedBuffer::<u32>::new(50_000 + 1000 * (round % 7)).unwrap();
            let window = comm.register(&buffer).unwrap();
            kept.push((buffer, Some(window)));
            // Ranks close the same windows at different times.
            kept[(round * (2 * rank.index + 1)) % (round + 1)].1 = None;
            for (index, (buffer, _)) in kept.iter_mut().enumerate().rev().step_by(5) {
                buffer.fill((index + rank.index) as u32);
                comm.all_reduce(&mut *buffer, Op::Sum).unwrap();
                assert!(buffer.iter().all(|&sum| sum as usize == 3 * index + 3), "window {index}");
            }
        }
    });
}

#[test]
fn an_input_in_one_of_many_windows_is_read_in_place() {
    Job::new(2).run(|rank| {
        let (comm, buffer) = (rank.join(), SharedBuffer::<u32>::new(LARGE).unwrap());
        let _whole = comm.register(&buffer).unwrap();
        let _parts: Vec<_> = buffer.chunks(LARGE / 500).map(|part| comm.register(part).unwrap()).collect();
        let (mut received, input) = (vec![0u32; LARGE / 2], buffer.as_raw().wrapping_add(LARGE / 2));
        if rank.index == 1 {
            comm.barrier().unwrap();
            rank.wait_for("written");
            comm.recv(&mut received, 0).unwrap();
            return assert_eq!(received[0], 7, "the send had copied its start");
        }
        // SAFETY: the send is waited for, and its receiver starts only after the write.
        let send = unsafe {
            let buffers = RawBuffers::new(input.cast(), ptr::null_mut(), LARGE / 2, DataType::U32);
            let send = comm.start(Operation::Send { to: 1 }, buffers);
            comm.barrier().unwrap();
            input.write_volatile(7);
            send
        };
        rank.signal("written");
        send.wait().map_err(oxccl::Error::from).unwrap();
    });
}

#[test]
fn freed_space_is_used_again_and_is_zero() {
    Job::new(1).run(|_| {
        let before = descriptors();
        let mut live: Vec<_> = (0..50).map(|_| SharedBuffer::<u8>::new(1).unwrap()).collect();
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..5000 {
            let (mut buffer, index) = (SharedBuffer::<u8>::new(rng.usize(1..200_000)).unwrap(), round % 50);
            assert!(buffer.iter().all(|&byte| byte == 0));
            buffer.fill(1 + index as u8);
            let old = std::mem::replace(&mut live[index], buffer);
            assert!(round < 50 || old.iter().all(|&byte| byte == 1 + index as u8));
        }
        // 500 MB have come and gone, and 10 MB were live at most.
        assert!((1..30 << 20).contains(&file_bytes()), "{}", file_bytes());
        drop(live);
        assert_eq!((descriptors(), mappings(ARENAS)), (before, 0));
    });
}

#[test]
fn a_limit_on_file_sizes_bounds_only_one_buffer() {
    Job::new(1).run(|_| {
        setrlimit(Resource::Fsize, Rlimit { current: Some(1 << 20), ..getrlimit(Resource::Fsize) }).unwrap();
        let before = descriptors();
        let _small: Vec<_> = (0..1000).map(|_| SharedBuffer::<u8>::new(1).unwrap()).collect();
        assert!(descriptors() <= before + 8);
        (0..100).for_each(|_| drop(SharedBuffer::<u8>::new(1 << 20).unwrap()));
        assert!(SharedBuffer::<u8>::new(2 << 20).unwrap_err().message().contains("ulimit -f"));
    });
}

#[test]
fn a_forked_child_cannot_reach_its_parents_later_buffers() {
    Job::new(1).run(|rank| {
        let (_same_arena, mut shared) = (SharedBuffer::<u8>::new(1).unwrap(), SharedBuffer::new(1).unwrap());
        let child = fork(|| {
            rank.wait_for("replaced");
            shared[0] = 1u8;
        });
        drop(shared);
        let later: Vec<_> = (0..100).map(|_| SharedBuffer::<u8>::new(1).unwrap()).collect();
        rank.signal("replaced");
        assert_succeeds(child);
        assert!(later.iter().all(|buffer| buffer[0] == 0));
    });
}
