//! Runs a closure as the ranks of a job, each a real process.
//!
//! ```ignore
//! Job::new(2).run(|rank| rank.join().barrier().unwrap());
//!
//! Job::new(2).env("OXCCL_TIMEOUT", "10s").supervise(
//!     |rank| {
//!         let comm = rank.join();
//!         if rank.index == 1 {
//!             rank.signal("joined");
//!             rank.hang();
//!         }
//!         comm.barrier().unwrap_err();
//!     },
//!     |job| {
//!         job.wait_for("joined");
//!         job.kill(1);
//!     },
//! );
//! ```
//!
//! A rank is the test binary, started again. It replays the test, skips the jobs before its own, runs
//! the closure and exits. So what a test does outside the closures, it does in every rank too: that
//! must be cheap, and must lead to the same jobs in the same order.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use oxccl::{UniqueId, settings};
use oxccl_testkit::hosts::Plan;

use crate::{Rank, Running};

/// Tells a rank which of its test's jobs it belongs to, and its number, size and folder.
pub(crate) const ASSIGNMENT: &str = "TEST_JOB_ASSIGNMENT";

thread_local! {
    /// Each test has a thread of its own.
    static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) };
}

/// A job that has not started.
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    /// For each rank. A later value of a name wins.
    environments: Vec<Vec<(OsString, OsString)>>,
    deadline: Duration,
    /// The hosts to build, and the one for each rank.
    cluster: Option<(Plan, Vec<usize>)>,
    launcher: Option<Launcher>,
}

/// A program that starts the ranks, in place of the test.
#[derive(Clone, Copy)]
pub(crate) struct Launcher {
    /// From the commands of the ranks.
    pub command: fn(&[Command]) -> Command,
    /// Runs a rank's closure.
    pub around: fn(Box<dyn FnOnce() + '_>),
}

impl Job {
    /// Its ranks inherit no `OXCCL_` or `CCL_` variable.
    pub fn new(size: usize) -> Self {
        Self {
            environments: vec![Vec::new(); size],
            deadline: Duration::from_secs(60),
            cluster: None,
            launcher: None,
        }
    }

    /// Starts rank `r` on host `layout[r]`. The id in the ranks' environment is only for one host.
    pub fn on_hosts(plan: Plan, layout: &[usize]) -> Self {
        Self { cluster: Some((plan, layout.into())), ..Self::new(layout.len()) }
    }

    #[cfg(feature = "mpi")]
    pub(crate) fn launched_by(self, launcher: Launcher) -> Self {
        Self { launcher: Some(launcher), ..self }
    }

    /// Sets a variable on every rank.
    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        (0..self.environments.len()).fold(self, |job, rank| job.rank_env(rank, name, &value))
    }

    /// Sets a variable on one rank. It may be one of the launcher's.
    pub fn rank_env(mut self, rank: usize, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environments[rank].push((name.into(), value.as_ref().into()));
        self
    }

    /// How long the whole job may take. The default is a minute.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Runs `body` in every rank, and fails unless all succeed.
    pub fn run(self, body: impl FnOnce(&Rank)) {
        self.supervise(body, |_| {});
    }

    /// Like [`run`](Self::run), with the ranks as threads of one process, which has rank 0's variables.
    pub fn run_as_threads(mut self, body: impl Fn(&Rank) + Sync) {
        let size = self.environments.len();
        self.environments.truncate(1);
        self.run(|process| {
            thread::scope(|scope| {
                for index in 0..size {
                    let (body, rank) = (&body, process.thread(index, size));
                    scope.spawn(move || body(&rank));
                }
            });
        });
    }

    /// Like [`run`](Self::run), while the test's own process runs `supervisor`. A rank that the
    /// supervisor kills or waits for need not succeed.
    pub fn supervise(self, body: impl FnOnce(&Rank), supervisor: impl FnOnce(&mut Running)) {
        let number = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1);
        match Rank::assigned() {
            Some((own, rank)) if own == number => {
                rank.signal(&Rank::entered(rank.index));
                match self.launcher {
                    Some(launcher) => (launcher.around)(Box::new(|| body(&rank))),
                    None => body(&rank),
                }
                process::exit(0);
            }
            Some((own, _)) => assert!(number < own, "a rank cannot start a job"),
            None => {
                let mut running = self.start(number);
                supervisor(&mut running);
                assert_eq!(JOBS_SO_FAR.get(), number + 1, "a supervisor cannot start a job");
                running.finish();
            }
        }
    }

    fn start(self, number: usize) -> Running {
        let test = thread::current().name().expect("a job starts on its test's thread").to_owned();
        let (id, size) = (UniqueId::local().unwrap(), self.environments.len());
        let mut running =
            Running::new(slowed(self.deadline), self.cluster.as_ref().map(|(plan, _)| plan.build()));
        let mut commands = Vec::new();
        for (rank, environment) in self.environments.into_iter().enumerate() {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args([&test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
            for (name, _) in env::vars_os().filter(|(name, _)| is_setting(name)) {
                command.env_remove(name);
            }
            command
                // Or ranks on several hosts would find this machine's real fabric.
                .env("FI_PROVIDER", env::var_os("FI_PROVIDER").unwrap_or("tcp".into()))
                .env(ASSIGNMENT, format!("{number} {rank} {size} {}", running.folder().display()))
                .env(settings::ID, id.to_string())
                .env(settings::RANK, rank.to_string())
                .env(settings::SIZE, size.to_string())
                .envs(environment);
            if let Some((_, layout)) = &self.cluster {
                running.hosts().place(layout[rank], &mut command);
            }
            commands.push(command);
        }
        match self.launcher {
            Some(launcher) => running.spawn((launcher.command)(&commands)),
            None => commands.into_iter().for_each(|command| running.spawn(command)),
        }
        running
    }
}

/// The variables of a rank that sends everything over libfabric. `FI_PROVIDER` and `LD_LIBRARY_PATH` choose
/// the provider and the library, and `TEST_OFI_REGISTER=1` forces registration.
pub fn over_libfabric() -> Vec<(&'static str, String)> {
    let register = env::var("TEST_OFI_REGISTER").unwrap_or_default();
    vec![("OXCCL_TRANSPORT", "ofi".into()), ("OXCCL_OFI_FORCE_REGISTRATION", register)]
}

/// `time`, multiplied by `TEST_SLOWDOWN` for an emulated machine.
pub fn slowed(time: Duration) -> Duration {
    time * env::var("TEST_SLOWDOWN").map_or(1, |factor| factor.parse().unwrap())
}

fn is_setting(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_ascii_uppercase();
    name.starts_with("OXCCL_") || name.starts_with("CCL_")
}
