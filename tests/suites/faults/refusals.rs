//! A refused call keeps its place in the order, however it was made.

use oxccl::{Batch, Communicator, DataType, ErrorKind, Op, Operation, Result, Untyped};

use crate::{LARGE, assert_fails, assert_works, run};

type Bytes = Untyped<Vec<u8>>;
type Way = fn(&Communicator, Operation<'_>, Bytes) -> Result<()>;

const WAYS: [Way; 3] = [
    |comm, operation, buffer| comm.run(operation, buffer),
    |comm, operation, buffer| Ok(comm.start(operation, buffer).wait().map(drop)?),
    |comm, operation, buffer| {
        let mut batch = Batch::new();
        let _ = batch.add(comm, operation, buffer);
        batch.run()
    },
];

const SUM: Operation<'static> = Operation::AllReduce { op: Op::Sum };
const SEND: Operation<'static> = Operation::Send { to: 1 };
const RECV: Operation<'static> = Operation::Recv { from: 0 };

fn words(count: usize) -> Bytes {
    Untyped(vec![0; 4 * count], DataType::U32)
}

fn refuse(way: Way, comm: &Communicator, operation: Operation<'_>) {
    let outcome = way(comm, operation, Untyped(vec![0; 3], DataType::U32));
    assert_fails(outcome, ErrorKind::InvalidArgument, &["3 bytes are not a whole number of u32"]);
}

#[test]
fn when_every_rank_is_refused_the_communicator_stays_usable() {
    run(2, |rank| {
        let comm = rank.join();
        let transfer = [SEND, RECV][rank.index];
        for round in 0..300 {
            let way = WAYS[(round + rank.index) % 3];
            refuse(way, &comm, SUM);
            refuse(way, &comm, transfer);
            if round % 140 < 3 {
                assert_works(&comm);
                way(&comm, transfer, words(100_000)).unwrap();
            }
        }
        assert_works(&comm);
    });
}

#[test]
fn the_next_collective_of_a_refused_rank_does_not_pair_with_the_others_last() {
    run(3, |rank| {
        for (wrong, way) in WAYS.into_iter().enumerate() {
            let comm = rank.join();
            assert_works(&comm);
            if rank.index == wrong {
                refuse(way, &comm, SUM);
            }
            let sides = ["collective 2", "a call with an invalid argument", "all_reduce(count=1,"];
            assert_fails(way(&comm, SUM, words(1)), ErrorKind::Mismatch, &sides);
        }
    });
}

#[test]
fn the_next_send_or_receive_of_a_refused_rank_does_not_pair_with_its_peers_last() {
    run(2, |rank| {
        for (way, wrong) in WAYS.into_iter().flat_map(|way| [(way, 0), (way, 1)]) {
            let (comm, operation) = (rank.join(), [SEND, RECV][rank.index]);
            if rank.index == wrong {
                refuse(way, &comm, operation);
            }
            let mut outcome = way(&comm, operation, words(1));
            if operation == SEND {
                outcome = outcome.and_then(|()| comm.barrier());
            }
            assert_fails(outcome, ErrorKind::Mismatch, &["invalid argument"]);
        }
    });
}

/// The peer of a rank that is refused `times`, and then does nothing, is told.
fn is_not_waited_for(operations: [Operation<'static>; 2], times: usize) {
    run(2, |rank| {
        for (case, (way, wrong)) in WAYS.into_iter().flat_map(|way| [(way, 0), (way, 1)]).enumerate() {
            let (comm, operation) = (rank.join(), operations[rank.index]);
            if rank.index == wrong {
                (0..times).for_each(|_| refuse(way, &comm, operation));
            }
            rank.meet_at(&format!("refused {case}"));
            if rank.index != wrong {
                assert_fails(comm.run(operation, words(LARGE)), ErrorKind::Mismatch, &["invalid argument"]);
            }
            rank.meet_at(&format!("told {case}"));
        }
    });
}

#[test]
fn a_refused_collective_is_not_waited_for() {
    is_not_waited_for([SUM; 2], 1);
}

#[test]
fn a_refused_send_or_receive_is_not_waited_for() {
    is_not_waited_for([SEND, RECV], 1);
}

#[test]
fn nor_is_one_that_more_refusals_have_followed() {
    is_not_waited_for([SEND, RECV], 2);
    is_not_waited_for([SUM; 2], 200);
}
