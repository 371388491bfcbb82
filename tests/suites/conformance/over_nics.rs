//! A GPU's calls over libfabric's stand-in, `backends/ofi/tests/strict.c`, whose counters say which way the data took.

use oxccl_tests::conformance::setup::Setup;
use oxccl_tests::strict_libfabric::counter;
use oxccl_tests::{Job, Rank};

use crate::caller::{Caller, SUM, await_error};

/// More than a send buffers on the host. Its last chunk is short enough for one of the transport's messages.
const COUNT: usize = (1 << 20) + 25;

fn job(setup: &Setup, device_memory: &str) -> Job {
    setup.job(2).env("OXCCL_LOG", "info").env("STRICT_DEVICE_MEMORY", device_memory)
}

/// Checks two exchanges of long messages. Returns the bytes that the second has written to this rank's device memory,
/// and those that it has written to any memory of the peer's.
fn exchange_twice(setup: &Setup, rank: &Rank) -> [usize; 2] {
    let caller = Caller::new(setup, rank, 8 * COUNT);
    let (comm, peer) = (caller.join_and_warm_up(rank), 1 - rank.index);
    let counters = || [c"strict_device_bytes", c"strict_written_bytes", c"strict_registrations"].map(counter);
    let mut before = counters();
    for round in 1..3 {
        let values = |rank: usize| Vec::from_iter((0..COUNT).map(|index| (index * round + rank) as u32));
        caller.write(0, &values(rank.index));
        rank.meet();
        before = counters();
        rank.meet();
        caller.exchange(&comm, (peer, peer), COUNT).and_then(|()| caller.stream.finish(&comm)).unwrap();
        assert!(caller.read(COUNT, COUNT) == values(peer));
    }
    rank.meet();
    let [on_device, written, registrations] = counters();
    assert_eq!(registrations, before[2], "a warm call has registered memory");
    [on_device - before[0], written - before[1]]
}

pub fn long_messages_go_from_device_to_device(setup: &Setup) {
    setup.run(job(setup, ""), |rank| assert_eq!(exchange_twice(setup, rank), [4 * COUNT; 2]));
}

/// The other rank's device memory works, so the two ways meet.
pub fn where_device_memory_fails_messages_use_registered_pinned_memory(setup: &Setup) {
    let cases = [
        (("STRICT_DEVICE_MEMORY", "refused"), "pass through pinned memory: libfabric cannot register memory"),
        (("STRICT_DEVICE_MEMORY", "misplaced"), "does not read what the device has written"),
        (("OXCCL_OFI_DEVICE_MEMORY", "off"), "registered memory\n"),
    ];
    for ((name, value), phrase) in cases {
        let body = |rank: &Rank| {
            // Rank 0 sends its last chunk as a message.
            let expected = [[0, 4 * (COUNT - 25)], [4 * COUNT; 2]][rank.index];
            assert_eq!(exchange_twice(setup, rank), expected);
        };
        job(setup, "").rank_env(0, name, value).supervise(body, |job| job.assert_logged(0, phrase));
    }
}

pub fn a_nic_that_loses_the_device_fails_the_call(setup: &Setup) {
    setup.run(job(setup, "lost"), |rank| {
        let caller = Caller::new(setup, rank, 8 * COUNT);
        let comm = caller.join_and_warm_up(rank);
        let operations = [oxccl::Operation::Send { to: 1 }, oxccl::Operation::Recv { from: 0 }];
        caller.enqueue(&comm, operations[rank.index], COUNT).unwrap();
        if rank.index == 1 {
            let error = await_error(&comm).to_string();
            assert!(error.contains("cannot reach device memory"), "{error}");
        }
        rank.meet();
        comm.abort();
        caller.assert_goes_on("after an abort");
    });
}

pub fn a_collective_s_pinned_copy_is_written_in_place(setup: &Setup) {
    setup.run(job(setup, "absent"), |rank| {
        let caller = Caller::new(setup, rank, 4 << 18);
        let (comm, before) = (caller.join_and_warm_up(rank), counter(c"strict_written_bytes"));
        caller.write(0, &vec![1 + rank.index as u32; 1 << 18]);
        let broadcast = oxccl::Operation::Broadcast { root: 0 };
        caller.enqueue(&comm, broadcast, 1 << 18).and_then(|()| caller.stream.finish(&comm)).unwrap();
        rank.meet();
        assert_eq!(counter(c"strict_written_bytes") - before, [4 << 18, 0][rank.index]);
        caller.enqueue(&comm, SUM, 1 << 18).and_then(|()| caller.stream.finish(&comm)).unwrap();
        assert!(caller.read(0, 1 << 18).iter().all(|&sum| sum == 2));
    });
}
