//! Pending operations, which own their buffers for as long as the engine may access them.

use std::mem::ManuallyDrop;
use std::sync::Weak;

use oxccl_backend::{Error, Result};

use crate::api::recycle::Recycled;
use crate::api::turn::Group;
use crate::config::backends::HAS_DEVICES;
use crate::plan::call::Call;
use crate::runtime::progress::Urgency;
use crate::runtime::{Completion, Job};
use crate::{Buffers, Communicator, Operation, Turn};

/// Everything that a job points to.
struct Owned<B> {
    completion: Completion,
    counts: [Vec<usize>; 2],
    buffers: B,
}

/// A call that has been started. Its buffers are on the heap, so that they stay valid even if this value is moved or
/// leaked.
pub(crate) struct PendingOperation<B> {
    pub comm: Communicator,
    owned: Recycled<Owned<B>>,
    /// The turn that was given the job. It may not have launched it yet.
    turn: Weak<Group>,
}

// SAFETY: `&self` gives no access to the buffers, and the completion is `Sync`.
unsafe impl<B> Sync for PendingOperation<B> {}

impl<B: Buffers> PendingOperation<B> {
    /// Starts a call, now or in `turn`, and says how soon the progress thread has to look at it.
    #[inline]
    pub fn start(
        comm: &Communicator,
        operation: Operation<'_>,
        buffers: B,
        turn: Option<&Turn>,
    ) -> (Self, Urgency) {
        let owned =
            Recycled::new(Owned { completion: Completion::default(), counts: Default::default(), buffers });
        // SAFETY: nothing else points to it yet.
        let Owned { completion, counts, buffers } = unsafe { &mut *owned.as_ptr() };
        let call = Call::new(operation, buffers.describe(), comm.rank(), comm.size());
        // SAFETY: `owned` is freed only after a wait.
        let (turn, urgency) = unsafe { launch(comm, operation, call, turn, counts, completion) };
        (Self { comm: comm.clone(), owned, turn }, urgency)
    }
}

/// # Safety
/// `counts`, `completion` and the call's buffers stay in place until the completion is done.
unsafe fn launch(
    comm: &Communicator,
    operation: Operation<'_>,
    call: Result<Call>,
    turn: Option<&Turn>,
    counts: &mut [Vec<usize>; 2],
    completion: *mut Completion,
) -> (Weak<Group>, Urgency) {
    let checked = call.and_then(|call| {
        let driver = comm.driver()?;
        turn.map_or(Ok(()), |turn| turn.check(&call))?;
        Ok((driver, call))
    });
    let (driver, mut call) = match checked {
        Ok(checked) => checked,
        // SAFETY: no job points to the completion.
        Err(error) => return (Weak::new(), refuse(comm, operation, error, unsafe { &mut *completion })),
    };
    if call.uneven {
        *counts = <[_; 2]>::from(call.counts()).map(<[_]>::to_vec);
        (call.sent_counts, call.received_counts) = (&counts[0][..], &counts[1][..]);
    }
    // SAFETY: the caller guarantees it.
    unsafe {
        match turn {
            Some(turn) => (turn.add(comm, Job::new(call, &*completion)), Urgency::Never),
            None if call.device.is_none() => (Weak::new(), driver.start(&call, &*completion)),
            None => {
                comm.post(Job::new(call, &*completion)).expect("the communicator is this process's");
                (Weak::new(), Urgency::Now)
            }
        }
    }
}

/// Fails a call with invalid arguments, which still takes a sequence number.
#[cold]
fn refuse(
    comm: &Communicator,
    operation: Operation<'_>,
    error: Error,
    completion: &mut Completion,
) -> Urgency {
    comm.refuse(operation);
    *completion = Completion::failed(error);
    Urgency::Never
}

impl<B> PendingOperation<B> {
    /// Launches the job's turn, if it has one, so that the job reaches the engine.
    pub fn flush_turn(&self) {
        // An error is reported through the job's completion.
        if HAS_DEVICES {
            let _ = self.turn.upgrade().map(|turn| turn.launch());
        }
    }

    #[inline]
    pub fn completion(&self) -> &Completion {
        // SAFETY: `owned` lives as long as `self`, and only this field is borrowed.
        unsafe { &(*self.owned.as_ptr()).completion }
    }

    /// Waits for the call. Afterwards the engine does not access the buffers.
    pub fn wait(&self) -> Result<()> {
        let driver = self.comm.driver()?;
        self.flush_turn();
        driver.wait(self.completion())
    }

    /// Waits, and takes the buffers back.
    pub fn into_buffers(self) -> (Result<()>, B) {
        let (outcome, this) = (self.wait(), ManuallyDrop::new(self));
        // SAFETY: `this` is never used or dropped again, and the engine has finished with `owned`.
        unsafe {
            drop(((&raw const this.comm).read(), (&raw const this.turn).read()));
            (outcome, (&raw const this.owned).read().into_inner().buffers)
        }
    }
}

impl<B> Drop for PendingOperation<B> {
    fn drop(&mut self) {
        if let Ok(driver) = self.comm.driver() {
            self.flush_turn();
            driver.await_completion(self.completion());
        }
    }
}
