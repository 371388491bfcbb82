//! A place in an application's stream, at which a host thread makes calls. The stream goes on when it is dropped.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use oxccl_backend::{Device, Hold};

use super::ProxyLaunch;

/// A thread that waits for its place's calls sleeps after this long.
const SPIN: Duration = Duration::from_micros(200);

/// What keeps later work from running before the calls have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HoldKind {
    /// The stream waits for an event of the host's.
    Held,
    /// A kernel in the stream serves the calls' copies.
    Proxy,
    /// The calling thread waits.
    Blocking,
}

pub(crate) struct StreamHold {
    pub hold: Box<dyn Hold>,
    pub device: Arc<dyn Device>,
    pub kind: HoldKind,
    /// For [`HoldKind::Proxy`]: its kernels, and the number of their run.
    pub proxy: Option<(Arc<ProxyLaunch>, u64)>,
    waiter: OnceLock<Thread>,
}

impl StreamHold {
    pub fn new(hold: Box<dyn Hold>, device: Arc<dyn Device>, kind: HoldKind) -> Self {
        Self { hold, device, kind, proxy: None, waiter: OnceLock::new() }
    }

    /// Gives up the application's share, and waits until the jobs have given up theirs.
    pub fn wait(self: Arc<Self>) {
        self.waiter.get_or_init(thread::current);
        let (jobs, start) = (Arc::downgrade(&self), Instant::now());
        drop(self);
        while jobs.strong_count() > 0 {
            if start.elapsed() < SPIN { thread::yield_now() } else { thread::park() }
        }
        fence(Ordering::Acquire);
    }
}

impl Drop for StreamHold {
    fn drop(&mut self) {
        self.waiter.get().inspect(|waiter| waiter.unpark());
    }
}
