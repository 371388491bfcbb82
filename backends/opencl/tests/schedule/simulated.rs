//! A driver that runs its commands late, and in the most surprising order that their events allow.
//!
//! Its memory is the host's, and its only kernel is the sum of bytes. Like NVIDIA's OpenCL, it does a copy
//! at once if neither end is on the device.

use std::alloc::{self, Layout};
use std::collections::VecDeque;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use oxccl_backend::{DataType, DeviceMemory, Identity, MemoryKind, ReduceOp, Region, Result, error};
use oxccl_opencl::scheduler::{
    Argument, Arithmetic, Command, Driver, Engine, Engines, Event, Location, Module,
};

/// The sum of some sources. A copy has one.
pub struct Work {
    event: Event,
    pub after: Vec<Event>,
    sources: Vec<usize>,
    destination: usize,
    bytes: usize,
}

#[derive(Default)]
pub struct State {
    pub queues: [VecDeque<Work>; 3],
    /// Nothing runs until it is drained.
    pub is_stalled: bool,
    pub has_failed: bool,
    pub allocated_bytes: usize,
    pub live_events: Vec<Event>,
    submitted: usize,
    regions: Vec<(Range<usize>, Location)>,
    rng: Rng,
}

#[derive(Clone)]
pub struct Simulated(Arc<Mutex<State>>);

impl Simulated {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State { rng: Rng::with_seed(seed), ..State::default() })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl State {
    fn is_pending(&self, event: Event) -> bool {
        self.queues.iter().flatten().any(|work| work.event == event)
    }

    /// Runs one engine as far as it can go.
    fn run_an_engine(&mut self) {
        let engine = self.rng.usize(..self.queues.len());
        while self.queues[engine]
            .front()
            .is_some_and(|work| !work.after.iter().any(|&event| self.is_pending(event)))
        {
            let Work { sources, destination, bytes, .. } = self.queues[engine].pop_front().unwrap();
            let at = ptr::with_exposed_provenance_mut::<u8>;
            for index in 0..bytes {
                // SAFETY: whoever submitted the command vouched for its memory.
                unsafe {
                    *at(destination + index) =
                        sources.iter().fold(0, |sum, source| (*at(source + index)).wrapping_add(sum));
                }
            }
        }
    }
}

// SAFETY: each region is an allocation of its own.
unsafe impl DeviceMemory for Simulated {
    fn name(&self) -> &str {
        "simulated"
    }

    fn identity(&self) -> Identity {
        Identity::default()
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        let layout = Layout::from_size_align(bytes, 128).unwrap();
        // SAFETY: no test allocates nothing.
        let address = unsafe { alloc::alloc_zeroed(layout) };
        let start = address.expose_provenance();
        let location = match kind {
            MemoryKind::Device => Location::Device,
            MemoryKind::Shared => Location::Unknown,
            MemoryKind::Host => Location::Pinned,
            _ => unreachable!("{kind:?}"),
        };
        self.state().regions.push((start..start + bytes, location));
        self.state().allocated_bytes += bytes;
        let driver = self.clone();
        Ok(Region::new(address, move || {
            driver.state().regions.retain(|(range, _)| range.start != start);
            driver.state().allocated_bytes -= bytes;
            // SAFETY: it was allocated with that layout.
            unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(start), layout) };
        }))
    }
}

// SAFETY: all memory is the host's, and so are the kernels.
unsafe impl Driver for Simulated {
    fn arithmetic(&self) -> Arithmetic {
        Arithmetic::NONE
    }

    fn location_of(&self, address: *const u8) -> Location {
        let state = self.state();
        state
            .regions
            .iter()
            .find(|(range, _)| range.contains(&address.addr()))
            .map_or(Location::Host, |region| region.1)
    }

    fn start(&self, arithmetic: Arithmetic) -> Result<Box<dyn Engines>> {
        assert_eq!(Module::all(arithmetic).len(), 1, "this device cannot load the module for f64");
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: an event is pending until its command has run.
unsafe impl Engines for Simulated {
    fn max_group_size(&self) -> usize {
        64
    }

    unsafe fn submit(&mut self, engine: Engine, command: Command<'_>, after: &[Event]) -> Result<Event> {
        let (sources, destination, bytes) = match command {
            Command::Copy { source, destination, bytes }
                if self.location_of(source) != Location::Device
                    && self.location_of(destination) != Location::Device =>
            {
                // SAFETY: the caller vouches for both ranges.
                unsafe { source.copy_to_nonoverlapping(destination, bytes) };
                (Vec::new(), 0, 0)
            }
            Command::Copy { source, destination, bytes } => {
                (vec![source.expose_provenance()], destination.expose_provenance(), bytes)
            }
            Command::Launch(launch) => {
                let argument = |index: usize| match launch.arguments[index] {
                    Argument::Pointer(address) => {
                        assert!(matches!(self.location_of(address), Location::Device | Location::Pinned));
                        address.expose_provenance()
                    }
                    Argument::Value(bytes) => u32::from_ne_bytes(bytes.try_into().unwrap()) as usize,
                };
                let [bytes, sources, data_type, op] = [10, 11, 12, 13].map(argument);
                assert_eq!((data_type, op), (DataType::U8 as usize, ReduceOp::Sum as usize));
                ((0..sources).map(argument).collect(), argument(8), bytes)
            }
        };
        let mut state = self.state();
        assert!(after.iter().all(|event| state.live_events.contains(event)));
        let event = Event(state.submitted);
        state.submitted += 1;
        state.live_events.push(event);
        assert!(state.live_events.len() <= Event::MAX_LIVE);
        state.queues[engine as usize].push_back(Work {
            event,
            after: after.to_vec(),
            sources,
            destination,
            bytes,
        });
        Ok(event)
    }

    unsafe fn has_finished(&mut self, event: Event) -> Result<bool> {
        let mut state = self.state();
        if state.has_failed {
            return Err(error!(Device, "the device was lost"));
        }
        if !state.is_stalled && state.rng.u8(..8) == 0 {
            state.run_an_engine();
        }
        Ok(!state.is_pending(event))
    }

    unsafe fn release(&mut self, event: Event) {
        let mut state = self.state();
        assert!(!state.is_pending(event), "its command has not finished");
        assert!(
            !state.queues.iter().flatten().any(|work| work.after.contains(&event)),
            "a command waits for it"
        );
        state.live_events.retain(|&live| live != event);
    }

    fn drain(&mut self) {
        let mut state = self.state();
        while state.queues.iter().any(|queue| !queue.is_empty()) {
            state.run_an_engine();
        }
    }
}
