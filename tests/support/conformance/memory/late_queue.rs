//! A queue whose work finishes late.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use oxccl::Result;
use oxccl::backend::{Conversion, Mark, Queue, Reduction, Reuse};
use oxccl_cpu::Cpu;

use super::late::resolve;

type Work = Box<dyn FnOnce(&Cpu) -> Result<()> + Send>;

/// Hands work to a thread that dawdles.
pub struct LateQueue {
    work: mpsc::Sender<Work>,
    given: AtomicU64,
    worker: Arc<Worker>,
}

#[derive(Default)]
struct Worker {
    finished: AtomicU64,
    turn: Mutex<()>,
}

impl LateQueue {
    pub fn new(mut delays: Rng) -> Self {
        let (work, inbox) = mpsc::channel::<Work>();
        let worker = Arc::new(Worker::default());
        let theirs = Arc::clone(&worker);
        thread::spawn(move || {
            for work in inbox {
                if delays.u8(..16) == 0 {
                    thread::sleep(Duration::from_micros(delays.u64(..200)));
                }
                let _turn = theirs.turn.lock().unwrap();
                work(&Cpu::new(None)).unwrap();
                theirs.finished.fetch_add(1, Ordering::Release);
            }
        });
        Self { work, given: AtomicU64::new(0), worker }
    }

    /// No work starts until the guard is dropped.
    pub fn hold(&self) -> MutexGuard<'_, ()> {
        self.worker.turn.lock().unwrap()
    }

    pub fn is_idle(&self) -> bool {
        self.worker.finished.load(Ordering::Acquire) == self.given.load(Ordering::Relaxed)
    }

    fn enqueue(&self, work: impl FnOnce(&Cpu) -> Result<()> + Send + 'static) -> Result<()> {
        self.given.fetch_add(1, Ordering::Relaxed);
        self.work.send(Box::new(work)).unwrap();
        Ok(())
    }
}

// SAFETY: the worker runs the work in order, and counts each piece when it has finished.
unsafe impl Queue for LateQueue {
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, reuse: Reuse) -> Result<()> {
        let (source, destination) = (resolve(source), resolve(destination));
        assert!(source.abs_diff(destination) >= bytes, "the ranges of a copy overlap");
        // SAFETY: the caller keeps both ranges valid until the work has finished.
        self.enqueue(move |cpu| unsafe { cpu.copy(source as _, destination as _, bytes, reuse) })
    }

    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()> {
        let Reduction { data_type, op, count, reuse, .. } = *reduction;
        let sources: Vec<_> = reduction.sources.iter().map(|&source| resolve(source)).collect();
        let (scales, destination) = (reduction.scales.to_vec(), resolve(reduction.destination));
        let overlaps = |source: &usize| (1..count * data_type.size()).contains(&source.abs_diff(destination));
        assert!(!sources.iter().any(overlaps), "a source overlaps a part of the destination");
        self.enqueue(move |cpu| {
            let sources = &sources.iter().map(|&source| source as *const u8).collect::<Vec<_>>();
            let (scales, destination) = (&scales, destination as *mut u8);
            // SAFETY: the caller keeps all ranges valid until the work has finished.
            unsafe { cpu.reduce(&Reduction { data_type, op, sources, scales, destination, count, reuse }) }
        })
    }

    unsafe fn convert(&self, conversion: &Conversion) -> Result<()> {
        let Conversion { data_type, op, direction, count, .. } = *conversion;
        let (source, destination) = (resolve(conversion.source), resolve(conversion.destination));
        self.enqueue(move |cpu| {
            let (source, destination) = (source as *const u8, destination as *mut u8);
            // SAFETY: the caller keeps both ranges valid until the work has finished.
            unsafe { cpu.convert(&Conversion { data_type, op, direction, source, destination, count }) }
        })
    }

    fn mark(&self) -> Result<Option<Mark>> {
        Ok(Some(Mark(self.given.load(Ordering::Relaxed))))
    }

    fn has_reached(&self, mark: Mark) -> Result<bool> {
        Ok(self.worker.finished.load(Ordering::Acquire) >= mark.0)
    }
}
