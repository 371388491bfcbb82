//! Shared buffers, windows and peer pointers.

use oxccl::{ErrorKind, Op, Operation, SharedBuffer};

use crate::{assert_refused, on_ranks};

const LARGE: usize = 100_000;

#[test]
fn a_shared_buffer_is_zeroed_and_page_aligned() {
    for length in [0, 1, LARGE] {
        let buffer = SharedBuffer::<u64>::new(length).unwrap();
        assert!(buffer.len() == length && buffer.iter().all(|&word| word == 0));
        assert!(buffer.as_ptr().addr().is_multiple_of(4096));
    }
}

#[test]
fn a_shared_buffer_larger_than_the_machine_is_refused_at_once() {
    for length in [1 << 50, usize::MAX] {
        assert_eq!(SharedBuffer::<u64>::new(length).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn a_peer_pointer_reaches_the_byte_that_the_peer_registered() {
    on_ranks::<3>(|comm| {
        let mut buffer = SharedBuffer::<u32>::new(5000)?;
        buffer.iter_mut().zip(10_000 * comm.rank() as u32..).for_each(|(word, value)| *word = value);
        // The parts differ in length, and none starts on a page.
        let window = comm.register(&buffer[1500 + comm.rank()..])?;
        for peer in 0..3 {
            let pointer = window.peer_pointer(peer, 8)?.unwrap();
            // SAFETY: every rank keeps its window until the barrier, and nobody writes.
            assert_eq!(unsafe { pointer.cast::<u32>().read() } as usize, 10_000 * peer + 1502 + peer);
        }
        comm.barrier()
    });
}

#[test]
fn a_peer_pointer_out_of_range_is_refused() {
    on_ranks::<2>(|comm| {
        let buffer = SharedBuffer::<u8>::new(10 + comm.rank())?;
        let window = comm.register(&buffer)?;
        assert!(window.peer_pointer(1, 10)?.is_some());
        assert_refused(
            window.peer_pointer(0, 10),
            "offset 10 is outside the 10 bytes that rank 0 registered",
        );
        assert_refused(window.peer_pointer(2, 0), "peer 2 is not among the 2 ranks");
        Ok(())
    });
}

#[test]
fn ordinary_memory_has_a_pointer_only_for_its_owner() {
    on_ranks::<2>(|comm| {
        let mut ordinary = vec![0u8; 16];
        let window = comm.register(&ordinary)?;
        assert_eq!(window.peer_pointer(comm.rank(), 3)?, Some(ordinary.as_mut_ptr().wrapping_add(3)));
        assert_eq!(window.peer_pointer(1 - comm.rank(), 3)?, None);
        Ok(())
    });
}

#[test]
fn ranks_drop_windows_and_buffers_when_they_like() {
    on_ranks::<3>(|comm| {
        let mut kept = Vec::new();
        for round in 0..12 {
            let mut buffer = SharedBuffer::<u32>::new(LARGE)?;
            let window = comm.register(&buffer)?;
            let window = (round % 3 != comm.rank()).then_some(window);
            buffer.fill(round as u32);
            comm.all_reduce(&mut buffer, Op::Sum)?;
            assert!(buffer.iter().all(|&sum| sum == 3 * round as u32));
            kept.extend(window.filter(|_| round % 4 == comm.rank()));
        }
        Ok(())
    });
}

#[test]
fn a_window_may_be_dropped_during_a_zero_copy_call() {
    // Too long for any other zero-copy path.
    const BLOCK: usize = 5 << 20;
    on_ranks::<2>(|comm| {
        let (rank, mut input) = (comm.rank(), SharedBuffer::<u8>::new(2 * BLOCK)?);
        input.fill(1 + rank as u8);
        let window = comm.register(&input)?;
        if rank == 1 {
            comm.recv(&mut [0u8], 0)?;
        }
        let request = comm.start(Operation::AllToAll, (input, vec![0u8; 2 * BLOCK]));
        if rank == 0 {
            // The first send drives the call as far as it goes alone.
            comm.send([0u8; 0], 0)?;
            drop(window);
            comm.send([0u8], 1)?;
        }
        assert!(request.wait()?.1 == [vec![1; BLOCK], vec![2; BLOCK]].concat());
        Ok(())
    });
}
