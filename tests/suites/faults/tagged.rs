//! Tagged sends and receives: how they match, and which failures stay with one receive.

use std::time::Duration;

use oxccl::{Batch, Communicator, ErrorKind, Input, Operation, Request, SharedBuffer};

use crate::{LARGE, SHORT_TIMEOUT, assert_fails, assert_works, jobs, run, settle};

/// Lengths on both sides of each change of protocol.
const LENGTHS: [usize; 10] = [0, 1, 96, 97, 2032, 2033, 8192, 40_001, 600_000, 5_000_003];

fn message(rank: usize, tag: u64, bytes: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|index| (index + 7 * rank + 13 * tag as usize) as u8).collect();
    let mut message = period.repeat(bytes / period.len() + 1);
    message.truncate(bytes);
    message
}

fn start_recv(comm: &Communicator, from: Option<usize>, tag: u64) -> Request<[u32; 1]> {
    comm.start(Operation::RecvTagged { from, tag }, [u32::MAX])
}

#[test]
fn blocking_sends_of_any_length_can_be_received_in_reverse_into_longer_buffers() {
    run(3, |rank| {
        let comm = rank.join();
        let tags = LENGTHS.into_iter().enumerate().map(|(tag, bytes)| (tag as u64, bytes));
        if rank.index > 0 {
            return tags
                .for_each(|(tag, bytes)| comm.send_tagged(message(rank.index, tag, bytes), 0, tag).unwrap());
        }
        for (tag, bytes) in tags.rev() {
            for (from, sender) in [(Some(2), 2), (None, 1)] {
                let mut buffer = vec![0xee; bytes + 100];
                let received = comm.recv_tagged(&mut buffer, from, tag).unwrap();
                assert_eq!((received.from, received.bytes), (sender, bytes));
                assert!(buffer == [message(sender, tag, bytes), vec![0xee; 100]].concat(), "{bytes} bytes");
            }
        }
    });
}

#[test]
fn every_rank_exchanges_with_every_rank_and_itself_from_a_window_or_not() {
    run(3, |rank| {
        let comm = rank.join();
        let mut window = SharedBuffer::<u8>::new(LENGTHS[9]).unwrap();
        window.copy_from_slice(&message(rank.index, 0, LENGTHS[9]));
        let (_registration, ordinary) = (comm.register(&window).unwrap(), window.to_vec());
        for (input, bytes) in
            [&window[..], &ordinary].into_iter().flat_map(|input| LENGTHS.map(|bytes| (input, bytes)))
        {
            let (mut outputs, mut batch) = (vec![vec![0; bytes]; 3], Batch::new());
            for (peer, output) in outputs.iter_mut().enumerate() {
                batch.add(&comm, Operation::RecvTagged { from: Some(peer), tag: u64::MAX }, output).unwrap();
                batch
                    .add(&comm, Operation::SendTagged { to: peer, tag: u64::MAX }, Input(&input[..bytes]))
                    .unwrap();
            }
            let statuses = batch.run_with_status().unwrap();
            assert!(
                statuses
                    .iter()
                    .map(|status| (status.from, status.bytes))
                    .eq((0..3).map(|peer| (peer, bytes)))
            );
            assert!((0..3).all(|peer| outputs[peer] == message(peer, 0, bytes)), "{bytes} bytes");
        }
    });
}

#[test]
fn many_posted_receives_are_served_in_the_order_of_posting() {
    const COUNT: u32 = 3000;
    run(2, |rank| {
        let comm = rank.join();
        if rank.index == 1 {
            comm.barrier().unwrap();
            for (tag, round) in (0..COUNT).rev().flat_map(|tag| [(tag, 0), (tag, 1)]) {
                comm.send_tagged([2 * tag + round], 0, tag.into()).unwrap();
            }
            return;
        }
        // Of each tag's two receives, the one from any rank is first for every other tag.
        let post =
            |index: u32| start_recv(&comm, matches!(index % 4, 1 | 2).then_some(1), (index / 2).into());
        let requests: Vec<_> = (0..2 * COUNT).map(post).collect();
        comm.barrier().unwrap();
        requests
            .into_iter()
            .zip(0..)
            .for_each(|(request, index)| assert_eq!(request.wait().unwrap(), [index]));
        assert!(comm.is_idle());
    });
}

#[test]
fn tagged_and_plain_messages_and_collectives_pass_each_other() {
    run(2, |rank| {
        let comm = rank.join();
        let (mut first, mut second) = (vec![0u32; LARGE], vec![0u32; LARGE]);
        if rank.index == 0 {
            let plain = comm.start(Operation::Send { to: 1 }, Input(vec![1u32; LARGE]));
            comm.send_tagged(vec![2u32; LARGE], 1, 0).unwrap();
            let tagged = comm.start(Operation::SendTagged { to: 1, tag: 0 }, Input(vec![3u32; LARGE]));
            assert_works(&comm);
            plain.wait().map(drop).and(tagged.wait().map(drop)).unwrap();
        } else {
            comm.recv_tagged(&mut second, None, 0).unwrap();
            assert_works(&comm);
            comm.recv(&mut first, 0).unwrap();
            assert!(first.iter().all(|&value| value == 1) && second.iter().all(|&value| value == 2));
            comm.recv_tagged(&mut second, Some(0), 0).unwrap();
            assert!(second.iter().all(|&value| value == 3));
        }
    });
}

#[test]
fn a_message_that_is_too_long_fails_only_its_receive() {
    run(2, |rank| {
        let comm = rank.join();
        if rank.index == 0 {
            comm.send_tagged(vec![7u32; LARGE], 1, 1).unwrap();
            assert_works(&comm);
            for (tag, count) in [(2, 2), (1, 1)] {
                comm.send_tagged(vec![7u32; count], 1, tag).unwrap();
            }
        } else {
            let mut word = [0u32];
            let words = format!("rank 0 sent {} bytes with tag 1, but rank 1 has room for 4", 4 * LARGE);
            assert_fails(comm.recv_tagged(&mut word, Some(0), 1), ErrorKind::Mismatch, &[&words]);
            assert_eq!(word, [0]);
            assert_works(&comm);
            comm.recv_tagged(&mut word, Some(0), 1).unwrap();
            assert_eq!(word, [7]);
            assert_fails(
                comm.recv_tagged(&mut word, None, 2),
                ErrorKind::Mismatch,
                &["sent 8 bytes with tag 2"],
            );
        }
        assert_works(&comm);
    });
}

#[test]
fn a_receive_that_is_cancelled_or_times_out_takes_no_later_message() {
    run(2, |rank| {
        let comm = rank.join();
        if rank.index == 0 {
            let request = start_recv(&comm, None, 5);
            assert!(request.wait_timeout(Duration::from_millis(10)).is_none());
            assert!(request.cancel() && !request.cancel());
            let words = "rank 0 cancelled its recv from any rank with tag 5";
            assert_fails(request.wait().map_err(|failed| failed.error), ErrorKind::Aborted, &[words]);

            let patience = comm.timeout().unwrap();
            comm.set_timeout(*SHORT_TIMEOUT).unwrap();
            let words = &crate::with_short_timeout(
                "after TIME (OXCCL_TIMEOUT) in recv from rank 1 with tag 5, waiting for rank 1",
            );
            assert_fails(comm.recv_tagged([0u32], Some(1), 5), ErrorKind::Timeout, &[words]);
            comm.set_timeout(patience).unwrap();
            assert!(comm.is_idle());
        }
        assert_works(&comm);
        if rank.index == 1 {
            return comm.send_tagged([9u32], 0, 5).unwrap();
        }
        let request = start_recv(&comm, None, 5);
        request.wait_timeout(Duration::MAX).unwrap().unwrap();
        assert!(!request.cancel());
        assert_eq!(
            (request.received().map(|received| received.from), request.wait().unwrap()),
            (Some(1), [9])
        );
    });
}

#[test]
fn a_rank_that_leaves_fails_only_the_receives_that_name_it() {
    // Between hosts, rank 0 has no control link to rank 3 or rank 4, and so hears no goodbye from them.
    run(6, |rank| {
        let comm = rank.join();
        match rank.index {
            0 => {}
            2 | 3 => return,
            index => {
                if index == 5 {
                    rank.wait_for("noticed");
                }
                return comm.send_tagged([index as u32], 0, 0).unwrap();
            }
        }
        let from_any = [(); 3].map(|()| start_recv(&comm, None, 0));
        for request in [2, 3, 4].map(|peer| (peer, start_recv(&comm, Some(peer), 1))) {
            let (peer, outcome) = (request.0, request.1.wait().map_err(|failed| failed.error));
            let words = format!("rank {peer} has left, but is needed for recv from rank {peer} with tag 1");
            assert_fails(outcome, ErrorKind::RankLost, &[&words]);
        }
        rank.signal("noticed");
        let mut senders = from_any.map(|request| request.wait().unwrap()[0]);
        senders.sort();
        assert_eq!(senders, [1, 4, 5]);
        assert_fails(comm.recv_tagged([0u32], None, 0), ErrorKind::RankLost, &["every other rank has left"]);
        assert_eq!(comm.status(), Ok(()));
    });
}

#[test]
fn a_rank_that_leaves_fails_only_the_sends_to_it() {
    run(3, |rank| {
        let comm = rank.join();
        match rank.index {
            0 => comm.recv_tagged([0u32], Some(1), 0).map(drop).unwrap(),
            1 => return comm.send_tagged([0u32], 0, 0).unwrap(),
            _ => return comm.recv_tagged([0u32], Some(0), 0).map(drop).unwrap(),
        }
        for count in [8 * LARGE, 1] {
            let words = "rank 1 has left, but is needed for send to rank 1 with tag 4";
            assert_fails(comm.send_tagged(vec![0u32; count], 1, 4), ErrorKind::RankLost, &[words]);
        }
        comm.send_tagged([0u32], 2, 0).unwrap();
    });
}

#[test]
fn a_death_fails_a_receive_from_any_rank_and_ends_the_communicator() {
    jobs(3, |job| {
        job.supervise(
            |rank| {
                let comm = rank.join();
                rank.meet_at("ready");
                match rank.index {
                    0 => rank.signal("ready"),
                    1 => return drop(rank.wait_for("noticed")),
                    _ => rank.hang(),
                }
                assert_fails(comm.recv_tagged([0u8], None, 0), ErrorKind::RankLost, &["rank 2 died"]);
                assert_fails(comm.send_tagged([0u8], 1, 0), ErrorKind::RankLost, &["rank 2 died"]);
                rank.signal("noticed");
            },
            |job| {
                job.wait_for("ready");
                settle();
                job.kill(2);
            },
        )
    });
}

#[test]
fn a_send_that_no_rank_takes_ends_the_communicator() {
    run(2, |rank| {
        let comm = rank.join();
        if rank.index == 1 {
            return drop(rank.wait_for("timed out"));
        }
        comm.set_timeout(*SHORT_TIMEOUT).unwrap();
        let outcome = comm.send_tagged(vec![0u32; LARGE], 1, 3);
        assert_fails(
            outcome.clone(),
            ErrorKind::Timeout,
            &["in send to rank 1 with tag 3, waiting for rank 1"],
        );
        assert_eq!(comm.status(), outcome);
        rank.signal("timed out");
    });
}

#[test]
fn an_invalid_tagged_call_takes_no_place_in_any_order() {
    run(2, |rank| {
        let comm = rank.join();
        if rank.index == 0 {
            let words = "recv_tagged: peer 2 is not among the 2 ranks";
            assert_fails(comm.recv_tagged([0u8], Some(2), 0), ErrorKind::InvalidArgument, &[words]);
            assert_fails(comm.send_tagged([0u8], usize::MAX, 0), ErrorKind::InvalidArgument, &["peer -1"]);
        }
        assert_works(&comm);
    });
}
