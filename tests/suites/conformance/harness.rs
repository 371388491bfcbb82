//! The harness itself: if it let a failure through, no other test would mean anything.

use std::time::Duration;
use std::{env, process};

use oxccl_tests::Job;

#[test]
fn each_job_of_a_test_has_its_own_ranks_and_environment() {
    for size in [1, 3] {
        Job::new(size).env("WORD", "all").rank_env(0, "WORD", "first").supervise(
            |rank| println!("{:?} says {}", rank.join(), env::var("WORD").unwrap()),
            |job| {
                job.finish();
                for (rank, word) in (0..size).zip(["first", "all", "all"]) {
                    assert!(job.output(rank).contains(&format!("(rank {rank} of {size}) says {word}")));
                }
            },
        );
    }
}

#[test]
fn a_supervisor_stops_resumes_and_kills_ranks() {
    Job::new(2).supervise(
        |rank| match rank.index {
            0 => process::exit(rank.wait_for("status").parse().unwrap()),
            _ => {
                rank.signal("ready");
                rank.hang()
            }
        },
        |job| {
            job.stop(0);
            job.signal_with("status", "7");
            job.wait_for("ready");
            job.kill(1);
            assert_eq!(job.status(0), None);
            job.resume(0);
            assert_eq!(job.wait(0).code(), Some(7));
        },
    );
}

#[test]
#[should_panic = "rank 1 failed"]
fn a_failing_rank_fails_the_test_at_once() {
    Job::new(2).run(|rank| if rank.index == 1 { process::exit(1) } else { rank.hang() });
}

#[test]
#[should_panic = "the deadline came"]
fn a_hanging_rank_fails_the_test() {
    Job::new(1).deadline(Duration::from_millis(100)).run(|rank| rank.hang());
}

#[test]
#[should_panic = "rank 0 never reached its closure"]
fn a_rank_that_misses_its_closure_fails_the_test() {
    if env::var_os("IS_RANK").is_some() {
        process::exit(0);
    }
    Job::new(1).env("IS_RANK", "yes").run(|_| {});
}
