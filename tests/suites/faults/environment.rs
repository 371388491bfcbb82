//! Settings from the environment, and where messages go.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc;

use oxccl::{Communicator, ErrorKind, Settings, settings};
use oxccl_tests::process::Listener;
use oxccl_tests::{Job, Rank};
use tracing::Level;

use crate::{assert_fails, assert_works};

fn job_with(variables: &[(&str, &str)]) -> Job {
    variables.iter().fold(Job::new(1), |job, (name, value)| job.env(name, value))
}

/// What `body` writes to standard error. It must write nothing to standard output.
fn logged_by(rank: &Rank, body: impl FnOnce()) -> String {
    let streams = [libc::STDOUT_FILENO, libc::STDERR_FILENO];
    let paths = streams.map(|stream| rank.folder().join(stream.to_string()));
    // SAFETY: the standard streams stay open throughout, and the copies are this function's own.
    unsafe {
        let saved = streams.map(|stream| libc::dup(stream));
        for (stream, path) in streams.into_iter().zip(&paths) {
            libc::dup2(File::create(path).unwrap().as_raw_fd(), stream);
        }
        body();
        streams.into_iter().zip(saved).for_each(|(stream, saved)| _ = libc::dup2(saved, stream));
    }
    let [output, errors] = paths.map(|path| fs::read_to_string(path).unwrap());
    assert_eq!(output, "");
    errors
}

#[test]
fn the_environment_is_read_as_people_type_it() {
    let typed = [
        ("OXCCL_TIMEOUT", " 2 Min "),
        ("OXCCL_CHUNK", "\"1 MiB\""),
        ("OXCCL_ALGO", ""),
        (settings::SIZE, "1\r"),
    ];
    job_with(&typed).run(|rank| {
        let shown = format!("{:?}", rank.join().settings());
        for setting in ["OXCCL_TIMEOUT=2 min", "OXCCL_CHUNK=1 MiB", "OXCCL_ALGO=auto"] {
            assert!(shown.contains(setting), "{shown}");
        }
    });
}

#[test]
fn a_bad_variable_is_named_with_what_it_accepts() {
    for (name, value, message) in [
        ("OXCCL_TIMEOUT", &b"soon"[..], "OXCCL_TIMEOUT is \"soon\", but must be a duration such as 30s"),
        ("OXCCL_CHUNK", b"\xff", "OXCCL_CHUNK is \"\u{fffd}\", but must be a size from"),
        (
            "OXCCL_LOG",
            b"loud",
            "OXCCL_LOG is \"loud\", but must be one of off, error, warn, info, debug, trace",
        ),
        ("CCL_LOG_LEVEL", b"loud", "CCL_LOG_LEVEL is \"loud\", but must be one of off,"),
        ("CCL_UNORDERED_COLL", b"1", "CCL_UNORDERED_COLL is \"1\", but must be 0"),
        (settings::RANK, b"-1", "OXCCL_RANK is \"-1\", but must be a whole number"),
        (settings::RANK, b"1", "rank 1 is not among the 1 ranks"),
        (settings::SIZE, b" ", "OXCCL_ID is set, but OXCCL_SIZE is not"),
        (settings::ID, b"oxccl1-12", "OXCCL_ID: this is not a whole oxccl id"),
    ] {
        Job::new(1)
            .env(name, OsStr::from_bytes(value))
            .run(|_| assert_fails(Communicator::from_env(), ErrorKind::InvalidArgument, &[message]));
    }
}

#[test]
fn an_unknown_name_is_warned_of_once() {
    job_with(&[("OXCCL_TIMOUT", "1s"), ("oxccl_spin", "off"), ("CCL_WORKER_COUNT", "1")]).run(|rank| {
        let log = logged_by(rank, || (0..2).for_each(|_| drop(Settings::from_env())));
        assert_eq!(log.lines().count(), 2, "{log}");
        for name in ["OXCCL_TIMOUT", "oxccl_spin"] {
            assert!(log.contains(&format!("warn: \"{name}\" is not a setting")), "{log}");
        }
    });
}

#[test]
fn oneccls_variables_stand_in_for_ours_or_are_named_as_ignored() {
    let variables = [
        ("CCL_LOG_LEVEL", "info"),
        ("CCL_KVS_IFACE", "lo"),
        ("CCL_MNIC_NAME", " 'mlx5_0, ^mlx5_2,cxi*' "),
        ("CCL_UNORDERED_COLL", "0"),
        ("CCL_ATL_TRANSPORT", "mpi"),
        ("CCL_ROOT", "/opt"),
    ];
    job_with(&variables).run(|rank| {
        let log = logged_by(rank, || drop(Settings::from_env()));
        assert_eq!(log.lines().count(), 1, "{log}");
        assert!(log.contains("info: \"CCL_ATL_TRANSPORT\" is oneCCL's, and has no effect"), "{log}");
        let shown = format!("{:?}", Settings::from_env().unwrap());
        for setting in ["IFACE=lo,", "OFI_NICS=\"mlx5_0*,^mlx5_2*,cxi*\"", "TRANSPORT=auto"] {
            assert!(shown.contains(setting), "{shown}");
        }
    });
}

#[test]
fn the_level_comes_from_our_variable_or_else_from_that_of_oneccl() {
    for (variables, shows_info) in [
        (&[][..], false),
        (&[("OXCCL_LOG", "TRACE")], true),
        (&[("CCL_LOG_LEVEL", "info")], true),
        (&[("CCL_LOG_LEVEL", "info"), ("OXCCL_LOG", "Warning")], false),
        (&[("OXCCL_LOG", "off"), ("OXCCL_TIMOUT", "1s")], false),
    ] {
        job_with(variables).run(|rank| {
            let log = logged_by(rank, || assert_works(&rank.join()));
            let joined = format!("oxccl[{}] info: rank 0 of 1 has joined", std::process::id());
            assert!(if shows_info { log.contains(&joined) } else { log.is_empty() }, "{log}");
        });
    }
}

#[test]
fn an_applications_subscriber_gets_the_events_and_standard_error_does_not() {
    job_with(&[("OXCCL_TIMOUT", "1s")]).run(|rank| {
        let (sender, events) = mpsc::channel();
        let listener = Listener(move |level, text| sender.send((level, text)).unwrap());
        assert_eq!(logged_by(rank, || drop(tracing::subscriber::with_default(listener, || rank.join()))), "");
        let events: Vec<_> = events.try_iter().collect();
        for (level, phrase) in [(Level::WARN, "OXCCL_TIMOUT"), (Level::INFO, "has joined")] {
            assert!(events.iter().any(|event| event.0 == level && event.1.contains(phrase)), "{events:?}");
        }
        tracing::subscriber::set_global_default(Listener(|_, _| {})).expect("oxccl installs none");
    });
}
