//! Waits for the ranks, forwards signals to them, and stops them all when one fails, unless told not to.

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fmt, io};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};

use super::reaper::Reaper;
use super::signals::{self, ENDING, Event, Signals};
use crate::say;

/// How long ranks have to notice a peer's failure by themselves, and report what they were doing.
const GRACE: Duration = Duration::from_secs(1);
/// How long they have to clean up after `SIGTERM`.
const TERM_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Failure {
    Exited(u8),
    Killed(i32),
}

impl Failure {
    fn of(status: WaitStatus) -> Option<Self> {
        let exited = status.exit_status().filter(|&code| code != 0).map(|code| Self::Exited(code as u8));
        exited.or(status.terminating_signal().map(Self::Killed))
    }

    fn exit_code(self) -> ExitCode {
        match self {
            Self::Exited(code) => code.into(),
            Self::Killed(signal) => (128 + signal as u8).into(),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(code) => write!(f, "exited with status {code}"),
            Self::Killed(signal) => write!(f, "was killed by {}", signals::describe(signal)),
        }
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Running,
    Grace { until: Instant },
    Terminated { until: Instant },
    Killed,
}

pub struct Supervisor {
    /// By rank. `None` once it has been reaped.
    ranks: Vec<Option<Pid>>,
    /// The ranks' process groups that still have members.
    groups: Vec<Pid>,
    reaper: Reaper,
    phase: Phase,
    /// The different ways in which ranks have failed, in order.
    failures: Vec<Failure>,
    /// The terminating signals that have been forwarded.
    forwarded: Vec<Signal>,
    keep_going: bool,
    has_any_succeeded: bool,
}

impl Supervisor {
    pub fn new(keep_going: bool) -> Result<Self> {
        // The ranks' orphans become our children, so that they can be waited for.
        process::set_child_subreaper(Some(process::getpid())).context("cannot become a subreaper")?;
        let reaper = Reaper::start()?;
        Ok(Self {
            ranks: vec![],
            groups: vec![],
            reaper,
            phase: Phase::Running,
            failures: vec![],
            forwarded: vec![],
            keep_going,
            has_any_succeeded: false,
        })
    }

    /// Adds the next rank, which leads a process group.
    pub fn adopt(&mut self, rank: Pid) {
        self.reaper.add(rank);
        self.ranks.push(Some(rank));
        self.groups.push(rank);
    }

    /// Stops the job, which will exit with `status`.
    pub fn fail(&mut self, status: u8) {
        self.failures.push(Failure::Exited(status));
        self.terminate();
    }

    pub fn run(mut self, signals: &Signals) -> io::Result<ExitCode> {
        self.wait(signals)?;
        if matches!(self.phase, Phase::Running) && !self.failures.is_empty() {
            // Stop whatever the failed ranks have left running.
            self.terminate();
            self.wait(signals)?;
        }
        self.reaper.finish();
        let is_survived = self.keep_going && self.has_any_succeeded && self.forwarded.is_empty();
        let first =
            self.failures.iter().find(|failure| !is_survived || matches!(failure, Failure::Exited(_)));
        if first == Some(&Failure::Killed(libc::SIGINT)) && self.forwarded.contains(&Signal::INT) {
            // A shell leaves its loop or script on Ctrl-C only if the command died of it.
            signals::raise(Signal::INT)?;
        }
        Ok(first.map_or(ExitCode::SUCCESS, |failure| failure.exit_code()))
    }

    fn wait(&mut self, signals: &Signals) -> io::Result<()> {
        while !self.is_over() {
            let deadline = match self.phase {
                Phase::Grace { until } | Phase::Terminated { until } => Some(until),
                Phase::Running if self.keep_going && self.ranks.contains(&None) => {
                    Some(Instant::now() + GRACE)
                }
                Phase::Running | Phase::Killed => None,
            };
            match (signals.next(deadline)?, self.phase) {
                (Event::Child(first), _) => self.reap(first)?,
                (Event::Signal(signal), _) => self.forward(signal)?,
                (Event::Deadline, Phase::Running) => self.resume_stragglers(),
                (Event::Deadline, Phase::Grace { .. }) => self.terminate(),
                (Event::Deadline, _) => self.kill(),
            }
        }
        Ok(())
    }

    /// Resumes the ranks if all that remain are stopped. A shrink may have left them out, and they would keep
    /// the job from ending.
    fn resume_stragglers(&self) {
        let peek = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if self
            .ranks
            .iter()
            .flatten()
            .all(|&pid| matches!(process::waitid(WaitId::Pid(pid), peek), Ok(Some(_))))
        {
            say("only stopped ranks are left: resuming them");
            self.send(Signal::CONT);
        }
    }

    /// As under a shell, a job that succeeds does not wait for what its ranks leave running.
    fn is_over(&self) -> bool {
        match self.phase {
            Phase::Running | Phase::Killed => self.ranks.iter().all(Option::is_none),
            Phase::Grace { .. } | Phase::Terminated { .. } => {
                self.groups.is_empty() && self.ranks.iter().all(Option::is_none)
            }
        }
    }

    fn reap(&mut self, first: Option<Pid>) -> io::Result<()> {
        // Reap the child that exited first. `wait` returns the oldest, which would blame rank 0 for a failure
        // that it only noticed.
        if let Some(Ok(Some((pid, status)))) =
            first.map(|pid| process::waitpid(Some(pid), WaitOptions::NOHANG))
        {
            self.note_exit(pid, status);
        }
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => self.note_exit(pid, status),
                Ok(None) | Err(Errno::CHILD) => break,
                Err(cause) => return Err(cause.into()),
            }
        }
        // Forget empty groups: an unrelated process may be given their ids.
        let is_empty = |group: &mut Pid| process::test_kill_process_group(*group).is_err();
        self.groups.extract_if(.., is_empty).for_each(|group| self.reaper.remove(group));
        Ok(())
    }

    fn note_exit(&mut self, pid: Pid, status: WaitStatus) {
        let Some(rank) = self.ranks.iter().position(|&rank| rank == Some(pid)) else { return };
        self.ranks[rank] = None;
        self.has_any_succeeded |= Failure::of(status).is_none();
        let is_new = |failure: &Failure| self.keep_going || !self.failures.contains(failure);
        let Some(failure) = Failure::of(status).filter(is_new) else { return };
        match self.phase {
            Phase::Running if self.keep_going => {}
            Phase::Running => self.phase = Phase::Grace { until: Instant::now() + GRACE },
            // The rank at fault can be slower to exit than one that it brought down.
            Phase::Grace { .. } => {}
            Phase::Terminated { .. } | Phase::Killed => return,
        }
        self.failures.push(failure);
        if !self.forwarded.iter().any(|signal| failure == Failure::Killed(signal.as_raw())) {
            say(format_args!("rank {rank} {failure}"));
        }
    }

    fn forward(&mut self, signal: Signal) -> io::Result<()> {
        self.send(signal);
        if ENDING.contains(&signal) {
            self.forwarded.push(signal);
            // A stopped rank would not act on it.
            self.send(Signal::CONT);
        } else if signal == Signal::TSTP {
            signals::raise(Signal::STOP)?;
        }
        Ok(())
    }

    fn terminate(&mut self) {
        // Many programs take a second `SIGTERM` as an order to skip their clean-up.
        if !self.forwarded.contains(&Signal::TERM) {
            self.send(Signal::TERM);
        }
        self.send(Signal::CONT);
        self.phase = Phase::Terminated { until: Instant::now() + TERM_TIMEOUT };
    }

    fn kill(&mut self) {
        say(format_args!("killing what still runs {} s after SIGTERM", TERM_TIMEOUT.as_secs()));
        self.send(Signal::KILL);
        self.phase = Phase::Killed;
    }

    fn send(&self, signal: Signal) {
        // A group may have emptied since the last look.
        self.groups.iter().for_each(|&group| _ = process::kill_process_group(group, signal));
    }
}
