//! Whole communicators across network namespaces. `tests/run.sh hosts` runs these, as root.

#[path = "../support/mod.rs"]
mod support;

// What judges the answers is the conformance suite's.
#[allow(dead_code, unused_imports, reason = "these tests use a part")]
#[path = "../conformance"]
mod conformance {
    pub mod call;
    pub mod case;
    pub mod counts;
    pub mod memory;
    pub mod model;
    #[path = "../../backends/cpu/tests/cpu/reference.rs"]
    pub mod reference;
    pub mod runner;
    pub mod setup;
    pub mod user_stream;
    pub mod values;
}

mod departures;
mod joining;
mod layouts;
mod libfabric;
mod outages;
mod settings;
mod strays;
mod traffic;

use std::time::Duration;

use oxccl::{Communicator, Result, UniqueId};

use conformance::{call, case, counts, memory, model, reference, runner, setup, user_stream, values};
use support::hosts::{Hosts, Plan};
use support::{Job, Rank, Running};

/// Hosts of 3, 2 and 1 ranks, which are not in runs.
const UNEVEN: [usize; 6] = [0, 1, 0, 2, 1, 0];

/// Rank `r` runs on host `layout[r]`.
fn job(layout: &[usize]) -> Job {
    job_with(layout, |plan| plan)
}

fn job_with(layout: &[usize], equip: fn(Plan) -> Plan) -> Job {
    let plan = Hosts::plan(layout.iter().max().unwrap() + 1);
    Job::on_hosts(equip(plan), layout).deadline(Duration::from_secs(240))
}

/// The ranks that share a host with `rank`.
fn neighbours(layout: &[usize], rank: usize) -> Vec<usize> {
    (0..layout.len()).filter(|&other| layout[other] == layout[rank]).collect()
}

impl Rank {
    /// As under a framework: one rank makes an id, and hands it to all.
    fn try_join_across(&self) -> Result<Communicator> {
        if self.index == 0 {
            self.signal_with("id", &UniqueId::new().unwrap().to_string());
        }
        Communicator::join(&self.wait_for("id").parse().unwrap(), self.index, self.size)
    }

    fn join_across(&self) -> Communicator {
        self.try_join_across().unwrap()
    }

    /// Waits until the supervisor has seen all ranks get here, and has done [its part](Running::at).
    fn pause(&self, place: &str) {
        self.signal(&format!("{place} {}", self.index));
        self.wait_for(place);
    }
}

impl Running {
    /// Acts while all ranks [`pause`](Rank::pause) at `place`.
    fn at<T>(&self, place: &str, act: impl FnOnce() -> T) -> T {
        for rank in 0..self.size() {
            self.wait_for(&format!("{place} {rank}"));
        }
        let result = act();
        self.signal(place);
        result
    }

    #[track_caller]
    fn assert_logged(&self, rank: usize, phrase: &str) {
        self.finish();
        assert!(self.output(rank).contains(phrase), "rank {rank} did not log {phrase:?}");
    }
}

/// Checks every collective, and send and receive, with blocks of each of `bytes`.
fn exercise_with(comm: &Communicator, bytes: &[usize]) {
    let setup = setup::Setup::new(|_, _| memory::host).in_any_order();
    let cases = counts::every_shape(comm.size(), bytes, &mut case::seeded(bytes));
    runner::Runner::run_all(comm, &setup, &cases);
}

fn exercise(comm: &Communicator) {
    exercise_with(comm, &[8, 5000, 600_000]);
}

/// The ranks with which this one shares memory.
fn sharers(comm: &Communicator) -> Vec<usize> {
    comm.register(&[0u8]).unwrap().neighbours().into()
}
