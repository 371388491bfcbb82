//! The application's code panics inside the library: every call still returns, and no waiter hangs.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{panic, thread};

use oxccl::backend::{
    Conversion, Device, DeviceMemory, Hold, Identity, Mark, MemoryKind, Queue, Reduction, Region, Reuse,
    Stream,
};
use oxccl::{DataType, ErrorKind, Op, Operation, RawBuffers, Result, Turn};
use oxccl_tests::process::Listener;

use crate::{assert_fails, run, settle};

/// A panic's payload that panics again when it is dropped.
struct Payload;

impl Drop for Payload {
    fn drop(&mut self) {
        panic::panic_any(Payload);
    }
}

#[test]
fn a_subscriber_that_panics_at_every_event() {
    static EVENTS: AtomicUsize = AtomicUsize::new(0);
    run(2, |rank| {
        let subscriber = Listener(|_, _| {
            EVENTS.fetch_add(1, Relaxed);
            panic::panic_any(Payload)
        });
        tracing::subscriber::set_global_default(subscriber).unwrap();
        let (comm, peer) = (rank.join(), 1 - rank.index);
        let before = EVENTS.load(Relaxed);
        assert!(before > 0, "start-up logs");
        let request = comm.start(Operation::Recv { from: peer }, vec![0u8; 100]);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| comm.recv([0u8], rank.index));
            rank.meet_at("pending");
            let outcome = comm.all_reduce(vec![0u32; 1 + rank.index], Op::Sum);
            assert_fails(outcome, ErrorKind::Mismatch, &["ranks disagree"]);
            assert_fails(waiter.join().unwrap(), ErrorKind::Mismatch, &[]);
        });
        assert_fails(request.wait().map_err(Into::into), ErrorKind::Mismatch, &[]);
        assert!(comm.is_idle() && EVENTS.load(Relaxed) > before);
        rank.meet_at("failed");
    });
}

/// It panics wherever it would have to touch memory.
struct Broken;

// SAFETY: it does no work.
unsafe impl Queue for Broken {
    unsafe fn copy(&self, _: *const u8, _: *mut u8, _: usize, _: Reuse) -> Result<()> {
        panic::panic_any(Payload)
    }
    unsafe fn reduce(&self, _: &Reduction<'_>) -> Result<()> {
        panic::panic_any(Payload)
    }
    unsafe fn convert(&self, _: &Conversion) -> Result<()> {
        panic::panic_any(Payload)
    }
    fn mark(&self) -> Result<Option<Mark>> {
        panic::panic_any(Payload)
    }
    fn has_reached(&self, _: Mark) -> Result<bool> {
        panic::panic_any(Payload)
    }
}

// SAFETY: it hands out no memory.
unsafe impl DeviceMemory for Broken {
    fn name(&self) -> &str {
        "broken"
    }
    fn identity(&self) -> Identity {
        Identity::default()
    }
    fn allocate(&self, _: MemoryKind, _: usize) -> Result<Region> {
        panic::panic_any(Payload)
    }
    fn locate(&self, _: *const u8, _: usize) -> Option<oxccl::backend::Allocation> {
        panic::panic_any(Payload)
    }
}

// SAFETY: it accepts no address as the host's.
unsafe impl Device for Broken {
    fn is_host_memory(&self, _: *const u8) -> bool {
        false
    }
}

/// Rank 0 makes a call in which its device panics, while other calls are pending on both ranks.
fn ends_the_communicator(call: impl Fn(&oxccl::Communicator, Option<Arc<dyn Device>>) -> Result<()>) {
    run(2, |rank| {
        let comm = rank.join();
        let request = comm.start(Operation::Recv { from: rank.index }, [0u8]);
        rank.meet_at("pending");
        let outcome = call(&comm, (rank.index == 0).then(|| Arc::new(Broken) as _));
        assert_fails(outcome, ErrorKind::Internal, &["rank 0 panicked"]);
        assert_fails(request.wait().map_err(Into::into), ErrorKind::Internal, &["rank 0 panicked"]);
        rank.meet_at("failed");
    });
}

#[test]
fn a_device_that_panics_in_a_call() {
    ends_the_communicator(|comm, device| {
        let mut data = [0u8; 64];
        // SAFETY: the call blocks.
        let buffers = unsafe { RawBuffers::in_place(&raw mut data, DataType::U8) };
        comm.all_reduce(device.into_iter().fold(buffers, RawBuffers::on), Op::Sum)
    });
}

#[test]
fn a_device_that_panics_in_a_registration() {
    ends_the_communicator(|comm, device| {
        comm.register_on(device.as_deref(), [0u8; 64].as_mut_ptr(), 64).map(drop)
    });
}

/// Its holds panic when they are dropped.
struct BrokenStream;

struct BrokenHold(Payload);

// SAFETY: it has no work of its own.
unsafe impl Stream for BrokenStream {
    fn device(&self) -> Arc<dyn Device> {
        Arc::new(Broken)
    }
    fn hold(&self) -> Result<Box<dyn Hold>> {
        Ok(Box::new(BrokenHold(Payload)))
    }
}

// SAFETY: no work comes before it.
unsafe impl Hold for BrokenHold {
    fn is_reached(&self) -> Result<bool> {
        Ok(false)
    }
}

#[test]
fn a_stream_that_panics_as_a_failed_call_lets_it_go() {
    run(2, |rank| {
        let comm = rank.join();
        let turn = Turn::take(&BrokenStream, &[&comm]).unwrap();
        let requests = [comm.start_in(&turn, Operation::Barrier, ()), comm.start(Operation::Barrier, ())];
        // The call is then the last to have the hold.
        drop(turn);
        settle();
        rank.meet_at("pending");
        comm.abort();
        for request in requests {
            assert_fails(request.wait().map_err(Into::into), ErrorKind::Aborted, &[]);
        }
    });
}
