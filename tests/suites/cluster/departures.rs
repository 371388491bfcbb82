//! Ranks that leave while what they have sent is still on its way.

use std::thread;
use std::time::{Duration, Instant};

use oxccl::{Communicator, ErrorKind, Op};
use oxccl_testkit::hosts::{PORTS, hold_back_data};
use oxccl_tests::leaving::{LATE, Leaving, data_ports};
use oxccl_tests::process::stop;
use oxccl_tests::{self, Job, Rank, Running};

use crate::job;

/// More than a new connection's window, and less than its sender's buffer takes.
const BEYOND_THE_WINDOW: usize = 200_000;

/// Rank 0's host gets the data of `last_call` late, and every other rank leaves straight after it.
fn with_late_data(job: Job, leaving: Leaving, last_call: fn(&Communicator)) {
    job.env("OXCCL_PORTS", PORTS).run(|rank| {
        let comm = rank.join_across();
        let ports = data_ports(&comm);
        if rank.index == 0 {
            hold_back_data(&ports, LATE);
            rank.signal("held");
        }
        rank.wait_for("held");
        let start = Instant::now();
        last_call(&comm);
        assert!(rank.index != 0 || start.elapsed() > LATE / 2, "nothing was held back");
        leaving.leave(comm);
    });
}

fn sum(comm: &Communicator) {
    let mut count = [1u32];
    comm.all_reduce(&mut count, Op::Sum).unwrap();
    assert_eq!(count[0] as usize, comm.size());
}

/// It is the first message on its stream, so its connection is late too.
fn first_message(comm: &Communicator) {
    let mut byte = [7 * comm.rank() as u8];
    if comm.rank() == 0 { comm.recv(&mut byte, 1) } else { comm.send(byte, 0) }.unwrap();
    assert_eq!(byte, [7]);
}

#[test]
#[ignore = "needs root"]
fn the_last_data_counts_however_its_sender_leaves() {
    for leaving in Leaving::ALL {
        with_late_data(job(&[0, 1]), leaving, |comm| comm.barrier().unwrap());
        with_late_data(job(&[0, 1]), leaving, first_message);
        with_late_data(job(&[0, 1, 1, 2]), leaving, sum);
    }
}

#[test]
#[ignore = "needs root and libfabric"]
fn over_libfabric_too_the_last_data_counts() {
    for leaving in [Leaving::Destroy, Leaving::Exit] {
        let job = || {
            oxccl_tests::over_libfabric()
                .into_iter()
                .fold(job(&[0, 1]), |job, (name, value)| job.env(name, value))
        };
        with_late_data(job(), leaving, |comm| comm.barrier().unwrap());
        with_late_data(job(), leaving, first_message);
    }
}

/// Rank 1 sends more than the kernel of rank 0 takes, which is stopped meanwhile, and leaves.
fn send_much_and_leave(rank: &Rank, leaving: Leaving) -> Option<Communicator> {
    let comm = rank.join_across();
    // A first message waits until its peer's process has accepted the channel.
    first_message(&comm);
    if rank.index == 0 {
        stop();
        return Some(comm);
    }
    rank.wait_for("stopped");
    comm.send(vec![7u8; BEYOND_THE_WINDOW], 0).unwrap();
    rank.signal("sent");
    leaving.leave(comm);
    None
}

fn wait_until_sent(job: &Running) {
    job.wait_until_stopped(0);
    job.signal("stopped");
    job.wait_for("sent");
}

/// A container's network ends with its last process.
#[test]
#[ignore = "needs root"]
fn a_rank_stays_until_a_stopped_receiver_has_its_data() {
    for leaving in [Leaving::DestroyAndEnd, Leaving::Exit] {
        let body = |rank: &Rank| {
            let Some(comm) = send_much_and_leave(rank, leaving) else { return };
            rank.wait_for("gone");
            let mut data = vec![0u8; BEYOND_THE_WINDOW];
            comm.recv(&mut data, 1).unwrap();
            assert!(data.iter().all(|&byte| byte == 7));
            comm.status().unwrap();
        };
        job(&[0, 1]).env("OXCCL_HOST_TIMEOUT", "2s").supervise(body, |job| {
            wait_until_sent(job);
            thread::sleep(Duration::from_secs(3));
            assert_eq!(job.status(1), None, "it has left with its data unsent");
            job.resume(0);
            assert!(job.wait(1).success());
            job.hosts().cut(1);
            job.signal("gone");
        });
    }
}

#[test]
#[ignore = "needs root"]
fn the_wait_for_a_receiver_is_bounded() {
    for (name, is_cut_off) in [("OXCCL_TIMEOUT", false), ("OXCCL_HOST_TIMEOUT", true)] {
        let body = |rank: &Rank| {
            let _comm = send_much_and_leave(rank, Leaving::Exit);
            rank.wait_for("gone");
        };
        job(&[0, 1]).rank_env(1, name, "4s").supervise(body, |job| {
            wait_until_sent(job);
            if is_cut_off {
                job.hosts().cut(0);
            }
            assert!(job.wait(1).success());
            assert!(job.output(1).contains("bytes have not reached rank 0"), "{}", job.output(1));
            job.kill(0);
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_rank_leaves_data_that_is_never_received_and_is_named_by_a_call_that_needs_it() {
    job(&[0, 1]).supervise(
        |rank| {
            let Some(comm) = send_much_and_leave(rank, Leaving::Exit) else { return };
            let (start, error) = (Instant::now(), comm.barrier().unwrap_err());
            assert!(
                error.kind() == ErrorKind::RankLost && error.message().starts_with("rank 1 exited"),
                "{error}"
            );
            assert!(start.elapsed() < Duration::from_secs(10), "it waited for the host timeout");
            rank.wait_for("gone");
        },
        |job| {
            wait_until_sent(job);
            job.resume(0);
            assert!(job.wait(1).success());
            job.signal("gone");
        },
    );
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_was_cut_off_and_comes_after_the_rest_have_exited_does_not_go_on() {
    let body = |rank: &Rank| {
        let comm = rank.join_across();
        rank.pause("joined");
        if rank.index != 0 {
            return sum(&comm.shrink(Duration::from_secs(3)).unwrap().comm);
        }
        rank.wait_for("mended");
        let error = comm.shrink(Duration::MAX).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::NoQuorum | ErrorKind::Excluded), "{error}");
    };
    job(&[0, 1, 2]).env("OXCCL_HOST_TIMEOUT", "2s").supervise(body, |job| {
        job.at("joined", || job.hosts().cut(0));
        assert!(job.wait(1).success() && job.wait(2).success());
        // Until their kernels have given up on what they still had for it.
        thread::sleep(Duration::from_secs(2));
        job.hosts().mend(0);
        job.signal("mended");
    });
}
