//! The turns that calls take in their streams.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{ptr, thread};

use oxccl::backend::{
    Conversion, Device, DeviceMemory, Hold, Identity, Mark, Marker, MemoryKind, Queue, Reduction, Region,
    Reuse, Stream, error,
};
use oxccl::{Communicator, DataType, ErrorKind, Op, Operation, RawBuffers, Result};
use oxccl_c_shared::call::{Arguments, IdentifiedStream, MakeOperation, submit};
use oxccl_c_shared::comm::{COMMS, Comm};
use oxccl_c_shared::group;
use oxccl_c_shared::table::Handle;

/// A device, its stream and a hold. All memory is the host's, so it is never given work.
#[derive(Clone)]
struct FakeGpu {
    number: u64,
}

// SAFETY: it does no work.
unsafe impl Queue for FakeGpu {
    unsafe fn copy(&self, _: *const u8, _: *mut u8, _: usize, _: Reuse) -> Result<()> {
        unreachable!()
    }
    unsafe fn reduce(&self, _: &Reduction<'_>) -> Result<()> {
        unreachable!()
    }
    unsafe fn convert(&self, _: &Conversion) -> Result<()> {
        unreachable!()
    }
    fn mark(&self) -> Result<Option<Mark>> {
        Ok(None)
    }
    fn has_reached(&self, _: Mark) -> Result<bool> {
        Ok(true)
    }
}

// SAFETY: it allocates nothing.
unsafe impl DeviceMemory for FakeGpu {
    fn name(&self) -> &str {
        "chip"
    }
    fn identity(&self) -> Identity {
        Identity::new(*b"chip\0\0\0\0", self.number)
    }
    fn allocate(&self, _: MemoryKind, _: usize) -> Result<Region> {
        unreachable!()
    }
    fn chip(&self) -> u64 {
        self.number
    }
}

// SAFETY: the tests have only the host's memory.
unsafe impl Device for FakeGpu {
    fn is_host_memory(&self, _: *const u8) -> bool {
        true
    }
}

// SAFETY: it has no work to keep in order.
unsafe impl Stream for FakeGpu {
    fn device(&self) -> Arc<dyn Device> {
        Arc::new(self.clone())
    }
    fn hold(&self) -> Result<Box<dyn Hold>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: there is no work before it.
unsafe impl Hold for FakeGpu {
    fn is_reached(&self) -> Result<bool> {
        Ok(true)
    }
}

/// What a [`MockStream`] can do for another stream.
#[derive(Clone, Copy, PartialEq)]
enum Events {
    Work,
    AreMissing,
    AreForeign,
    Fail,
    /// They work, but the stream cannot be held.
    WorkWithoutHolds,
}

/// One of several streams of a device, which logs what it is given.
#[derive(Clone)]
struct MockStream {
    name: char,
    chip: FakeGpu,
    events: Events,
    log: Arc<Mutex<Vec<String>>>,
}

// SAFETY: it has no work to keep in order.
unsafe impl Stream for MockStream {
    fn device(&self) -> Arc<dyn Device> {
        self.chip.device()
    }
    fn hold(&self) -> Result<Box<dyn Hold>> {
        if self.events == Events::WorkWithoutHolds {
            return Err(error!(InvalidUsage, "it is capturing a graph"));
        }
        self.log.lock().unwrap().push(format!("hold {}", self.name));
        self.chip.hold()
    }
    fn record(&self) -> Result<Option<Marker>> {
        match self.events {
            Events::Work | Events::WorkWithoutHolds => Ok(Some(Box::new(self.name))),
            Events::AreMissing => Ok(None),
            Events::AreForeign => Ok(Some(Box::new(()))),
            Events::Fail => Err(error!(Device, "there are no more events")),
        }
    }
    fn wait_for(&self, marker: &Marker) -> Result<bool> {
        let Some(other) = marker.downcast_ref::<char>() else { return Ok(false) };
        self.log.lock().unwrap().push(format!("{} waits for {other}", self.name));
        Ok(true)
    }
}

fn ranks(size: usize) -> Vec<Handle> {
    COMMS.insert_all(Communicator::local(size).unwrap().into_iter().map(|core| Comm::new(core, 0))).unwrap()
}

/// With rank 0 as the peer, and `chip`'s only stream. The caller keeps `value` until the call has finished.
fn call(comm: Handle, make_operation: MakeOperation, value: &mut u8, chip: &FakeGpu) {
    call_in(
        comm,
        make_operation,
        value,
        IdentifiedStream { identity: chip.number as usize, stream: Arc::new(chip.clone()) },
    );
}

fn call_in(comm: Handle, make_operation: MakeOperation, value: &mut u8, stream: IdentifiedStream) {
    let value = ptr::from_mut(value);
    // SAFETY: each test flushes the communicator before it touches the value.
    let buffers = unsafe { RawBuffers::new(value, value, 1, DataType::U8) };
    let decoded = Ok((Arguments { op: Op::Sum, rank: 0, counts: [&[]; 2] }, buffers));
    submit(COMMS.get(comm).unwrap(), make_operation, 0, decoded, || Ok(Some(stream))).unwrap();
}

fn flush(comms: &[Handle]) {
    comms.iter().for_each(|&comm| _ = COMMS.get(comm).unwrap().core.flush());
}

/// Sums 1 over a rank in each stream, which is a name, a chip and its events, in one group. Returns the sums,
/// and what the streams were given.
fn sum_in(streams: &[(char, u64, Events)]) -> (Result<Vec<u8>>, Vec<String>) {
    let (comms, mut values, log) = (ranks(streams.len()), vec![1; streams.len()], Arc::default());
    group::open();
    for ((&(name, number, events), &comm), value) in streams.iter().zip(&comms).zip(&mut values) {
        let stream = MockStream { name, chip: FakeGpu { number }, events, log: Arc::clone(&log) };
        let stream = IdentifiedStream { identity: name as usize, stream: Arc::new(stream) };
        call_in(comm, |args| Operation::AllReduce { op: args.op }, value, stream);
    }
    let outcome = group::end();
    flush(&comms);
    (outcome.map(|()| values), log.lock().unwrap().clone())
}

fn finishes(body: fn()) {
    let (done, wait) = mpsc::channel();
    thread::spawn(move || {
        body();
        done.send(())
    });
    wait.recv_timeout(Duration::from_secs(60)).expect("it has hung or failed");
}

#[test]
fn a_group_drives_ranks_on_two_chips() {
    finishes(|| {
        let (comms, chips) = (ranks(2), [1, 2].map(|number| FakeGpu { number }));
        for _ in 0..2 {
            let mut values = [20, 22];
            group::open();
            for (rank, value) in values.iter_mut().enumerate() {
                call(comms[rank], |args| Operation::AllReduce { op: args.op }, value, &chips[rank]);
            }
            group::end().unwrap();
            flush(&comms);
            assert_eq!(values, [42, 42]);
        }
    });
}

#[test]
fn the_streams_of_a_device_share_a_turn_and_are_joined_before_and_after_it() {
    finishes(|| {
        let (sums, log) = sum_in(&['a', 'b', 'c', 'b', 'a'].map(|name| (name, 1, Events::Work)));
        assert_eq!(sums.unwrap(), [5; 5]);
        assert_eq!(log, ["a waits for b", "a waits for c", "hold a", "b waits for a", "c waits for a"]);
    });
}

#[test]
fn each_device_has_a_turn_of_its_own() {
    finishes(|| {
        let streams = [('a', 1), ('x', 2), ('y', 2), ('b', 1)].map(|(name, chip)| (name, chip, Events::Work));
        let (sums, log) = sum_in(&streams);
        assert_eq!(sums.unwrap(), [4; 4]);
        let expected =
            ["x waits for y", "a waits for b", "hold a", "hold x", "y waits for x", "b waits for a"];
        assert_eq!(log, expected);
    });
}

#[test]
fn a_stream_that_cannot_be_waited_for_has_a_turn_of_its_own() {
    finishes(|| {
        for events in [Events::AreMissing, Events::AreForeign, Events::Fail] {
            let (sums, log) =
                sum_in(&[('a', 1, Events::Work), ('b', 1, events), ('c', 1, Events::Work), ('b', 1, events)]);
            assert_eq!(sums.unwrap(), [4; 4]);
            assert_eq!(log, ["a waits for c", "hold a", "hold b", "c waits for a"]);
        }
    });
}

#[test]
fn a_stream_that_cannot_wait_for_the_first_afterwards_fails_the_group() {
    finishes(|| {
        for events in [Events::AreMissing, Events::AreForeign, Events::Fail] {
            let (sums, _) = sum_in(&[('a', 1, events), ('b', 1, Events::Work)]);
            assert_eq!(sums.unwrap_err().kind(), ErrorKind::Device);
        }
    });
}

#[test]
fn a_turn_that_cannot_be_taken_refuses_all_its_calls() {
    finishes(|| {
        let (sums, _) = sum_in(&[('a', 1, Events::WorkWithoutHolds), ('b', 1, Events::Work)]);
        assert_eq!(sums.unwrap_err().message(), "it is capturing a graph");
    });
}
