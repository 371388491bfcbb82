//! Ranks that make different calls.

use oxccl::{Communicator, ErrorKind, Input, Op, Operation, Result, SharedBuffer};

use crate::{LARGE, across_hosts, assert_fails, run};

/// Runs `call` on three ranks, telling it whether this one is the odd one out, which each is in turn.
/// Every rank must get an error that shows both `sides`.
fn disagree(sides: [&str; 2], call: impl Fn(&Communicator, bool) -> Result<()>) {
    run(3, |rank| {
        for odd in 0..3 {
            let comm = rank.join();
            assert_fails(call(&comm, rank.index == odd), ErrorKind::Mismatch, &sides);
            assert_fails(comm.barrier(), ErrorKind::Mismatch, &sides);
        }
    });
}

/// For a rank that only sends, which may succeed until its next call.
fn then_barrier(comm: &Communicator, outcome: Result<()>) -> Result<()> {
    outcome.and_then(|()| comm.barrier())
}

/// For a rank whose own senders agree with it. Across hosts it may succeed, but only with the right data.
fn if_unconcerned(comm: &Communicator, outcome: Result<()>, data_is_right: bool) -> Result<()> {
    assert!(outcome.is_err() || data_is_right);
    if across_hosts() { then_barrier(comm, outcome) } else { outcome }
}

/// Makes a call that only sends until it fails. A network takes many, so there it takes one that receives.
fn keep_sending(comm: &Communicator, call: impl Fn() -> Result<()>) -> Result<()> {
    match across_hosts() {
        true => then_barrier(comm, (0..100).try_for_each(|_| call())),
        false => (0..1000).try_for_each(|_| call()),
    }
}

#[test]
fn on_the_collective() {
    disagree(["barrier", "all_reduce(count=3, type=u8, op=sum)"], |comm, odd| {
        if odd { comm.barrier() } else { comm.all_reduce([0u8; 3], Op::Sum) }
    });
    disagree(["all_gather(count=1, type=u8)", "all_to_all(count=1, type=u8)"], |comm, odd| {
        if odd { comm.all_gather([0u8; 3]) } else { comm.all_to_all([0u8; 3]) }
    });
    disagree(["all_to_all_v(", "all_to_all("], |comm, odd| {
        if odd { comm.all_to_all_v([0u8; 3], &[1; 3], &[1; 3]) } else { comm.all_to_all([0u8; 3]) }
    });
}

#[test]
fn on_whether_to_split_or_register() {
    disagree(["split", "all_gather("], |comm, odd| {
        if odd { comm.split(Some(0), 0).map(drop) } else { comm.all_gather([0u8; 48]) }
    });
    disagree(["register_window", "barrier"], |comm, odd| {
        if odd { comm.register(&[0u8]).map(drop) } else { comm.barrier() }
    });
}

#[test]
fn on_the_count() {
    for (few, many) in [(0, 1), (100, 101), (LARGE / 16, LARGE / 16 + 1)] {
        disagree([&format!("count={few},"), &format!("count={many},")], |comm, odd| {
            comm.all_reduce(vec![0u32; if odd { few } else { many }], Op::Sum)
        });
    }
}

#[test]
fn on_a_count_that_makes_them_choose_different_algorithms() {
    const SUM: Operation<'static> = Operation::AllReduce { op: Op::Sum };
    for (in_window, counts) in [(false, [2, 1 << 20]), (false, [1 << 20, 2]), (true, [2, 1 << 20])] {
        disagree(["count=2,", "count=1048576,"], |comm, odd| {
            let mut data = SharedBuffer::<u32>::new(1 << 20)?;
            let _window = in_window.then(|| comm.register(&data)).transpose()?;
            // With so few ranks, a network may have one best algorithm for all sizes.
            assert!(
                across_hosts() || comm.algorithm(SUM, &mut data[..2])? != comm.algorithm(SUM, &mut data)?
            );
            comm.run(SUM, &mut data[..counts[usize::from(odd)]])
        });
    }
}

#[test]
fn on_the_type_or_the_op() {
    disagree(["type=i32", "type=f32"], |comm, odd| {
        if odd { comm.all_gather([0i32; 3]) } else { comm.all_gather([0f32; 3]) }
    });
    disagree(["op=max", "op=sum"], |comm, odd| {
        comm.reduce_scatter([0u8; 3], if odd { Op::Max } else { Op::Sum })
    });
}

#[test]
fn on_the_root() {
    for count in [3, 3 << 18] {
        for operation in [(|root| Operation::Broadcast { root }) as fn(usize) -> Operation<'static>, |root| {
            Operation::Reduce { op: Op::Sum, root }
        }] {
            disagree(["root=0", "root=1"], |comm, odd| {
                then_barrier(comm, comm.run(operation(odd.into()), vec![0u32; count]))
            });
        }
    }
}

#[test]
fn when_only_a_third_rank_disagrees() {
    disagree(["type=i8", "type=u8"], |comm, odd| {
        let mut data = [u8::from(comm.rank() == 0)];
        let outcome = if odd { comm.broadcast([0i8], 0) } else { comm.broadcast(&mut data, 0) };
        match comm.rank() {
            0 => then_barrier(comm, outcome),
            _ if odd => outcome,
            _ => if_unconcerned(comm, outcome, data == [1]),
        }
    });
}

#[test]
fn on_uneven_counts_that_all_must_know() {
    disagree(["all_gather_v(hash of counts=", "but rank"], |comm, odd| {
        comm.all_gather_v([0u8; 6], if odd { &[1, 2, 3] } else { &[3, 2, 1] })
    });
    disagree(["reduce_scatter_v(hash of counts=", "but rank"], |comm, odd| {
        comm.reduce_scatter_v([0u8; 6], Op::Sum, if odd { &[1, 2, 3] } else { &[3, 2, 1] })
    });
}

#[test]
fn on_uneven_counts_that_only_two_ranks_know() {
    disagree(["gather_v: rank 1 sends 2 elements to rank 0", "expects 1"], |comm, _| match comm.rank() {
        0 => comm.gather_v([0u8; 3], 0, &[1; 3]),
        rank => then_barrier(comm, comm.gather_v(vec![0u8; 3 - rank], 0, &[])),
    });
    disagree(["scatter_v: rank 0 sends 1 elements to rank 1", "expects 2"], |comm, _| match comm.rank() {
        0 => then_barrier(comm, comm.scatter_v([7u8; 3], 0, &[1; 3])),
        1 => comm.scatter_v([0u8; 2], 0, &[]),
        _ => {
            let mut data = [0u8];
            if_unconcerned(comm, comm.scatter_v(&mut data, 0, &[]), data == [7])
        }
    });
    disagree(["all_to_all_v: rank 0 sends 1 elements to rank 2", "expects 4"], |comm, _| {
        let expected = if comm.rank() == 2 { [4, 1, 1] } else { [1; 3] };
        comm.all_to_all_v(([0u8; 3], vec![0; expected.iter().sum()]), &[1; 3], &expected)
    });
}

#[test]
fn when_every_rank_thinks_that_it_is_the_root_and_only_sends() {
    for count in [1, LARGE / 16] {
        disagree(["broadcast(", "collective 1:"], |comm, _| {
            let data = vec![0u32; count];
            keep_sending(comm, || comm.broadcast(Input(&data), comm.rank()))
        });
    }
}

#[test]
fn when_no_rank_thinks_that_it_is_the_root() {
    disagree(["broadcast(", "collective 1:"], |comm, _| comm.broadcast([0u8], (comm.rank() + 1) % 3));
    disagree(["gather(", "collective 1:"], |comm, _| {
        keep_sending(comm, || comm.gather(Input([0u8]), (comm.rank() + 1) % 3))
    });
}

#[test]
fn between_a_send_and_its_receive() {
    for (sent, expected) in [(1, 2), (2, 1), (0, 1), (LARGE, 1), (1, LARGE)] {
        let sides = [
            format!("send(count={sent}, type=u32, to=1)"),
            format!("recv(count={expected}, type=u32, from=0)"),
        ];
        disagree([&sides[0], &sides[1]], |comm, _| match comm.rank() {
            0 => then_barrier(comm, comm.send(vec![0u32; sent], 1)),
            1 => comm.recv(vec![0u32; expected], 0),
            _ => comm.barrier(),
        });
    }
    disagree(["send(count=1, type=u32", "recv(count=1, type=f32"], |comm, _| match comm.rank() {
        0 => then_barrier(comm, comm.send([0u32], 1)),
        1 => comm.recv([0f32], 0),
        _ => comm.barrier(),
    });
}
