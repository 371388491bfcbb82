//! A small process that kills the ranks' process groups if the launcher is killed.
//!
//! The kernel does that for the ranks themselves, but the real work is often in the child of a script.
//! The reaper reads lines of `+GROUP` and `-GROUP`, and acts when the pipe closes with no `done`.

use std::collections::HashSet;
use std::env;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};

pub const COMMAND: &str = "reaper";
const DONE: &str = "done";

pub struct Reaper(Child);

impl Reaper {
    pub fn start() -> Result<Self> {
        let spawn = |program| {
            Command::new(program)
                .arg(COMMAND)
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .process_group(0)
                .spawn()
        };
        env::current_exe().and_then(spawn).map(Self).context("cannot start the process that guards the ranks")
    }

    pub fn add(&mut self, group: Pid) {
        self.send_line(&format!("+{}", group.as_raw_pid()));
    }

    pub fn remove(&mut self, group: Pid) {
        self.send_line(&format!("-{}", group.as_raw_pid()));
    }

    pub fn finish(mut self) {
        self.send_line(DONE);
        let _ = self.0.wait();
    }

    /// The job goes on without a reaper that someone has killed.
    fn send_line(&mut self, line: &str) {
        if let Some(pipe) = &mut self.0.stdin {
            let _ = pipe.write_all(format!("{line}\n").as_bytes());
        }
    }
}

pub fn main() -> ExitCode {
    // Killing group 1 would mean every process.
    let parse = |number: &str| number.parse().ok().filter(|&number| number > 1).and_then(Pid::from_raw);
    let mut groups = HashSet::new();
    for line in io::stdin().lines().map_while(Result::ok) {
        if let Some(group) = line.strip_prefix('+').and_then(parse) {
            groups.insert(group);
        } else if let Some(group) = line.strip_prefix('-').and_then(parse) {
            groups.remove(&group);
        } else if line == DONE {
            groups.clear();
        }
    }
    groups.into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
    ExitCode::SUCCESS
}
