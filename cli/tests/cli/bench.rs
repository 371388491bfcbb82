//! `oxccl bench`.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::support::*;

const QUICK: &str = "-w 1 --iters 1 --no-limits";
const ENDLESS: &str = "bench -n 2 -b 8 -e 1M -i 8 --time 50ms";

fn document(flags: &str) -> Value {
    serde_json::from_str(&oxccl(&format!("bench {flags} --json -")).succeeds()).unwrap()
}

fn results(document: &Value) -> &[Value] {
    document["results"].as_array().unwrap()
}

fn rows(table: &str) -> Vec<Vec<&str>> {
    table
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split_whitespace().collect())
        .collect()
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let finished = oxccl(&format!("bench reduce -n 2 -b 1k -e 16KiB -f 4 -d Double -o MAX -r 1 {QUICK}"));
    assert_eq!(finished.stderr, "");
    let table = finished.succeeds();
    assert_eq!(rows(&table).len(), 3);
    for (row, (size, count)) in rows(&table).iter().zip([("1024", "128"), ("4096", "512"), ("16384", "2048")])
    {
        assert_eq!(row[..5], [size, count, "f64", "max", "1"]);
        assert_eq!((row.len(), row[8], row[12]), (14, "0", "0"));
        assert!(row[5].parse::<f64>().unwrap() > 0.0 && row[9].parse::<f64>().unwrap() > 0.0);
    }
    assert!(table.contains("# Out of bounds values : 0 OK\n"));
}

#[test]
fn every_collective_type_and_op_is_right() {
    // 4 integer widths with 2 signs and 10 ops, and 6 floats with 6.
    let (reductions, types) = (8 * 10 + 6 * 6, 14);
    for flags in ["-n 1", "-n 2 --windows", "-n 3", "-n 3 --windows"] {
        let document = document(&format!("all {flags} -d all -o all -b 30K -e 30K {QUICK}"));
        assert_eq!(results(&document).len(), 3 * reductions + 6 * types + 1, "{flags}");
        assert_eq!(
            (&document["wrong"], &document["windows"]),
            (&json!(0), &json!(flags.contains("windows")))
        );
    }
}

#[test]
fn results_stay_exact_with_many_ranks() {
    let document = document(&format!("-n 19 -d bf16,f8e5m2,i8,u64 -o all -b 2K -e 2K {QUICK}"));
    assert_eq!((results(&document).len(), &document["wrong"]), (32, &json!(0)));
}

#[test]
fn bandwidths_follow_nccl_tests() {
    let document = document(&format!("all -n 4 -r all -b 4K -e 4K {QUICK}"));
    assert_eq!((&document["format"], &document["ranks"]), (&json!(1), &json!(4)));
    assert_eq!(results(&document).len(), 4 * 4 + 6);
    for row in results(&document) {
        let (bytes, count, factor) = match row["collective"].as_str().unwrap() {
            "all-reduce" => (4096, 1024, 1.5),
            "reduce" | "broadcast" | "send-recv" => (4096, 1024, 1.0),
            "barrier" => (0, 0, 0.0),
            _ => (4096, 256, 0.75),
        };
        assert_eq!((&row["bytes"], &row["count"]), (&json!(bytes), &json!(count)));
        let figure = |name: &str| row["out_of_place"][name].as_f64().unwrap();
        let algbw = f64::from(bytes) / figure("time_us") / 1000.0;
        assert!((figure("algbw_gb_per_s") - algbw).abs() <= 1e-9 * algbw, "{row}");
        assert!((figure("busbw_gb_per_s") - factor * algbw).abs() <= 1e-9 * algbw, "{row}");
    }
}

#[test]
fn sizes_round_down_to_whole_blocks() {
    let document = document(&format!("all-gather -n 3 -b 0 -e 40 -i 5 {QUICK}"));
    assert!(results(&document).iter().map(|row| &row["bytes"]).eq(&[
        json!(0),
        json!(12),
        json!(24),
        json!(36)
    ]));
}

#[test]
fn each_named_size_has_a_row() {
    let document = document(&format!("all-gather -n 3 -d bf16 -s 1000,0,1,7KiB {QUICK}"));
    assert!(results(&document).iter().map(|row| row["bytes"].as_u64().unwrap()).eq([996, 0, 6, 7164]));
}

#[test]
fn one_placement_can_be_left_out() {
    for (flag, expected) in
        [("--in-place", [[false, true], [true, false]]), ("--out-of-place", [[true, false]; 2])]
    {
        let document = document(&format!("reduce,barrier -n 1 -e 8 {flag} {QUICK}"));
        let timed = |row: &Value| ["out_of_place", "in_place"].map(|placement| !row[placement].is_null());
        assert!(results(&document).iter().map(timed).eq(expected), "{flag}");
    }
}

#[test]
fn calls_are_timed_one_by_one_over_any_transport() {
    // The third has no memory in common, as across hosts.
    for setting in ["OXCCL_TRANSPORT=auto", "OXCCL_TRANSPORT=tcp", "OXCCL_HOST_ID=$OXCCL_RANK"] {
        let text = format!(
            "OXCCL_IFACE=lo {setting} exec \"$0\" bench all --per-call -s 5K --iters 3 -w 1 --json -"
        );
        let output = start(|command| command.args(script(3, &text)).arg(OXCCL)).finish().succeeds();
        let document: Value = serde_json::from_str(&output).unwrap();
        assert_eq!((&document["method"], &document["wrong"]), (&json!("per-call"), &json!(0)));
        assert!(results(&document).iter().all(|row| row["out_of_place"]["iterations"] == 3));
    }
}

#[test]
fn a_late_rank_holds_each_call_up_but_is_not_counted() {
    let start = Instant::now();
    let document = document("-n 2 -s 8 --late 400ms --in-place -w 0 --iters 3 --no-limits");
    assert!(start.elapsed() >= Duration::from_millis(1200));
    assert_eq!(document["late_us"], 400_000.0);
    assert!(results(&document)[0]["in_place"]["time_us"].as_f64().unwrap() < 400_000.0);
}

#[test]
#[ignore = "needs two CPUs"]
fn limits_are_shown_for_two_ranks_on_two_cpus() {
    let finished = oxccl("bench all -n 2 -s 8,1M --time 1ms -w 0 --out-of-place --json -");
    let table = finished.stderr.clone();
    let document: Value = serde_json::from_str(&finished.succeeds()).unwrap();
    assert!(document["round_trip_us"].as_f64().unwrap() > 0.0);
    assert!(table.contains("# a cache line's round trip: "));
    let mut bare_flags = 0.0;
    for (row, columns) in results(&document).iter().zip(rows(&table)) {
        let figure = |name: &str| row["out_of_place"][name].as_f64().unwrap();
        let (is_long, share) = (row["bytes"] == 1 << 20, figure("share_of_limit"));
        // A collective's short row comes just before its long one.
        bare_flags = if is_long { bare_flags } else { figure("limit_us") };
        assert!(0.0 < bare_flags && bare_flags <= figure("limit_us"), "{row}");
        assert!((share * figure("time_us") / figure("limit_us") - 1.0).abs() < 1e-9, "{row}");
        assert!(["own_gb_per_s", "peer_gb_per_s"].iter().all(|name| row["copies"][name].is_f64() == is_long));
        assert!((columns[16].parse::<f64>().unwrap() - 100.0 * share).abs() <= 0.51, "{columns:?}");
    }
}

#[test]
fn no_limits_are_shown_where_they_do_not_apply() {
    for (flags, transport) in [("-n 1", "auto"), ("-n 2 --no-pin", "auto"), ("-n 2", "tcp")] {
        let line = format!("bench {flags} -s 1K --iters 1 --json -");
        let settings = [("OXCCL_TRANSPORT", transport), ("OXCCL_IFACE", "lo")];
        let finished = start(|command| command.args(line.split(' ')).envs(settings)).finish();
        assert_eq!(rows(&finished.stderr)[0].len(), 14, "{flags}");
        let document: Value = serde_json::from_str(&finished.succeeds()).unwrap();
        assert!(
            document["round_trip_us"].is_null() && results(&document)[0]["in_place"]["limit_us"].is_null()
        );
    }
}

#[test]
fn calls_are_repeated_to_fill_the_time() {
    let figures = &document("-n 2 -e 8 --time 100ms")["results"][0]["in_place"];
    assert!(
        figures["iterations"].as_f64().unwrap() * figures["time_us"].as_f64().unwrap() > 49_000.0,
        "{figures}"
    );
}

#[test]
fn the_algorithm_shown_is_the_one_in_force() {
    for name in ["one_shot", "two_shot"] {
        let line = format!("bench -n 3 -b 64K -e 64K {QUICK}");
        let table =
            start(|command| command.args(line.split(' ')).env("OXCCL_ALGO", name)).finish().succeeds();
        assert_eq!(rows(&table)[0][13], name);
    }
}

#[test]
fn without_n_it_joins_the_launcher_or_starts_ranks() {
    let under_run = |flags: &str| {
        start(|command| command.args(["run", "-n", "3", OXCCL, "bench", "-e8"]).args(flags.split(' ')))
            .finish()
    };
    let table = under_run(QUICK).succeeds();
    assert!(table.contains("ranks: 3 ") && rows(&table).len() == 1, "{table}");
    under_run("-r 3").fails_saying_once(1, "root 3 is not among the 3 ranks");
    assert!(under_run("-n 20").stderr.contains("--iters"));
    assert!((2..=8).contains(&document(&format!("-e 8 {QUICK}"))["ranks"].as_u64().unwrap()));
}

#[test]
#[ignore = "needs two CPUs"]
fn two_ranks_are_pinned_on_two_cpus() {
    let cpus = std::thread::available_parallelism().unwrap().get();
    let pinned = |flags: &str| document(&format!("{flags} -e 8 {QUICK}"))["pinned"] == true;
    assert!(pinned("-n 1") && pinned("-n 2") && !pinned("-n 2 --no-pin"));
    // One more would be more ranks than a host can have.
    assert!(cpus >= oxccl::MAX_RANKS_PER_HOST || !pinned(&format!("-n {}", cpus + 1)));
}

#[test]
fn bad_requests_are_refused_before_any_output() {
    for (flags, code, words) in [
        ("-e 900T", 1, "GiB is available"),
        ("-b 18446744073709551615", 1, "GiB is available"),
        ("-b 2M -e 1M", 1, "is over the limit"),
        ("-e 1G -i 1", 1, "raise -i"),
        ("-e 2", 1, "raise -e"),
        ("-o xor", 1, "for integers"),
        ("broadcast -r 2", 1, "root 2 is not among the 2 ranks"),
        ("--json missing/out.json", 1, "cannot write \"missing/out.json\""),
        ("--json .", 1, "cannot write \".\""),
        ("-e big", 2, "a size such as"),
        ("-b -8", 2, "a size such as"),
        ("-s 8,,16", 2, "a size such as"),
        ("-s 8 -e 16", 2, "cannot be used with"),
        ("-s 900T", 1, "GiB is available"),
        ("--late soon", 2, "a duration such as"),
        ("--in-place --out-of-place", 2, "cannot be used with"),
        ("-f 1", 2, "2 or more"),
        ("-d f8", 2, "is not one of i8"),
        ("--iters 0", 2, "--iters <COUNT>"),
        ("shuffle", 2, "is not one of all-reduce"),
    ] {
        let finished = oxccl(&format!("bench -n 2 {flags}"));
        finished.fails_saying_once(code, words);
        assert_eq!(finished.stdout, "", "{flags}");
    }
}

#[test]
fn a_json_file_is_replaced_only_by_a_finished_run() {
    let folder = tempfile::tempdir().unwrap();
    let (path, old) = (folder.path().join("it's \"my\" run.json"), "old ".repeat(10_000));
    fs::write(&path, &old).unwrap();
    let bench = |line: &str| start(|command| command.args(line.split(' ')).arg("--json").arg(&path));

    let mut interrupted = bench(ENDLESS);
    wait_until("a row", || !rows(&interrupted.read("stdout")).is_empty());
    interrupted.signal(Signal::TERM);
    assert_eq!(interrupted.finish().status.code(), Some(143));
    assert_eq!(fs::read_to_string(&path).unwrap(), old);

    let table = bench(&format!("bench -n 2 -e 16 {QUICK}")).finish().succeeds();
    let document: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!((rows(&table).len(), results(&document).len()), (2, 2));
}

#[test]
fn json_that_finds_the_disk_full_goes_to_stderr() {
    let finished = oxccl(&format!("bench -n 2 -e 8 {QUICK} --json /dev/full"));
    finished.fails_saying_once(1, "No space left");
    finished.fails_saying_once(1, "\"results\": [");
}

#[test]
fn a_closed_stdout_ends_the_run_quietly() {
    let (reader, writer) = io::pipe().unwrap();
    let mut job =
        start(|command| command.args(ENDLESS.split(' ')).env("OXCCL_TIMEOUT", "60s").stdout(writer));
    assert!(BufReader::new(reader).lines().any(|line| !line.unwrap().starts_with('#')));
    let finished = job.finish();
    assert_eq!((finished.status.code(), &*finished.stderr), (Some(0), ""));
}

#[test]
fn a_closed_stdout_does_not_cut_the_json_short() {
    let (_, closed) = io::pipe().unwrap();
    let mut job =
        start(|command| command.args("bench -n 2 -e 64 --iters 1 --json out".split(' ')).stdout(closed));
    job.finish().succeeds();
    assert_eq!(results(&serde_json::from_str(&job.read("out")).unwrap()).len(), 4);
}

#[test]
fn a_killed_rank_fails_the_run() {
    kill_a_rank("");
    kill_a_rank("--per-call");
}

fn kill_a_rank(flags: &str) {
    let text = format!("echo $$ >pid$OXCCL_RANK; exec \"$0\" bench -e 1M -i 8 {flags}");
    let mut job = start(|command| command.args(script(2, &text)).arg(OXCCL));
    let victim = job.pid_in("pid1");
    wait_until("a row", || !rows(&job.read("stdout")).is_empty());
    // Held back, so that a slow machine cannot use up the grace.
    job.signal(Signal::STOP);
    kill_process(victim, Signal::KILL).unwrap();
    wait_until("rank 0's error", || job.read("stderr").contains("oxccl: rank 0: "));
    job.signal(Signal::CONT);
    let finished = job.finish();
    assert!(
        !finished.status.success() && finished.stderr.contains("rank 1 was killed by signal 9"),
        "{}",
        finished.stderr
    );
}
