//! Jobs whose ranks MPI's launcher starts. `MPIRUN` names it, if it is not `mpirun`.

use std::env;
use std::ffi::OsStr;
use std::mem::ManuallyDrop;
use std::process::Command;

use oxccl_mpi::mpi::{self, Threading};
use rustix::process::{self, Signal};

use crate::job::{Job, Launcher};

/// Any user, more ranks than cores, and no traffic but on loopback and in shared memory.
const SETTINGS: [(&str, &str); 12] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("OMPI_MCA_osc", "sm"),
    ("HYDRA_LAUNCHER", "fork"),
    ("HYDRA_IFACE", "lo"),
    ("UCX_TLS", "self,sm"),
    ("OXCCL_IFACE", "lo"),
];

impl Job {
    /// Its closure runs while MPI does, at `MPI_THREAD_MULTIPLE`. A supervisor sees `mpirun` as the only rank.
    pub fn with_mpi(size: usize) -> Self {
        let around = |body: Box<dyn FnOnce() + '_>| {
            die_with_launcher();
            let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
            // After a panic, `MPI_Finalize` would wait for the other ranks.
            let universe = ManuallyDrop::new(universe);
            body();
            drop(ManuallyDrop::into_inner(universe));
        };
        Self::new(size).launched_by(Launcher { command, around })
    }

    /// Like [`with_mpi`](Self::with_mpi), but the closure initialises and finalises MPI itself.
    pub fn under_mpirun(size: usize) -> Self {
        let around = |body: Box<dyn FnOnce() + '_>| {
            die_with_launcher();
            body();
        };
        Self::new(size).launched_by(Launcher { command, around })
    }
}

/// Ranks have process groups of their own, which the end of a job would miss.
fn die_with_launcher() {
    process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

/// `mpirun -n 1 env NAME=VALUE... PROGRAM... : -n 1 ...`
fn command(ranks: &[Command]) -> Command {
    let mut mpirun = Command::new(env::var_os("MPIRUN").unwrap_or("mpirun".into()));
    mpirun.envs(SETTINGS);
    for (index, rank) in ranks.iter().enumerate() {
        mpirun.args((index > 0).then_some(":")).args(["-n", "1", "env"]);
        for (name, value) in rank.get_envs() {
            match value {
                Some(value) => mpirun.arg([name, value].join(OsStr::new("="))),
                None => mpirun.env_remove(name),
            };
        }
        mpirun.arg(rank.get_program()).args(rank.get_args());
    }
    mpirun
}
