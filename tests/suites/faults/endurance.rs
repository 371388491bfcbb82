//! A long life: memory stays flat.

use std::time::Duration;

use oxccl::{Batch, Communicator, Input, Op, Operation};
use oxccl_tests::process::resident_bytes;
use oxccl_tests::run_ahead::short_gathers_leave_the_root_s_memory_flat;

use crate::{across_hosts, heavy_jobs, jobs};

const CALLS_A_ROUND: usize = 100;

/// Blocking, batched, background and refused calls, whose lengths change from round to round.
fn mixed_calls(comm: &Communicator, round: usize) {
    let (peer, count) = (1 - comm.rank(), [1, 9, 300, 2000][round % 4] + round % 7);
    let mut sums = vec![round as u32; count];
    comm.all_reduce(&mut sums, Op::Sum).unwrap();
    assert_eq!(sums[count - 1], 2 * round as u32);
    comm.broadcast(&mut sums, 2).unwrap_err();
    let uneven =
        comm.start(Operation::AllToAllV { send_counts: &[1, 1], recv_counts: &[1, 1] }, vec![round as u8; 2]);
    let gathered = comm.start(Operation::AllGather, vec![comm.rank() as u8; 2]);

    let (sent, mut received) = ([round as u64], vec![[[0u64]; 3]; (CALLS_A_ROUND - 4) / 4]);
    let mut batch = Batch::new();
    for [from_peer, from_root, least] in &mut received {
        batch.add(comm, Operation::Send { to: peer }, Input(&sent)).unwrap();
        batch.add(comm, Operation::Recv { from: peer }, from_peer).unwrap();
        batch.add(comm, Operation::Broadcast { root: round % 2 }, (&sent, from_root)).unwrap();
        batch.add(comm, Operation::AllReduce { op: Op::Min }, (&sent, least)).unwrap();
    }
    batch.run().unwrap();
    assert!(received.iter().all(|results| *results == [sent; 3]));
    assert_eq!([uneven.wait().unwrap(), gathered.wait().unwrap()], [[round as u8; 2], [0, 1]]);
}

#[test]
fn a_million_mixed_calls_leave_memory_flat() {
    jobs(2, |job| {
        job.env("OXCCL_SPIN", "20us").deadline(Duration::from_secs(900)).run(|rank| {
            let mut settings = oxccl::Settings::from_env().unwrap();
            settings.set("OXCCL_TRACE", rank.folder().to_str().unwrap()).unwrap();
            let comm = Communicator::from_env_with(&settings).unwrap();
            // A network takes ten times as long.
            let rounds = if across_hosts() { 100_000 } else { 1_000_000 } / CALLS_A_ROUND;
            (0..200).for_each(|round| mixed_calls(&comm, round));
            let before = resident_bytes();
            (0..rounds).for_each(|round| mixed_calls(&comm, round));
            let grown = resident_bytes().saturating_sub(before);
            assert!(grown < 256 << 10, "{grown} bytes more after {rounds} rounds");
        })
    });
}

#[test]
fn ranks_that_run_ahead_do_not_fill_the_root_s_memory() {
    heavy_jobs(3, |job| {
        job.deadline(Duration::from_secs(600))
            .run(|rank| short_gathers_leave_the_root_s_memory_flat(&rank.join()));
    });
}
