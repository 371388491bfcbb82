//! Owning what a call borrows, for as long as the engine may touch it.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Weak;

use oxccl_backend::{Error, Result};

use crate::api::turn::Group;
use crate::plan::call::Call;
use crate::runtime::{Completion, Job};
use crate::{Buffers, Communicator, Operation, Turn};

/// All that a job points into.
pub(crate) struct OwnedBuffers<B: ?Sized> {
    completion: Completion,
    counts: [Vec<usize>; 2],
    buffers: B,
}

impl<B> OwnedBuffers<B> {
    pub fn new(buffers: B) -> Box<Self> {
        Box::new(Self { completion: Completion::default(), counts: Default::default(), buffers })
    }
}

/// A call with its cargo on the heap, where the engine can reach it even if this is moved or forgotten.
pub(crate) struct PendingOperation<B: ?Sized> {
    pub comm: Communicator,
    /// Not a `Box`, which would claim to be the only way to its contents.
    cargo: NonNull<OwnedBuffers<B>>,
    /// Until the launch. A refused call may have none.
    job: Option<Job>,
    pub refusal: Option<Error>,
    /// The turn that has the job, and may not have launched it.
    turn: Weak<Group>,
}

// SAFETY: it owns its cargo as a box would, and all else in it is `Send`.
unsafe impl<B: Send + ?Sized> Send for PendingOperation<B> {}
// SAFETY: a shared reference reaches neither the buffers nor into the job, and the completion is atomic.
unsafe impl<B: ?Sized> Sync for PendingOperation<B> {}

impl<B: Buffers + ?Sized> PendingOperation<B> {
    pub fn new(comm: &Communicator, operation: Operation<'_>, cargo: Box<OwnedBuffers<B>>) -> Self {
        let mut pointer = NonNull::from(Box::leak(cargo));
        // SAFETY: it came from a box, and nothing else points to it yet.
        let cargo = unsafe { pointer.as_mut() };
        let buffers = cargo.buffers.describe();
        let (job, refusal) = match Call::new(operation, buffers, comm.rank(), comm.size()) {
            Ok(call) => {
                let (sent, received) = call.counts();
                cargo.counts = [sent.to_vec(), received.to_vec()];
                let call =
                    Call { sent_counts: &cargo.counts[0][..], received_counts: &cargo.counts[1][..], ..call };
                // SAFETY: the cargo is freed only after `wait`.
                (Some(unsafe { Job::new(call, &cargo.completion) }), None)
            }
            Err(error) => (comm.refusal(operation), Some(error)),
        };
        Self { comm: comm.clone(), cargo: pointer, job, refusal, turn: Weak::new() }
    }
}

impl<B: ?Sized> PendingOperation<B> {
    pub fn refused(
        comm: &Communicator,
        operation: Operation<'_>,
        cargo: Box<OwnedBuffers<B>>,
        error: Error,
    ) -> Self {
        Self {
            comm: comm.clone(),
            cargo: Box::leak(cargo).into(),
            job: comm.refusal(operation),
            refusal: Some(error),
            turn: Weak::new(),
        }
    }

    /// Lets the job, which is a receive, end with no message.
    pub fn listening(mut self) -> Self {
        self.job = self.job.take().map(Job::listening);
        self
    }

    /// Gives the job its place in the communicator's order.
    pub fn launch(&mut self) {
        if let Some(Err(error)) = self.job.take().map(|job| self.comm.post(job)) {
            self.refusal = Some(error);
        }
    }

    /// Gives the job to `turn`, unless the call is refused.
    pub fn launch_in(&mut self, turn: &Turn) {
        let check = |call| self.comm.driver().and_then(|_| turn.check(call));
        match self.job.as_ref().and_then(Job::call).map(check) {
            Some(Ok(())) => self.turn = turn.add(&self.comm, self.job.take().expect("it has a call")),
            Some(Err(error)) => {
                (self.job, self.refusal) = (self.job.take().map(Job::into_refused), Some(error));
                self.launch();
            }
            None => self.launch(),
        }
    }

    /// Sees to it that the job has reached the engine.
    pub fn flush_turn(&self) {
        // The job gets any error.
        let _ = self.turn.upgrade().map(|turn| turn.launch());
    }

    pub fn completion(&self) -> &Completion {
        // SAFETY: the cargo lives as long as this does, and only this field is borrowed.
        unsafe { &(*self.cargo.as_ptr()).completion }
    }

    /// Afterwards the engine does not touch the cargo.
    pub fn wait(&self) -> Result<()> {
        match (&self.refusal, &self.job) {
            (Some(refusal), _) => Err(refusal.clone()),
            (None, Some(_)) => Ok(()),
            (None, None) => {
                let driver = self.comm.driver()?;
                self.flush_turn();
                driver.wait(self.completion())
            }
        }
    }
}

impl<B> PendingOperation<B> {
    /// Waits, and takes the buffers back.
    pub fn land(self) -> (Result<()>, B) {
        let (outcome, this) = (self.wait(), ManuallyDrop::new(self));
        // SAFETY: `this` is never used or dropped again. The cargo came from a box, and the engine has finished with it.
        unsafe {
            drop((
                (&raw const this.comm).read(),
                (&raw const this.refusal).read(),
                (&raw const this.turn).read(),
            ));
            (outcome, Box::from_raw(this.cargo.as_ptr()).buffers)
        }
    }
}

impl<B: ?Sized> Drop for PendingOperation<B> {
    fn drop(&mut self) {
        if let (None, None, Ok(driver)) = (&self.refusal, &self.job, self.comm.driver()) {
            self.flush_turn();
            driver.await_completion(self.completion());
        }
        // SAFETY: it came from a box, and the engine has finished with it.
        drop(unsafe { Box::from_raw(self.cargo.as_ptr()) });
    }
}
