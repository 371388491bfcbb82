//! Calls that take their place in an application's stream of work on a device.

use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, mem};

use oxccl_backend::gpu::KernelQueue;
use oxccl_backend::{Device, Hold, Result, Stream, error};
use oxccl_os::process::{Generation, lock};

use crate::config::backends::{HAS_DEVICES, require_devices};
use crate::config::if_built::IfDevices;
use crate::plan::call::Call;
use crate::plan::sorted;
use crate::runtime::gpu::{BufferCheck, Queueing};
use crate::runtime::{HoldKind, Job, StreamHold};
use crate::{Buffers, Communicator, Operation, RawBuffers, Request};

/// A group of calls in a [`Stream`]. They run after the work that the stream had when the turn was taken, and those of
/// one communicator run side by side. Give the stream no more work until the turn and its clones have been dropped.
/// That work then waits for the calls.
///
/// On CUDA and Level Zero, the calls are launched when the last clone is dropped, or when one of their requests is
/// waited for or polled. Only then do they take their place among the communicator's other calls.
///
/// Where ranks of one process are on one GPU, and share a stream or a hardware queue, a kernel that waits would stop
/// the others. It is then the thread that waits, as it drops the last clone. So make the calls of all your ranks
/// before you drop any of their turns.
#[derive(Clone)]
pub struct Turn(IfDevices<Arc<Owner>>);

/// Ends the group. A request that is being polled refers to the group too, and must not put that off.
struct Owner(Arc<Group>);

impl Deref for Owner {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.0
    }
}

pub(crate) struct Group {
    device: Arc<dyn Device>,
    generation: Generation,
    state: Mutex<State>,
    buffers: Mutex<BufferCheck>,
}

enum State {
    /// The calls that have not been launched.
    Kernels(Arc<dyn KernelQueue>, Vec<(Communicator, Job)>),
    /// A host thread makes the calls, of these communicators.
    Host(Arc<StreamHold>, Vec<Communicator>),
    Ended,
}

/// The place of calls for which the stream has been waited for.
struct Finished;

// SAFETY: it is made only after the stream has finished its work.
unsafe impl Hold for Finished {
    fn is_reached(&self) -> Result<bool> {
        Ok(true)
    }
}

impl Turn {
    /// Takes the place at the end of `stream`, for calls on `comms`. It never waits for their peers.
    pub fn take(stream: &dyn Stream, comms: &[&Communicator]) -> Result<Self> {
        require_devices()?;
        let device = stream.device();
        let on_host =
            |hold, kind| State::Host(Arc::new(StreamHold::new(hold, Arc::clone(&device), kind)), Vec::new());
        let state = match stream.kernels() {
            Some(queue) if must_block(queue, comms)? => {
                queue.finish().map(|()| on_host(Box::new(Finished), HoldKind::Blocking))?
            }
            Some(queue) => State::Kernels(queue.retain(), Vec::new()),
            None => on_host(stream.hold()?, HoldKind::Held),
        };
        let (state, buffers) = (Mutex::new(state), Mutex::default());
        let group = Group { device, generation: Generation::current(), state, buffers };
        Ok(Self(IfDevices::new(|| Arc::new(Owner(Arc::new(group))))))
    }

    /// Like dropping it, but the last clone returns the error of calls that could not be launched, or that its thread
    /// has waited for.
    pub fn end(self) -> Result<()> {
        Arc::into_inner(self.0.into_inner()).map_or(Ok(()), |owner| owner.end())
    }

    /// Launches the calls if this is the last clone. Another may add a call that has to run beside them.
    #[doc(hidden)]
    pub fn launch(&self) -> Result<()> {
        if Arc::strong_count(&self.0) == 1 { self.0.launch() } else { Ok(()) }
    }

    /// Gives a call that has been checked its place in the communicator's order, now or when the turn is launched.
    pub(crate) fn add(&self, comm: &Communicator, job: Job) -> Weak<Group> {
        match &mut *lock(&self.0.state) {
            State::Kernels(_, jobs) => jobs.push((comm.clone(), job)),
            State::Host(place, comms) => {
                if place.kind == HoldKind::Blocking && !comms.iter().any(|known| known.is(comm)) {
                    comms.push(comm.clone());
                }
                if let (HoldKind::Blocking, Ok(driver), Some(call)) = (place.kind, comm.driver(), job.call())
                {
                    driver.gpu.prepare_host_transfer(driver, call, &*self.0.device);
                }
                comm.post_in(place, [job]);
            }
            State::Ended => unreachable!("only the last clone ends a turn"),
        }
        Arc::downgrade(&(*self.0).0)
    }

    /// Fails if the turn's kernels could not use the call's buffers.
    pub(crate) fn check(&self, call: &Call) -> Result<()> {
        refuse_tagged(call)?;
        lock(&self.0.buffers).add(&*self.0.device, call)
    }
}

fn refuse_tagged(call: &Call) -> Result<()> {
    match call.is_tagged() {
        true => Err(error!(
            InvalidArgument,
            "{}_tagged: a tagged call cannot be made in a stream",
            call.kind.name()
        )),
        false => Ok(()),
    }
}

/// Whether a kernel of one rank in `queue` could keep another rank's from starting. The ranks get their GPU first.
pub(super) fn must_block(queue: &dyn KernelQueue, comms: &[&Communicator]) -> Result<bool> {
    let (mut shares_gpu, mut ranks) = (false, Vec::new());
    for comm in comms {
        let driver = comm.driver()?;
        driver.gpu.attach(driver, queue.device())?;
        shares_gpu |= driver.gpu.may_share_with_a_thread(&**queue.device());
        ranks.push((driver.gpu.name.into(), comm.rank()));
    }
    if !shares_gpu {
        return Ok(false);
    }
    let ranks = sorted(ranks.into_iter());
    let (state, shares_queue) =
        (queue.state()?, ranks.windows(2).any(|pair| pair[0].0 == pair[1].0 && pair[0] != pair[1]));
    if state.is_recording && shares_queue {
        return Err(error!(InvalidUsage, "a graph cannot record two ranks of a communicator in one stream"));
    }
    // A rank that has yet to say where it is may well be elsewhere.
    let is_crowded =
        |comm: &&Communicator| comm.driver().is_ok_and(|driver| driver.gpu.shares_with_a_thread());
    if state.is_recording && state.is_shared && comms.iter().any(is_crowded) {
        return Err(error!(
            InvalidUsage,
            "a graph cannot record the calls of threads that share a hardware queue"
        ));
    }
    Ok(!state.is_recording && (state.is_shared || shares_queue))
}

impl Group {
    pub(crate) fn launch(&self) -> Result<()> {
        let State::Kernels(queue, jobs) = &mut *lock(&self.state) else { return Ok(()) };
        // Every rank takes its communicators in the same order, so that their kernels cannot wait for each other.
        let order = sorted(jobs.iter().map(|(comm, _)| comm.name().into()).zip(0..));
        let mut jobs: Vec<_> = mem::take(jobs).into_iter().map(Some).collect();
        let (mut outcome, are_reached) = (Ok(()), lock(&self.buffers).covers_all());
        let mut jobs = order.into_iter().filter_map(|(_, index)| jobs[index].take()).peekable();
        while let Some((comm, first)) = jobs.next() {
            let mut own = vec![first];
            own.extend(std::iter::from_fn(|| jobs.next_if(|(other, _)| other.is(&comm))).map(|(_, job)| job));
            outcome = outcome.and(comm.submit(&**queue, (own, are_reached), false));
        }
        outcome
    }

    fn end(&self) -> Result<()> {
        if !self.generation.is_current() {
            // A forked child must not let its parent's stream go. Its lock may have been held in the parent.
            mem::forget(self.state.try_lock().map(|mut state| mem::replace(&mut *state, State::Ended)));
            return Ok(());
        }
        let launched = self.launch();
        let state = mem::replace(&mut *lock(&self.state), State::Ended);
        let State::Host(place, comms) = state else { return launched };
        if place.kind == HoldKind::Blocking {
            place.wait();
        }
        // The stream goes on, so the application must hear of a failure.
        comms.iter().try_for_each(|comm| {
            let driver = comm.driver()?;
            driver.segment.check().inspect_err(|_| driver.gpu.failure.note_stopped())
        })
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // The error is the communicator's too, and has been logged.
        let _ = self.end();
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Turn({})", self.0.device.name())
    }
}

impl Communicator {
    /// Does now what this rank's first call in `stream` would: loads the kernels, and allocates and publishes its
    /// scratch memory. It waits for no peer.
    pub fn prepare(&self, stream: &dyn Stream) -> Result<()> {
        let driver = require_devices().and(self.driver())?;
        stream.kernels().map_or(Ok(()), |queue| driver.gpu.attach(driver, queue.device()))
    }

    /// Like [`start`](Self::start), in a turn. Buffers that name no device are left to the stream's. If the stream is
    /// recording a graph, the request is done once the call has been recorded.
    pub fn start_in<B: Buffers + Send + 'static>(
        &self,
        turn: &Turn,
        operation: Operation<'_>,
        buffers: B,
    ) -> Request<B> {
        Request::new(self, operation, buffers, Some(turn))
    }

    /// Makes a call in a turn, with nothing to wait for but the stream. The call has finished, as far as
    /// [`RawBuffers::new`] is concerned, once the stream has passed the turn.
    ///
    /// It returns the error of an invalid argument, or of a communicator that has already failed. A later failure is
    /// logged, and shows in [`status`](Self::status). **A call that fails stops its stream** until the communicator is
    /// [aborted](Self::abort), [shrunk](Self::shrink) or dropped. If the program has not asked for the error 10 seconds
    /// later, the process is ended.
    pub fn enqueue(&self, turn: &Turn, operation: Operation<'_>, mut buffers: RawBuffers) -> Result<()> {
        let driver = self.driver()?;
        let call = Call::new(operation, buffers.describe(), self.rank(), self.size());
        let call =
            call.and_then(|call| turn.check(&call).map(|()| call)).inspect_err(|_| self.refuse(operation))?;
        // SAFETY: whoever made the buffers vouched for them, and they keep their device.
        turn.add(self, unsafe { Job::unattended(call, buffers) });
        driver.segment.check()
    }

    /// Like [`enqueue`](Self::enqueue), in a turn of its own. On one host, a warm call of CUDA or Level Zero then
    /// only launches its kernels.
    pub fn enqueue_in(
        &self,
        stream: &dyn Stream,
        operation: Operation<'_>,
        mut buffers: RawBuffers,
    ) -> Result<()> {
        let driver = self.driver()?;
        if let Some(queue) = stream.kernels().filter(|_| HAS_DEVICES && !driver.is_traced) {
            // The kernels need not know which device has the buffers, and to ask would take time.
            let description = crate::api::buffer::Description { devices: [None; 2], ..buffers.describe() };
            let call = Call::new(operation, description, self.rank(), self.size())
                .inspect_err(|_| self.refuse(operation))?;
            refuse_tagged(&call)?;
            let launch = || {
                let state = queue.state()?;
                let may_block = state.is_shared && driver.gpu.may_share_with_a_thread(&**queue.device());
                let calls = (&[call][..], BufferCheck::covers(&**queue.device(), &call));
                // SAFETY: whoever made the buffers vouched for them.
                Ok(!may_block
                    && unsafe { driver.gpu.launch(driver, (queue, state), calls, Queueing::Unattended) }?
                        .is_some())
            };
            if launch().inspect_err(|error| self.poison(error)) == Ok(true) {
                return Ok(());
            }
        }
        let turn = Turn::take(stream, &[self]).inspect_err(|_| self.refuse(operation))?;
        self.enqueue(&turn, operation, buffers).and(turn.end())
    }
}
