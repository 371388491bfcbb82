//! What the transport takes from the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use oxccl_backend::transport::{Endpoint, Posted, Stream, Transfer};
use oxccl_testkit::transport::rank::{KEY, until};

use crate::{V4, open, ranks};

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes that this thread allocates in `body`.
pub fn heap(body: impl FnOnce()) -> usize {
    let before = ALLOCATED.get();
    body();
    ALLOCATED.get() - before
}

#[test]
fn an_unused_peer_costs_a_few_bytes() {
    let endpoint = open(V4);
    let address = endpoint.address();
    let addresses = vec![&address[..]; 32_768];
    let bytes = heap(|| drop(endpoint.connect(0, &addresses, KEY).unwrap()));
    assert!((1..=60 * addresses.len()).contains(&bytes), "{bytes} bytes");
}

#[test]
fn a_warm_transport_allocates_nothing() {
    const LONGEST: usize = 1 << 20;
    let mut memory = vec![0_u8; 17 * LONGEST];
    let base = memory.as_mut_ptr();
    let (mut ranks, _) = ranks::<4>();
    let mut finished = Vec::with_capacity(64);
    let mut all_to_all = |bytes| {
        let mut pending = 0;
        for (me, peer) in (0..16).map(|pair| (pair / 4, pair % 4)).filter(|(me, peer)| me != peer) {
            let send = Transfer { peer, stream: Stream::Collective, tag: 1, address: base, bytes, token: 0 };
            let receive = Transfer { address: base.wrapping_add((1 + 4 * me + peer) * LONGEST), ..send };
            let transport = ranks[me].transport();
            // SAFETY: each receive has its own part of the memory, which outlives the transports.
            let posted = unsafe { [transport.send(send), transport.receive(receive)] };
            pending += posted.iter().filter(|&posted| *posted == Ok(Posted::Pending)).count();
        }
        until("the transfers", || {
            for rank in &mut ranks {
                rank.transport().poll(&mut finished).unwrap();
                rank.transport().rest();
            }
            finished.len() == pending
        });
        assert!(finished.drain(..).all(|completion| completion.outcome.is_ok()));
    };
    let mut rounds = || [8, 10_000, LONGEST].into_iter().cycle().take(15).for_each(&mut all_to_all);
    assert!(heap(&mut rounds) > 0);
    assert_eq!(heap(&mut rounds), 0);
}
