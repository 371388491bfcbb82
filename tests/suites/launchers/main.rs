//! `from_env` and `oxccl bench` under each launcher.
//!
//! The ignored tests run the real programs, and need root: `tests/run.sh launchers` installs and runs them.

mod mpirun;
mod sandbox;
mod slurm;
mod torchrun;
mod variables;
