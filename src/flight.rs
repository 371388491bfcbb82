//! Owning what a call borrows, for as long as the engine may touch it.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use oxccl_backend::{Error, Result};

use crate::call::Call;
use crate::engine::{Completion, Job};
use crate::{Buffers, Communicator, Operation, RawBuffers, Turn};

/// All that a job points into.
pub(crate) struct Cargo<B: ?Sized> {
    completion: Completion,
    counts: [Vec<usize>; 2],
    buffers: B,
}

impl<B> Cargo<B> {
    pub fn new(buffers: B) -> Box<Self> {
        Box::new(Self { completion: Completion::default(), counts: Default::default(), buffers })
    }
}

/// A call with its cargo on the heap, where the engine can reach it even if this is moved or forgotten.
pub(crate) struct Flight<B: ?Sized> {
    pub comm: Communicator,
    /// Not a `Box`, which would claim to be the only way to its contents.
    cargo: NonNull<Cargo<B>>,
    /// Until the launch. A refused call may have none.
    job: Option<Job>,
    pub refusal: Option<Error>,
}

// SAFETY: it owns its cargo as a box would, and all else in it is `Send`.
unsafe impl<B: Send + ?Sized> Send for Flight<B> {}
// SAFETY: a shared reference reaches neither the buffers nor into the job, and the completion is atomic.
unsafe impl<B: ?Sized> Sync for Flight<B> {}

impl<B: Buffers + ?Sized> Flight<B> {
    pub fn new(
        comm: &Communicator,
        turn: Option<&Turn>,
        operation: Operation<'_>,
        cargo: Box<Cargo<B>>,
    ) -> Self {
        let mut pointer = NonNull::from(Box::leak(cargo));
        // SAFETY: it came from a box, and nothing else points to it yet.
        let cargo = unsafe { pointer.as_mut() };
        let mut buffers = cargo.buffers.describe();
        // The job keeps the place, and so its device.
        let place = turn.map(Turn::place);
        if let (Some(place), [None, None]) = (place, buffers.devices) {
            buffers.devices[1] = Some(NonNull::from(&*place.device));
        }
        let (job, refusal) = match Call::new(operation, buffers, comm.rank(), comm.size()) {
            Ok(call) => {
                let (sent, received) = call.counts();
                cargo.counts = [sent.to_vec(), received.to_vec()];
                let call =
                    Call { sent_counts: &cargo.counts[0][..], received_counts: &cargo.counts[1][..], ..call };
                // SAFETY: the cargo is freed only after `wait`, or by the job itself.
                let job = unsafe { Job::new(call, &cargo.completion) };
                (Some(place.cloned().into_iter().fold(job, Job::in_turn)), None)
            }
            Err(error) => (comm.refusal(operation), Some(error)),
        };
        Self { comm: comm.clone(), cargo: pointer, job, refusal }
    }
}

impl<B: ?Sized> Flight<B> {
    pub fn refused(
        comm: &Communicator,
        operation: Operation<'_>,
        cargo: Box<Cargo<B>>,
        error: Error,
    ) -> Self {
        Self {
            comm: comm.clone(),
            cargo: Box::leak(cargo).into(),
            job: comm.refusal(operation),
            refusal: Some(error),
        }
    }

    /// Gives the job its place in the communicator's order.
    pub fn launch(&mut self) {
        if let Some(job) = self.job.take() {
            match self.comm.driver() {
                Ok(driver) => driver.post(job),
                Err(error) => self.refusal = Some(error),
            }
        }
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
            (None, None) => self.comm.driver()?.wait(self.completion()),
        }
    }
}

impl<B> Flight<B> {
    /// Waits, and takes the buffers back.
    pub fn land(self) -> (Result<()>, B) {
        (self.wait(), self.unload().into_buffers())
    }

    /// Gives up the cargo without waiting. The job has been taken.
    fn unload(self) -> Unloaded<B> {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never used or dropped again.
        drop(unsafe { ((&raw const this.comm).read(), (&raw const this.refusal).read()) });
        Unloaded(this.cargo)
    }
}

impl Flight<RawBuffers> {
    /// Launches a call that has a turn, and leaves the cargo to its job.
    pub fn abandon(mut self) -> Result<()> {
        let (None, Ok(driver)) = (&self.refusal, self.comm.driver().cloned()) else {
            self.launch();
            return self.wait();
        };
        let mut job = self.job.take().expect("a call that was not refused has a job");
        job.entrust(Box::new(self.unload()));
        driver.post(job);
        Ok(())
    }
}

/// A cargo that is freed with this, and that a job may be using until then.
struct Unloaded<B>(NonNull<Cargo<B>>);

// SAFETY: it owns the cargo as a box would.
unsafe impl<B: Send> Send for Unloaded<B> {}

impl<B> Unloaded<B> {
    fn into_buffers(self) -> B {
        // SAFETY: it came from a box, and is not freed again.
        unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }.buffers
    }
}

impl<B> Drop for Unloaded<B> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and whoever drops this knows that the engine has finished with it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<B: ?Sized> Drop for Flight<B> {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: it came from a box, and the engine has finished with it.
        drop(unsafe { Box::from_raw(self.cargo.as_ptr()) });
    }
}
