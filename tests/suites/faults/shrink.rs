//! Going on without the ranks that are lost. `tests/suites/chaos` does the same at random moments.

use std::thread;
use std::time::{Duration, Instant};

use oxccl::{Communicator, ErrorKind, Op, Settings};
use oxccl_tests::Rank;
use oxccl_tests::process::{descriptors, mappings, stop, threads};

use crate::{A_SECOND, assert_fails, assert_works, jobs, run, settle};

/// For a test in which nobody should be waited for in vain: it outlasts the job's deadline.
const FOR_EVER: Duration = Duration::MAX;

/// For a test in which somebody is.
fn brief() -> Duration {
    Duration::from_secs(1) + *A_SECOND
}

/// Returns once every rank has joined.
fn join(rank: &Rank) -> Communicator {
    let comm = rank.join();
    rank.meet_at("joined");
    comm
}

fn die() -> ! {
    // SAFETY: it touches no memory.
    unsafe { libc::_exit(0) }
}

/// Checks that the new communicator works, and has these former ranks in this order.
#[track_caller]
fn shrink_to(comm: &Communicator, patience: Duration, expected: &[usize]) -> Communicator {
    let shrunk = comm.shrink(patience).unwrap();
    assert_eq!(shrunk.former_ranks, expected);
    let mut former = vec![0; expected.len()];
    former[shrunk.comm.rank()] = comm.rank() as u64;
    shrunk.comm.all_reduce(&mut former, Op::Sum).unwrap();
    assert!(former.into_iter().map(|rank| rank as usize).eq(expected.iter().copied()));
    shrunk.comm
}

#[test]
fn the_survivors_go_on_however_rank_0_goes_down_to_the_last() {
    run(4, |rank| {
        let before = [threads(), descriptors(), mappings("memfd:")];
        let (mut comm, mut slowest) = (join(rank), Duration::ZERO);
        while comm.size() > 1 {
            match (comm.rank(), rank.index) {
                (0, 0) => die(),
                (0, 1) => std::process::exit(0),
                (0, _) => {
                    drop(comm);
                    return drop(rank.wait_for("finished"));
                }
                _ => assert_fails(comm.barrier(), ErrorKind::RankLost, &[]),
            }
            let (start, size) = (Instant::now(), comm.size());
            comm = shrink_to(&comm, FOR_EVER, &Vec::from_iter(1..size));
            slowest = slowest.max(start.elapsed());
            // Or rank 0 could go while another is still in the last call.
            rank.signal(&format!("checked {size} {}", rank.index));
            (5 - size..4).for_each(|other| drop(rank.wait_for(&format!("checked {size} {other}"))));
        }
        rank.signal("finished");
        println!("the slowest shrink took {slowest:?}");
        drop(comm);
        settle();
        assert_eq!([threads(), descriptors(), mappings("memfd:")], before);
    });
}

#[test]
fn the_leader_dies_while_it_waits_for_a_late_rank() {
    run(5, |rank| {
        let comm = join(rank);
        match rank.index {
            0 => die(),
            1 => drop(thread::spawn(|| {
                (0..2).for_each(|_| settle());
                die()
            })),
            4 => (0..5).for_each(|_| settle()),
            _ => {}
        }
        shrink_to(&comm, FOR_EVER, &[2, 3, 4]);
    });
}

#[test]
fn a_healthy_communicator_is_replaced_and_its_pending_calls_fail() {
    run(3, |rank| {
        let mut comm = join(rank);
        if rank.index != 1 {
            assert_fails(comm.barrier(), ErrorKind::Aborted, &["rank 1 is shrinking"]);
        }
        assert_fails(comm.shrink(Duration::ZERO), ErrorKind::InvalidArgument, &["at least 1 ms"]);
        let mut counts = Vec::new();
        for round in 0..5 {
            let next = shrink_to(&comm, FOR_EVER, &[0, 1, 2]);
            assert_fails(comm.shrink(FOR_EVER), ErrorKind::InvalidUsage, &["already"]);
            comm = next;
            rank.meet_at(&format!("round {round}"));
            settle();
            counts.push(threads());
        }
        assert_eq!(counts[0], counts[4], "former communicators pile up");
    });
}

/// Ranks 0 and 1 die, so two of the other three are a majority. The sleeper wakes after they have exited,
/// or while they hold only a child of their new communicator.
#[test]
fn a_stopped_rank_is_left_out_and_refused_when_it_wakes() {
    for have_exited in [false, true] {
        let body = |rank: &Rank| {
            let comm = join(rank);
            match rank.index {
                0 | 1 => rank.hang(),
                2 => {
                    rank.wait_for("two have died");
                    stop();
                    assert_fails(comm.shrink(brief()), ErrorKind::Excluded, &["rank 2", "2 of its 5 ranks"]);
                    assert!(comm.barrier().is_err());
                    rank.signal("refused");
                }
                _ => {
                    rank.wait_for("stopped");
                    let child = shrink_to(&comm, brief(), &[3, 4]).split(Some(0), 0).unwrap().unwrap();
                    drop(comm);
                    rank.signal(&format!("shrunk {}", rank.index));
                    if !have_exited {
                        rank.wait_for("refused");
                    }
                    assert_works(&child);
                }
            }
        };
        jobs(5, |job| {
            job.supervise(body, |job| {
                (0..5).for_each(|rank| drop(job.wait_for(&format!("joined {rank}"))));
                for rank in [0, 1] {
                    // A rank that dies with messages unread still counts towards the quorum.
                    settle();
                    job.wait_until_idle("oxccl-control");
                    job.kill(rank);
                }
                job.signal("two have died");
                job.wait_until_stopped(2);
                job.signal("stopped");
                for rank in [3, 4] {
                    job.wait_for(&format!("shrunk {rank}"));
                    assert!(!have_exited || job.wait(rank).success());
                }
                job.resume(2);
            });
        });
    }
}

#[test]
fn half_is_no_quorum() {
    run(4, |rank| {
        let comm = join(rank);
        if rank.index < 2 {
            assert_fails(comm.shrink(brief()), ErrorKind::NoQuorum, &["no quorum"]);
        }
        rank.meet_at("refused");
        if rank.index >= 2 {
            assert_fails(comm.shrink(brief()), ErrorKind::NoQuorum, &["no quorum"]);
        }
        rank.meet_at("all refused");
    });
}

#[test]
fn an_abort_ends_a_shrink_and_the_rest_go_on() {
    run(3, |rank| {
        let comm = join(rank);
        if rank.index == 0 {
            thread::scope(|scope| {
                let shrink = scope.spawn(|| comm.shrink(FOR_EVER));
                while !shrink.is_finished() {
                    settle();
                    comm.abort();
                }
                assert_fails(shrink.join().unwrap(), ErrorKind::Aborted, &["rank 0 aborted the shrink"]);
            });
        }
        rank.meet_at("aborted");
        if rank.index > 0 {
            shrink_to(&comm, FOR_EVER, &[1, 2]);
        }
        rank.meet_at("finished");
    });
}

#[test]
fn the_mpi_transport_is_refused_and_the_communicator_goes_on() {
    let mut settings = Settings::default();
    settings.set("OXCCL_TRANSPORT", "mpi").unwrap();
    let comm = Communicator::local_with(1, &settings).unwrap().remove(0);
    assert_fails(comm.shrink(brief()), ErrorKind::InvalidUsage, &["mpi transport"]);
    assert_works(&comm);
}
