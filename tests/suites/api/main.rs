//! The Rust API as its callers see it, with ranks as threads of this process.

mod arguments;
mod buffers;
mod ids;
#[cfg(sanitized)]
mod misuse;
mod one_sided;
mod requests;
mod settings;
mod threads;
mod traces;
mod windows;

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

use oxccl::{Communicator, ErrorKind, Result, Settings};

/// Longer than anything here takes on a loaded machine. It turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(20);

fn patient_settings() -> Settings {
    let mut settings = Settings::default();
    settings.set("OXCCL_TIMEOUT", &PATIENCE.as_secs().to_string()).unwrap();
    settings.set("OXCCL_KERNEL_COPY", "on").unwrap();
    settings
}

fn ranks<const SIZE: usize>() -> [Communicator; SIZE] {
    Communicator::local_with(SIZE, &patient_settings()).unwrap().try_into().unwrap()
}

/// Gives each rank a thread.
fn on_ranks<const SIZE: usize>(body: impl Fn(&Communicator) -> Result<()> + Sync) {
    thread::scope(|scope| {
        for comm in ranks::<SIZE>() {
            let body = &body;
            scope.spawn(move || body(&comm).unwrap());
        }
    });
}

#[track_caller]
fn assert_refused(outcome: Result<impl Debug>, message: &str) {
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), error.message()), (ErrorKind::InvalidArgument, message));
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}
