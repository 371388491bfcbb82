//! Tests of the exchange itself, with threads as ranks. They are compiled into the library's unit tests,
//! since the exchange is private. Those that need root are ignored: `tests/run.sh hosts` runs them.

mod across_hosts;
mod faults;
mod one_host;

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{iter, process, thread};

use oxccl_backend::transport::Key;
use oxccl_backend::{ErrorKind, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Rendezvous;
use crate::bootstrap::startup::Exchange;
use crate::config::deadline::Deadline;
use crate::{Settings, UniqueId};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

const PATIENT: Duration = Duration::from_secs(40);

/// Enough for a tree of four levels.
const MANY: usize = 700;

/// What a rank knows after a start-up.
#[derive(Debug)]
struct Outcome {
    key: Key,
    ip: IpAddr,
    children: usize,
}

fn settings(values: &[(&str, &str)]) -> Settings {
    let mut settings = Settings::default();
    values.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    settings
}

fn meet(id: &UniqueId, rank: usize, size: usize, timeout: Duration) -> Result<Rendezvous> {
    Rendezvous::meet(id, rank, size, &Settings::default(), Deadline::after(timeout), None)
}

fn start_up(id: &UniqueId, rank: usize, size: usize) -> Result<Outcome> {
    exchange(meet(id, rank, size, PATIENT)?, rank, size)
}

/// Runs and checks exchanges of the most bytes, of a few, and of none.
fn exchange(mut rendezvous: Rendezvous, rank: usize, size: usize) -> Result<Outcome> {
    for words in [256, 1, 0] {
        let part = |rank: usize| (rank as u32 + 1).to_le_bytes().repeat(words);
        let all = rendezvous.all_gather(&part(rank))?;
        assert!(all == (0..size).map(part).collect::<Vec<_>>().concat(), "rank {rank} got wrong bytes");
    }
    Ok(Outcome { key: rendezvous.key(), ip: rendezvous.own_ip(), children: rendezvous.tree.children.len() })
}

/// Runs `body` on `count` threads at once.
fn threads<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    // This one process holds the descriptors of all ranks.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs a job whose ranks must all succeed and agree on a key.
fn job(size: usize, rank: impl Fn(usize) -> Result<Outcome> + Sync) -> Vec<Outcome> {
    let outcomes: Vec<_> = threads(size, rank).into_iter().map(Result::unwrap).collect();
    assert!(outcomes.iter().all(|outcome| outcome.key == outcomes[0].key));
    outcomes
}

/// Below the ports that the kernel hands out, one of which a client could take before rank 0 listens.
fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || 20_000 + ((process::id() * 61 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 10_000) as u16;
    iter::repeat_with(next).take(1000).find(|&port| TcpListener::bind((LOOPBACK, port)).is_ok()).unwrap()
}

/// Guests spell the host otherwise than rank 0, and so come over TCP.
fn over_loopback(port: u16, rank: usize, secret: &str) -> UniqueId {
    UniqueId::at(if rank == 0 { "::ffff:127.0.0.1" } else { "127.0.0.1" }, port, secret.as_bytes()).unwrap()
}

#[track_caller]
fn assert_fails<T>(outcome: &Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.as_ref().err().expect("it should have failed");
    assert!(error.kind() == kind && error.message().contains(words), "{error:?} should say {words:?}");
}
