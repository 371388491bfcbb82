//! Pending operations, which own their buffers for as long as the engine may access them.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Weak;

use oxccl_backend::{Error, Result};

use crate::api::turn::Group;
use crate::plan::call::Call;
use crate::runtime::{Completion, Job};
use crate::{Buffers, Communicator, Operation, Turn};

/// Everything that a job points to.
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

/// A call whose buffers are on the heap, so that they stay valid even if this value is moved or leaked.
pub(crate) struct PendingOperation<B: ?Sized> {
    pub comm: Communicator,
    /// Not a `Box`, which would assert exclusive access while the engine holds pointers into it.
    owned: NonNull<OwnedBuffers<B>>,
    /// `Some` until the launch. A call with invalid arguments may have no job.
    job: Option<Job>,
    pub refusal: Option<Error>,
    /// The turn that was given the job. It may not have launched it yet.
    turn: Weak<Group>,
}

// SAFETY: it owns `owned` as a box would, and its other fields are `Send`.
unsafe impl<B: Send + ?Sized> Send for PendingOperation<B> {}
// SAFETY: `&self` gives no access to the buffers or the job's contents, and the completion is atomic.
unsafe impl<B: ?Sized> Sync for PendingOperation<B> {}

impl<B: Buffers + ?Sized> PendingOperation<B> {
    pub fn new(comm: &Communicator, operation: Operation<'_>, owned: Box<OwnedBuffers<B>>) -> Self {
        let mut pointer = NonNull::from(Box::leak(owned));
        // SAFETY: it came from a box, and nothing else points to it yet.
        let owned = unsafe { pointer.as_mut() };
        let buffers = owned.buffers.describe();
        let (job, refusal) = match Call::new(operation, buffers, comm.rank(), comm.size()) {
            Ok(call) => {
                let (sent, received) = call.counts();
                owned.counts = [sent.to_vec(), received.to_vec()];
                let call =
                    Call { sent_counts: &owned.counts[0][..], received_counts: &owned.counts[1][..], ..call };
                // SAFETY: `owned` is freed only after `wait`.
                (Some(unsafe { Job::new(call, &owned.completion) }), None)
            }
            Err(error) => (comm.refusal(operation), Some(error)),
        };
        Self { comm: comm.clone(), owned: pointer, job, refusal, turn: Weak::new() }
    }
}

impl<B: ?Sized> PendingOperation<B> {
    pub fn refused(
        comm: &Communicator,
        operation: Operation<'_>,
        owned: Box<OwnedBuffers<B>>,
        error: Error,
    ) -> Self {
        Self {
            comm: comm.clone(),
            owned: Box::leak(owned).into(),
            job: comm.refusal(operation),
            refusal: Some(error),
            turn: Weak::new(),
        }
    }

    /// Lets the job, which is a receive, succeed without a message.
    pub fn listening(mut self) -> Self {
        self.job = self.job.take().map(Job::listening);
        self
    }

    /// Queues the job on the communicator.
    pub fn launch(&mut self) {
        if let Some(Err(error)) = self.job.take().map(|job| self.comm.post(job)) {
            self.refusal = Some(error);
        }
    }

    /// Gives the job to `turn`, unless its arguments are invalid.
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

    /// Launches the job's turn, if it has one, so that the job reaches the engine.
    pub fn flush_turn(&self) {
        // An error is reported through the job's completion.
        let _ = self.turn.upgrade().map(|turn| turn.launch());
    }

    pub fn completion(&self) -> &Completion {
        // SAFETY: `owned` lives as long as `self`, and only this field is borrowed.
        unsafe { &(*self.owned.as_ptr()).completion }
    }

    /// Waits for the call. Afterwards the engine does not access the buffers.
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
    pub fn into_buffers(self) -> (Result<()>, B) {
        let (outcome, this) = (self.wait(), ManuallyDrop::new(self));
        // SAFETY: `this` is never used or dropped again. `owned` came from a box, and the engine has finished
        // with it.
        unsafe {
            drop((
                (&raw const this.comm).read(),
                (&raw const this.refusal).read(),
                (&raw const this.turn).read(),
            ));
            (outcome, Box::from_raw(this.owned.as_ptr()).buffers)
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
        drop(unsafe { Box::from_raw(self.owned.as_ptr()) });
    }
}
