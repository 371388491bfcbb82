//! Calls that take their place in an application's stream of work on a device.

use std::sync::Arc;
use std::{fmt, mem};

use oxccl_backend::{Neighbours, Result, Stream};
use oxccl_shm::process::Generation;

use crate::algorithms::AGENT;
use crate::engine::Place;
use crate::flight::{Cargo, Flight};
use crate::{Buffers, Communicator, Operation, RawBuffers, Request};

/// A place in a [`Stream`]. The calls that are made in it run side by side, after the work that the stream
/// had when it was taken. Later work waits until they have finished or failed, and the turn and its
/// clones have been dropped.
///
/// Threads that share a stream and a communicator must make their calls in the order of their turns.
///
/// Where ranks of one process may be on one GPU, a stream that waits could stop theirs. It is then the
/// thread that waits, as it drops the last clone. So give the stream no more work before that, and make
/// the calls of all your ranks before you drop any of their turns.
#[derive(Clone)]
pub struct Turn(Arc<Taker>);

/// The application's share in a place. Each job has another.
struct Taker {
    place: Option<Arc<Place>>,
    generation: Generation,
}

impl Drop for Taker {
    fn drop(&mut self) {
        let Some(place) = self.place.take() else { return };
        if !self.generation.is_current() {
            // A forked child must not let its parent's stream go.
            return mem::forget(place);
        }
        place.leave();
    }
}

impl Turn {
    /// Takes the place at the end of `stream`, for calls on `comms`. It never waits for their peers.
    pub fn take(stream: &dyn Stream, comms: &[&Communicator]) -> Result<Self> {
        let device = stream.device();
        let closest = comms.iter().map(|comm| comm.neighbours_on(device.chip())).max();
        let neighbours = closest.unwrap_or(Neighbours::Processes);
        let hold = stream.hold_among(neighbours)?;
        let place = Some(Arc::new(Place::new(hold, device, neighbours)));
        Ok(Self(Arc::new(Taker { place, generation: Generation::current() })))
    }

    pub(crate) fn place(&self) -> &Arc<Place> {
        self.0.place.as_ref().expect("it is taken only to be dropped")
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Turn({})", self.place().device.name())
    }
}

impl Communicator {
    /// Like [`start`](Self::start), in a turn. Buffers that name no device are left to the stream's.
    pub fn start_in<B: Buffers + Send + 'static>(
        &self,
        turn: &Turn,
        operation: Operation<'_>,
        buffers: B,
    ) -> Request<B> {
        Request::launch(Flight::new(self, Some(turn), operation, Cargo::new(buffers)))
    }

    /// Makes a call in a turn, with nothing to wait for but the stream. The call has finished, as far as
    /// [`RawBuffers::new`] is concerned, once the stream has passed the turn.
    ///
    /// It returns the error of an invalid argument, or of a communicator that has already failed. A later
    /// failure lets the stream go on, is logged, and shows in [`status`](Self::status).
    pub fn enqueue(&self, turn: &Turn, operation: Operation<'_>, buffers: RawBuffers) -> Result<()> {
        self.driver()?.segment.check()?;
        let outcome = Flight::new(self, Some(turn), operation, Cargo::new(buffers)).abandon();
        self.drive_in_background();
        outcome
    }

    /// Tells the ranks of this host that this one is on `chip`, and says who else is. A rank of this
    /// process that has not told yet may be.
    fn neighbours_on(&self, chip: u64) -> Neighbours {
        let (Ok(driver), sharing) = (self.driver(), self.settings().device_sharing) else {
            return Neighbours::Processes;
        };
        driver.expect_streams();
        if sharing == Some(false) {
            return Neighbours::None;
        }
        let (segment, own) = (&driver.segment, driver.segment.rank());
        segment.set_chip(chip);
        let neighbour = |rank| match (segment.shares_process_with(rank), segment.chip(rank)) {
            (true, theirs) if theirs == chip || theirs == 0 => Neighbours::Threads,
            (_, theirs) if theirs == chip => Neighbours::Processes,
            _ => Neighbours::None,
        };
        let at_least = if sharing == Some(true) { Neighbours::Processes } else { Neighbours::None };
        match (0..segment.ranks()).filter(|&rank| rank != own).map(neighbour).fold(at_least, Ord::max) {
            Neighbours::Processes if own == AGENT && self.is_on_one_host() => Neighbours::Clients,
            closest => closest,
        }
    }
}
