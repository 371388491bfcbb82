//! A stream as its application uses it, with the driver's own calls.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use oxccl::backend::{Device, Hold, Reuse, Stream};
use oxccl::{Communicator, Result};

/// Long enough for work that has wrongly been let through to run.
pub const A_WHILE: Duration = Duration::from_millis(100);

/// A source, a destination and the bytes in each.
pub type Copy = (*const u8, *mut u8, usize);

/// Enqueues a recorded graph once more.
pub type Replay<'a> = Box<dyn Fn() + 'a>;

pub trait UserStream {
    /// As the library is given it.
    fn stream(&self) -> &dyn Stream;

    /// Enqueues work that is slow to start, and then copies.
    ///
    /// # Safety
    /// The ranges do not overlap, and are valid until the stream has finished.
    unsafe fn copy(&self, copies: &[Copy]);

    /// Whether all that the stream has finishes in that time.
    fn finishes_within(&self, time: Duration) -> bool;

    /// Makes a graph of what `calls` enqueues.
    fn record(&self, _calls: &mut dyn FnMut()) -> Replay<'_> {
        panic!("this kind of stream has no graphs")
    }
}

impl dyn UserStream + '_ {
    /// Waits for the stream. A failed call would keep it waiting, so then this aborts the communicator.
    pub fn finish(&self, comm: &Communicator) -> Result<()> {
        while !self.finishes_within(A_WHILE) {
            comm.status().inspect_err(|_| comm.abort())?;
        }
        comm.status_of_calls()
    }
}

/// Whether `is_so` becomes true in that time.
pub fn within(time: Duration, mut is_so: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !is_so() {
        if start.elapsed() > time {
            return false;
        }
        thread::sleep(Duration::from_micros(50));
    }
    true
}

/// Any stream that can wait for the host. A thread does the application's work, while it holds the stream.
pub struct HostOrdered<S> {
    stream: S,
    work: mpsc::Sender<Work>,
}

struct Work {
    hold: Box<dyn Hold>,
    copies: Vec<(usize, usize, usize)>,
}

impl<S: Stream> HostOrdered<S> {
    pub fn new(stream: S) -> Self {
        let (device, (work, inbox)) = (stream.device(), mpsc::channel::<Work>());
        thread::spawn(move || inbox.iter().for_each(|work| work.run(&device)));
        Self { stream, work }
    }
}

impl Work {
    fn run(self, device: &Arc<dyn Device>) {
        within(Duration::MAX, || self.hold.is_reached().unwrap());
        thread::sleep(Duration::from_micros(300));
        for (from, to, bytes) in self.copies {
            // SAFETY: the stream has not finished, since it is held.
            unsafe { device.copy(from as _, to as _, bytes, Reuse::Soon) }.unwrap();
        }
        if let Some(mark) = device.mark().unwrap() {
            within(Duration::MAX, || device.has_reached(mark).unwrap());
        }
    }
}

impl<S: Stream> UserStream for HostOrdered<S> {
    fn stream(&self) -> &dyn Stream {
        &self.stream
    }

    unsafe fn copy(&self, copies: &[Copy]) {
        let copies = copies.iter().map(|&(from, to, bytes)| (from as usize, to as usize, bytes)).collect();
        self.work.send(Work { hold: self.stream.hold().unwrap(), copies }).unwrap();
    }

    fn finishes_within(&self, time: Duration) -> bool {
        let end = self.stream.hold().unwrap();
        within(time, || end.is_reached().unwrap())
    }
}
