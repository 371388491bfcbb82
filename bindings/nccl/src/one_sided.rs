//! NCCL's one-sided calls. They take their place in their stream at once, except that a group's waits come at its end.

use std::cell::RefCell;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;
use std::{ptr, slice};

use oxccl::Result;
use oxccl::backend::{Device, error};
use oxccl::internal::Step;
use oxccl_c_shared::call::IdentifiedStream;
use oxccl_c_shared::comm::Comm;
use oxccl_c_shared::table::{Handle, Ref};
use oxccl_c_shared::{group, memory};

use crate::collectives::data_type;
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

/// Where a call is made. With no stream, it blocks on the host.
struct Caller {
    comm: Ref<Comm>,
    stream: Option<IdentifiedStream>,
}

impl Caller {
    /// # Safety
    /// `stream` is null or a live stream, until the call or its group has ended.
    unsafe fn new(comm: Handle, stream: *mut c_void, input: *const u8) -> Result<Self> {
        let own = RANKS.get(comm)?;
        // SAFETY: by this function's own condition.
        let stream = unsafe { own.gpu.stream(stream, [input, ptr::null(), ptr::null()]) }?;
        Ok(Self { comm: own.comm()?, stream })
    }

    fn run(&self, steps: &[Step], device: Option<&dyn Device>) -> Result<()> {
        let stream = self.stream.as_ref().map(|stream| &*stream.stream as _);
        // SAFETY: NCCL's header asks the caller to keep its buffers and windows until the stream has passed the call.
        unsafe { self.comm.core.run_steps(steps, stream, device) }
    }
}

/// The waits of one call.
type Waits = (Caller, Vec<Step>);

thread_local! {
    /// Those of the open group. It has no destructor, so calls from `atexit` handlers can still use it.
    static DEFERRED: ManuallyDrop<RefCell<Vec<Waits>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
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
    take_deferred().into_iter().map(|(caller, waits)| caller.run(&waits, None)).fold(outcome, Result::and)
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
        // SAFETY: NCCL's header asks this of the caller.
        let caller = unsafe { Caller::new(comm, stream, input) }?;
        check(context, flags)?;
        let buffer = (input, count.saturating_mul(data_type(code)?.size()));
        let signal = caller.comm.core.signal_step(peer as usize, index as usize)?;
        let (put, window) = memory::transfer_step(&caller.comm, true, (window, peer, offset), buffer)?;
        caller.run(&[put, signal], window.value.device())
    }

    fn ncclSignal(peer: c_int, index: c_int, context: c_int, flags: c_uint, comm: Handle, stream: *mut c_void) {
        // SAFETY: NCCL's header asks this of the caller.
        let caller = unsafe { Caller::new(comm, stream, ptr::null()) }?;
        check(context, flags)?;
        caller.run(&[caller.comm.core.signal_step(peer as usize, index as usize)?], None)
    }

    fn ncclWaitSignal(count: c_int, waits: *const Wait, comm: Handle, stream: *mut c_void) {
        let host_window = RANKS.get(comm)?.host_window.load(Ordering::Relaxed);
        // SAFETY: NCCL's header asks this of the caller.
        let caller = unsafe { Caller::new(comm, stream, host_window) }?;
        let waits = match count {
            0 => return Ok(()),
            // SAFETY: as above.
            1.. if !waits.is_null() => unsafe { slice::from_raw_parts(waits, count as usize) },
            _ => return Err(error!(InvalidArgument, "{waits:p} is not an array of {count} descriptors")),
        };
        let step = |&Wait { count, peer, index, context }| {
            check(context, 0)?;
            let count = usize::try_from(count)
                .map_err(|_| error!(InvalidArgument, "opCnt is {count}, but must not be negative"))?;
            caller.comm.core.wait_step(peer as usize, index as usize, count)
        };
        let waits = waits.iter().map(step).collect::<Result<Vec<_>>>()?;
        if group::is_open() {
            DEFERRED.with(|deferred| deferred.borrow_mut().push((caller, waits)));
            Ok(())
        } else {
            caller.run(&waits, None)
        }
    }
}
