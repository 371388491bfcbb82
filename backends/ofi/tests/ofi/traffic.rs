//! What the contract suite cannot know to try: tags, queues and memory as libfabric handles them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use oxccl_backend::transport::Stream::{self, Collective, PointToPoint};
use oxccl_backend::transport::{MAX_TRANSFER, Posted, Transfer};
use oxccl_testkit::transport::rank::{MOMENT, Message, until};
use oxccl_tests::Job;

use crate::{join, run};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: guaranteed by the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: guaranteed by the caller.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn transfer(peer: usize, stream: Stream, tag: u64, memory: &mut [u8], token: usize) -> Transfer {
    Transfer { peer, stream, tag, address: memory.as_mut_ptr(), bytes: memory.len(), token: token as u64 }
}

#[test]
#[ignore = "needs libfabric"]
fn the_sender_and_the_stream_are_part_of_the_match() {
    let flows = [(1, Collective), (1, PointToPoint), (2, Collective), (2, PointToPoint)];
    run(3, |me| {
        let rank = me.rank;
        for (flow, (_, stream)) in flows.into_iter().enumerate().filter(|(_, (sender, _))| *sender == rank) {
            let mut byte = [flow as u8];
            // SAFETY: the byte outlives the wait.
            let send = unsafe { me.submit(transfer(0, stream, 7, &mut byte, flow), true) };
            me.wait(send).unwrap();
        }
        me.meet();
        for (flow, (sender, stream)) in flows.into_iter().enumerate().rev().filter(|_| rank == 0) {
            let mut byte = [u8::MAX];
            // SAFETY: as above.
            let receive = unsafe { me.submit(transfer(sender, stream, 7, &mut byte, flow), false) };
            me.wait(receive).unwrap();
            assert_eq!(byte, [flow as u8]);
        }
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_stream_that_is_full_leaves_room_for_the_other() {
    run(2, |me| {
        let peer = 1 - me.rank;
        let sends: Vec<_> =
            (0..5000).map(|number| me.send(peer, Message::new(number, 8).on(PointToPoint))).collect();
        me.exchange(peer, Message::new(0, 100_000));
        me.poll_for(MOMENT);
        assert!(
            me.outcome(sends[0]).is_some() && me.outcome(sends[4999]).is_none(),
            "a window holds some, not all"
        );
        me.meet();
        me.close();
    });
}

#[test]
#[ignore = "needs libfabric"]
fn an_abandoned_send_never_delivers_later_contents() {
    run(2, |me| {
        me.exchange(1 - me.rank, Message::new(0, 8));
        me.meet();
        let mut memory = vec![if me.rank == 0 { 1 } else { 0 }; MAX_TRANSFER];
        let whole = transfer(1 - me.rank, Collective, 7, &mut memory, 99);
        if me.rank == 0 {
            // SAFETY: the memory is left alone until the send has been abandoned.
            unsafe { me.submit(whole, true) };
            me.transport().abandon();
            memory.fill(2);
        }
        me.meet_outside();
        if me.rank == 1 {
            // SAFETY: as above.
            unsafe { me.submit(whole, false) };
            me.poll_for(MOMENT);
            me.transport().abandon();
            assert!(!memory.contains(&2));
        }
        me.meet_outside();
        me.close();
    });
}

#[test]
#[ignore = "needs libfabric"]
fn warm_transfers_allocate_no_more() {
    run(2, |me| {
        let (mut outgoing, mut incoming) = (vec![1; 300_000], vec![0; 300_000]);
        let (peer, mut finished, mut warm) = (1 - me.rank, Vec::with_capacity(2), 0);
        for (round, bytes) in [8, 5000, 300_000].into_iter().cycle().take(90).enumerate() {
            if round == 30 {
                warm = ALLOCATIONS.get();
            }
            let send = transfer(peer, Collective, round as u64, &mut outgoing[..bytes], 0);
            let receive = transfer(peer, Collective, round as u64, &mut incoming[..bytes], 1);
            let transport = me.transport();
            // SAFETY: both buffers outlive the wait.
            let posted = unsafe { [transport.receive(receive).unwrap(), transport.send(send).unwrap()] };
            assert_eq!(posted, [Posted::Pending; 2]);
            until("both transfers", || {
                transport.poll(&mut finished).unwrap();
                finished.len() == 2
            });
            assert!(finished.drain(..).all(|completion| completion.outcome.is_ok()));
        }
        // A queue is first needed when a message first comes early, which may be late.
        assert!(ALLOCATIONS.get() - warm < 10, "{} allocations", ALLOCATIONS.get() - warm);
    });
}

/// To abandon a write ends every write of the process, so the other channel's go on in segments.
#[test]
#[ignore = "needs libfabric"]
fn abandoning_writes_leaves_their_memory_alone_and_other_channels_whole() {
    const PIECES: usize = 8;
    Job::new(2).run(|process| {
        let (mut other, peer) = (join(process), 1 - process.index);
        for round in 0..12 {
            let mut doomed = join(process);
            let mut memories = [(); 2].map(|()| vec![process.index as u8 + 1; 2 * PIECES * MAX_TRANSFER]);
            let mut tokens = Vec::new();
            for (rank, memory) in [&mut doomed, &mut other].into_iter().zip(&mut memories) {
                // SAFETY: the memory is left alone until its transfers have finished, or been abandoned.
                unsafe {
                    rank.transport().register(memory.as_mut_ptr(), memory.len()).unwrap();
                    tokens.clear();
                    for (index, piece) in memory.chunks_mut(MAX_TRANSFER).enumerate() {
                        let piece =
                            transfer(peer, Collective, index as u64 / 2, piece, 2 * PIECES * round + index);
                        tokens.push(rank.submit(piece, index % 2 == 0));
                    }
                }
            }
            let [abandoned, kept] = &mut memories;
            // Both ends abandon, one at once and one later.
            (0..round * (1 + 20 * ((round + peer) % 2))).for_each(|_| _ = doomed.poll());
            doomed.transport().abandon();
            abandoned.fill(9);
            tokens.into_iter().for_each(|token| other.wait(token).unwrap());
            process.meet();
            other.transport().deregister(kept.as_mut_ptr(), kept.len());
            let received = kept.chunks(MAX_TRANSFER).skip(1).step_by(2);
            assert!(
                received.into_iter().all(|piece| piece == vec![peer as u8 + 1; MAX_TRANSFER]),
                "round {round}"
            );
            assert!(*abandoned == vec![9; abandoned.len()], "round {round}");
        }
    });
}
