//! Where the ranks and their buffers are.

use std::panic;
use std::time::Duration;

use oxccl::Settings;

use super::memory::{Allocator, Side};
use super::values::Floats;
use crate::{Job, Rank};

pub type Variables = Vec<(&'static str, String)>;

/// All that differs between one backend or transport and another.
#[derive(Clone, Copy)]
pub struct Setup {
    /// By rank. A call that is in place uses the input's memory.
    pub memory: fn(usize, Side) -> Allocator,
    pub floats: Floats,
    sizes: &'static [usize],
    /// So that its instruction set matters.
    pub reduces_on_the_host: bool,
    /// Communicators that one process uses side by side may have their calls in any order.
    pub has_independent_streams: bool,
    /// Its calls move data by the kernels' protocols.
    pub runs_kernels: bool,
    /// Its device orders the replays of graphs, so a recorded call also pairs with a direct one.
    pub orders_replays: bool,
    as_threads: bool,
    timeout: Duration,
    env: fn(usize) -> Variables,
    new_job: fn(usize) -> Job,
}

impl Setup {
    pub fn new(memory: fn(usize, Side) -> Allocator) -> Self {
        Self {
            memory,
            floats: Floats::OrderSensitive,
            sizes: &[1, 2, 3, 5, 8],
            reduces_on_the_host: true,
            has_independent_streams: true,
            runs_kernels: false,
            orders_replays: false,
            as_threads: false,
            timeout: Duration::from_secs(60),
            env: |_| Vec::new(),
            new_job: Job::new,
        }
    }

    /// At fewer sizes, and with one instruction set: as for a device, on which every process is slow to start.
    pub fn only_at(self, sizes: &'static [usize]) -> Self {
        Self { sizes, reduces_on_the_host: false, ..self }
    }

    /// The same in all but its memory.
    pub fn in_memory(self, memory: fn(usize, Side) -> Allocator) -> Self {
        Self { memory, ..self }
    }

    /// The numbers of ranks that most scenarios try: its own, or those in `TEST_SIZES`.
    pub fn sizes(&self) -> Vec<usize> {
        let parse = |list: String| list.split(',').map(|size| size.parse().unwrap()).collect();
        std::env::var("TEST_SIZES").map_or(self.sizes.into(), parse)
    }

    /// Gives each rank variables of its own.
    pub fn env(self, env: fn(usize) -> Variables) -> Self {
        Self { env, ..self }
    }

    /// Makes the ranks of each job threads of one process.
    pub fn as_threads(self) -> Self {
        Self { as_threads: true, ..self }
    }

    /// For where to wait for one stream is to wait for all.
    pub fn with_dependent_streams(self) -> Self {
        Self { has_independent_streams: false, ..self }
    }

    /// For a device on which calls run as kernels.
    pub fn on_kernels(self) -> Self {
        Self { runs_kernels: true, ..self }
    }

    /// See [`orders_replays`](Self::orders_replays).
    pub fn ordering_replays(self) -> Self {
        Self { orders_replays: true, ..self }
    }

    /// For a device that is never slow.
    pub fn timing_out_after(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs `body` in every rank of `job`.
    pub fn run(&self, job: Job, body: impl Fn(&Rank) + Sync) {
        let body = |rank: &Rank| {
            // To unwind would free memory, which may wait for a call, and would leave other threads waiting.
            panic::set_hook(Box::new(|panic| {
                eprintln!("{panic}");
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(101) }
            }));
            body(rank);
        };
        if self.as_threads { job.run_as_threads(body) } else { job.run(body) }
    }

    /// Has `mpirun` start the ranks, and initialises MPI in them.
    #[cfg(feature = "mpi")]
    pub fn with_mpi(self) -> Self {
        Self { new_job: Job::with_mpi, ..self }
    }

    /// For a transport that gives all ranks the same bits, but need not reduce them in rank order.
    pub fn in_any_order(self) -> Self {
        Self { floats: Floats::Exact, ..self }
    }

    /// A hang ends in the library's own time-out, which says who waits for whom.
    pub fn job(&self, size: usize) -> Job {
        let timeout = format!("{}s", self.timeout.as_secs());
        let mut job = (self.new_job)(size).env("OXCCL_TIMEOUT", timeout).deadline(4 * self.timeout);
        for rank in 0..size {
            job = (self.env)(rank).iter().fold(job, |job, (name, value)| job.rank_env(rank, name, value));
        }
        job
    }
}

/// The values of a setting that accepts "one of auto, ...", without `auto`.
pub fn choices(name: &str) -> Vec<String> {
    let settings = Settings::default().describe();
    let accepts = &settings.iter().find(|setting| setting.name == name).expect("a setting").accepts;
    accepts.strip_prefix("one of auto, ").expect("a list").split(", ").map(String::from).collect()
}
