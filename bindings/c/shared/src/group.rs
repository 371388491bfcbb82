//! Groups: a thread's calls, held back so that they start together.

use std::cell::{Cell, RefCell};
use std::mem::{self, ManuallyDrop};
use std::{panic, thread};

use oxccl::backend::{Stream, error};
use oxccl::{Batch, Communicator, Error, Op, Operation, RawBuffers, Result, Turn};

use crate::call::{Arguments, Named, Shape, bare};
use crate::comm::{COMMS, Comm};
use crate::started::Started;
use crate::table::{Handle, Ref};

// Neither has a destructor, so calls from `atexit` handlers can still use them.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static STEPS: ManuallyDrop<RefCell<Vec<Step>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

enum Step {
    Call(Ref<Comm>, Deferred, RawBuffers),
    /// A call that keeps its place in the order, and fails the group.
    Refused(Ref<Comm>, Operation<'static>, Error),
    /// An init, a split or a window registration. The core has only blocking forms of these.
    SetUp(Option<Handle>, Box<dyn FnOnce() -> Result<()> + Send>),
}

impl Step {
    fn comm(&self) -> Option<Handle> {
        match self {
            Self::Call(comm, ..) | Self::Refused(comm, ..) => Some(comm.handle()),
            Self::SetUp(comm, _) => *comm,
        }
    }

    fn blocks(&self) -> bool {
        matches!(self, Self::SetUp(..))
    }

    fn has_stream(&self) -> bool {
        matches!(self, Self::Call(_, call, _) if call.stream.is_some())
    }

    fn hold_back(self) {
        STEPS.with(|steps| steps.borrow_mut().push(self));
    }
}

/// An operation that owns its counts.
struct Deferred {
    shape: Shape,
    op: Op,
    rank: usize,
    counts: [Vec<usize>; 2],
    /// Until the group ends, and takes a turn in it.
    stream: Option<Named>,
    turn: Option<Turn>,
}

impl Deferred {
    fn operation(&self) -> Operation<'_> {
        (self.shape)(Arguments { op: self.op, rank: self.rank, counts: [&self.counts[0], &self.counts[1]] })
    }
}

#[inline]
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Adds a call that has been checked to the open group.
pub(crate) fn defer(
    comm: Ref<Comm>,
    shape: Shape,
    arguments: Arguments<'_>,
    buffers: RawBuffers,
    stream: Option<Named>,
) {
    let Arguments { op, rank, counts } = arguments;
    let call = Deferred { shape, op, rank, counts: counts.map(<[_]>::to_vec), stream, turn: None };
    Step::Call(comm, call, buffers).hold_back();
}

/// Gives a refused call its place in the communicator's order, and hands its error back.
#[cold]
pub fn refuse(comm: Ref<Comm>, operation: Operation<'static>, error: Error) -> Error {
    if is_open() {
        Step::Refused(comm, operation, error.clone()).hold_back();
    } else {
        comm.core.refuse(operation);
    }
    error
}

/// Does `work`, which waits for other ranks: now, or at the end of the open group.
pub fn set_up(comm: Option<Handle>, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    if !is_open() {
        return work();
    }
    Step::SetUp(comm, Box::new(work)).hold_back();
    Ok(())
}

/// Like [`set_up`], for a collective on `comm`, which bad `arguments` make a refused one.
pub fn set_up_together<A: Send + 'static>(
    comm: Handle,
    arguments: Result<A>,
    work: impl FnOnce(&Ref<Comm>, A) -> Result<()> + Send + 'static,
) -> Result<()> {
    let comm = COMMS.get(comm)?;
    match arguments {
        Ok(arguments) => set_up(Some(comm.handle()), move || work(&comm, arguments)),
        Err(error) => Err(refuse(comm, Operation::Barrier, error)),
    }
}

#[inline]
pub fn open() {
    DEPTH.set(DEPTH.get() + 1);
}

/// Leaves a group. The outermost makes its calls, and waits for those that have no stream.
pub fn end() -> Result<()> {
    run(close()?)
}

/// Ends the outermost group, and leaves its calls running.
pub fn end_async() -> Result<Started> {
    if DEPTH.get() > 1 {
        return Err(error!(InvalidUsage, "only the outermost group can end with a request"));
    }
    Ok(start(close()?, Streams::Attended))
}

/// Leaves a group. The outermost forgets its calls.
pub fn discard() -> Result<()> {
    close().map(drop)
}

/// Leaves a group. Returns the steps if it was the outermost, and else none.
fn close() -> Result<Vec<Step>> {
    let depth = DEPTH.get().checked_sub(1);
    DEPTH.set(depth.ok_or_else(|| error!(InvalidUsage, "this thread has no open group"))?);
    Ok(if is_open() { Vec::new() } else { STEPS.with(|steps| mem::take(&mut *steps.borrow_mut())) })
}

/// Makes the calls on this thread, with no hand-over to another unless there is set-up or a stream.
fn run(steps: Vec<Step>) -> Result<()> {
    if steps.iter().any(|step| step.blocks() || step.has_stream()) {
        return start(steps, Streams::Unattended).wait();
    }
    let mut batch = Batch::new();
    for step in steps {
        match step {
            // `run` returns the error too.
            Step::Call(comm, call, buffers) => _ = batch.add(&comm.core, call.operation(), buffers),
            Step::Refused(comm, operation, error) => batch.refuse(&comm.core, operation, error),
            Step::SetUp(..) => unreachable!("no step blocks"),
        }
    }
    batch.run()
}

/// Whether [`Started`] waits for the calls in streams too.
#[derive(Clone, Copy)]
enum Streams {
    Attended,
    Unattended,
}

#[derive(Default)]
struct Kept {
    /// By the identity of the stream.
    turns: Vec<(usize, Result<Turn>)>,
    streams: Vec<Box<dyn Stream + Send>>,
}

/// Gives all the calls of a stream one turn, so that none waits for another.
///
/// `kept` must outlive the start of the calls. To drop a turn can wait for its calls, and if a program has let
/// go of a SYCL queue, dropping the last copy waits for all that is in it.
fn take_turns(steps: Vec<Step>, comms: &[&Communicator], kept: &mut Kept) -> impl Iterator<Item = Step> {
    let Kept { turns, streams } = kept;
    steps.into_iter().map(move |mut step| {
        let Step::Call(_, call, _) = &mut step else { return step };
        let Some(Named { identity, stream }) = call.stream.take() else { return step };
        let index = turns.iter().position(|&(known, _)| known == identity).unwrap_or_else(|| {
            turns.push((identity, Turn::take(&*stream, comms)));
            turns.len() - 1
        });
        streams.push(stream);
        match (step, turns[index].1.clone()) {
            (Step::Call(comm, call, buffers), Ok(turn)) => {
                Step::Call(comm, Deferred { turn: Some(turn), ..call }, buffers)
            }
            (Step::Call(comm, call, _), Err(error)) => {
                Step::Refused(comm, bare(call.shape, call.rank), error)
            }
            (step, _) => step,
        }
    })
}

/// Starts the calls, and finishes the set-up. This thread may hold several ranks that wait for each
/// other, so a communicator that has set-up to do gets a thread, as does each init.
fn start(steps: Vec<Step>, streams: Streams) -> Started {
    // What is kept is dropped after the locks, since that can wait for the calls.
    let (mut lanes, mut kept) = (Vec::<Vec<Step>>::new(), Kept::default());
    // All threads lock them in the order of their handles.
    let mut in_streams: Vec<Ref<Comm>> = Vec::new();
    for comm in steps.iter().filter(|step| step.has_stream()).filter_map(|step| COMMS.try_get(step.comm()?)) {
        if let Err(index) = in_streams.binary_search_by_key(&comm.handle().0, |known| known.handle().0) {
            in_streams.insert(index, comm);
        }
    }
    let _orders: Vec<_> = in_streams.iter().map(|comm| comm.keep_order()).collect();
    let comms: Vec<_> = in_streams.iter().map(|comm| &comm.core).collect();
    for step in take_turns(steps, &comms, &mut kept) {
        match lanes.iter_mut().find(|lane| step.comm().is_some() && lane[0].comm() == step.comm()) {
            Some(lane) => lane.push(step),
            None => lanes.push(vec![step]),
        }
    }
    thread::scope(|scope| {
        let (mut started, mut threads) = (Started::default(), Vec::new());
        for lane in lanes {
            if !lane.iter().any(Step::blocks) {
                started.merge(start_in_order(lane, streams));
                continue;
            }
            let comm = lane[0].comm();
            match thread::Builder::new().spawn_scoped(scope, move || start_in_order(lane, streams)) {
                Ok(thread) => threads.push(thread),
                Err(cause) => {
                    // Its calls are lost, and its peers must not wait for them.
                    comm.and_then(|comm| COMMS.try_get(comm)).inspect(|comm| comm.core.abort());
                    started.note(Err(Error::system("start a thread", cause)));
                }
            }
        }
        for thread in threads {
            started.merge(thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
        }
        started
    })
}

fn start_in_order(lane: Vec<Step>, streams: Streams) -> Started {
    let mut started = Started::default();
    for step in lane {
        match step {
            Step::Call(comm, call, buffers) => match (&call.turn, streams) {
                (None, _) => started.push(comm.core.start(call.operation(), buffers)),
                (Some(turn), Streams::Attended) => {
                    started.push(comm.core.start_in(turn, call.operation(), buffers))
                }
                (Some(turn), Streams::Unattended) => {
                    started.note(comm.core.enqueue(turn, call.operation(), buffers))
                }
            },
            Step::Refused(comm, operation, error) => {
                comm.core.refuse(operation);
                started.note(Err(error));
            }
            Step::SetUp(_, work) => started.note(work()),
        }
    }
    started
}
