//! `oxccl run`: signals and terminals.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use rustix::process::{self, Pid, Signal, kill_process, kill_process_group};
use rustix::pty::{self, OpenptFlags};

use crate::support::*;

/// Notes each signal in a file, until it gets `SIGTERM`.
const LISTENER: &str =
    "for name in INT HUP QUIT USR1 USR2 WINCH; do trap \"echo $name >>log$OXCCL_RANK\" $name; done
    trap 'echo TERM >>log$OXCCL_RANK; exit 0' TERM
    ulimit -c 0; echo $$ >pid$OXCCL_RANK; while :; do sleep 0.02; done";

const SLEEPER: &str = "echo $$ >pid$OXCCL_RANK; exec sleep 300";

fn two_ranks(job: &Running) -> [Pid; 2] {
    ["pid0", "pid1"].map(|name| job.pid_in(name))
}

#[track_caller]
fn wait_for_logs(job: &Running, expected: &str) {
    for name in ["log0", "log1"] {
        wait_until(expected, || job.read(name).len() >= expected.len());
        assert_eq!(job.read(name), expected);
    }
}

/// Starts `oxccl` in the foreground of a new terminal, and returns the end at which a user sits.
fn start_on_terminal(configure: impl FnOnce(&mut Command) -> &mut Command) -> (Running, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let user = pty::openpt(flags).unwrap();
    pty::unlockpt(&user).unwrap();
    let name = pty::ptsname(&user, Vec::new()).unwrap();
    let terminal = rustix::fs::open(name, flags.into(), rustix::fs::Mode::empty()).unwrap();
    let job = start(|command| {
        configure(command).stderr(terminal.try_clone().unwrap()).stdin(terminal);
        // SAFETY: it only makes system calls, and standard input is open.
        unsafe {
            command.pre_exec(|| {
                process::setsid()?;
                Ok(process::ioctl_tiocsctty(BorrowedFd::borrow_raw(0))?)
            })
        }
    });
    (job, user.into())
}

/// Checks that the signal `name` which `send` causes reaches ranks through the launcher alone. Two at
/// once would merge, so the launcher is held back until the ranks have shown that they have had none.
fn assert_arrives_once(mut job: Running, name: &str, send: impl FnOnce(&Running)) {
    let ranks = two_ranks(&job);
    job.signal(Signal::STOP);
    wait_until("the launcher to stop", || is_stopped(job.pid()));
    send(&job);
    ranks.into_iter().for_each(|rank| kill_process(rank, Signal::WINCH).unwrap());
    wait_for_logs(&job, "WINCH\n");
    job.signal(Signal::CONT);
    wait_for_logs(&job, &format!("WINCH\n{name}\n"));
    job.signal(Signal::TERM);
    job.finish().succeeds();
    wait_for_logs(&job, &format!("WINCH\n{name}\nTERM\n"));
}

#[test]
fn each_signal_is_forwarded_and_ranks_decide_what_it_means() {
    use Signal as S;
    let mut job = start(|command| command.args(script(2, LISTENER)));
    two_ranks(&job);
    let mut expected = String::new();
    let signals = [S::INT, S::HUP, S::QUIT, S::USR1, S::USR2, S::WINCH, S::TERM];
    for (signal, name) in signals.into_iter().zip("INT HUP QUIT USR1 USR2 WINCH TERM".split(' ')) {
        job.signal(signal);
        expected += &format!("{name}\n");
        wait_for_logs(&job, &expected);
    }
    job.finish().succeeds();
}

#[test]
fn a_signal_for_the_whole_group_arrives_once() {
    let job = start(|command| command.args(script(2, LISTENER)).process_group(0));
    assert_arrives_once(job, "USR1", |job| kill_process_group(job.pid(), Signal::USR1).unwrap());
}

#[test]
fn ctrl_c_arrives_once() {
    let (job, mut user) = start_on_terminal(|command| command.args(script(2, LISTENER)));
    assert_arrives_once(job, "INT", |_| {
        user.write_all(b"\x03").unwrap();
        // The terminal echoes it after it has sent the signal.
        user.read_exact(&mut [0; 2]).unwrap();
    });
}

#[test]
fn ctrl_c_that_kills_the_ranks_kills_the_launcher_too() {
    let (mut job, mut user) = start_on_terminal(|command| command.args(script(2, SLEEPER)));
    let ranks = two_ranks(&job);
    user.write_all(b"\x03").unwrap();
    assert_eq!(job.finish().status.signal(), Some(libc::SIGINT));
    assert!(ranks.into_iter().all(is_dead));
}

#[test]
fn rank_0_can_read_the_terminal() {
    let text = "if [ -t 0 ]; then read -r line; echo $OXCCL_RANK $line; fi";
    let (mut job, mut user) = start_on_terminal(|command| command.args(script(2, text)));
    user.write_all(b"hello\n").unwrap();
    assert_eq!(job.finish().succeeds(), "0 hello\n");
}

#[test]
fn bench_shows_progress_on_a_terminal() {
    let (mut job, mut user) =
        start_on_terminal(|command| command.args("bench -n 2 -e 16 --iters 1".split(' ')));
    assert!(!job.finish().succeeds().contains("[1/2]"));
    let mut shown = Vec::new();
    // It ends with an error, since the other end has closed.
    let _ = user.read_to_end(&mut shown);
    let expected = "[1/2] all-reduce, 8 bytes\r\x1b[2K[2/2] all-reduce, 16 bytes\r\x1b[2K";
    assert_eq!(String::from_utf8_lossy(&shown), expected);
}

#[test]
fn a_rank_that_cleans_up_after_a_forwarded_sigterm_gets_no_second() {
    let text = "[ $OXCCL_RANK = 1 ] && trap 'echo TERM' TERM
        echo $$ >pid$OXCCL_RANK; while :; do sleep 0.02; done";
    let mut job = start(|command| command.args(script(2, text)));
    two_ranks(&job);
    job.signal(Signal::TERM);
    let finished = job.finish();
    assert_eq!((finished.status.code(), &*finished.stdout), (Some(143), "TERM\n"));
}

#[test]
fn the_job_stops_and_continues_as_one() {
    let job = start(|command| command.args(script(2, SLEEPER)));
    let [first, second] = two_ranks(&job);
    let all = [first, second, job.pid()];
    job.signal(Signal::TSTP);
    wait_until("all to stop", || all.into_iter().all(is_stopped));
    job.signal(Signal::CONT);
    wait_until("all to continue", || !all.into_iter().any(is_stopped));
}

#[test]
fn ranks_and_their_children_die_with_a_killed_launcher() {
    let text = "trap '' TERM HUP; sleep 300 & echo $! >child$OXCCL_RANK; echo $$ >pid$OXCCL_RANK; wait";
    let job = start(|command| command.args(script(2, text)).process_group(0));
    let pids = ["pid0", "pid1", "child0", "child1"].map(|name| job.pid_in(name));
    // The launcher has started every rank once it forwards a signal.
    job.signal(Signal::TSTP);
    wait_until("the launcher to stop", || is_stopped(job.pid()));
    kill_process_group(job.pid(), Signal::KILL).unwrap();
    wait_until("all to die", || pids.into_iter().all(is_dead));
}

#[test]
fn ranks_get_the_signal_state_that_the_launcher_got() {
    let text =
        "trap '' HUP; show='grep ^Sig[BI] /proc/self/status'; set -f; $show; exec \"$0\" run -n 1 $show";
    let shown = start_program("sh", |command| command.args(["-c", text, OXCCL])).finish().succeeds();
    let (direct, launched) = shown.split_at(shown.len() / 2);
    assert!(direct.contains("SigBlk") && direct == launched, "{shown}");
}
