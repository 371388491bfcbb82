//! The library's own copies and launches.

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_backend::Result;
use oxccl_gpu::{Command, Engine, Engines, Event as Ticket, Module};

use crate::call::lock;
use crate::context::Context;
use crate::gate::with_gates;
use crate::kernels::Kernels;
use crate::lane::{Lane, OwnLane, Ring};
use crate::supplies::{Event, List};
use crate::sys::*;

const ENGINES: usize = Engine::ALL.len();

/// After this long, a command of low priority is reported as starved.
const STARVATION: Duration = Duration::from_secs(10);

/// Lists keep no order of their own, and an engine's ring may change, so each command waits for the event
/// of the one before it.
pub struct Lanes {
    /// For each engine, as in [`Choice`](crate::lane::Choice).
    choices: [[(Ring, Lane); 2]; ENGINES],
    /// The latest command of each engine, until it is released.
    latest: [Option<usize>; ENGINES],
    /// A ticket is an index into these.
    slots: Vec<Slot>,
    free_slots: Vec<usize>,
    _own: Vec<(Ring, OwnLane)>,
    kernels: Kernels,
    context: Arc<Context>,
}

/// A command.
struct Slot {
    event: Event,
    list: Option<List>,
    ring: Ring,
    /// When to report it, if it has low priority.
    starves_at: Option<Instant>,
    /// The command before it on the same engine.
    previous: Option<usize>,
    /// Its ticket, and the next command on the same engine.
    users: u8,
}

impl Lanes {
    pub fn new(context: &Arc<Context>, modules: &[Module]) -> Result<Self> {
        let layout = context.layout;
        let rings = Engine::ALL.map(|engine| match engine {
            Engine::Upload => layout.upload,
            Engine::Download => layout.download,
            Engine::Compute => layout.compute,
        });
        let mut own: Vec<(Ring, OwnLane)> = Vec::new();
        for &ring in rings.as_flattened() {
            if own.iter().all(|(open, _)| *open != ring) {
                own.push((ring, OwnLane::open(context, ring)?));
            }
        }
        let lane_of = |ring| own.iter().find(|(open, _)| *open == ring).expect("it was opened").1.lane();
        Ok(Self {
            choices: rings.map(|choice| choice.map(|ring| (ring, lane_of(ring)))),
            latest: [None; ENGINES],
            slots: Vec::new(),
            free_slots: Vec::new(),
            _own: own,
            kernels: Kernels::load(context, modules)?,
            context: Arc::clone(context),
        })
    }

    /// # Safety
    /// As for [`Engines::submit`].
    unsafe fn run(
        &mut self,
        lane: Lane,
        command: Command<'_>,
        signal: Event,
        waits: &mut [ze_event_handle_t],
    ) -> Result<Option<List>> {
        let (signal, count) = (signal.raw(), waits.len() as u32);
        let waits = if count == 0 { ptr::null_mut() } else { waits.as_mut_ptr() };
        // SAFETY: this thread alone has the lane and the kernels, and the caller vouches for the memory.
        unsafe {
            lane.run(&self.context, &mut |list| match command {
                Command::Copy { source, destination, bytes } => {
                    let (to, from) = (destination.cast(), source.cast());
                    call!(zeCommandListAppendMemoryCopy(list, to, from, bytes, signal, count, waits))
                }
                Command::Launch(launch) => {
                    let kernel = self.kernels.prepare(&launch)?;
                    let groups = ze_group_count_t {
                        groupCountX: launch.groups as u32,
                        groupCountY: 1,
                        groupCountZ: 1,
                    };
                    call!(zeCommandListAppendLaunchKernel(list, kernel, &groups, signal, count, waits))
                }
            })
        }
    }

    fn store(&mut self, slot: Slot) -> usize {
        let Some(index) = self.free_slots.pop() else {
            self.slots.push(slot);
            return self.slots.len() - 1;
        };
        self.slots[index] = slot;
        index
    }

    fn stop_using(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        slot.users -= 1;
        if slot.users == 0 {
            let mut supplies = lock(&self.context.supplies);
            supplies.return_event(slot.event);
            supplies.return_list(slot.list.take());
            self.free_slots.push(index);
        }
    }
}

// SAFETY: a command waits for `after` and for its engine's last, and signals its event when it has finished.
unsafe impl Engines for Lanes {
    fn max_group_size(&self) -> usize {
        self.kernels.max_group_size
    }

    unsafe fn submit(&mut self, engine: Engine, command: Command<'_>, after: &[Ticket]) -> Result<Ticket> {
        let previous = self.latest[engine as usize];
        let (mut waits, mut count) = ([ptr::null_mut(); ENGINES], 0);
        // A ring that spun on a command of low priority might starve it, so what follows one joins it.
        let mut follows_low_priority = false;
        for index in after.iter().map(|ticket| ticket.0).chain(previous) {
            waits[count] = self.slots[index].event.raw();
            count += 1;
            follows_low_priority |= self.slots[index].ring.low_priority;
        }

        let event = lock(&self.context.supplies).take_event()?;
        let (ring, list) = with_gates(|any_closed| {
            let (ring, lane) = self.choices[engine as usize][usize::from(any_closed || follows_low_priority)];
            // SAFETY: the contract is the caller's.
            (ring, unsafe { self.run(lane, command, event, &mut waits[..count]) })
        });
        let starves_at = ring.low_priority.then(|| Instant::now() + STARVATION);
        let index = self.store(Slot { event, list: list?, ring, starves_at, previous, users: 1 });
        if let Some(previous) = previous {
            self.slots[previous].users += 1;
        }
        self.latest[engine as usize] = Some(index);
        Ok(Ticket(index))
    }

    unsafe fn has_finished(&mut self, ticket: Ticket) -> Result<bool> {
        let slot = &mut self.slots[ticket.0];
        let has_fired = self.context.has_fired(slot.event)?;
        if !has_fired && slot.starves_at.take_if(|time| *time < Instant::now()).is_some() {
            tracing::warn!(
                "{} has not run a command for {} s. It has one compute engine, which a stream that waits for \
                 this command may be holding: expose another with ZEX_NUMBER_OF_CCS, or call with no stream",
                self.context.name,
                STARVATION.as_secs()
            );
        }
        Ok(has_fired)
    }

    unsafe fn release(&mut self, Ticket(index): Ticket) {
        for latest in &mut self.latest {
            latest.take_if(|latest| *latest == index);
        }
        if let Some(previous) = self.slots[index].previous {
            self.stop_using(previous);
        }
        self.stop_using(index);
    }

    fn drain(&mut self) {
        for &index in self.latest.iter().flatten() {
            // SAFETY: the event exists. The wait also ends if the device is lost.
            unsafe { status!(zeEventHostSynchronize(self.slots[index].event.raw(), u64::MAX)) };
        }
    }
}
