//! Streams that cannot be stopped, as among ranks that share a process and a GPU. The caller then waits as it
//! drops a turn, so by then it must have made all its calls and let go of all its locks.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{ptr, thread};

use oxccl::backend::{
    Conversion, Device, DeviceMemory, Hold, Identity, Mark, MemoryKind, Neighbours, Queue, Reduction, Region,
    Reuse, Stream,
};
use oxccl::{Communicator, DataType, Op, Operation, RawBuffers, Result};
use oxccl_c_shared::call::{Arguments, Named, Shape, submit};
use oxccl_c_shared::comm::{COMMS, Comm};
use oxccl_c_shared::group;
use oxccl_c_shared::table::Handle;

/// A device, its stream and a hold. All memory is the host's, so it is never given work.
#[derive(Clone, Default)]
struct Chip {
    number: u64,
    /// What each turn was told.
    told: Arc<Mutex<Vec<Neighbours>>>,
}

// SAFETY: it does no work.
unsafe impl Queue for Chip {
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
unsafe impl DeviceMemory for Chip {
    fn name(&self) -> &str {
        "chip"
    }
    fn identity(&self) -> Identity {
        Identity::default()
    }
    fn allocate(&self, _: MemoryKind, _: usize) -> Result<Region> {
        unreachable!()
    }
    fn chip(&self) -> u64 {
        self.number
    }
}

// SAFETY: the tests have only the host's memory.
unsafe impl Device for Chip {
    fn is_host_memory(&self, _: *const u8) -> bool {
        true
    }
}

// SAFETY: it has no work to keep in order.
unsafe impl Stream for Chip {
    fn device(&self) -> Arc<dyn Device> {
        Arc::new(self.clone())
    }
    fn hold(&self) -> Result<Box<dyn Hold>> {
        Ok(Box::new(self.clone()))
    }
    fn hold_among(&self, neighbours: Neighbours) -> Result<Box<dyn Hold>> {
        self.told.lock().unwrap().push(neighbours);
        self.hold()
    }
}

// SAFETY: there is no work before it.
unsafe impl Hold for Chip {
    fn is_reached(&self) -> Result<bool> {
        Ok(true)
    }
    fn stops_stream(&self) -> bool {
        false
    }
}

fn ranks(size: usize) -> Vec<Handle> {
    COMMS.insert_all(Communicator::local(size).unwrap().into_iter().map(|core| Comm::new(core, 0))).unwrap()
}

/// With rank 0 as the peer, and `chip`'s only stream. The caller keeps `value` until the call has finished.
fn call(comm: Handle, shape: Shape, value: &mut u8, chip: &Chip) {
    let value = ptr::from_mut(value);
    // SAFETY: these streams leave no call pending once it, or its group, has returned.
    let buffers = unsafe { RawBuffers::new(value, value, 1, DataType::U8) };
    let decoded = Ok((Arguments { op: Op::Sum, rank: 0, counts: [&[]; 2] }, buffers));
    let named = Named { identity: chip.number as usize, stream: Box::new(chip.clone()) };
    submit(COMMS.get(comm).unwrap(), shape, 0, decoded, || Ok(Some(named))).unwrap();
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
fn a_group_drives_ranks_on_two_chips_and_tells_each_only_of_its_own() {
    finishes(|| {
        let (comms, chips) = (ranks(2), [1, 2].map(|number| Chip { number, ..Chip::default() }));
        for _ in 0..2 {
            let mut values = [20, 22];
            group::open();
            for (rank, value) in values.iter_mut().enumerate() {
                call(comms[rank], |with| Operation::AllReduce { op: with.op }, value, &chips[rank]);
            }
            group::end().unwrap();
            assert_eq!(values, [42, 42]);
        }
        // By the second time, both have said where they are.
        assert!(chips.iter().all(|chip| chip.told.lock().unwrap()[1] == Neighbours::None));
    });
}

#[test]
fn a_thread_that_waits_for_its_call_lets_another_make_one() {
    finishes(|| {
        for is_grouped in [false, true] {
            let (comm, chip, mut received) = (ranks(1)[0], Chip { number: 1, ..Chip::default() }, 0);
            thread::scope(|scope| {
                scope.spawn(|| {
                    is_grouped.then(group::open);
                    call(comm, |with| Operation::Recv { from: with.rank }, &mut received, &chip);
                    is_grouped.then(|| group::end().unwrap());
                });
                while chip.told.lock().unwrap().is_empty() {
                    thread::yield_now();
                }
                call(comm, |with| Operation::Send { to: with.rank }, &mut 7, &chip);
            });
            assert_eq!(received, 7);
        }
    });
}
