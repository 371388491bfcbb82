//! Runs the binary in a folder of its own, with a bound on every wait.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub const OXCCL: &str = env!("CARGO_BIN_EXE_oxccl");

const PATIENCE: Duration = Duration::from_secs(120);

/// A running `oxccl`, which is killed if the test ends first.
pub struct Running {
    pub child: Child,
    folder: TempDir,
}

pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Starts `program` with none of the caller's settings, and with its output in files.
pub fn start_program(program: &str, configure: impl FnOnce(&mut Command) -> &mut Command) -> Running {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| File::create(folder.path().join(name)).unwrap();
    let mut command = Command::new(program);
    command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path))).current_dir(&folder);
    command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr"));
    // SAFETY: it only makes system calls.
    unsafe {
        command.pre_exec(|| {
            // Tests that were started with `&` or `nohup` have these ignored.
            for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP, libc::SIGTSTP] {
                libc::signal(signal, libc::SIG_DFL);
            }
            Ok(())
        })
    };
    Running { child: configure(&mut command).spawn().unwrap(), folder }
}

pub fn start(configure: impl FnOnce(&mut Command) -> &mut Command) -> Running {
    start_program(OXCCL, configure)
}

/// Runs `oxccl` with the words of `line`.
pub fn oxccl(line: &str) -> Finished {
    start(|command| command.args(line.split_whitespace())).finish()
}

/// The arguments that run a shell script as `ranks` ranks.
pub fn script(ranks: usize, text: &str) -> [String; 7] {
    ["run", "-n", &ranks.to_string(), "--", "sh", "-c", text].map(String::from)
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }

    /// Waits for the file `name` to hold a process id.
    pub fn pid_in(&self, name: &str) -> Pid {
        wait_until(name, || self.read(name).ends_with('\n'));
        Pid::from_raw(self.read(name).trim().parse().unwrap()).unwrap()
    }

    pub fn finish(&mut self) -> Finished {
        wait_until("oxccl to exit", || self.child.try_wait().unwrap().is_some());
        Finished {
            status: self.child.wait().unwrap(),
            stdout: self.read("stdout"),
            stderr: self.read("stderr"),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    /// Returns standard output.
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert!(self.status.success(), "{}\n{}{}", self.status, self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn fails_saying_once(&self, code: i32, words: &str) {
        assert_eq!(
            (self.status.code(), self.stderr.matches(words).count()),
            (Some(code), 1),
            "{}",
            self.stderr
        );
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// The letter that `ps` shows, or `None` if there is no such process.
fn state(pid: Pid) -> Option<char> {
    fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?.rsplit_once(") ")?.1.chars().next()
}

pub fn is_stopped(pid: Pid) -> bool {
    state(pid) == Some('T')
}

pub fn is_dead(pid: Pid) -> bool {
    matches!(state(pid), None | Some('Z' | 'X'))
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}
