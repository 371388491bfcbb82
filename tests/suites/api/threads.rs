//! Threads that share a communicator.

use std::sync::mpsc;
use std::thread;

use oxccl::{Communicator, Error, Failed, Op, Request, Result, Settings, SharedBuffer, UniqueId, Window};

use crate::{on_ranks, patient_settings};

const _: () = {
    const fn can_be_shared<T: Send + Sync>() {}
    can_be_shared::<(Communicator, UniqueId, Settings, Error, Window, SharedBuffer<f32>)>();
    can_be_shared::<(Request<Vec<f32>>, Failed<Vec<f32>>)>();
};

#[test]
fn a_thread_blocked_in_a_receive_holds_up_no_other() {
    on_ranks::<2>(|comm| {
        let peer = 1 - comm.rank();
        thread::scope(|scope| {
            let (about_to_block, blocked) = mpsc::channel();
            let receiver = scope.spawn(move || {
                let mut word = [0u32];
                about_to_block.send(()).unwrap();
                comm.recv(&mut word, peer).map(|()| word)
            });
            blocked.recv().unwrap();
            for round in 0..200 {
                let mut sums = vec![round; 1 + round as usize * 100];
                comm.all_reduce(&mut sums, Op::Sum)?;
                assert!(sums.iter().all(|&sum: &u32| sum == 2 * round));
            }
            assert!(!receiver.is_finished());
            comm.barrier()?;
            comm.send([7u32], peer)?;
            assert_eq!(receiver.join().unwrap()?, [7]);
            Ok(())
        })
    });
}

#[test]
fn a_thread_for_each_channel_and_one_for_collectives() {
    const ROUNDS: usize = 300;
    let message = |from: usize, round: usize| vec![(from * ROUNDS + round) as u32; round * round];
    on_ranks::<3>(|comm| {
        thread::scope(|scope| {
            for peer in 0..3 {
                scope.spawn(move || {
                    (0..ROUNDS).for_each(|round| comm.send(message(comm.rank(), round), peer).unwrap());
                });
                scope.spawn(move || {
                    for round in 0..ROUNDS {
                        let mut received = vec![0u32; round * round];
                        comm.recv(&mut received, peer).unwrap();
                        assert!(received == message(peer, round));
                    }
                });
            }
            (0..ROUNDS).try_for_each(|_| comm.barrier())
        })
    });
}

#[test]
fn collectives_from_many_threads_each_pair_with_one_of_the_peers() {
    on_ranks::<2>(|comm| {
        let sum_ones = || {
            for _ in 0..200 {
                let mut sums = [1u32; 100];
                comm.all_reduce(&mut sums, Op::Sum).unwrap();
                assert_eq!(sums, [2; 100]);
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(sum_ones))));
        comm.barrier()
    });
}

#[test]
fn a_communicator_outlives_the_thread_that_made_it() -> Result<()> {
    let id = UniqueId::new()?;
    let makers = [0, 1].map(|rank| {
        let id = id.clone();
        thread::spawn(move || Communicator::join_with(&id, rank, 2, &patient_settings()).unwrap())
    });
    let [first, second] = makers.map(|maker| maker.join().unwrap());
    first.status()?;
    second.send([7u8], 0)?;
    let mut byte = [0u8];
    first.recv(&mut byte, 1)?;
    assert_eq!(byte, [7]);
    Ok(())
}
