//! What a long wait says about who holds it up.

use oxccl::{Communicator, ErrorKind, Op, Operation};
use oxccl_tests::Rank;

use crate::{jobs, run};

/// Only rank 0 times out, after the others have had time to settle into their waits.
fn join(rank: &Rank) -> Communicator {
    rank.meet_at("started");
    let comm = rank.join();
    comm.barrier().unwrap();
    if rank.index == 0 {
        comm.set_timeout(std::time::Duration::from_secs(2)).unwrap();
    }
    comm
}

#[track_caller]
fn assert_times_out(outcome: oxccl::Result<()>, culprits: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
    assert_eq!(error.message().split_once(", waiting for ").unwrap().1, culprits);
}

#[test]
fn a_warning_comes_before_the_timeout_and_the_last_calls_after_it() {
    let body = |rank: &Rank| {
        let comm = join(rank);
        match rank.index {
            0 => comm.send([1u16; 3], 1).unwrap(),
            _ => comm.recv(&mut [0u16; 3], 0).unwrap(),
        }
        if rank.index == 0 {
            let culprit = "rank 1 (last seen in recv(count=3, type=u16, from=0))";
            assert_times_out(comm.all_reduce(&mut [0u8], Op::Min), culprit);
        }
        rank.meet_at("timed out");
    };
    jobs(2, |job| {
        job.supervise(body, |job| {
            job.finish();
            let (output, call) = (job.output(0), "collective 2, all_reduce(count=1, type=u8, op=min)");
            let warning = format!("rank 0 has waited 1 s in {call}, for rank 1 (last seen in recv(");
            let calls =
                format!("last:\n    collective 1, barrier\n    send(count=3, type=u16, to=1)\n    {call}\n");
            let [warning, calls] = [warning, calls].map(|text| output.find(&text).expect(&output));
            assert!(warning < calls, "{output}");
        })
    });
}

#[test]
fn a_stopped_rank_is_told_from_one_that_is_only_late() {
    let body = |rank: &Rank| {
        let comm = join(rank);
        rank.meet_at("ready");
        rank.signal("ready");
        if rank.index == 0 {
            rank.wait_for("stopped");
            let error = comm.barrier().unwrap_err();
            let (_, culprits) = error.message().split_once(", waiting for ").unwrap();
            let (late, stopped) = culprits.split_once("), ").unwrap();
            assert_eq!(late, "rank 1 (last seen in collective 1, barrier");
            assert!(stopped.starts_with("rank 2 (stopped, not dead"), "{error}");
            rank.signal("timed out");
        }
        rank.wait_for("resumed");
    };
    jobs(3, |job| {
        job.supervise(body, |job| {
            job.wait_for("ready");
            job.stop(2);
            job.signal("stopped");
            job.wait_for("timed out");
            job.resume(2);
            job.signal("resumed");
        })
    });
}

#[test]
fn a_chain_of_receives_is_followed_to_its_end() {
    run(4, |rank| {
        let comm = join(rank);
        if rank.index < 3 {
            assert_times_out(
                comm.recv(&mut [0u8], rank.index + 1),
                "rank 1 (last seen in recv(count=1, type=u8, from=2)), \
                 which is held up by rank 3 (last seen in collective 1, barrier)",
            );
        }
        rank.meet_at("timed out");
    });
}

#[test]
fn ranks_that_wait_for_each_other_are_shown_to() {
    run(2, |rank| {
        let comm = join(rank);
        let outcome = if rank.index == 0 { comm.barrier() } else { comm.recv(&mut [0u8], 0) };
        assert_times_out(
            outcome,
            "rank 1 (last seen in recv(count=1, type=u8, from=0)), which is waiting for rank 0",
        );
    });
}

#[test]
fn a_rank_that_has_stopped_waiting_or_waits_in_the_background_blames_nobody() {
    run(3, |rank| {
        let comm = join(rank);
        match rank.index {
            1 => comm.recv(&mut [0u8], 2).unwrap(),
            2 => {
                (0..3).for_each(|_| crate::settle());
                comm.send([0u8], 1).unwrap();
            }
            _ => {}
        }
        let _pending = (rank.index == 1).then(|| comm.start(Operation::Recv { from: 2 }, vec![0u8]));
        rank.meet_at("received");
        if rank.index == 0 {
            assert_times_out(
                comm.recv(&mut [0u8], 1),
                "rank 1 (last seen in recv(count=1, type=u8, from=2))",
            );
        }
        rank.meet_at("timed out");
    });
}
