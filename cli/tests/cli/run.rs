//! `oxccl run`: what ranks are given, and what happens when one fails.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use rustix::process::Signal;
use rustix::thread::sched_getaffinity;

use crate::support::*;

fn run_script(ranks: usize, text: &str) -> Finished {
    start(|command| command.args(script(ranks, text))).finish()
}

#[test]
fn ranks_get_their_numbers_and_one_fresh_id() {
    let job = || run_script(3, "echo $OXCCL_RANK $OXCCL_SIZE $OXCCL_ID").succeeds();
    let text = job();
    let id = text.split_whitespace().nth(2).unwrap();
    id.parse::<oxccl::UniqueId>().unwrap();
    assert_eq!(sorted_lines(&text), [0, 1, 2].map(|rank| format!("{rank} 3 {id}")));
    assert!(!job().contains(id));
}

#[test]
fn ranks_get_the_variables_of_torchrun() {
    let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT";
    let text = run_script(2, script).succeeds();
    let port: u16 = text.split_whitespace().last().unwrap().parse().unwrap();
    assert_eq!(sorted_lines(&text), [0, 1].map(|rank| format!("{rank} {rank} 2 2 127.0.0.1 {port}")));
}

#[test]
fn arguments_arrive_as_they_were_given() {
    let given: [&[u8]; 9] =
        [b"two words", b"'a' \"b\"", b"$HOME; `id` *", b"", b"-n", b"--", b"--help", b"a\nb\\", b"\xff"];
    for launcher in [&["run", "-n", "1", "--"][..], &["run", "-n1"]] {
        let mut job = start(|command| {
            command.args(launcher).args(["printf", "%s|"]).args(given.map(OsStr::from_bytes))
        });
        assert!(job.finish().status.success());
        assert_eq!(fs::read(job.path("stdout")).unwrap(), [&given.join(&b'|')[..], b"|"].concat());
    }
}

#[test]
fn only_rank_0_reads_stdin() {
    // Rank 0 reads last, so any other rank that could take the input would.
    let text = "[ $OXCCL_RANK = 0 ] && until [ -e 1 ] && [ -e 2 ]; do sleep 0.01; done
                echo \"$OXCCL_RANK:$(cat)\"; touch $OXCCL_RANK";
    let mut job = start(|command| command.args(script(3, text)).stdin(Stdio::piped()));
    job.child.stdin.take().unwrap().write_all(b"hello").unwrap();
    assert_eq!(sorted_lines(&job.finish().succeeds()), ["0:hello", "1:", "2:"]);
}

#[test]
fn a_bad_number_of_ranks_is_refused() {
    for ranks in ["0", "-1", "two", "1.5", &(oxccl::MAX_RANKS_PER_HOST + 1).to_string()] {
        oxccl(&format!("run -n {ranks} true"))
            .fails_saying_once(2, &format!("1 to {} ranks", oxccl::MAX_RANKS_PER_HOST));
    }
}

#[test]
fn a_program_that_cannot_start_is_named_once() {
    oxccl("run -n 4 no-such-program").fails_saying_once(127, "cannot start \"no-such-program\"");
    oxccl("run -n 4 stdout").fails_saying_once(127, "put ./ before its name");
    oxccl("run -n 4 ./stdout").fails_saying_once(126, "Permission denied");
}

#[test]
fn settings_are_complained_of_once() {
    for line in [
        &["run", "-n", "3", OXCCL, "info"][..],
        &["bench", "-n", "3", "-e8", "--iters=1"],
        &["bench", "-e8", "--iters=1"],
    ] {
        let with = |name, value| start(|command| command.args(line).env(name, value)).finish();
        with("OXCCL_TIMEOUT", "soon").fails_saying_once(1, "OXCCL_TIMEOUT");
        let warned = with("OXCCL_TIMOUT", "5s");
        assert_eq!(warned.stderr.matches("OXCCL_TIMOUT").count(), 1, "{}", warned.stderr);
        warned.succeeds();
    }
}

#[test]
fn a_failed_rank_is_named_and_gives_the_status() {
    for (ending, code, words) in
        [("exit 7", 7, "exited with status 7"), ("kill -9 $$", 137, "was killed by signal 9 (Killed)")]
    {
        let finished = run_script(3, &format!("[ $OXCCL_RANK = 2 ] && {ending}; exec sleep 300"));
        assert_eq!(
            (finished.status.code(), finished.stderr),
            (Some(code), format!("oxccl: rank 2 {words}\n"))
        );
    }
}

#[test]
fn a_rank_that_finishes_early_stops_nobody() {
    assert_eq!(run_script(2, "[ $OXCCL_RANK = 0 ] || { sleep 2; echo late; }").succeeds(), "late\n");
}

#[test]
fn the_first_to_fail_gives_the_status_even_if_the_launcher_was_slow_to_look() {
    let text = "echo $$ >pid$OXCCL_RANK; until [ -e go$OXCCL_RANK ]; do sleep 0.01; done; exit 1$OXCCL_RANK";
    let mut job = start(|command| command.args(script(2, text)));
    let ranks = [1, 0].map(|rank| (rank, job.pid_in(&format!("pid{rank}"))));
    job.signal(Signal::STOP);
    wait_until("the launcher to stop", || is_stopped(job.pid()));
    for (rank, pid) in ranks {
        fs::write(job.path(&format!("go{rank}")), "").unwrap();
        wait_until("the rank to exit", || is_dead(pid));
    }
    job.signal(Signal::CONT);
    let finished = job.finish();
    assert_eq!(finished.stderr, "oxccl: rank 1 exited with status 11\noxccl: rank 0 exited with status 10\n");
    assert_eq!(finished.status.code(), Some(11));
}

#[test]
fn a_failure_stops_stubborn_ranks_stopped_ranks_and_children() {
    let text = "case $OXCCL_RANK in
        0) sleep 300 & echo $! >orphan; until [ -e go ]; do sleep 0.01; done; exit 3;;
        1) trap '' TERM; sleep 300 & echo $! >stubborn_child; echo $$ >stubborn; wait;;
        2) trap 'echo cleaned up; exit' TERM; echo $$ >stopped; kill -STOP $$; sleep 300;;
        esac";
    let mut job = start(|command| command.args(script(3, text)));
    let pids = ["stopped", "orphan", "stubborn", "stubborn_child"].map(|name| job.pid_in(name));
    wait_until("rank 2 to stop", || is_stopped(pids[0]));
    fs::write(job.path("go"), "").unwrap();
    let finished = job.finish();
    finished.fails_saying_once(3, "rank 0 exited with status 3");
    assert_eq!(finished.stdout, "cleaned up\n");
    wait_until("all to die", || pids.into_iter().all(is_dead));
}

fn keep_going(ranks: usize, text: &str) -> Running {
    let [run, rest @ ..] = script(ranks, text);
    start(|command| command.args([&run, "--keep-going"]).args(rest))
}

#[test]
fn keeping_going_names_each_loss_and_leaves_nothing_of_it() {
    let text = "[ $OXCCL_RANK = 2 ] && { sleep 2; echo survived; exit; }
                sleep 300 & echo $! >orphan$OXCCL_RANK; kill -9 $$";
    let mut job = keep_going(3, text);
    let orphans = ["orphan0", "orphan1"].map(|name| job.pid_in(name));
    let finished = job.finish();
    let losses = [0, 1].map(|rank| format!("oxccl: rank {rank} was killed by signal 9 (Killed)"));
    assert_eq!(sorted_lines(&finished.stderr), losses);
    assert_eq!(finished.succeeds(), "survived\n");
    assert!(orphans.into_iter().all(is_dead));
}

#[test]
fn keeping_going_fails_if_a_rank_says_so_or_none_is_left() {
    let text = "case $OXCCL_RANK in 0) kill -9 $$;; 1) exit 7;; esac";
    assert_eq!(keep_going(3, text).finish().status.code(), Some(7));
    assert_eq!(keep_going(2, "kill -9 $$").finish().status.code(), Some(137));
}

#[test]
fn keeping_going_does_not_wait_for_ever_for_a_stopped_rank() {
    let text = "[ $OXCCL_RANK = 0 ] && kill -STOP $$ || sleep 2; echo $OXCCL_RANK";
    assert_eq!(keep_going(2, text).finish().succeeds(), "1\n0\n");
}

#[test]
fn ranks_are_pinned_only_on_request() {
    let cpus = sched_getaffinity(None).unwrap().count().min(4) as usize;
    let masks = |flag| {
        let text =
            oxccl(&format!("run -n {cpus} {flag} grep Cpus_allowed_list /proc/self/status")).succeeds();
        text.lines().map(|line| line.split_whitespace().nth(1).unwrap().to_owned()).collect::<HashSet<_>>()
    };
    let (own, free, pinned) = (fs::read_to_string("/proc/self/status").unwrap(), masks(""), masks("--pin"));
    assert!(free.iter().all(|mask| own.contains(&format!("Cpus_allowed_list:\t{mask}\n"))), "{free:?}");
    assert_eq!(pinned.iter().filter(|mask| mask.parse::<usize>().is_ok()).count(), cpus, "{pinned:?}");
}

#[test]
fn many_ranks_fit_in_the_usual_limit_on_descriptors() {
    let text = "ulimit -n 1024 && exec \"$0\" run -n 256 -- \"$0\" bench -d bf16 -b 1K -e 1K -w 0 --iters 1";
    let table = start_program("sh", |command| command.args(["-c", text, OXCCL])).finish().succeeds();
    assert!(table.contains("ranks: 256") && table.contains(": 0 OK"), "{table}");
}
