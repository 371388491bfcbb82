//! The processes of a job, as the test sees them.

use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_testkit::hosts::Hosts;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus};
use tempfile::TempDir;

use crate::Rank;
use crate::events::{self, Events};

/// A job that has started. Every wait fails the test at the job's deadline. Dropping it kills the
/// ranks and whatever they have forked, and shows their output if the test is failing.
pub struct Running {
    /// Reaped only on drop, so that their ids stay theirs.
    children: Vec<Child>,
    /// The ranks whose ends the supervisor has seen, and judges itself.
    claimed: Vec<usize>,
    deadline: Instant,
    events: Events,
    hosts: Option<Hosts>,
    _folder: TempDir,
}

impl Running {
    pub(crate) fn new(limit: Duration, hosts: Option<Hosts>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (deadline, events) = (Instant::now() + limit, Events::new(folder.path()));
        Self { children: Vec::new(), claimed: Vec::new(), deadline, events, hosts, _folder: folder }
    }

    pub(crate) fn spawn(&mut self, mut command: Command) {
        let log = File::create(self.log(self.size())).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).process_group(0);
        // SAFETY: the hook makes one system call. It ends the rank even if the test is killed.
        unsafe { command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
        self.children.push(command.spawn().unwrap());
    }

    pub fn size(&self) -> usize {
        self.children.len()
    }

    pub fn hosts(&self) -> &Hosts {
        self.hosts.as_ref().expect("the job was started on hosts")
    }

    pub fn pid(&self, rank: usize) -> Pid {
        Pid::from_child(&self.children[rank])
    }

    /// See [`Rank::folder`].
    pub fn folder(&self) -> &Path {
        self.events.folder()
    }

    /// What the rank has written so far, to standard output and standard error.
    pub fn output(&self, rank: usize) -> String {
        String::from_utf8_lossy(&fs::read(self.log(rank)).unwrap_or_default()).into_owned()
    }

    /// Tells the ranks of an event. It stays signalled.
    pub fn signal(&self, event: &str) {
        self.signal_with(event, "");
    }

    /// Like [`signal`](Self::signal), with text for those who wait.
    pub fn signal_with(&self, event: &str, text: &str) {
        self.events.signal(event, text);
    }

    /// The text of an event, if it has been signalled.
    pub fn heard(&self, event: &str) -> Option<String> {
        self.events.text(event)
    }

    /// Waits for an event, and returns its text.
    pub fn wait_for(&self, event: &str) -> String {
        self.wait_until(event, || {
            let all_have_ended = (0..self.size()).all(|rank| self.status(rank).is_some());
            let text = self.events.text(event);
            assert!(text.is_some() || !all_have_ended, "the job ended with no {event:?}");
            text
        })
    }

    /// Polls `attempt` until it gives a value.
    pub fn wait_until<T>(&self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        events::poll(|| {
            let value = attempt();
            assert!(value.is_some() || Instant::now() < self.deadline, "the deadline came before {what:?}");
            value
        })
    }

    /// How the rank ended, or `None` while it lives.
    pub fn status(&self, rank: usize) -> Option<ExitStatus> {
        let change = self.peek(rank, WaitIdOptions::EXITED)?;
        change.exit_status().map(|code| code << 8).or(change.terminating_signal()).map(ExitStatus::from_raw)
    }

    /// Waits for the rank to end. Whether it ended well is then the caller's to judge.
    pub fn wait(&mut self, rank: usize) -> ExitStatus {
        self.claimed.push(rank);
        self.wait_until(&format!("the end of rank {rank}"), || self.status(rank))
    }

    /// Waits for every rank, and fails as soon as one does that was neither killed nor waited for.
    /// The job does this itself after the supervisor, who needs it only to read the whole output.
    pub fn finish(&self) {
        let has_ended = |rank| {
            let Some(status) = self.status(rank) else { return false };
            assert!(status.success() || self.claimed.contains(&rank), "rank {rank} failed: {status}");
            let has_entered = self.events.text(&Rank::entered(rank)).is_some();
            assert!(has_entered || status.signal().is_some(), "rank {rank} never reached its closure");
            true
        };
        self.wait_until("the end of the job", || {
            ((0..self.size()).filter(|&rank| has_ended(rank)).count() == self.size()).then_some(())
        });
    }

    /// Acts while all ranks [`pause`](Rank::pause) at `place`.
    pub fn at<T>(&self, place: &str, act: impl FnOnce() -> T) -> T {
        for rank in 0..self.size() {
            self.wait_for(&format!("{place} {rank}"));
        }
        let result = act();
        self.signal(place);
        result
    }

    #[track_caller]
    pub fn assert_logged(&self, rank: usize, phrase: &str) {
        self.finish();
        assert!(self.output(rank).contains(phrase), "rank {rank} did not log {phrase:?}");
    }

    pub fn send_signal(&self, rank: usize, signal: Signal) {
        process::kill_process(self.pid(rank), signal).unwrap();
    }

    /// Returns once the rank is dead. Its own children live on, until the job ends.
    pub fn kill(&mut self, rank: usize) {
        self.send_signal(rank, Signal::KILL);
        assert_eq!(self.wait(rank).signal(), Some(libc::SIGKILL), "rank {rank} ended before it was killed");
    }

    /// Returns once all of the rank's threads have stopped.
    pub fn stop(&self, rank: usize) {
        self.send_signal(rank, Signal::STOP);
        self.wait_until_stopped(rank);
    }

    /// For a rank that stops itself.
    pub fn wait_until_stopped(&self, rank: usize) {
        let what = format!("the stop of rank {rank}");
        let change =
            self.wait_until(&what, || self.peek(rank, WaitIdOptions::STOPPED | WaitIdOptions::EXITED));
        assert!(change.stopped(), "rank {rank} ended before it stopped");
    }

    /// Waits until no rank's thread of this name has work, however busy the machine is.
    pub fn wait_until_idle(&self, thread: &str) {
        let is_busy = |rank| {
            let tasks = fs::read_dir(format!("/proc/{}/task", self.pid(rank).as_raw_nonzero())).unwrap();
            let mut states = tasks.flat_map(|task| fs::read_to_string(task.ok()?.path().join("stat")).ok());
            states.any(|state| {
                state.split_once(&format!("({thread}) ")).is_some_and(|(_, it)| !it.starts_with('S'))
            })
        };
        // Twice, since one may wake another that has been looked at.
        let is_idle = || !(0..self.size()).chain(0..self.size()).any(is_busy);
        self.wait_until(&format!("rest in {thread}"), || is_idle().then_some(()));
    }

    pub fn resume(&self, rank: usize) {
        self.send_signal(rank, Signal::CONT);
    }

    fn peek(&self, rank: usize, changes: WaitIdOptions) -> Option<WaitIdStatus> {
        let options = changes | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        process::waitid(WaitId::Pid(self.pid(rank)), options).unwrap()
    }

    fn log(&self, rank: usize) -> PathBuf {
        self.folder().join(format!("rank {rank}.log"))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        for rank in 0..self.size() {
            if thread::panicking() {
                let state = self.status(rank).map_or("still running".into(), |status| status.to_string());
                eprintln!("---- rank {rank} of {} ({state})\n{}", self.size(), self.output(rank).trim());
            }
        }
        for rank in 0..self.size() {
            let _ = process::kill_process_group(self.pid(rank), Signal::KILL);
        }
        for child in &mut self.children {
            // It may have left its group.
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
