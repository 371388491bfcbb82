//! Calls that take their place in an application's stream of work on a device.

use std::sync::Arc;
use std::{fmt, mem};

use oxccl_backend::{Device, Hold, Result, Stream};
use oxccl_shm::process::Generation;

use crate::request::{Cargo, Flight};
use crate::{Buffers, Communicator, Operation, RawBuffers, Request};

/// A place in a [`Stream`]. The calls that are made in it run side by side, after the work that the stream
/// had when it was taken. Later work waits until they have finished or failed, and the turn and its
/// clones have been dropped.
///
/// Threads that share a stream and a communicator must make their calls in the order of their turns.
#[derive(Clone)]
pub struct Turn(pub(crate) Arc<Place>);

pub(crate) struct Place {
    pub hold: Box<dyn Hold>,
    pub device: Arc<dyn Device>,
    generation: Generation,
}

impl Drop for Turn {
    /// A forked child must not let its parent's stream go.
    fn drop(&mut self) {
        if !self.0.generation.is_current() {
            mem::forget(Arc::clone(&self.0));
        }
    }
}

impl Turn {
    /// Takes the place at the end of `stream`. It never blocks.
    pub fn take(stream: &dyn Stream) -> Result<Self> {
        Ok(Self(Arc::new(Place {
            hold: stream.hold()?,
            device: stream.device(),
            generation: Generation::current(),
        })))
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Turn({})", self.0.device.name())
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
}
