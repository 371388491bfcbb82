//! Calls that are made together.

use std::fmt;

use oxccl_backend::{Error, Result};

use crate::flight::{Cargo, Flight};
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
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a>(Vec<Flight<dyn Buffers + 'a>>);

impl<'a> Batch<'a> {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks a call and adds it. One that is refused keeps its place in the order, and `run` returns
    /// its error too.
    pub fn add(
        &mut self,
        comm: &Communicator,
        operation: Operation<'_>,
        buffers: impl Buffers + 'a,
    ) -> Result<()> {
        let flight = Flight::<dyn Buffers>::new(comm, operation, Cargo::new(buffers));
        let outcome = flight.refusal.clone().map_or(Ok(()), Err);
        self.0.push(flight);
        outcome
    }

    /// Adds a call that a binding has refused with `error`. See [`Communicator::refuse`].
    #[doc(hidden)]
    pub fn refuse(&mut self, comm: &Communicator, operation: Operation<'_>, error: Error) {
        self.0.push(Flight::<dyn Buffers>::refused(comm, operation, Cargo::new(()), error));
    }

    /// Makes the calls and waits for them all. Returns the first error.
    pub fn run(mut self) -> Result<()> {
        self.0.iter_mut().for_each(Flight::launch);
        let Some(first) = self.0.first() else { return Ok(()) };
        // This thread drives the first communicator, and the others drive themselves meanwhile.
        let is_first = |flight: &&Flight<_>| flight.comm.is(&first.comm);
        for flight in self.0.iter().filter(|flight| !is_first(flight) || flight.refusal.is_some()) {
            flight.comm.drive_in_background();
        }
        self.0.iter().filter(is_first).for_each(|flight| _ = flight.wait());
        self.0.iter().map(Flight::wait).reduce(Result::and).unwrap_or(Ok(()))
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} calls)", self.0.len())
    }
}
