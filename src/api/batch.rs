//! Groups of calls, like those between `ncclGroupStart` and `ncclGroupEnd`.

use std::fmt;
use std::ptr::NonNull;

use oxccl_backend::{Error, Result};

use crate::api::call_list::CallList;
use crate::api::recycle::Recycled;
use crate::{Buffers, Communicator, Operation, Received};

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
pub struct Batch<'a> {
    calls: CallList,
    buffers: Option<Recycled<Node<'a, dyn Buffers + 'a>>>,
}

/// One call's buffers, in a list of all of them, so that a batch needs no vector.
struct Node<'a, B: ?Sized> {
    earlier: Option<Recycled<Node<'a, dyn Buffers + 'a>>>,
    buffers: B,
}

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
        let node = Recycled::new(Node { earlier: self.buffers.take(), buffers });
        // SAFETY: nothing else points to the node yet, and the batch keeps it for longer than its calls.
        unsafe {
            let description = (*node.as_ptr()).buffers.describe();
            self.buffers = Some(node.unsize(|node| -> NonNull<Node<'a, dyn Buffers + 'a>> { node }));
            self.calls.add_described(comm, operation, description)
        }
    }

    /// Adds a call whose arguments a binding has rejected with `error`. See [`Communicator::refuse`].
    #[doc(hidden)]
    pub fn refuse(&mut self, comm: &Communicator, operation: Operation<'_>, error: Error) {
        self.calls.refuse(comm, operation, error);
    }

    /// Makes the calls and waits for them all. Returns the first error.
    pub fn run(mut self) -> Result<()> {
        self.calls.run()
    }

    /// Like [`run`](Self::run), and says what each tagged receive has taken, in the order in which they were added.
    pub fn run_with_status(mut self) -> Result<Vec<Received>> {
        self.calls.run()?;
        Ok((0..self.calls.count()).filter_map(|index| self.calls.received(index)).collect())
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        // The calls have all finished or never started, unless `run` is unwinding.
        self.calls.finish();
        // One by one, since to drop a long list recursively would overflow the stack.
        while let Some(node) = self.buffers.take() {
            // SAFETY: no call uses the node any more.
            self.buffers = unsafe { (*node.as_ptr()).earlier.take() };
        }
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} calls)", self.calls.count())
    }
}
