//! A place in an application's stream, which a turn and its jobs share. The stream goes on when it is dropped.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use oxccl_backend::{Device, Hold, Neighbours};

/// A thread that waits for its turn's calls sleeps after this long.
const SPIN: Duration = Duration::from_micros(200);

pub(crate) struct Place {
    pub hold: Box<dyn Hold>,
    pub device: Arc<dyn Device>,
    pub neighbours: Neighbours,
    waiter: OnceLock<Thread>,
}

impl Place {
    pub fn new(hold: Box<dyn Hold>, device: Arc<dyn Device>, neighbours: Neighbours) -> Self {
        Self { hold, device, neighbours, waiter: OnceLock::new() }
    }

    /// Gives up the application's share. If the stream does not wait for the jobs, this does.
    pub fn leave(self: Arc<Self>) {
        if self.hold.stops_stream() {
            return;
        }
        self.waiter.get_or_init(thread::current);
        let (jobs, start) = (Arc::downgrade(&self), Instant::now());
        drop(self);
        while jobs.strong_count() > 0 {
            if start.elapsed() < SPIN { thread::yield_now() } else { thread::park() }
        }
        fence(Ordering::Acquire);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.waiter.get().inspect(|waiter| waiter.unpark());
    }
}
