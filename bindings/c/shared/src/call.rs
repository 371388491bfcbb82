//! The way of a collective, a send or a receive to the core: now, in a stream, or in a group.

use oxccl::backend::Stream;
use oxccl::{Op, Operation, RawBuffers, Result};

use crate::comm::Comm;
use crate::group;
use crate::table::Ref;

/// What operations are made from. Each takes the fields that it needs.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub op: Op,
    /// The root, or the peer. A negative one stays out of range.
    pub rank: usize,
    pub counts: [&'a [usize]; 2],
}

/// Picks the operation. It is apart from its arguments so that a group can keep a copy of the counts.
pub type Shape = for<'a> fn(Arguments<'a>) -> Operation<'a>;

/// A stream that stays valid, whatever becomes of the pointer that named it.
pub struct Named {
    /// The same for all pointers and handles to one queue: a group takes one turn in each queue.
    pub identity: usize,
    pub stream: Box<dyn Stream + Send + Sync>,
}

/// Makes a call, or refuses it. One that has neither a stream nor an open group blocks.
///
/// `rank` is that of the arguments, which a call needs even if they could not be `decoded`.
#[inline]
pub fn submit(
    comm: Ref<Comm>,
    shape: Shape,
    rank: usize,
    decoded: Result<(Arguments<'_>, RawBuffers)>,
    stream: impl FnOnce() -> Result<Option<Named>>,
) -> Result<()> {
    let checked = decoded.and_then(|(arguments, buffers)| {
        // The core checks it again, but too late: a group must fail at the call, and neither a refused call
        // nor a forked child may touch the stream.
        comm.core.check(shape(arguments), buffers.clone())?;
        Ok((arguments, buffers, stream()?))
    });
    let error = match checked {
        Ok((arguments, buffers, named)) if group::is_open() => {
            group::defer(comm, shape, arguments, buffers, named);
            return Ok(());
        }
        Ok((arguments, buffers, None)) => return comm.core.run(shape(arguments), buffers),
        Ok((arguments, buffers, Some(named))) => {
            // Kernels take their place in the stream and in the communicator's order in one step.
            let _order = named.stream.kernels().is_none().then(|| comm.keep_order());
            return comm.core.enqueue_in(&*named.stream, shape(arguments), buffers);
        }
        Err(error) => error,
    };
    Err(group::refuse(comm, bare(shape, rank), error))
}

/// As much of an operation as it takes to refuse it.
pub fn bare(shape: Shape, rank: usize) -> Operation<'static> {
    shape(Arguments { op: Op::Sum, rank, counts: [&[]; 2] })
}
