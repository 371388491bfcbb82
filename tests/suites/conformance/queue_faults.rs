//! A device that fails, or that is still at work when a call does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use oxccl::backend::{
    Conversion, Device, DeviceMemory, Identity, Mark, MemoryKind, Queue, Reduction, Region, Reuse, error,
};
use oxccl::{Batch, Communicator, DataType, Error, ErrorKind, Op, Operation, RawBuffers, Result};
use oxccl_tests::Job;
use oxccl_tests::conformance::memory::{LateDevice, Sharing, late};
use oxccl_tests::conformance::runner::Mode;

/// Many chunks, so that a fault comes in mid-call.
const BYTES: usize = 4 << 20;

const SUM: Operation<'_> = Operation::AllReduce { op: Op::Sum };

fn call(
    comm: &Communicator,
    mode: Mode,
    operation: Operation<'_>,
    address: *mut u8,
    device: Arc<dyn Device>,
) -> Result<()> {
    // SAFETY: `BYTES` lie at the address, and the call has finished when this returns.
    let buffers = unsafe { RawBuffers::new(address, address, BYTES, DataType::U8) }.on(device);
    match mode {
        Mode::Blocking => comm.run(operation, buffers),
        Mode::OneByOne | Mode::NonBlocking(_) => {
            comm.start(operation, buffers).wait().map(drop).map_err(Error::from)
        }
        Mode::Batched(_) => {
            let mut batch = Batch::new();
            batch.add(comm, operation, buffers)?;
            batch.run()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
    Copy,
    Reduce,
    Mark,
    HasReached,
}

/// Fails from the third call of one method on.
struct Faulty {
    late: LateDevice,
    method: Method,
    panics: bool,
    calls: AtomicUsize,
}

impl Faulty {
    fn enter(&self, method: Method) -> Result<()> {
        if method != self.method || self.calls.fetch_add(1, Ordering::Relaxed) < 2 {
            return Ok(());
        }
        // Only these two promise to have stopped. After the others, the library must wait.
        while matches!(method, Method::Mark | Method::HasReached) && !self.late.queue.is_idle() {
            thread::yield_now();
        }
        assert!(!self.panics, "the driver has a bug");
        Err(error!(Device, "the device is on fire"))
    }
}

// SAFETY: the device inside promises the same, and is idle before a mark fails.
unsafe impl Queue for Faulty {
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, reuse: Reuse) -> Result<()> {
        // SAFETY: the conditions are the same.
        self.enter(Method::Copy).and_then(|()| unsafe { self.late.copy(source, destination, bytes, reuse) })
    }

    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()> {
        // SAFETY: the conditions are the same.
        self.enter(Method::Reduce).and_then(|()| unsafe { self.late.reduce(reduction) })
    }

    unsafe fn convert(&self, conversion: &Conversion) -> Result<()> {
        // SAFETY: the conditions are the same.
        unsafe { self.late.convert(conversion) }
    }

    fn mark(&self) -> Result<Option<Mark>> {
        self.enter(Method::Mark).and_then(|()| self.late.mark())
    }

    fn has_reached(&self, mark: Mark) -> Result<bool> {
        self.enter(Method::HasReached).and_then(|()| self.late.has_reached(mark))
    }
}

// SAFETY: the device inside promises the same.
unsafe impl DeviceMemory for Faulty {
    fn name(&self) -> &str {
        self.late.name()
    }

    fn identity(&self) -> Identity {
        self.late.identity()
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        self.late.allocate(kind, bytes)
    }
}

// SAFETY: as above.
unsafe impl Device for Faulty {
    fn is_host_memory(&self, address: *const u8) -> bool {
        self.late.is_host_memory(address)
    }
}

#[test]
fn a_queue_that_fails_or_panics_gives_every_rank_an_error() {
    Job::new(3).env("OXCCL_CHUNK", "64K").run(|rank| {
        let (world, memory) = (rank.join(), late(BYTES));
        for method in [Method::Copy, Method::Reduce, Method::Mark, Method::HasReached] {
            for (panics, mode) in Mode::ALL.into_iter().flat_map(|mode| [(false, mode), (true, mode)]) {
                let comm = world.split(Some(0), 0).unwrap().unwrap();
                let late = LateDevice::new(Sharing::None);
                let faulty = Arc::new(Faulty { late, method, panics, calls: AtomicUsize::new(0) });
                let queue = if rank.index == 1 { faulty.clone() } else { memory.device().unwrap() };

                let error = call(&comm, mode, SUM, memory.address(), queue).unwrap_err();
                assert!(faulty.late.queue.is_idle(), "{method:?}, {mode:?}: the queue still has the buffers");
                let (kind, words) = match panics {
                    true => (ErrorKind::Internal, "rank 1 panicked"),
                    false => (ErrorKind::Device, "the device is on fire"),
                };
                assert!(
                    error.kind() == kind && error.message().contains(words),
                    "{method:?}, {mode:?}: {error:?}"
                );
                assert_eq!(comm.barrier().unwrap_err().kind(), kind);
            }
        }
    });
}

#[test]
fn an_aborted_call_waits_until_the_queue_has_let_go() {
    Job::new(2).env("OXCCL_CHUNK", "64K").run(|rank| {
        let (world, memory) = (rank.join(), late(BYTES));
        let (send, receive) =
            (Operation::Send { to: 1 - rank.index }, Operation::Recv { from: 1 - rank.index });
        for mode in Mode::ALL {
            for operations in [[SUM, SUM], [send, receive], [receive, send]] {
                let comm = world.split(Some(0), 0).unwrap().unwrap();
                let device = Arc::new(LateDevice::new(Sharing::None));
                let queue = &device.queue;
                let (operation, hold) = (operations[rank.index], (rank.index == 0).then(|| queue.hold()));
                let address = memory.address() as usize;
                thread::scope(|scope| {
                    let caller = scope.spawn(|| {
                        let outcome = call(&comm, mode, operation, address as _, device.clone());
                        (outcome.unwrap_err().kind(), queue.is_idle())
                    });
                    if let Some(hold) = hold {
                        while queue.is_idle() && !caller.is_finished() {
                            thread::yield_now();
                        }
                        comm.abort();
                        // Time for a call that does not wait to show it.
                        thread::sleep(Duration::from_millis(50));
                        assert!(
                            !caller.is_finished(),
                            "{operation:?}, {mode:?}: the queue still has the buffers"
                        );
                        drop(hold);
                    }
                    assert_eq!(caller.join().unwrap(), (ErrorKind::Aborted, true), "{operation:?}, {mode:?}");
                });
            }
        }
    });
}
