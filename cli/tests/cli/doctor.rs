//! `oxccl doctor`, and the log of slow links.

use std::process::Command;

use oxccl_testkit::hosts::Hosts;

use crate::support::{OXCCL, oxccl, script, start};

fn findings(text: &str) -> Vec<&str> {
    text.split_once("Findings\n").expect(text).1.lines().map(str::trim).collect()
}

/// A busy machine makes outliers of its own.
fn is_about_speed(finding: &&str) -> bool {
    finding.starts_with("the latency") || finding.starts_with("the bandwidth")
}

#[test]
fn one_host_is_described_and_its_ranks_are_timed() {
    let doctor = oxccl("doctor -n 3");
    let text = &doctor.stdout;
    assert!(
        text.starts_with(&format!("3 ranks on 1 host\n  version     oxccl {}", oxccl::VERSION)),
        "{text}"
    );
    for topic in ["kernel", "transport   shared memory", "interfaces", "libfabric", "limits      ulimit -n"] {
        assert!(text.contains(&format!("\n  {topic}")), "{topic}: {text}");
    }
    let rows: Vec<_> = text.lines().filter(|line| line.starts_with("      2 ")).collect();
    for row in &rows {
        let cells: Vec<_> = row.split([' ', '*']).filter(|cell| !cell.is_empty()).collect();
        assert!(
            cells[1..3].iter().all(|cell| cell.parse::<f64>().unwrap() > 0.0) && cells[3] == "-",
            "{row}"
        );
    }
    assert_eq!(rows.len(), 2, "{text}");
    assert_eq!(doctor.status.success(), findings(text) == ["none"]);
}

#[test]
fn a_host_that_differs_or_falls_short_is_named() {
    let text = format!(
        "export OXCCL_HOST_ID=$OXCCL_RANK; [ $OXCCL_RANK != 1 ] || {{ ulimit -n 100; export OXCCL_SPIN=2ms; }}; exec '{OXCCL}' doctor"
    );
    let doctor = start(|command| command.args(script(3, &text))).finish();
    assert!(
        doctor.stdout.starts_with("3 ranks on 3 hosts\n") && doctor.stdout.contains("transport   tcp"),
        "{}",
        doctor.stdout
    );
    let findings: Vec<_> =
        findings(&doctor.stdout).into_iter().filter(|finding| !is_about_speed(finding)).collect();
    let [limits, settings, shortfall] = findings[..] else { panic!("{findings:?}") };
    assert!(limits.starts_with("limits: \"ulimit -n 100, ") && limits.contains("(rank 1), but"), "{limits}");
    assert!(
        settings.starts_with("settings: \"OXCCL_SPIN=2 ms\" on ") && settings.ends_with("(rank 0)"),
        "{settings}"
    );
    assert!(shortfall.ends_with("(rank 1): ulimit -n is 100, and this job may need 132"), "{shortfall}");
    assert_eq!(doctor.status.code(), Some(1));
}

#[test]
#[ignore = "needs root, ip and tc"]
fn across_hosts_the_doctor_and_the_log_point_at_a_delayed_link() {
    let hosts = Hosts::plan(4).build();
    let shape = "qdisc add dev eth0 root tbf rate 2mbit burst 4k latency 10s".split(' ');
    assert!(hosts.run(2, || Command::new("tc").args(shape).status().unwrap().success()));
    let start_rank = |rank: usize| {
        start(|command| {
            hosts.place(rank, command);
            command.env("OXCCL_ADDR", format!("{}:29500", hosts.ip(0))).env("OXCCL_SECRET", "test");
            command.env("OXCCL_RANK", rank.to_string()).env("OXCCL_SIZE", "4");
            command.env("OXCCL_SLOW_LINK", "150ms").arg("doctor")
        })
    };
    let ranks = [0, 1, 2, 3].map(start_rank).map(|mut rank| rank.finish());

    let text = &ranks[0].stdout;
    let names_it = |finding: &&str| {
        finding.starts_with("the bandwidth of every link from rank 2 (") && finding.contains("at best 0.")
    };
    assert!(findings(text).iter().any(names_it), "{text}");
    for rank in [0, 1, 3] {
        let line = format!("slow link: on rank {rank}, a receive of 65536 bytes from rank 2 took ");
        let log = &ranks[rank].stderr;
        let (_, rest) = log.split_once(&line).expect(log);
        let figures: Vec<u64> =
            rest.lines().next().unwrap().split(' ').filter_map(|word| word.parse().ok()).collect();
        let [duration, last, longest, total, polls] = figures[..] else { panic!("{rest}") };
        assert!(last <= longest && longest <= total && total <= duration && polls > 10, "{rest}");
        assert!(
            !log.lines().any(|line| line.contains(" 65536 bytes from") && !line.contains("from rank 2")),
            "{log}"
        );
    }
}

#[test]
fn a_starved_rank_shows_in_its_longest_gap() {
    let arguments = "bench all-gather -n 2 -b 1M -e 1M --time 100s".split(' ');
    let folder = tempfile::tempdir().unwrap();
    let bench = start(|command| {
        command
            .args(arguments)
            .env("OXCCL_TRANSPORT", "tcp")
            .env("OXCCL_SLOW_LINK", "400ms")
            .env("OXCCL_TRACE", folder.path())
    });
    let mut process = None;
    crate::support::wait_until("the calls to start", || {
        let files = std::fs::read_dir(folder.path())
            .unwrap()
            .map(|entry| std::fs::read(entry.unwrap().path()).unwrap());
        let busy = files
            .flat_map(|file| oxccl::trace::Recording::parse(&file))
            .find(|rank| rank.rank == 1 && rank.calls.len() > 40);
        process = busy.and_then(|rank| rustix::process::Pid::from_raw(rank.process as i32));
        process.is_some()
    });
    // It may be stopped between two calls, or inside a poll.
    crate::support::wait_until("a gap to be logged", || {
        for signal in [rustix::process::Signal::STOP, rustix::process::Signal::CONT] {
            rustix::process::kill_process(process.unwrap(), signal).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(
                if signal == rustix::process::Signal::STOP { 500 } else { 50 },
            ));
        }
        let longest = |line: &str| line.split_once("longest ")?.1.split(' ').next()?.parse::<u64>().ok();
        bench.read("stderr").lines().any(|line| line.contains("on rank 1,") && longest(line) > Some(400_000))
    });
}
