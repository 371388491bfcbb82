//! A call in a stream that fails: the error names the cause, and its output is never used as a result.

use std::thread;
use std::time::{Duration, Instant};

use oxccl::internal::unreported_failure;
use oxccl::{Communicator, DataType, Error, ErrorKind, Op, Operation, Turn};
use oxccl_tests::conformance::setup::Setup;
use oxccl_tests::conformance::user_stream::A_WHILE;

use crate::caller::{Caller, LONG, PATIENCE, SUM, Wait, await_error};

/// How long the application has to ask for an error.
const GRACE: Duration = Duration::from_secs(10);

#[track_caller]
pub fn assert_names(error: &Error, kind: ErrorKind, phrases: &[&str]) {
    let says_all = phrases.iter().all(|phrase| error.message().contains(phrase));
    assert!(error.kind() == kind && says_all, "{error:?} is not {kind:?} with {phrases:?}");
}

/// One rank's operation, count and type.
type Arguments = (Operation<'static>, usize, DataType);

/// What the error must say, and the call of each of three ranks. Rank 1's can never succeed.
fn disagreements() -> Vec<([&'static str; 2], [Arguments; 3])> {
    use Operation::*;
    let on = |operation, count| (operation, count, DataType::U32);
    let odd_one_out = |usual, odd| [usual, odd, usual];
    let (send, receive, barrier) = (Send { to: 1 }, Recv { from: 0 }, on(Barrier, 0));
    let all_to_all = |recv_counts| on(AllToAllV { send_counts: &[1; 3], recv_counts }, 1);
    vec![
        (["count=100,", "count=101,"], odd_one_out(on(SUM, 100), on(SUM, 101))),
        (["count=300000,", "count=300001,"], odd_one_out(on(SUM, 300_000), on(SUM, 300_001))),
        // They use different protocols.
        (["count=2,", "count=300000,"], odd_one_out(on(SUM, 2), on(SUM, 300_000))),
        (["type=u32", "type=f32"], odd_one_out(on(SUM, 5), (SUM, 5, DataType::F32))),
        (["op=sum", "op=max"], odd_one_out(on(SUM, 5), on(AllReduce { op: Op::Max }, 5))),
        (["barrier", "all_reduce("], odd_one_out(barrier, on(SUM, 5))),
        (["root=0", "root=2"], odd_one_out(on(Broadcast { root: 0 }, 5), on(Broadcast { root: 2 }, 5))),
        (
            ["all_gather_v(hash of counts=", "but rank"],
            odd_one_out(on(AllGatherV { counts: &[2, 2, 3] }, 2), on(AllGatherV { counts: &[3, 2, 2] }, 2)),
        ),
        (
            ["all_to_all_v: rank 0 sends 1 elements to rank 1", "expects 4"],
            odd_one_out(all_to_all(&[1; 3]), all_to_all(&[4, 1, 1])),
        ),
        (
            ["send(count=1, type=u32, to=1)", "recv(count=2, type=u32, from=0)"],
            [on(send, 1), on(receive, 2), barrier],
        ),
        (["send(count=300000,", "recv(count=1,"], [on(send, 300_000), on(receive, 1), barrier]),
        (
            ["send(count=1, type=u32", "recv(count=1, type=f32"],
            [on(send, 1), (receive, 1, DataType::F32), barrier],
        ),
    ]
}

pub fn disagreements_are_named(setup: &Setup) {
    setup.run(setup.job(3), |rank| {
        let (caller, output) = (Caller::new(setup, rank, 2 << 20), Caller::new(setup, rank, 100));
        let all = disagreements();
        let (warm, cold) = (all.iter().map(|case| (true, case)), [(false, &all[0]), (false, &all[9])]);
        for (is_warm, (phrases, calls)) in warm.chain(cold) {
            let comm = if is_warm { caller.join_and_warm_up(rank) } else { rank.join() };
            let (operation, count, data_type) = calls[rank.index];
            let buffers = match operation {
                Operation::AllToAllV { .. } | Operation::AllGatherV { .. } => {
                    // SAFETY: both buffers are longer than the counts, and the stream is waited for.
                    unsafe {
                        oxccl::RawBuffers::new(
                            caller.memory.address(),
                            output.memory.address(),
                            count,
                            data_type,
                        )
                    }
                }
                _ => caller.buffers_of(data_type, 0, count),
            };
            // It is refused if the other two have already disagreed.
            _ = comm.enqueue_in(caller.stream.stream(), operation, buffers);
            assert_names(&await_error(&comm), ErrorKind::Mismatch, phrases);
            if rank.index == 1 {
                caller.assert_waits(phrases[0]);
            }
            comm.abort();
            caller.assert_goes_on(phrases[0]);
            rank.meet();
        }
    });
}

pub fn a_timeout_is_named(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, LONG);
        for wait in Wait::ALL {
            let comm = caller.join_and_warm_up(rank);
            let (timeout, start) = (Duration::from_millis(200), Instant::now());
            if rank.index == 0 {
                comm.set_timeout(timeout).unwrap();
                wait.enqueue(&caller, &comm).unwrap();
            }
            let phrases =
                ["rank 0 timed out after 200 ms (OXCCL_TIMEOUT)", wait.call(), "waiting for rank 1"];
            assert_names(&await_error(&comm), ErrorKind::Timeout, &phrases);
            if rank.index == 0 {
                assert!(start.elapsed() >= timeout);
                caller.assert_waits(wait.call());
            }
            comm.abort();
            caller.assert_goes_on(wait.call());
            rank.meet();
        }
    });
}

pub fn an_abort_ends_every_wait(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, LONG);
        let assert_aborted = |error| assert_names(&error, ErrorKind::Aborted, &["rank 0 aborted"]);
        for wait in Wait::ALL {
            let comm = caller.join_and_warm_up(rank);
            if rank.index == 0 {
                // The second has not even started.
                (0..2).for_each(|_| wait.enqueue(&caller, &comm).unwrap());
                caller.assert_waits(wait.call());
                comm.abort();
                caller.assert_goes_on(wait.call());
                assert_aborted(wait.enqueue(&caller, &comm).unwrap_err());
                caller.assert_goes_on("a refused call");
            }
            assert_aborted(await_error(&comm));
            rank.meet();
        }
        // A thread that waits in a call with no stream, or in its first collective.
        for (is_warm, operation) in [(true, SUM), (true, Operation::Recv { from: 1 }), (false, SUM)] {
            let comm = if is_warm { caller.join_and_warm_up(rank) } else { rank.join() };
            rank.meet();
            if rank.index == 0 {
                let buffers = caller.buffers(0, 1).on(caller.stream.stream().device());
                thread::scope(|scope| {
                    scope.spawn(|| (thread::sleep(A_WHILE), comm.abort()));
                    assert_aborted(comm.run(operation, buffers).unwrap_err());
                });
            }
            rank.meet();
        }
    });
}

pub fn a_failed_call_stops_its_stream_until_an_abort_a_shrink_or_a_drop(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, LONG);
        for (wait, release) in Wait::ALL.into_iter().zip(["abort", "shrink", "drop"].into_iter().cycle()) {
            let (comm, what) = (caller.join_and_warm_up(rank), format!("{wait:?} and {release}"));
            if rank.index == 0 {
                wait.enqueue(&caller, &comm).unwrap();
            }
            rank.meet();
            if rank.index == 0 {
                // What C's destroy returns.
                assert_names(
                    &unreported_failure(&comm).unwrap_err(),
                    ErrorKind::Aborted,
                    &["rank 1 aborted"],
                );
                // Neither a peer's abort, nor to learn of it, is this application's consent.
                assert_names(&await_error(&comm), ErrorKind::Aborted, &["rank 1 aborted"]);
                assert_eq!(unreported_failure(&comm), Ok(()));
                caller.assert_waits(&what);
            } else {
                comm.abort();
            }
            rank.meet();
            let (mut comm, mut shrunk) = (Some(comm), None);
            match release {
                "abort" => comm.iter().for_each(Communicator::abort),
                "shrink" => shrunk = Some(comm.as_ref().unwrap().shrink(PATIENCE).unwrap().comm),
                _ => drop(comm.take()),
            }
            caller.assert_goes_on(&what);
            shrunk.iter().for_each(|comm| caller.assert_works(comm));
            rank.meet();
        }
    });
}

/// A caller that ignores the code must not use the output either.
pub fn a_call_on_a_failed_communicator_stops_its_stream_too(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 8);
        for is_warm in [true, false] {
            let comm = if is_warm { caller.join_and_warm_up(rank) } else { rank.join() };
            rank.meet();
            if rank.index == 0 {
                await_error(&comm);
                assert_names(
                    &caller.enqueue(&comm, SUM, 1).unwrap_err(),
                    ErrorKind::Aborted,
                    &["rank 1 aborted"],
                );
                caller.assert_waits(if is_warm { "a later call" } else { "the first call" });
            }
            comm.abort();
            caller.assert_goes_on("after an abort");
            rank.meet();
        }
    });
}

pub fn one_setting_lets_the_stream_go_on(setup: &Setup) {
    setup.run(setup.job(2).env("OXCCL_ON_STREAM_ERROR", "continue"), |rank| {
        let caller = Caller::new(setup, rank, LONG);
        for wait in Wait::ALL {
            let comm = caller.join_and_warm_up(rank);
            if rank.index == 0 {
                wait.enqueue(&caller, &comm).unwrap();
            }
            rank.meet();
            if rank.index == 0 {
                caller.assert_goes_on(wait.call());
                // A program that checks after each wait must find the error at once.
                assert_names(&comm.status().unwrap_err(), ErrorKind::Aborted, &["rank 1 aborted"]);
            } else {
                comm.abort();
            }
            rank.meet();
        }
    });
}

pub fn a_death_is_named(setup: &Setup) {
    for wait in [Wait::ShortCollective, Wait::LongSend] {
        setup.job(2).supervise(
            |rank| {
                let caller = Caller::new(setup, rank, LONG);
                let comm = caller.join_and_warm_up(rank);
                if rank.index == 1 {
                    rank.hang();
                }
                wait.enqueue(&caller, &comm).unwrap();
                rank.signal("enqueued");
                let error = await_error(&comm);
                assert_names(&error, ErrorKind::RankLost, &["rank 1 ", "died", "is needed for", wait.call()]);
                caller.assert_waits(wait.call());
                let alone = comm.shrink(PATIENCE).unwrap().comm;
                caller.assert_works(&alone);
            },
            |job| {
                job.wait_for("enqueued");
                job.kill(1);
            },
        );
    }
}

/// Rank 0 only waits for its stream, as PyTorch's XPU backend does. Rank 1 asks, and may then take its time.
pub fn a_process_that_never_asks_for_the_error_is_ended(setup: &Setup) {
    setup.job(3).supervise(
        |rank| {
            let caller = Caller::new(setup, rank, 8);
            let comm = caller.join_and_warm_up(rank);
            let start = || {
                comm.start_in(
                    &Turn::take(caller.stream.stream(), &[&comm]).unwrap(),
                    SUM,
                    caller.buffers(0, 1),
                )
            };
            let request = (rank.index == 0).then(start);
            if rank.index == 1 {
                caller.enqueue(&comm, SUM, 1).unwrap();
            }
            rank.meet();
            rank.signal("enqueued");
            match rank.index {
                0 => {
                    // It waits for the failure, but shows it to nobody.
                    drop(request);
                    caller.stream.finishes_within(GRACE + PATIENCE);
                    rank.signal("used the output");
                }
                1 => {
                    rank.wait_for("fail");
                    await_error(&comm);
                    rank.wait_for("rank 0 has ended");
                    caller.assert_waits("a long time after the failure");
                    comm.abort();
                    caller.assert_goes_on("after an abort");
                }
                _ => {
                    rank.wait_for("fail");
                    comm.abort();
                }
            }
        },
        |job| {
            job.wait_for("enqueued");
            let start = Instant::now();
            job.signal("fail");
            assert_eq!(job.wait(0).code(), Some(1));
            assert!(start.elapsed() >= GRACE && job.heard("used the output").is_none());
            assert!(job.output(0).contains("rank 2 aborted the communicator"));
            thread::sleep(5 * A_WHILE);
            job.signal("rank 0 has ended");
        },
    );
}
