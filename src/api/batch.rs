//! Groups of calls, like those between `ncclGroupStart` and `ncclGroupEnd`.

use std::fmt;

use oxccl_backend::{Error, Result};

use crate::api::pending::{OwnedBuffers, PendingOperation};
use crate::{Buffers, Communicator, Operation};

/// Calls that start together, so that their order cannot deadlock, on any number of communicators.
///
/// A communicator's collectives still run in the order in which they were added, and so do the sends
/// to one peer and the receives from one. Nothing starts before [`run`](Self::run).
///
/// ```
/// use oxccl::{Batch, Communicator, Input, Operation};
///
/// // One thread drives two ranks, which both send first.
/// let ranks = Communicator::local(2)?;
/// let (outgoing, mut incoming) = ([[10u8], [11]], [[0u8], [0]]);
/// let mut batch = Batch::new();
/// for ((comm, outgoing), incoming) in ranks.iter().zip(&outgoing).zip(&mut incoming) {
///     let peer = 1 - comm.rank();
///     batch.add(comm, Operation::Send { to: peer }, Input(outgoing))?;
///     batch.add(comm, Operation::Recv { from: peer }, incoming)?;
/// }
/// batch.run()?;
/// assert_eq!(incoming, [[11], [10]]);
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(Default)]
#[doc(alias = "group")]
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a>(Vec<PendingOperation<dyn Buffers + 'a>>);

impl<'a> Batch<'a> {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Validates a call and adds it. A call with invalid arguments still takes a sequence number, and `run`
    /// returns its error too.
    pub fn add(
        &mut self,
        comm: &Communicator,
        operation: Operation<'_>,
        buffers: impl Buffers + 'a,
    ) -> Result<()> {
        let pending = PendingOperation::<dyn Buffers>::new(comm, operation, OwnedBuffers::new(buffers));
        let outcome = pending.refusal.clone().map_or(Ok(()), Err);
        self.0.push(pending);
        outcome
    }

    /// Adds a call whose arguments a binding has rejected with `error`. See [`Communicator::refuse`].
    #[doc(hidden)]
    pub fn refuse(&mut self, comm: &Communicator, operation: Operation<'_>, error: Error) {
        self.0.push(PendingOperation::<dyn Buffers>::refused(comm, operation, OwnedBuffers::new(()), error));
    }

    /// Makes the calls and waits for them all. Returns the first error.
    pub fn run(mut self) -> Result<()> {
        self.0.iter_mut().for_each(PendingOperation::launch);
        let Some(first) = self.0.first() else { return Ok(()) };
        // This thread makes progress on the first communicator, and the others use their progress threads.
        let is_first = |pending: &&PendingOperation<_>| pending.comm.is(&first.comm);
        for pending in self.0.iter().filter(|pending| !is_first(pending) || pending.refusal.is_some()) {
            pending.comm.drive_in_background();
        }
        self.0.iter().filter(is_first).for_each(|pending| _ = pending.wait());
        self.0.iter().map(PendingOperation::wait).reduce(Result::and).unwrap_or(Ok(()))
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} calls)", self.0.len())
    }
}
