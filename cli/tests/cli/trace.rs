//! `oxccl trace`.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use oxccl::{Communicator, Op, Settings};
use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::support::{Finished, oxccl, start, wait_until};

fn trace(folder: &Path) -> Finished {
    start(|command| command.arg("trace").arg(folder)).finish()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Three ranks make 20 all-reduces, and rank 1 comes 100 ms late to every other one.
fn record_a_late_rank(folder: &Path) {
    let mut settings = Settings::default();
    settings.set("OXCCL_TRACE", folder.to_str().unwrap()).unwrap();
    thread::scope(|scope| {
        for comm in Communicator::local_with(3, &settings).unwrap() {
            scope.spawn(move || {
                for call in 0..20 {
                    thread::sleep(Duration::from_millis(if comm.rank() == 1 && call % 2 == 1 {
                        100
                    } else {
                        0
                    }));
                    comm.all_reduce(&mut [1f32; 4096], Op::Sum).unwrap();
                }
            });
        }
    });
}

/// The start and the end of each slice called `name`, by rank.
fn slices(folder: &Path, name: &str) -> Vec<Vec<[f64; 2]>> {
    let timeline: Value = serde_json::from_slice(&fs::read(folder.join("trace.json")).unwrap()).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    let span = |event: &Value| {
        let [start, length] = ["ts", "dur"].map(|field| event[field].as_f64().unwrap());
        [start, start + length]
    };
    let of = |process: &Value| {
        events
            .iter()
            .filter(|event| event["pid"] == process["pid"] && event["name"] == name)
            .map(span)
            .collect()
    };
    events.iter().filter(|event| event["name"] == "process_name").map(of).collect()
}

#[test]
fn the_late_rank_is_named_even_if_its_clock_is_an_hour_behind() {
    let folder = tempfile::Builder::new().prefix("a \"folder\"").tempdir().unwrap();
    record_a_late_rank(folder.path());
    let path = &files(folder.path())[1];
    let mut file = fs::read(path).unwrap();
    let to_wall_clock = i64::from_le_bytes(file[32..40].try_into().unwrap()) - 3_600_000_000_000;
    file[32..40].copy_from_slice(&to_wall_clock.to_le_bytes());
    file[64..68].copy_from_slice(b"else");
    file[128..140].copy_from_slice(b"\"far\"\x1b\naway\0");
    fs::write(path, file).unwrap();

    let text = trace(folder.path()).succeeds();
    assert!(text.contains("3 ranks, 20 collectives in common\n  Rank 1 was latest: "), "{text}");
    assert!(text.contains("The clock of \"far\"  away was moved by 3600 s."), "{text}");
    let row: Vec<_> = text.lines().nth(3).unwrap().split_whitespace().collect();
    let total = row[2].parse::<f64>().unwrap() * if row[3] == "s" { 1000.0 } else { 1.0 };
    assert!(row[0] == "1" && row[1].parse::<u32>().unwrap() >= 10 && total > 500.0, "{text}");

    let calls = slices(folder.path(), "all_reduce");
    assert!(calls.len() == 3 && calls.iter().all(|calls| calls.len() == 20));
    for call in 0..20 {
        let last_start = calls.iter().map(|calls| calls[call][0]).fold(0.0, f64::max);
        assert!(calls.iter().all(|calls| calls[call][1] > last_start - 5000.0), "call {call}");
    }
    assert!(slices(folder.path(), "reduce").iter().all(|steps| steps.len() >= 20));
}

#[test]
fn killed_ranks_and_stray_files_do_not_stop_it() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = "bench -n 2 -b 16K -e 16K --time 100s".split(' ');
    let mut bench = start(|command| {
        command.args(arguments).env("OXCCL_TRACE", folder.path()).env("OXCCL_TRACE_SIZE", "8K")
    });
    let recording = || oxccl::trace::Recording::parse(&fs::read(files(folder.path()).get(1)?).unwrap()).ok();
    wait_until("the ring to fill", || recording().is_some_and(|recording| recording.is_partial));
    kill_process(rustix::process::Pid::from_raw(recording().unwrap().process as i32).unwrap(), Signal::KILL)
        .unwrap();
    bench.finish();
    fs::write(folder.path().join("empty.oxtrace"), "").unwrap();
    fs::write(folder.path().join("notes.txt"), "").unwrap();

    let Finished { status, stdout, stderr } = trace(folder.path());
    assert!(status.success() && stdout.contains("The trace of rank 1 breaks off"), "{stdout}{stderr}");
    assert!(stdout.contains("Only the last calls were kept"), "{stdout}");
    assert!(stderr.lines().count() == 1 && stderr.contains("empty.oxtrace\" is left out"), "{stderr}");
    assert!(slices(folder.path(), "all_reduce").iter().all(|calls| !calls.is_empty()));

    fs::remove_file(
        files(folder.path()).iter().find(|path| path.to_str().unwrap().ends_with("-0.oxtrace")).unwrap(),
    )
    .unwrap();
    assert!(trace(folder.path()).stdout.contains("There is no trace of rank 0."));
}

#[test]
fn a_folder_with_no_trace_and_one_that_cannot_be_written_are_named() {
    oxccl("trace .").fails_saying_once(1, "\".\" has no .oxtrace file; run the job with OXCCL_TRACE");
    oxccl("trace nowhere").fails_saying_once(1, "cannot read \"nowhere\": No such file");
    let bench =
        start(|command| command.args("bench -n 1 -e 8 --iters 1".split(' ')).env("OXCCL_TRACE", "stdout/x"))
            .finish();
    assert!(
        bench.status.success() && bench.stderr.contains("rank 0 writes no trace to \"stdout/x\""),
        "{}",
        bench.stderr
    );
}
