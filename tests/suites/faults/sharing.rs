//! A process's communicators share one control thread and their connections, and none suffers from another.

use std::time::Duration;

use oxccl::{Batch, Communicator, ErrorKind, Input, Op, Operation};
use oxccl_tests::Rank;
use oxccl_tests::process::{descriptors, limit_descriptors, threads};

use crate::{LARGE, assert_fails, assert_works, heavy_jobs, run, settle};

/// An all-reduce, and a message to and from every peer.
fn use_every_link(comm: &Communicator, number: u32) {
    assert_works(comm);
    let (sent, mut received) = ([number, comm.rank() as u32], vec![[0; 2]; comm.size()]);
    let mut batch = Batch::new();
    for (peer, buffer) in received.iter_mut().enumerate() {
        batch.add(comm, Operation::Send { to: peer }, Input(&sent[..])).unwrap();
        batch.add(comm, Operation::Recv { from: peer }, &mut buffer[..]).unwrap();
    }
    batch.run().unwrap();
    assert!(received.into_iter().zip(0..).all(|(message, peer)| message == [number, peer]));
}

#[test]
fn five_hundred_communicators_take_the_descriptors_and_threads_of_one() {
    let body = |rank: &Rank| {
        limit_descriptors(1024);
        let holdings = || {
            rank.meet();
            settle();
            [descriptors(), threads()]
        };
        let mut comms = vec![rank.join()];
        use_every_link(&comms[0], 0);
        let of_one = holdings();
        for index in 1..500 {
            let key = (rank.index as i32 + index) % 3;
            comms.push(if index % 2 == 0 {
                rank.join()
            } else {
                comms[0].split(Some(0), key).unwrap().unwrap()
            });
        }
        comms.iter().zip(0..).for_each(|(comm, number)| use_every_link(comm, number));
        assert_eq!(holdings(), of_one);
        rank.meet();
    };
    heavy_jobs(3, |job| job.run(body));
}

#[test]
fn a_communicator_that_is_stalled_and_then_aborted_holds_no_other_up() {
    run(2, |rank| {
        let [stalled, other] = [(); 2].map(|()| rank.join());
        let send = (rank.index == 0).then(|| stalled.start(Operation::Send { to: 1 }, vec![7u32; LARGE]));
        for round in 0..3 {
            settle();
            // It finishes although rank 1 makes no call.
            if rank.index == 0 {
                other.send([round], 1).unwrap();
            }
            rank.meet();
            let mut data = vec![round; 1 << 20];
            if rank.index == 1 {
                other.recv(&mut data[..1], 0).unwrap();
            }
            other.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == 2 * round));
            if rank.index == 0 && round == 1 {
                stalled.abort();
            }
        }
        if let Some(send) = send {
            assert_fails(send.wait().map(drop).map_err(Into::into), ErrorKind::Aborted, &["rank 0 aborted"]);
        }
        drop(stalled);
        use_every_link(&other, 0);
    });
}

#[test]
fn a_rank_that_leaves_one_communicator_stays_in_the_others() {
    run(3, |rank| {
        let [left, kept] = [(); 2].map(|()| rank.join());
        [&left, &kept].into_iter().for_each(|comm| use_every_link(comm, 0));
        if rank.index == 1 {
            drop(left);
        } else {
            assert_fails(left.barrier(), ErrorKind::RankLost, &["rank 1 destroyed its communicator"]);
            let shrunk = left.shrink(Duration::MAX).unwrap();
            assert_eq!(shrunk.former_ranks, [0, 2]);
            assert_works(&shrunk.comm);
        }
        use_every_link(&kept, 1);
        kept.status().unwrap();
    });
}
