//! Submitting a collective, a send or a receive: as a blocking call, in a stream, or in a group.

use std::sync::Arc;

use oxccl::backend::Stream;
use oxccl::{Op, Operation, RawBuffers, Result};

use crate::comm::Comm;
use crate::group;
use crate::plain::StatusOut;
use crate::table::Ref;

/// The arguments of any operation. Each operation uses only some of the fields.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub op: Op,
    /// The root, or the peer. A negative one stays out of range.
    pub rank: usize,
    pub counts: [&'a [usize]; 2],
}

/// Builds an operation from its arguments. The two are separate so that a group can keep a copy of the
/// counts.
pub type MakeOperation = for<'a> fn(Arguments<'a>) -> Operation<'a>;

/// A stream with its identity. It stays valid even if the pointer or handle that named it does not.
#[derive(Clone)]
pub struct IdentifiedStream {
    /// The same for all pointers and handles to one queue: a group takes one turn in each queue.
    pub identity: usize,
    pub stream: Arc<dyn Stream + Send + Sync>,
}

/// Runs a call, or rejects it. A call that has neither a stream nor an open group blocks.
///
/// `rank` is the root or the peer, which a rejected call needs even if its arguments could not be `decoded`.
#[inline]
pub fn submit(
    comm: Ref<Comm>,
    make_operation: MakeOperation,
    rank: usize,
    decoded: Result<(Arguments<'_>, RawBuffers)>,
    open_stream: impl FnOnce() -> Result<Option<IdentifiedStream>>,
) -> Result<()> {
    let checked = decoded.and_then(|(arguments, buffers)| {
        // The core checks it again, but too late: in a group the error must come from the call itself, and
        // neither an invalid call nor a forked child may touch the stream.
        comm.core.check(make_operation(arguments), buffers.clone())?;
        Ok((arguments, buffers, open_stream()?))
    });
    let error = match checked {
        Ok((arguments, buffers, None)) if group::takes_plain_calls() => {
            return group::defer_plain(comm, make_operation(arguments), buffers, StatusOut::NONE);
        }
        Ok((arguments, buffers, stream)) if group::is_open() => {
            group::defer(comm, make_operation, arguments, buffers, stream);
            return Ok(());
        }
        Ok((arguments, buffers, None)) => return comm.core.run(make_operation(arguments), buffers),
        Ok((arguments, buffers, Some(stream))) => {
            // A kernel is ordered in the stream and in the communicator in one step, so it needs no lock.
            let _order = stream.stream.kernels().is_none().then(|| comm.lock_order());
            return comm.core.enqueue_in(&*stream.stream, make_operation(arguments), buffers);
        }
        Err(error) => error,
    };
    Err(group::refuse(comm, without_arguments(make_operation, rank), error))
}

/// An operation with only its root or peer, which is enough to give a rejected call its sequence number.
pub fn without_arguments(make_operation: MakeOperation, rank: usize) -> Operation<'static> {
    make_operation(Arguments { op: Op::Sum, rank, counts: [&[]; 2] })
}
