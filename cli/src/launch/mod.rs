//! Starts the ranks of a job on this host, and waits for them.
//!
//! Each rank leads a process group. So a signal for the launcher's group, such as a terminal's Ctrl-C,
//! reaches a rank only when it is forwarded, and then reaches the rank's own children too.

mod pytorch;
pub mod reaper;
mod signals;
mod supervisor;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{env, io};

use anyhow::{Context, Result};
use oxccl::{MAX_RANKS_PER_HOST, Settings, UniqueId, internal, settings};
use rustix::process::{self, Pid, Signal};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::{cores, say};
use pytorch::StorePort;
use signals::{Mask, Signals};
use supervisor::Supervisor;

/// The hidden flag that tells `bench` or `doctor` that it is one of the ranks that `-n` has started.
pub const AS_RANK: &str = "--as-rank";

pub struct Job<'a> {
    pub program: &'a Path,
    pub arguments: &'a [OsString],
    pub ranks: usize,
    pub pin: bool,
    /// A rank that fails does not end the job.
    pub keep_going: bool,
}

impl Job<'_> {
    /// Returns the status of the first rank to fail. The process must have no other thread.
    pub fn run(&self) -> Result<ExitCode> {
        // A bad setting is reported here, and not by every rank.
        Settings::from_env()?;
        let (id, checked) = (UniqueId::local()?.to_string(), setting_names());
        let cpus = if self.pin { cores::in_pinning_order()? } else { Vec::new() };
        let mut cpus = cpus.into_iter().cycle();
        let terminal = File::open("/dev/tty").ok();
        let signals = Signals::block().context("cannot block signals")?;
        let mut supervisor = Supervisor::new(self.keep_going)?;
        let store_port = StorePort::reserve().ok();

        for rank in 0..self.ranks {
            let setup = Setup {
                launcher: process::getpid(),
                terminal: terminal.as_ref().map(File::as_raw_fd),
                cpu: cpus.next(),
                mask: signals.original_mask(),
            };
            let mut command = Command::new(self.program);
            command
                .args(self.arguments)
                .env(settings::ID, &id)
                .env(settings::RANK, rank.to_string())
                .env(settings::SIZE, self.ranks.to_string())
                .env(internal::CHECKED, &checked)
                .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
                .process_group(0);
            pytorch::set_variables(&mut command, rank, self.ranks, store_port.as_ref());
            // SAFETY: `apply` only makes system calls.
            unsafe { command.pre_exec(move || setup.apply()) };
            match command.spawn() {
                Ok(child) => supervisor.adopt(Pid::from_child(&child)),
                Err(cause) => {
                    supervisor.fail(self.report_failed_start(rank, &cause));
                    break;
                }
            }
        }
        supervisor.run(&signals).context("cannot wait for the ranks")
    }

    /// Returns the status that a shell would give.
    fn report_failed_start(&self, rank: usize, cause: &io::Error) -> u8 {
        let program = self.program;
        let not_found = cause.kind() == io::ErrorKind::NotFound;
        let is_bare_name = program.file_name() == Some(program.as_os_str());
        let hint = match (not_found && program.is_file(), is_bare_name) {
            (false, _) => "",
            (true, true) => "; for a program in this folder, put ./ before its name",
            (true, false) => "; the file is there, but its interpreter is not",
        };
        say(format_args!("cannot start {program:?} as rank {rank}: {cause}{hint}"));
        if not_found { 127 } else { 126 }
    }
}

/// What a rank does between `fork` and `exec`.
struct Setup {
    launcher: Pid,
    terminal: Option<RawFd>,
    cpu: Option<usize>,
    mask: Mask,
}

impl Setup {
    fn apply(&self) -> io::Result<()> {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(self.launcher) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        if let Some(terminal) = self.terminal {
            // Outside the foreground group, reading the controlling terminal would stop the rank. A new
            // session would avoid that too, but would give each rank its own share of the scheduler.
            // SAFETY: this request has no argument.
            unsafe { libc::ioctl(terminal, libc::TIOCNOTTY) };
        }
        if let Some(cpu) = self.cpu {
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only)?;
        }
        self.mask.restore()
    }
}

/// The value of [`internal::CHECKED`] for a process that inherits this one's variables.
fn setting_names() -> OsString {
    let is_ours = |name: &OsString| name.as_encoded_bytes().to_ascii_uppercase().starts_with(b"OXCCL_");
    env::vars_os().map(|(name, _)| name).filter(is_ours).collect::<Vec<_>>().join(OsStr::new(","))
}

pub fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MAX_RANKS_PER_HOST).contains(ranks));
    ranks.ok_or_else(|| format!("a job has 1 to {MAX_RANKS_PER_HOST} ranks"))
}
