//! Keeps a stream that has been stopped from stopping the thread that has yet to finish with it.
//!
//! An agent's worker is launched behind a wait. Between the two, another thread may enter the driver, wait
//! there for the stream, and keep the launch out. To start a worker early is harmless, so a thread does that
//! for whichever launches it finds under way.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use crate::call::{lock, spawn};
use crate::gate::{Gate, Starter};

const PERIOD: Duration = Duration::from_millis(100);

static LAUNCHES: Mutex<Launches> =
    Mutex::new(Launches { under_way: Vec::new(), is_recent: false, is_guarded: false });

struct Launches {
    under_way: Vec<Starter>,
    is_recent: bool,
    is_guarded: bool,
}

/// Runs `launch`, which puts `gate` and its worker in a stream.
pub fn guarded<T>(gate: &Gate, launch: impl FnOnce() -> T) -> T {
    let mut launches = lock(&LAUNCHES);
    launches.under_way.push(gate.starter());
    launches.is_recent = true;
    launches.is_guarded = launches.is_guarded || spawn(Box::new(patrol));
    drop(launches);
    let outcome = launch();
    lock(&LAUNCHES).under_way.retain(|&starter| starter != gate.starter());
    outcome
}

fn patrol() {
    loop {
        thread::sleep(PERIOD);
        let mut launches = lock(&LAUNCHES);
        launches.under_way.drain(..).for_each(Starter::start);
        if !std::mem::take(&mut launches.is_recent) {
            launches.is_guarded = false;
            return;
        }
    }
}
