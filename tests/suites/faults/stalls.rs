//! Peers that are alive but do nothing: timeouts and aborts.

use std::thread;
use std::time::Instant;

use oxccl::{Communicator, ErrorKind, Op, Result};
use oxccl_tests::Rank;

use crate::{
    SHORT_TIMEOUT, across_hosts, assert_fails, assert_works, jobs, join_impatiently, run, settle, waits,
};

/// The call of a rank whose peers have failed. A network takes a moment to bring it that news, and until
/// then a barrier that they had entered can rightly succeed.
fn later_barrier(comm: &Communicator) -> Result<()> {
    let start = Instant::now();
    while across_hosts() && comm.status().is_ok() {
        assert!(start.elapsed() < 20 * *SHORT_TIMEOUT, "the error never came");
        thread::yield_now();
    }
    comm.barrier()
}

#[test]
fn the_timeout_ends_every_kind_of_wait_and_reaches_the_late_rank() {
    run(2, |rank| {
        rank.meet_at("started");
        let stages = waits::prepare(|| join_impatiently(rank).unwrap());
        let timed_out = crate::with_short_timeout("rank 0 timed out after TIME (OXCCL_TIMEOUT)");
        let phrases = [&timed_out, "waiting for rank 1"];
        if rank.index == 0 {
            let start = Instant::now();
            waits::fail_all(&stages, 1, |error| {
                assert!((*SHORT_TIMEOUT..20 * *SHORT_TIMEOUT).contains(&start.elapsed()));
                assert_fails(Err::<(), _>(error), ErrorKind::Timeout, &phrases);
            });
        }
        rank.meet_at("timed out");
        stages
            .iter()
            .for_each(|stage| assert_fails(later_barrier(&stage.comm), ErrorKind::Timeout, &phrases));
    });
}

#[test]
fn a_timeout_names_the_call_and_only_the_late_ranks() {
    run(4, |rank| {
        rank.meet_at("started");
        let comm = if rank.index == 0 { join_impatiently(rank).unwrap() } else { rank.join() };
        comm.barrier().unwrap();
        if rank.index % 2 == 0 {
            let error = comm.all_reduce(&mut [0f32; 2], Op::Max).unwrap_err();
            let late = [1, 3].map(|rank| format!("rank {rank} (last seen in collective 1, barrier)"));
            let ending = format!("all_reduce(count=2, type=f32, op=max), waiting for {}", late.join(", "));
            assert!(error.message().ends_with(&ending), "{error}");
            assert_eq!(error.kind(), ErrorKind::Timeout);
        }
        rank.meet_at("timed out");
    });
}

#[test]
fn time_spent_outside_the_library_does_not_count() {
    run(2, |rank| {
        rank.meet_at("started");
        let comm = join_impatiently(rank).unwrap();
        assert_works(&comm);
        thread::sleep(2 * *SHORT_TIMEOUT);
        rank.meet_at("computed");
        if rank.index == 1 {
            settle();
        }
        assert_works(&comm);
    });
}

#[test]
fn abort_from_another_thread_ends_every_kind_of_wait_while_the_peer_is_stopped() {
    let check = |error| assert_fails(Err::<(), _>(error), ErrorKind::Aborted, &["rank 1 aborted"]);
    let body = |rank: &Rank| {
        let stages = waits::prepare(|| rank.join());
        rank.meet_at("ready");
        rank.signal("ready");
        if rank.index == 0 {
            rank.wait_for("resumed");
            return stages.iter().for_each(|stage| check(later_barrier(&stage.comm).unwrap_err()));
        }
        rank.wait_for("stopped");
        thread::scope(|scope| {
            scope.spawn(|| waits::fail_all(&stages, 0, check));
            if rank.index == 1 {
                settle();
                stages.iter().for_each(|stage| stage.comm.abort());
            }
        });
    };
    jobs(3, |job| {
        job.supervise(body, |job| {
            job.wait_for("ready");
            job.stop(0);
            job.signal("stopped");
            assert!(job.wait(1).success() && job.wait(2).success());
            job.resume(0);
            job.signal("resumed");
        })
    });
}

#[test]
fn an_abort_leaves_parent_and_sibling_communicators_alone() {
    run(2, |rank| {
        let world = rank.join();
        let [aborted, sibling] = [(); 2].map(|()| world.split(Some(0), 0).unwrap().unwrap());
        if rank.index == 0 {
            aborted.abort();
        }
        assert_fails(aborted.barrier(), ErrorKind::Aborted, &["rank 0 aborted"]);
        assert_works(&world);
        assert_works(&sibling);
    });
}
