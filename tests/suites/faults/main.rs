//! What happens when things go wrong, with each rank a real process.

mod allocator;
mod deaths;
mod disagreements;
mod endurance;
mod environment;
mod explanations;
mod forks;
mod heap;
mod joining;
mod panics;
mod refusals;
mod resources;
mod reused_buffers;
mod sharing;
mod shrink;
mod stalls;
mod startup;
mod tagged;
mod waits;

use std::cell::Cell;
use std::fmt::Debug;
use std::sync::{LazyLock, PoisonError, RwLock};
use std::time::Duration;
use std::{env, thread};

use oxccl::{Communicator, ErrorKind, Op, Result, Settings};
use oxccl_tests::{Job, Rank, slowed};

/// A way to connect the ranks: the variables that each one gets.
type SetUp = fn(rank: usize) -> Vec<(&'static str, String)>;

const SET_UPS: &[(&str, SetUp)] = &[
    ("shm", |_| vec![]),
    ("tcp", |_| vec![("OXCCL_TRANSPORT", "tcp".into())]),
    ("mixed", |rank| vec![("OXCCL_HOST_ID", (rank % 2).to_string())]),
    ("ofi", |_| oxccl_tests::over_libfabric()),
];

/// Every test runs on each of these, unless `TEST_SET_UPS` lists others. The rest need more than Rust.
const USUAL_SET_UPS: &str = "shm,tcp,mixed";

thread_local! {
    /// The name of the set-up that this test, or this rank, has got to.
    static SET_UP: Cell<&str> = const { Cell::new("") };
}

/// Whether the ranks use a network. docs/failures.md says what then differs.
fn across_hosts() -> bool {
    SET_UP.get() != "shm"
}

/// More `u32` than a transport buffers, so that a call needs both ends.
const LARGE: usize = 4 << 20;

/// The timeout where a test wants one to happen.
static SHORT_TIMEOUT: LazyLock<Duration> = LazyLock::new(|| slowed(Duration::from_millis(500)));

/// The time in which a death must be noticed.
static A_SECOND: LazyLock<Duration> = LazyLock::new(|| slowed(Duration::from_secs(1)));

/// A job that takes the whole machine must not run beside those with a promise about time.
static MACHINE: RwLock<()> = RwLock::new(());

/// Gives `test` a job of `size` ranks for each set-up.
fn jobs(size: usize, test: impl Fn(Job)) {
    let _shared = MACHINE.read().unwrap_or_else(PoisonError::into_inner);
    for_each_set_up(size, test);
}

/// Like [`jobs`], while no other test runs.
fn heavy_jobs(size: usize, test: impl Fn(Job)) {
    let _alone = MACHINE.write().unwrap_or_else(PoisonError::into_inner);
    for_each_set_up(size, test);
}

fn for_each_set_up(size: usize, test: impl Fn(Job)) {
    for name in env::var("TEST_SET_UPS").unwrap_or(USUAL_SET_UPS.into()).split(',') {
        let (name, set_up) = SET_UPS.iter().find(|(known, _)| *known == name).expect("a set-up's name");
        SET_UP.set(name);
        if *name == "ofi" {
            // It takes a while, and the descriptors that it opens stay. Neither is what a test measures.
            oxccl::internal::fabric_providers().unwrap();
        }
        println!("{size} ranks over {name}");
        let variables = (0..size).flat_map(|rank| set_up(rank).into_iter().map(move |pair| (rank, pair)));
        let job = Job::new(size)
            .env("OXCCL_TIMEOUT", format!("{}s", slowed(Duration::from_secs(30)).as_secs()))
            .env("OXCCL_KERNEL_COPY", "on");
        test(variables.fold(job, |job, (rank, (name, value))| job.rank_env(rank, name, value)));
    }
}

/// Runs `body` in every rank of each set-up.
fn run(size: usize, body: impl Fn(&Rank)) {
    jobs(size, |job| job.run(&body));
}

/// Runs a job whose ranks end by signalling a "figure", which `--nocapture` shows.
fn measure(job: Job, body: impl FnOnce(&Rank)) {
    job.supervise(body, |job| {
        job.finish();
        println!("{}", job.wait_for("figure"));
    });
}

/// Joins with [`SHORT_TIMEOUT`], which covers start-up too: [meet](Rank::meet) first.
fn join_impatiently(rank: &Rank) -> Result<Communicator> {
    let mut settings = Settings::from_env()?;
    settings.set("OXCCL_TIMEOUT", &format!("{}ms", SHORT_TIMEOUT.as_millis()))?;
    Communicator::join_with(&rank.id(), rank.index, rank.size, &settings)
}

/// Lets ranks that are about to block get there.
fn settle() {
    thread::sleep(Duration::from_millis(150));
}

#[track_caller]
fn assert_fails(outcome: Result<impl Debug>, kind: ErrorKind, phrases: &[&str]) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.message().contains(phrase), "{phrase:?} is not in {error:?}");
    }
}

#[track_caller]
fn assert_works(comm: &Communicator) {
    let mut sum = [1 + comm.rank() as u64];
    comm.all_reduce(&mut sum, Op::Sum).unwrap();
    assert_eq!(sum[0] as usize, (1..=comm.size()).sum());
}

/// `text`, with [`SHORT_TIMEOUT`] in place of "TIME", as errors give it.
fn with_short_timeout(text: &str) -> String {
    let time = match SHORT_TIMEOUT.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        millis => format!("{} s", millis / 1000),
    };
    text.replace("after TIME", &format!("after {time}"))
}
