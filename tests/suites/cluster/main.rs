//! Whole communicators across network namespaces. `tests/run.sh hosts` runs these, as root.

mod departures;
mod encryption;
mod joining;
mod layouts;
mod libfabric;
mod outages;
mod settings;
mod strays;
mod striping;
mod traffic;

use std::time::Duration;

use oxccl::Communicator;
use oxccl_testkit::hosts::{Hosts, Plan};
use oxccl_tests::Job;
use oxccl_tests::conformance::{case, counts, memory, runner, setup};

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
