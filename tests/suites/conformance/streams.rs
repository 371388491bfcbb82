//! What a call in any stream promises, beyond the order that every set-up checks.

use std::time::Duration;

use oxccl::{DataType, DeviceBuffer, Op, Operation, Scalar, Turn};
use oxccl_tests::conformance::case::{Shape, seeded};
use oxccl_tests::conformance::counts::{TIERS, every_shape};
use oxccl_tests::conformance::memory::host;
use oxccl_tests::conformance::runner::{IN_FLIGHT, Mode, Runner};
use oxccl_tests::conformance::setup::Setup;
use oxccl_tests::conformance::user_stream::A_WHILE;

use crate::caller::{Caller, LONG, SUM, Wait};
use crate::scenarios::job;

pub fn a_warm_call_returns_before_its_peer_has_come(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, LONG);
        let comm = caller.join_and_warm_up(rank);
        for wait in Wait::ALL {
            if rank.index == 0 {
                wait.enqueue(&caller, &comm).unwrap();
                caller.assert_waits(wait.call());
            }
            rank.meet();
            if rank.index == 1 {
                wait.answer(&caller, &comm).unwrap();
            }
            caller.stream.finish(&comm).unwrap();
        }
        // So do many, each of which needs the one before.
        caller.write(0, &[1]);
        for turn in 0..2 {
            (0..20).filter(|_| turn == rank.index).for_each(|_| caller.enqueue(&comm, SUM, 1).unwrap());
            rank.meet();
        }
        caller.stream.finish(&comm).unwrap();
        assert_eq!(caller.read(0, 1), [1 << 20]);
    });
}

pub fn a_call_outlasts_its_communicator(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 400);
        let comm = caller.join_and_warm_up(rank);
        caller.write(0, &[1; 100]);
        if rank.index == 1 {
            rank.wait_for("enqueued");
            std::thread::sleep(A_WHILE);
        }
        caller.enqueue(&comm, SUM, 100).unwrap();
        rank.signal("enqueued");
        drop(comm);
        caller.assert_goes_on("after the drop");
        assert_eq!(caller.read(0, 100), [2; 100]);
    });
}

pub fn a_request_finishes_with_its_call(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 8);
        let stream = caller.stream.stream();
        let buffer = DeviceBuffer::from_slice(&stream.device(), &[1u32; 1000]).unwrap();
        let comm = caller.join_and_warm_up(rank);
        if rank.index == 1 {
            rank.wait_for("polled");
        }
        let request = comm.start_in(&Turn::take(stream, &[&comm]).unwrap(), SUM, buffer);
        if rank.index == 0 {
            assert!(request.wait_timeout(A_WHILE).is_none() && !request.is_done() && !comm.is_idle());
            rank.signal("polled");
        }
        let buffer = request.wait().unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [2; 1000]);

        // To wait for a request does not need its turn to be dropped.
        let turn = Turn::take(stream, &[&comm]).unwrap();
        let buffer = comm.start_in(&turn, SUM, buffer).wait().unwrap();
        drop(turn);
        assert_eq!(buffer.to_vec().unwrap(), [4; 1000]);

        caller.write(0, &[3]);
        caller.enqueue(&comm, SUM, 1).and_then(|()| comm.flush()).unwrap();
        assert!(comm.is_idle());
        assert_eq!(caller.read(0, 1), [6]);
        caller.assert_goes_on("after a flush");
        rank.meet();
    });
}

/// On rank 0, slow work delays every other call, so that the next would overtake it. Rank 1 has one stream.
pub fn calls_in_two_streams_keep_their_order(setup: &Setup) {
    const CALLS: usize = 12;
    const COUNT: usize = 100_000;
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 4 * CALLS * COUNT);
        let other = caller.memory.stream().unwrap();
        let comm = caller.join_and_warm_up(rank);
        let streams = [&caller.stream, if rank.index == 0 { &other } else { &caller.stream }];
        let transfer = [Operation::Send { to: 1 }, Operation::Recv { from: 0 }][rank.index];
        for (operation, factor) in [(SUM, 3), (transfer, 1)] {
            let values = |call: usize, factor| vec![(factor * (1 + call)) as u32; [1, COUNT][call / 2 % 2]];
            (0..CALLS).for_each(|call| caller.write(call * COUNT, &values(call, 1 + rank.index)));
            for (call, stream) in (0..CALLS).zip(streams.into_iter().cycle()) {
                if call % 2 == 0 {
                    // SAFETY: it touches no memory.
                    unsafe { stream.copy(&[]) };
                }
                let buffers = caller.buffers(call * COUNT, values(call, 1).len());
                comm.enqueue_in(stream.stream(), operation, buffers).unwrap();
            }
            streams.iter().for_each(|stream| stream.finish(&comm).unwrap());
            for expected in (0..CALLS).map(|call| (call, values(call, factor))) {
                assert!(
                    caller.read(expected.0 * COUNT, expected.1.len()) == expected.1,
                    "{operation:?} {}",
                    expected.0
                );
            }
        }
    });
}

/// The ranks come to their devices one after another, and then go back and forth, each as it likes.
pub fn calls_on_the_host_mix_with_calls_in_streams(setup: &Setup) {
    let on_host = setup.in_memory(|_, _| host);
    setup.run(job(setup, 3), |rank| {
        let (comm, mut rng) = (rank.join(), seeded("mixing"));
        let cases = [(); 3].map(|()| every_shape(3, &TIERS, &mut rng)).concat();
        let runners = [&on_host, setup].map(|setup| Runner::new(&comm, setup, &cases, IN_FLIGHT));
        let mut own = seeded(("mixing", rank.index));
        for (round, cases) in cases.chunks(Shape::ALL.len()).enumerate() {
            let is_on_device = if round < 4 { rank.index < round } else { own.bool() };
            let mode = own.choice(Mode::WITH_A_STREAM).unwrap();
            runners[usize::from(is_on_device)].run(cases, mode, Duration::ZERO);
        }
    });
}

pub fn a_root_on_the_host_may_have_run_ahead_of_the_first_call_in_a_stream(setup: &Setup) {
    const AHEAD: usize = 3;
    setup.run(setup.job(3), |rank| {
        let caller = Caller::new(setup, rank, 8 * AHEAD);
        let (comm, broadcast) = (rank.join(), Operation::Broadcast { root: 0 });
        let expected: Vec<_> = (0..2 * AHEAD as u32).map(|index| 10 + index).collect();
        if rank.index == 0 {
            expected[..AHEAD].iter().for_each(|&value| comm.broadcast([value], 0).unwrap());
            expected[AHEAD..].iter().for_each(|&value| comm.send([value], 1).unwrap());
        }
        // Its next call has started too, and has not finished.
        let request = (rank.index == 0).then(|| comm.start(SUM, vec![1u32]));
        rank.meet();
        match rank.index {
            0 => assert_eq!(request.unwrap().wait().unwrap(), [6]),
            1 => {
                for (index, operation) in [[broadcast; AHEAD], [Operation::Recv { from: 0 }; AHEAD]]
                    .concat()
                    .into_iter()
                    .enumerate()
                {
                    comm.enqueue_in(caller.stream.stream(), operation, caller.buffers(index, 1)).unwrap();
                }
                caller.stream.finish(&comm).unwrap();
                assert_eq!(caller.read(0, 2 * AHEAD), expected);
                caller.assert_works(&comm);
            }
            _ => {
                let mut values = [0u32; AHEAD];
                values.chunks_mut(1).for_each(|value| comm.broadcast(value, 0).unwrap());
                assert_eq!(values, expected[..AHEAD]);
                caller.assert_works(&comm);
            }
        }
        caller.assert_works(&comm);
    });
}

pub fn a_scalar_on_the_device_is_read_in_the_stream_s_order(setup: &Setup) {
    const COUNT: usize = 100_000;
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 4 * COUNT + 8);
        let comm = rank.join();
        let [scalar, source] = [0, 4].map(|offset| caller.memory.address().wrapping_add(4 * COUNT + offset));
        // SAFETY: it outlives the calls.
        let op = Op::PreMulSum(unsafe { Scalar::at(DataType::U32, scalar) });
        for (round, count) in [(1, 100), (2, 100), (3, COUNT)] {
            caller.write(0, &vec![3; count]);
            caller.write(COUNT, &[0, round * (1 + 9 * rank.index as u32)]);
            // SAFETY: the words differ, and the stream is waited for.
            unsafe { caller.stream.copy(&[(source, scalar, 4)]) };
            caller.enqueue(&comm, Operation::AllReduce { op }, count).unwrap();
            caller.stream.finish(&comm).unwrap();
            assert!(caller.read(0, count) == vec![round * 33; count], "round {round}");
        }
    });
}

pub fn an_invalid_argument_is_refused_at_once_and_holds_nothing_up(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 8);
        let comm = rank.join();
        // Before the first call in a stream, and after it.
        for _ in 0..2 {
            let refusal = caller.enqueue(&comm, Operation::Broadcast { root: 2 }, 1).unwrap_err();
            assert_eq!(refusal.message(), "broadcast: root 2 is not among the 2 ranks");
            caller.assert_goes_on("a refused call");
            caller.assert_works(&comm);
        }
    });
}
