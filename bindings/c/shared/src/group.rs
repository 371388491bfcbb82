//! Groups: a thread's calls, deferred so that they start together.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ptr;

use oxccl::backend::error;
use oxccl::backend::table::Table;
use oxccl::internal::HostCall;
use oxccl::{Error, Op, Operation, RawBuffers, Result, Turn};

use crate::call::{Arguments, IdentifiedStream, MakeOperation, without_arguments};
use crate::comm::{COMMS, Comm};
use crate::helper::Helper;
use crate::plain::{PlainCalls, StatusOut};
use crate::started::Started;
use crate::table::{Handle, Ref};
use crate::turns::Turns;

// It has no destructor, so calls from `atexit` handlers can still use it.
thread_local! {
    static GROUP: ManuallyDrop<Group> = const {
        ManuallyDrop::new(Group { depth: Cell::new(0), plain: RefCell::new(None), steps: RefCell::new(Vec::new()) })
    };
}

/// A thread's open group, if it has one.
pub struct Group {
    depth: Cell<usize>,
    /// They start before the steps.
    plain: RefCell<Option<PlainCalls>>,
    /// From the first call that has a stream, is set-up or is invalid, every call that keeps an order.
    steps: RefCell<Vec<Step>>,
}

impl Group {
    /// Adds a call to the group, which is open and has no steps.
    #[inline(never)]
    pub fn defer(&self, comm: Ref<Comm>, call: HostCall<'_>) -> Result<()> {
        self.plain.borrow_mut().get_or_insert_with(PlainCalls::new).add_valid(comm, call)
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.depth.get() > 0
    }

    /// Whether later calls have to be steps too.
    #[inline(always)]
    pub fn has_steps(&self) -> bool {
        self.is_open() && !self.steps.borrow().is_empty()
    }

    /// Ends a group. Returns whether it was the outermost.
    #[inline]
    fn close(&self) -> Result<bool> {
        let depth = self.depth.get().checked_sub(1);
        self.depth.set(depth.ok_or_else(|| error!(InvalidUsage, "this thread has no open group"))?);
        Ok(!self.is_open())
    }

    fn start(&self, streams: Streams) -> Started {
        let (mut plain, steps) = (self.plain.take(), self.steps.take());
        plain.iter_mut().for_each(PlainCalls::start);
        let started = if steps.is_empty() { Started::default() } else { start_steps(steps, streams) };
        started.after(plain)
    }
}

/// This thread's group. To look it up is a call into the dynamic loader, so a short call does that once.
#[inline(always)]
pub fn current() -> &'static Group {
    // SAFETY: it is never dropped, and is not `Sync`, so the reference stays on its thread.
    GROUP.with(|group| unsafe { &*ptr::from_ref(&**group) })
}

enum Step {
    Call(Ref<Comm>, Deferred, RawBuffers),
    /// A call with invalid arguments. It still takes a sequence number, and fails the group.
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

    fn in_stream(&self) -> Option<(&Ref<Comm>, &IdentifiedStream)> {
        let Self::Call(comm, call, _) = self else { return None };
        Some((comm, call.stream.as_ref()?))
    }

    fn defer(self) {
        current().steps.borrow_mut().push(self);
    }
}

/// An operation that owns its counts.
struct Deferred {
    make_operation: MakeOperation,
    op: Op,
    rank: usize,
    counts: [Vec<usize>; 2],
    /// The call's stream, until the end of the group replaces it with `turn`.
    stream: Option<IdentifiedStream>,
    turn: Option<Turn>,
}

impl Deferred {
    fn operation(&self) -> Operation<'_> {
        (self.make_operation)(Arguments {
            op: self.op,
            rank: self.rank,
            counts: [&self.counts[0], &self.counts[1]],
        })
    }

    /// Identifies the call's operation queue: the collectives, the sends to one peer, or the receives from
    /// one.
    fn sequence(&self) -> [Option<usize>; 2] {
        match self.operation() {
            Operation::Send { to } => [Some(to), None],
            Operation::Recv { from } => [None, Some(from)],
            _ => [None; 2],
        }
    }
}

#[inline]
pub fn is_open() -> bool {
    current().is_open()
}

/// Whether a group is open, to which [`defer_plain`] can add any call that has no stream.
#[inline]
pub fn takes_plain_calls() -> bool {
    is_open() && !current().has_steps()
}

/// Validates a call that has no stream, and adds it to the open group, ahead of any step.
#[inline]
pub fn defer_plain(
    comm: Ref<Comm>,
    operation: Operation<'_>,
    buffers: RawBuffers,
    status: StatusOut,
) -> Result<()> {
    current().plain.borrow_mut().get_or_insert_with(PlainCalls::new).add(comm, operation, buffers, status)
}

/// The stream of the open group's last call.
#[cfg(feature = "cuda")]
pub(crate) fn last_stream() -> Option<IdentifiedStream> {
    Some(current().steps.borrow().last()?.in_stream()?.1.clone())
}

/// Adds a call that has been checked to the open group.
pub(crate) fn defer(
    comm: Ref<Comm>,
    make_operation: MakeOperation,
    arguments: Arguments<'_>,
    buffers: RawBuffers,
    stream: Option<IdentifiedStream>,
) {
    let Arguments { op, rank, counts } = arguments;
    let call = Deferred { make_operation, op, rank, counts: counts.map(<[_]>::to_vec), stream, turn: None };
    Step::Call(comm, call, buffers).defer();
}

/// Gives a call with invalid arguments its sequence number, and returns its error.
#[cold]
pub fn refuse(comm: Ref<Comm>, operation: Operation<'static>, error: Error) -> Error {
    if is_open() {
        Step::Refused(comm, operation, error.clone()).defer();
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
    Step::SetUp(comm, Box::new(work)).defer();
    Ok(())
}

/// Like [`set_up`], for a collective on `comm`. With invalid `arguments` it still takes a sequence number.
pub fn set_up_collective<A: Send + 'static>(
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
    current().depth.update(|depth| depth + 1);
}

/// Ends a group. The outermost runs its calls, and waits for those that have no stream.
pub fn end() -> Result<()> {
    let group = current();
    if !group.close()? {
        Ok(())
    } else if group.steps.borrow().is_empty() {
        group.plain.take().as_mut().map_or(Ok(()), PlainCalls::finish)
    } else {
        group.start(Streams::NotAwaited).wait()
    }
}

/// Ends the outermost group, and leaves its calls running.
pub fn end_async() -> Result<Started> {
    let group = current();
    if group.depth.get() > 1 {
        return Err(error!(InvalidUsage, "only the outermost group can end with a request"));
    }
    group.close().map(|_| group.start(Streams::Awaited))
}

/// Ends a group. The outermost discards its calls.
pub fn discard() -> Result<()> {
    let group = current();
    if group.close()? {
        drop((group.plain.take(), group.steps.take()));
    }
    Ok(())
}

/// Whether [`Started`] waits for the calls in streams too.
#[derive(Clone, Copy)]
enum Streams {
    Awaited,
    NotAwaited,
}

/// Replaces a call's stream with its turn in that stream.
fn give_turn(step: Step, turns: &mut Turns) -> Step {
    let Step::Call(comm, mut call, buffers) = step else { return step };
    match call.stream.take().map(|stream| turns.give(stream)).transpose() {
        Ok(turn) => Step::Call(comm, Deferred { turn, ..call }, buffers),
        Err(error) => Step::Refused(comm, without_arguments(call.make_operation, call.rank), error),
    }
}

/// Starts the calls, and finishes the set-up. This thread may hold several ranks that wait for each other, so
/// each communicator that has set-up to do gets a helper thread, as does each init.
fn start_steps(steps: Vec<Step>, streams: Streams) -> Started {
    // Declared before the locks, so that they are dropped after them.
    let (mut per_comm, mut turns) = (Vec::<Vec<Step>>::new(), Turns::default());
    // To avoid deadlock, all threads lock communicators in the order of their handles.
    let mut in_streams: Vec<Ref<Comm>> = Vec::new();
    for comm in steps.iter().filter_map(|step| COMMS.try_get(step.in_stream()?.0.handle())) {
        if let Err(index) = in_streams.binary_search_by_key(&comm.handle().0, |known| known.handle().0) {
            in_streams.insert(index, comm);
        }
    }
    let order_locks: Vec<_> = in_streams.iter().map(|comm| comm.lock_order()).collect();
    turns.take(
        &steps
            .iter()
            .filter_map(Step::in_stream)
            .map(|(comm, stream)| (&comm.core, stream))
            .collect::<Vec<_>>(),
    );
    // Each communicator's handle, and its index in `per_comm`.
    let mut known = BTreeSet::<(usize, usize)>::new();
    for step in steps {
        let step = give_turn(step, &mut turns);
        let comm = step.comm().map(|comm| comm.0 as usize);
        match comm.and_then(|comm| known.range((comm, 0)..).next().filter(|found| found.0 == comm)) {
            Some(&(_, index)) => per_comm[index].push(step),
            None => {
                known.extend(comm.map(|comm| (comm, per_comm.len())));
                per_comm.push(vec![step]);
            }
        }
    }
    let (mut started, mut helpers) = (Started::default(), Vec::new());
    for steps in per_comm {
        if !steps.iter().any(Step::blocks) {
            started.merge(start_in_order(steps, streams));
            continue;
        }
        let comm = steps[0].comm();
        match Helper::spawn(move || start_in_order(steps, streams)) {
            Ok(helper) => helpers.push(helper),
            Err(error) => {
                // Its calls are lost, and its peers must not wait for them.
                comm.and_then(|comm| COMMS.try_get(comm)).inspect(|comm| comm.core.abort());
                started.note(Err(error));
            }
        }
    }
    for helper in helpers {
        // Set-up may wait for a device, which an unreleased turn would block.
        started.note(turns.release());
        started.merge(helper.join());
    }
    drop(order_locks);
    started.note(turns.release());
    started.note(turns.join());
    started
}

fn start_in_order(steps: Vec<Step>, streams: Streams) -> Started {
    let mut started = Started::default();
    // A turn's calls are queued only when it is launched. So a call with no stream that must follow one of
    // them joins that turn.
    let mut last_turns = Table::default();
    for step in steps {
        if let Step::Call(_, call @ Deferred { turn: Some(turn), .. }, _) = &step {
            match last_turns.get_mut(call.sequence()) {
                Some(last) => *last = turn.clone(),
                None => _ = last_turns.insert(call.sequence(), turn.clone()),
            }
        }
        match step {
            Step::Call(comm, call, buffers) => match (&call.turn, streams) {
                (None, _) => started.push(match last_turns.get(call.sequence()) {
                    Some(turn) => comm.core.start_in(turn, call.operation(), buffers),
                    None => comm.core.start(call.operation(), buffers),
                }),
                (Some(turn), Streams::Awaited) => {
                    started.push(comm.core.start_in(turn, call.operation(), buffers))
                }
                (Some(turn), Streams::NotAwaited) => {
                    started.note(comm.core.enqueue(turn, call.operation(), buffers))
                }
            },
            Step::Refused(comm, operation, error) => {
                comm.core.refuse(operation);
                started.note(Err(error));
            }
            Step::SetUp(_, work) => {
                last_turns = Table::default();
                started.note(work());
            }
        }
    }
    started
}
