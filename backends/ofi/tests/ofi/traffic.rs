//! What the contract suite cannot know to try: tags, queues and memory as libfabric handles them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;

use oxccl_backend::transport::Stream::{self, Collective, PointToPoint};
use oxccl_backend::transport::{MAX_TRANSFER, Posted, Transfer};
use oxccl_testkit::transport::rank::{MOMENT, Message, run, until};

use crate::open;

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
    run(&open, 3, |me| {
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
    run(&open, 2, |me| {
        let peer = 1 - me.rank;
        // More messages than tcp keeps for receives that have not been posted, but within the stream's share of its queue.
        (0..80).for_each(|number| _ = me.send(peer, Message::new(number, 8).on(PointToPoint)));
        let is_busy = |tag| {
            let empty =
                Transfer { address: ptr::null_mut(), ..transfer(peer, PointToPoint, tag, &mut [], 1 << 20) };
            // SAFETY: there is no memory.
            unsafe { me.transport().receive(empty) }.unwrap() == Posted::Busy
        };
        assert!((1..=2000).any(is_busy));
        me.exchange(peer, Message::new(0, 100_000));
        me.meet();
        me.close();
    });
}

#[test]
#[ignore = "needs libfabric"]
fn an_abandoned_send_never_delivers_later_contents() {
    run(&open, 2, |me| {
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
fn a_warm_transfer_allocates_nothing() {
    run(&open, 2, |me| {
        let (mut outgoing, mut incoming) = (vec![1; 300_000], vec![0; 300_000]);
        let (peer, mut finished, mut warm) = (1 - me.rank, Vec::with_capacity(2), 0);
        for (round, bytes) in [8, 5000, 300_000].into_iter().cycle().take(30).enumerate() {
            if round == 3 {
                warm = ALLOCATIONS.get();
            }
            let send = transfer(peer, Collective, round as u64, &mut outgoing[..bytes], 0);
            let receive = transfer(peer, Collective, round as u64, &mut incoming[..bytes], 1);
            let (transport, mut sent) = (me.transport(), false);
            // SAFETY: both buffers outlive the wait.
            assert_eq!(unsafe { transport.receive(receive) }.unwrap(), Posted::Pending);
            until("both transfers", || {
                // SAFETY: as above.
                sent = sent || unsafe { transport.send(send) }.unwrap() == Posted::Pending;
                transport.poll(&mut finished).unwrap();
                finished.len() == 2
            });
            assert!(finished.drain(..).all(|completion| completion.outcome.is_ok()));
        }
        assert_eq!(ALLOCATIONS.get(), warm);
    });
}
