//! A call on its way through the engine.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use oxccl_backend::{Hold, Neighbours};

use super::{Channel, Place};
use crate::call::Call;
use crate::unwind;

const PENDING: u8 = 0;
const SUCCEEDED: u8 = 1;
const FAILED: u8 = 2;

/// Where the engine says that it has finished with a job and its buffers.
#[derive(Default)]
pub(crate) struct Completion(AtomicU8);

impl Completion {
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.0.load(Ordering::Acquire) != PENDING
    }

    /// The reason for a failure is always the communicator's first error.
    #[inline(always)]
    pub fn succeeded(&self) -> bool {
        self.0.load(Ordering::Acquire) == SUCCEEDED
    }
}

pub(crate) struct Job {
    pub(super) channel: Channel,
    /// `None` for a refused call. It keeps its place in the order, so that the caller's next call
    /// cannot pair with the peers' last.
    pub(super) work: Option<(Call, NonNull<Completion>)>,
    escort: Option<Box<Escort>>,
}

/// What a job in a stream owns.
struct Escort {
    turn: Arc<Place>,
    /// If nobody waits for the job: all that it borrows.
    cargo: Option<Box<dyn Send>>,
}

// SAFETY: a call is `Send`, and a completion is an atomic.
unsafe impl Send for Job {}

impl Job {
    /// # Safety
    /// `completion`, and all that `call` borrows, stay in place until the completion is done.
    #[inline(always)]
    pub unsafe fn new(call: Call, completion: &Completion) -> Self {
        Self { channel: Channel::of(&call), work: Some((call, completion.into())), escort: None }
    }

    /// Makes it wait for `turn`, and keeps the turn until it has finished.
    pub fn in_turn(self, turn: Arc<Place>) -> Self {
        Self { escort: Some(Box::new(Escort { turn, cargo: None })), ..self }
    }

    /// Makes a job that has a turn drop `cargo` when it has finished.
    pub fn entrust(&mut self, cargo: Box<dyn Send>) {
        self.escort.as_mut().expect("it has a turn").cargo = Some(cargo);
    }

    /// Whether no caller will hear how it went.
    pub(super) fn is_unattended(&self) -> bool {
        self.escort.as_ref().is_some_and(|escort| escort.cargo.is_some())
    }

    #[inline(always)]
    pub(super) fn hold(&self) -> Option<&dyn Hold> {
        self.escort.as_ref().map(|escort| &*escort.turn.hold)
    }

    /// Once its turn has come: has the call done inside its stream, if that was held among `neighbours`.
    pub(super) fn hire_worker(&mut self, neighbours: Neighbours) {
        let (Some((call, _)), Some(escort)) = (&mut self.work, &self.escort) else { return };
        if escort.turn.neighbours == neighbours
            && call.device().is_some_and(|device| device.identity() == escort.turn.device.identity())
            && let Some(worker) = escort.turn.hold.worker()
        {
            call.device = Some(worker.into());
        }
    }

    pub fn refused(channel: Channel) -> Self {
        Self { channel, work: None, escort: None }
    }

    #[inline(always)]
    pub(super) fn call(&self) -> Option<&Call> {
        self.work.as_ref().map(|(call, _)| call)
    }

    pub(super) fn call_mut(&mut self) -> Option<&mut Call> {
        self.work.as_mut().map(|(call, _)| call)
    }

    #[inline(always)]
    pub(super) fn complete(self, succeeded: bool) {
        // The stream is let go first: whoever sees the completion may destroy it.
        // Its destructor and the cargo's may be the application's, and a panic must not lose the completion.
        let cargo = self.escort.and_then(|escort| {
            let Escort { turn, cargo } = *escort;
            unwind::catch(|| drop(turn));
            cargo
        });
        if let Some((_, completion)) = self.work {
            // SAFETY: it stays in place until this very store, after which it is not touched.
            unsafe { completion.as_ref() }
                .0
                .store(if succeeded { SUCCEEDED } else { FAILED }, Ordering::Release);
        }
        if cargo.is_some() {
            unwind::catch(|| drop(cargo));
        }
    }
}
