//! Looking up rank 0's host, again and again: its name may not exist yet, or may move.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oxccl_backend::Result;
use oxccl_os::process;

use super::link::PollSet;
use crate::config::deadline::Deadline;

/// The least time between two look-ups.
const AGAIN: Duration = Duration::from_millis(500);

type Lookup = OnceLock<io::Result<Vec<SocketAddr>>>;

pub(super) struct Resolver {
    pub host: String,
    pub port: u16,
    pending: Option<Arc<Lookup>>,
    /// Of the last look-up that has ended.
    outcome: Option<Result<(), String>>,
    pause: Deadline,
    age: Deadline,
}

impl Resolver {
    pub fn new(host: &str, port: u16) -> Self {
        let (pause, age) = (Deadline::after(Duration::ZERO), Deadline::after(Duration::MAX));
        Self { host: host.into(), port, pending: None, outcome: None, pause, age }
    }

    /// The addresses, if a look-up has just found them.
    pub fn poll(&mut self) -> Result<Vec<SocketAddr>> {
        if !self.pause.left().is_zero() {
            return Ok(Vec::new());
        }
        if let Ok(ip) = self.host.parse::<IpAddr>() {
            (self.outcome, self.pause) = (Some(Ok(())), Deadline::after(Duration::MAX));
            return Ok(vec![SocketAddr::new(ip.to_canonical(), self.port)]);
        }
        let lookup = match &self.pending {
            Some(lookup) => Arc::clone(lookup),
            None => Arc::clone(self.pending.insert(look_up(self.host.clone(), self.port)?)),
        };
        let Some(found) = lookup.get() else { return Ok(Vec::new()) };
        self.outcome = Some(found.as_ref().map(drop).map_err(io::Error::to_string));
        (self.pending, self.pause) = (None, Deadline::after(AGAIN + self.age.elapsed() / 8));
        Ok(found.iter().flatten().copied().collect())
    }

    pub fn watch(&self, watch: &mut PollSet<'_>) {
        watch.wake_in(if self.pending.is_some() { Duration::from_millis(5) } else { self.pause.left() });
    }

    pub fn diagnosis(&self) -> Option<String> {
        match &self.outcome {
            None => Some(format!("the look-up of {} has not ended", self.host)),
            Some(Err(cause)) => Some(format!("cannot resolve {}: {cause}", self.host)),
            Some(Ok(())) => None,
        }
    }
}

/// In a thread, since a resolver can outlast any deadline.
fn look_up(host: String, port: u16) -> Result<Arc<Lookup>> {
    let lookup = Arc::new(Lookup::new());
    let outcome = Arc::clone(&lookup);
    let run = move || drop(outcome.set((host, port).to_socket_addrs().map(Vec::from_iter)));
    process::spawn("oxccl-resolve", Box::new(run)).map(|_| lookup)
}
