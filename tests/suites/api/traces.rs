//! What ranks record, and reading it back.

use std::path::Path;
use std::{fs, thread};

use oxccl::trace::{Lane, Outcome, Recording};
use oxccl::{Communicator, Op, Settings};

/// Written by two ranks that made the calls of `record`. It must open in every release.
const FORMAT_1: &[u8] = include_bytes!("../../data/format-1.oxtrace");

fn on_two_ranks(folder: &Path, body: impl Fn(&Communicator) + Sync) -> [Vec<u8>; 2] {
    let mut settings = Settings::default();
    settings.set("OXCCL_TRACE", folder.to_str().unwrap()).unwrap();
    settings.set("OXCCL_TRACE_SIZE", "4K").unwrap();
    let ranks = Communicator::local_with(2, &settings).unwrap();
    thread::scope(|scope| ranks.iter().for_each(|comm| _ = scope.spawn(|| body(comm))));
    drop(ranks);
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    <[_; 2]>::try_from(paths).unwrap().map(|path| fs::read(path).unwrap())
}

fn record() -> [Vec<u8>; 2] {
    on_two_ranks(&tempfile::tempdir().unwrap().path().join("A New Folder"), |comm| {
        comm.all_reduce(&mut [1f32; 100], Op::Max).unwrap();
        let mut word = [0i64];
        if comm.rank() == 0 { comm.send(word, 1) } else { comm.recv(&mut word, 0) }.unwrap();
        comm.barrier().unwrap();
        comm.all_gather(&mut vec![0u8; 2 + 2 * comm.rank()]).unwrap_err();
    })
}

#[test]
fn calls_and_their_steps_are_recorded_now_as_in_format_1() {
    let [_, fresh] = record();
    for file in [&fresh[..], FORMAT_1] {
        let Recording { rank, size, is_closed, is_partial, calls, .. } = Recording::parse(file).unwrap();
        assert_eq!((rank, size, is_closed, is_partial), (1, 2, true, false));
        let summary: Vec<_> =
            calls.iter().map(|call| (call.lane, call.number, &*call.description, call.outcome)).collect();
        assert_eq!(
            summary,
            [
                (Lane::Collectives, 1, "all_reduce(count=100, type=f32, op=max)", Outcome::Succeeded),
                (Lane::ReceivesFrom(0), 1, "recv(count=1, type=i64, from=0)", Outcome::Succeeded),
                (Lane::Collectives, 2, "barrier", Outcome::Succeeded),
                (Lane::Collectives, 3, "all_gather(count=2, type=u8)", Outcome::Failed),
            ]
        );
        let steps: Vec<_> = calls[0].steps.iter().map(|step| (step.name, step.bytes)).collect();
        assert_eq!(steps, [("copy", 400), ("wait for peers", 0), ("reduce", 400)]);
        let times = |call: &oxccl::trace::Call| {
            [vec![call.start], call.steps.iter().map(|step| step.end).collect(), vec![call.end]].concat()
        };
        assert!(calls.iter().flat_map(times).is_sorted());
        // It is the wall clock's time, after 2020.
        assert!((1_600_000_000..4_000_000_000).contains(&(calls[0].start / 1_000_000_000)));
    }
}

#[test]
fn a_long_run_keeps_its_last_calls_in_the_same_room() {
    let [file, _] = on_two_ranks(tempfile::tempdir().unwrap().path(), |comm| {
        (0..1000).for_each(|_| comm.barrier().unwrap())
    });
    let Recording { is_partial, calls, .. } = Recording::parse(&file).unwrap();
    assert!(is_partial && file.len() == 4096 && calls.len() > 25);
    assert!(calls.iter().map(|call| call.number).eq(1001 - calls.len() as u64..=1000));
    assert!(calls.iter().all(|call| call.outcome == Outcome::Succeeded));
}

#[test]
fn a_file_that_is_cut_anywhere_gives_what_it_has_or_says_why_not() {
    let mut most = 0;
    for length in 0..FORMAT_1.len() {
        match Recording::parse(&FORMAT_1[..length]) {
            Ok(recording) => {
                assert!(length >= 256 && recording.calls.len() >= most);
                most = recording.calls.len();
            }
            Err(error) => assert!(length < 256 && error.message().contains("cut short"), "{length}: {error}"),
        }
    }
    assert_eq!(most, 4);
}

#[test]
fn other_files_are_refused_by_name() {
    let changed = |at: usize, byte| [&FORMAT_1[..at], &[byte], &FORMAT_1[at + 1..]].concat();
    for (file, words) in [
        (changed(0, b'{'), "not a trace"),
        (changed(8, 2), "it has format 2, and this version of oxccl reads format 1"),
        (changed(24, 2), "damaged"),
        (changed(47, 1), "damaged"),
        (vec![0; oxccl::trace::MAX_BYTES + 1], "at most 1 GiB"),
    ] {
        assert!(Recording::parse(&file).unwrap_err().message().contains(words), "{words}");
    }
}
