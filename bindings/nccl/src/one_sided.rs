//! NCCL's one-sided calls, on windows of host memory. They run at once, except that a group's waits come at its end.

use std::cell::RefCell;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::{ptr, slice};

use oxccl::Result;
use oxccl::backend::error;
use oxccl_c_shared::comm::Comm;
use oxccl_c_shared::table::{Handle, Ref};
use oxccl_c_shared::{group, memory};

use crate::collectives::data_type;
use crate::gpu;
use crate::rank::RANKS;

/// `ncclWaitSignalDesc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Wait {
    count: c_int,
    peer: c_int,
    index: c_int,
    context: c_int,
}

/// The waits of one call.
type Waits = (Ref<Comm>, Vec<Wait>);

thread_local! {
    /// Those of the open group. It has no destructor, so calls from `atexit` handlers can still use it.
    static DEFERRED: ManuallyDrop<RefCell<Vec<Waits>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

fn run((comm, waits): Waits) -> Result<()> {
    waits.iter().try_for_each(|&Wait { count, peer, index, .. }| {
        comm.core.wait_signal(peer as usize, index as usize, count as usize)
    })
}

/// The group's waits, if it has just ended and was the outermost.
fn take_deferred() -> Vec<Waits> {
    if group::is_open() { Vec::new() } else { DEFERRED.with(|deferred| deferred.take()) }
}

/// Ends a group. The outermost discards its calls.
pub fn discard_group() -> Result<()> {
    group::discard().inspect(|()| drop(take_deferred()))
}

/// Ends a group. The outermost runs its waits last: its other calls may lead to their signals, and no peer can depend
/// on a wait. They all run after an error too, or later waits would take their signals.
pub fn end_group() -> Result<()> {
    let outcome = group::end();
    take_deferred().into_iter().map(run).fold(outcome, Result::and)
}

/// The communicator, unless the call would have to keep an order with work on a GPU.
fn on_host(comm: Handle, input: *const u8, stream: *mut c_void) -> Result<Ref<Comm>> {
    let own = RANKS.get(comm)?;
    // SAFETY: the stream is null.
    let default_stream = unsafe { own.gpu.stream(ptr::null_mut(), [ptr::null(); 3]) }?;
    if !stream.is_null() || default_stream.is_some() || gpu::location_of(input).is_some() {
        return Err(error!(InvalidUsage, "oxccl does not support one-sided calls on a rank that uses a GPU"));
    }
    own.comm()
}

fn check(context: c_int, flags: c_uint) -> Result<()> {
    match (context, flags) {
        (0, 0) => Ok(()),
        (0, _) => Err(error!(InvalidArgument, "flags is {flags:#x}, but must be 0")),
        _ => Err(error!(InvalidArgument, "ctx is {context}, but must be 0")),
    }
}

export! {
    fn ncclPutSignal(
        input: *mut u8,
        count: usize,
        code: c_int,
        peer: c_int,
        window: Handle,
        offset: usize,
        index: c_int,
        context: c_int,
        flags: c_uint,
        comm: Handle,
        stream: *mut c_void
    ) {
        let (comm, bytes) = (on_host(comm, input, stream)?, count.saturating_mul(data_type(code)?.size()));
        check(context, flags)?;
        // A call that is refused writes nothing.
        comm.core.check_signal(peer as usize, index as usize)?;
        // SAFETY: NCCL's header asks this of the caller.
        unsafe { memory::transfer(comm.handle(), true, (window, peer, offset), (input, bytes)) }?;
        comm.core.signal(peer as usize, index as usize)
    }

    fn ncclSignal(peer: c_int, index: c_int, context: c_int, flags: c_uint, comm: Handle, stream: *mut c_void) {
        let comm = on_host(comm, ptr::null(), stream)?;
        check(context, flags).and_then(|()| comm.core.signal(peer as usize, index as usize))
    }

    fn ncclWaitSignal(count: c_int, waits: *const Wait, comm: Handle, stream: *mut c_void) {
        let comm = on_host(comm, ptr::null(), stream)?;
        let waits = match count {
            0 => Vec::new(),
            // SAFETY: NCCL's header asks this of the caller.
            1.. if !waits.is_null() => unsafe { slice::from_raw_parts(waits, count as usize) }.to_vec(),
            _ => return Err(error!(InvalidArgument, "{waits:p} is not an array of {count} descriptors")),
        };
        for wait in &waits {
            check(wait.context, 0)?;
            comm.core.check_signal(wait.peer as usize, wait.index as usize)?;
            if wait.count < 0 {
                return Err(error!(InvalidArgument, "opCnt is {}, but must not be negative", wait.count));
            }
        }
        if group::is_open() {
            DEFERRED.with(|deferred| deferred.borrow_mut().push((comm, waits)));
            Ok(())
        } else {
            run((comm, waits))
        }
    }
}
