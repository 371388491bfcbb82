//! The timer's calls through the Rust API. The types are those of `timer.h`.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;
use std::{ptr, slice};

use oxccl::{Batch, Communicator, Input, Op, Operation, Result, UniqueId};

#[derive(Clone, Copy)]
#[repr(C)]
#[expect(dead_code, reason = "the timer makes them")]
#[rustfmt::skip]
enum Kind {
    AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Gather, Scatter, Barrier,
    AllGatherV, ReduceScatterV, AllToAllV, GatherV, ScatterV,
    Request, Burst, Grouped, RoundTrip, Tagged, Shift, Mesh, Window, Split, Join,
}

#[repr(C)]
struct Call {
    kind: Kind,
    rank: c_int,
    ranks: c_int,
    data_type: c_int,
    op: c_int,
    input: *const f32,
    output: *mut f32,
    count: usize,
    counts: *const usize,
    seconds: f64,
}

#[repr(C)]
enum Outcome {
    Done,
    Failed,
    Unsupported,
}

#[repr(C)]
struct Interface {
    write_note: unsafe extern "C" fn(*mut u8) -> bool,
    join: unsafe extern "C" fn(c_int, c_int, *const c_char) -> bool,
    call: unsafe extern "C" fn(&Call) -> Outcome,
    leave: extern "C" fn(),
    window: Option<extern "C" fn()>,
}

#[unsafe(export_name = "timed_interface")]
static INTERFACE: Interface = Interface { write_note, join, call, leave, window: None };

static COMM: OnceLock<Communicator> = OnceLock::new();

unsafe extern "C" fn write_note(note: *mut u8) -> bool {
    let text = UniqueId::new().map(|id| format!("{id}\0"));
    // SAFETY: the note is far longer than an id.
    text.map(|text| unsafe { ptr::copy(text.as_ptr(), note, text.len()) }).is_ok()
}

unsafe extern "C" fn join(rank: c_int, ranks: c_int, note: *const c_char) -> bool {
    // SAFETY: rank 0 has written it.
    let id = unsafe { CStr::from_ptr(note) }.to_string_lossy().parse();
    id.and_then(|id| Communicator::join(&id, rank as usize, ranks as usize))
        .is_ok_and(|comm| COMM.set(comm).is_ok())
}

/// A rank that exits leaves.
extern "C" fn leave() {}

unsafe extern "C" fn call(call: &Call) -> Outcome {
    // SAFETY: the timer's call is valid.
    match COMM.get().map(|comm| unsafe { make(comm, call) }) {
        Some(Ok(outcome)) => outcome,
        _ => Outcome::Failed,
    }
}

/// # Safety
/// The call's buffers have room for the blocks that any rank uses, and are the same only in a broadcast.
unsafe fn make(comm: &Communicator, call: &Call) -> Result<Outcome> {
    let (rank, ranks, count) = (comm.rank(), comm.size(), call.count);
    // SAFETY: the caller guarantees all three, and no arm below takes the output twice.
    let (input, output, counts) = unsafe {
        (
            |blocks| slice::from_raw_parts(call.input, blocks * count),
            |blocks| slice::from_raw_parts_mut(call.output, blocks * count),
            slice::from_raw_parts(call.counts, ranks),
        )
    };
    match call.kind {
        Kind::AllReduce => comm.all_reduce((input(1), output(1)), Op::Sum)?,
        Kind::AllGather => comm.all_gather((input(1), output(ranks)))?,
        Kind::ReduceScatter => comm.reduce_scatter((input(ranks), output(1)), Op::Sum)?,
        Kind::AllToAll => comm.all_to_all((input(ranks), output(ranks)))?,
        Kind::Broadcast => comm.broadcast(output(1), 0)?,
        Kind::Reduce => comm.reduce((input(1), output(1)), Op::Sum, 0)?,
        Kind::Gather => comm.gather((input(1), output(ranks)), 0)?,
        Kind::Scatter => comm.scatter((input(ranks), output(1)), 0)?,
        Kind::Barrier => comm.barrier()?,
        Kind::AllGatherV => comm.all_gather_v((input(1), output(ranks)), counts)?,
        Kind::ReduceScatterV => comm.reduce_scatter_v((input(ranks), output(1)), Op::Sum, counts)?,
        Kind::AllToAllV => comm.all_to_all_v((input(ranks), output(ranks)), counts, counts)?,
        Kind::GatherV => comm.gather_v((input(1), output(ranks)), 0, counts)?,
        Kind::ScatterV => comm.scatter_v((input(ranks), output(1)), 0, counts)?,
        Kind::Request => {
            _ = comm.start(Operation::AllReduce { op: Op::Sum }, (input(1), output(1))).wait()?
        }
        Kind::RoundTrip if rank ^ 1 == ranks => {}
        Kind::RoundTrip if rank % 2 == 0 => {
            comm.send(input(1), rank + 1).and_then(|()| comm.recv(output(1), rank + 1))?
        }
        Kind::RoundTrip => comm.recv(output(1), rank - 1).and_then(|()| comm.send(input(1), rank - 1))?,
        Kind::Shift => {
            let mut batch = Batch::new();
            batch.add(comm, Operation::Recv { from: (rank + ranks - 1) % ranks }, output(1))?;
            batch.add(comm, Operation::Send { to: (rank + 1) % ranks }, Input(input(1)))?;
            batch.run()?;
        }
        Kind::Split => drop(comm.split(Some(rank as u32 % 2), 0)?),
        _ => return Ok(Outcome::Unsupported),
    }
    Ok(Outcome::Done)
}
