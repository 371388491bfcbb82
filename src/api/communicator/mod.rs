//! The communicator: it validates calls and hands them to the runtime.

mod collectives;
mod create;
mod joining;
mod shrink;
mod split;
mod submit;

crate::config::backends::with_mpi! {
    mod mpi;
}

use std::fmt;
use std::mem::ManuallyDrop;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::config::backends::HAS_DEVICES;
use crate::config::backends::shm::{Absence, Membership, ServiceThread};
use crate::config::if_built::IfNetwork;
use bytemuck::Pod;
use oxccl_backend::{Error, Result, error};
use oxccl_os::process::Generation;

use crate::api::argument_error::ArgumentError;
use crate::api::one_sided::OneSided;
use crate::plan::call::{Call, Purpose};
use crate::runtime::progress::{Background, Driver, Urgency};
use crate::runtime::{Completion, Job, Received, Spin};
use crate::{Buffers, Operation, Settings, control};

pub use joining::Joining;
pub use shrink::Shrunk;

/// One rank of a group of processes or threads.
///
/// Every rank makes the same collectives in the same order. Threads may share a communicator: their
/// sends and receives run side by side, and their collectives in the order in which they arrive.
///
/// A clone is the same rank. The rank leaves when the last clone and the last
/// [`Request`](crate::Request) are dropped. That waits for calls that are still [enqueued](Self::enqueue),
/// and until what it has sent over a network has reached its peers' hosts.
#[derive(Clone)]
pub struct Communicator {
    /// Leaked in a forked child, which lacks the communicator's threads and must not make its parent's rank
    /// leave.
    member: ManuallyDrop<Arc<Member>>,
    generation: Generation,
    rank: usize,
    size: usize,
}

/// The state that a communicator's clones share. The order of the fields is the order in which they must be
/// dropped.
struct Member {
    one_sided: OneSided,
    background: Arc<Background>,
    /// The control thread, if there are several hosts.
    control: Option<IfNetwork<Arc<control::Running>>>,
    _membership: Membership,
    service_thread: Arc<ServiceThread>,
    driver: Arc<Driver>,
    settings: Settings,
    /// The job has more ranks than cores.
    crowded: bool,
    /// The address at which other hosts reach this rank.
    own_ip: Option<IpAddr>,
    transport: Option<String>,
    shrink_state: shrink::ShrinkState,
    registering: Mutex<()>,
}

impl Drop for Member {
    fn drop(&mut self) {
        let gpu = &self.driver.gpu;
        gpu.finish();
        self.background.close();
        gpu.close();
        // The watchdog may have restarted the progress thread for a graph replay.
        self.background.close();
        gpu.deregister(&self.driver);
        gpu.retire();
    }
}

impl Communicator {
    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The settings that it was created with.
    pub fn settings(&self) -> &Settings {
        &self.member.settings
    }

    /// Whether all ranks share memory.
    pub fn is_on_one_host(&self) -> bool {
        self.member.control.is_none()
    }

    /// How long this rank's calls may wait for a peer. It starts as `OXCCL_TIMEOUT`.
    pub fn timeout(&self) -> Result<Duration> {
        Ok(self.driver()?.with_engine(|engine| *engine.timeout()))
    }

    /// Changes the [`timeout`](Self::timeout), for pending calls too. `Duration::MAX` turns it off.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let driver = self.driver()?;
        driver.gpu.set_timeout(timeout);
        driver.with_engine(|engine| *engine.timeout() = timeout);
        Ok(())
    }

    /// A description of the transport between hosts, or `None` on one host.
    pub fn transport(&self) -> Option<&str> {
        self.member.transport.as_deref()
    }

    /// Runs any operation, and waits for it. Methods such as [`all_reduce`](Self::all_reduce) are short for
    /// this.
    #[inline(always)]
    pub fn run(&self, operation: Operation<'_>, mut buffers: impl Buffers) -> Result<()> {
        match Call::check(operation, buffers.describe(), self.rank, self.size) {
            // SAFETY: the buffers and the counts are borrowed until it returns.
            Ok(call) => unsafe { self.run_checked(&call) },
            Err(cause) => Err(self.reject(operation, cause)),
        }
    }

    /// Like [`run`](Self::run), and says what the call has received if it is a tagged receive.
    pub fn run_with_status(
        &self,
        operation: Operation<'_>,
        mut buffers: impl Buffers,
    ) -> Result<Option<Received>> {
        let Operation::RecvTagged { .. } = operation else {
            return self.run(operation, buffers).map(|()| None);
        };
        let (driver, completion) = (self.driver()?, Completion::default());
        let call = Call::new(operation, buffers.describe(), self.rank, self.size)?;
        // SAFETY: the buffers are borrowed until it returns.
        unsafe { driver.run_tagged(&call, &completion) }.map(|()| completion.received())
    }

    /// Takes a sequence number for a call whose arguments a binding has rejected, so that this rank's next
    /// call is not matched with the call that its peers made. Of `operation`, only the peer of a send or a
    /// receive matters.
    #[cold]
    #[doc(hidden)]
    pub fn refuse(&self, operation: Operation<'_>) {
        if let (Ok(driver), Some(job)) = (self.driver(), self.refusal(operation)) {
            driver.post(job);
            if !driver.nudge() {
                self.drive_in_background();
            }
        }
    }

    /// Checks a call's arguments, and does nothing else.
    pub fn check(&self, operation: Operation<'_>, mut buffers: impl Buffers) -> Result<()> {
        self.driver()?;
        Call::new(operation, buffers.describe(), self.rank, self.size).map(drop)
    }

    /// The name of the algorithm that the call would use on the host. `None` if that depends on counts that only
    /// other ranks know.
    pub fn algorithm(
        &self,
        operation: Operation<'_>,
        mut buffers: impl Buffers,
    ) -> Result<Option<&'static str>> {
        let call = Call::new(operation, buffers.describe(), self.rank, self.size)?;
        let plan = |engine: &mut crate::runtime::Engine| engine.context.plan(&call).0.algorithm();
        Ok(match call.kind.is_collective() {
            true if call.has_private_counts() => None,
            true => Some(self.driver()?.with_engine(plan)),
            false => Some("send_recv"),
        })
    }

    /// Waits until no call is pending, whichever thread has started it.
    pub fn flush(&self) -> Result<()> {
        let driver = self.driver()?;
        driver.flush().and(driver.report())
    }

    /// Whether [`flush`](Self::flush) would return at once.
    ///
    /// ```
    /// use oxccl::{Communicator, Operation};
    ///
    /// let [first, second] = Communicator::local(2)?.try_into().unwrap();
    /// let request = first.start(Operation::Barrier, ());
    /// assert!(!first.is_idle() && second.is_idle());
    /// second.barrier()?;
    /// request.wait()?;
    /// assert!(first.is_idle());
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn is_idle(&self) -> bool {
        self.driver().map_or(true, |driver| driver.has_no_job())
    }

    /// Fails the pending and later calls of every rank. It can be called from any thread, and waits for no
    /// peer. It also ends this rank's [`shrink`](Self::shrink), if one is under way, and releases the streams
    /// that failed calls have stopped.
    pub fn abort(&self) {
        self.member.shrink_state.abort();
        self.poison(&error!(Aborted, "rank {} aborted the communicator", self.rank));
        self.let_streams_go();
    }

    /// The error that has ended the communicator, or the death of a peer, even if no call has noticed that
    /// yet. It never blocks.
    pub fn status(&self) -> Result<()> {
        let driver = self.driver()?;
        let segment = &driver.segment;
        driver.report()?;
        let dead = match &self.member.control {
            Some(running) => running.control.dead(),
            None => (0..self.size).find(|&rank| segment.absence(rank) == Some(Absence::Died)),
        };
        dead.inspect(|_| driver.gpu.failure.note_asked())
            .map_or(Ok(()), |rank| Err(error!(RankLost, "rank {rank} died")))
    }

    /// Like [`status`](Self::status), but a peer's death counts only once it has failed a call.
    #[doc(hidden)]
    pub fn status_of_calls(&self) -> Result<()> {
        self.driver()?.segment.check()
    }

    /// Fails the communicator on every rank with `error`, unless it has already failed.
    pub(crate) fn poison(&self, error: &Error) {
        if let Ok(driver) = self.driver() {
            driver.gpu.poison(error);
        }
    }

    /// Releases the streams that failed calls have stopped, once the application has handled the error.
    pub(crate) fn let_streams_go(&self) {
        self.driver().iter().for_each(|driver| driver.gpu.let_streams_go());
    }

    /// A random id that is the same on all of the communicator's ranks.
    pub(crate) fn name(&self) -> u64 {
        self.member.driver.gpu.name
    }

    /// Runs a collective for the library's own use. `purpose` keeps it from matching one of the
    /// application's.
    pub(crate) fn run_for(
        &self,
        purpose: Purpose,
        operation: Operation<'_>,
        mut buffers: impl Buffers,
    ) -> Result<()> {
        let call = Call::new(operation, buffers.describe(), self.rank, self.size)?;
        // SAFETY: the buffers and the counts are borrowed until it returns.
        unsafe { self.run_checked(&Call { purpose, ..call }) }
    }

    /// # Safety
    /// The buffers and counts of `call` stay valid until this returns.
    #[inline(never)]
    pub(super) unsafe fn run_checked(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller guarantees it.
        unsafe {
            if !HAS_DEVICES || call.device.is_none() {
                self.driver()?.run(call)
            } else {
                self.run_on_device(call)
            }
        }
    }

    /// # Safety
    /// As for [`run_checked`](Self::run_checked).
    #[cold]
    unsafe fn run_on_device(&self, call: &Call) -> Result<()> {
        let completion = Completion::default();
        // SAFETY: `post` has queued the job unless it fails, and neither it nor `wait` unwinds after that.
        self.post(unsafe { Job::new(*call, &completion) })?;
        self.driver()?.wait(&completion)
    }

    #[cold]
    fn reject(&self, operation: Operation<'_>, cause: ArgumentError) -> Error {
        self.refuse(operation);
        self.driver().err().unwrap_or_else(|| cause.into_error(operation, self.rank, self.size))
    }

    /// Every rank's `value`, in rank order.
    pub(crate) fn all_gather_values<T: Pod>(&self, purpose: Purpose, value: T) -> Result<Vec<T>> {
        let mut all = vec![value; self.size];
        self.run_for(purpose, Operation::AllGather, bytemuck::cast_slice_mut::<T, u8>(&mut all))?;
        Ok(all)
    }

    fn refusal(&self, operation: Operation<'_>) -> Option<Job> {
        operation.channel(self.size).map(Job::refused)
    }

    #[inline(always)]
    pub(crate) fn driver(&self) -> Result<&Arc<Driver>> {
        if self.generation.is_current() {
            Ok(&self.member.driver)
        } else {
            Err(error!(InvalidUsage, "a forked child cannot use its parent's communicator"))
        }
    }

    pub(crate) fn drive_in_background(&self) {
        self.notify_background(Urgency::Now);
    }

    pub(crate) fn notify_background(&self, urgency: Urgency) {
        if let Ok(Err(error)) = self.driver().map(|driver| self.member.background.notify(driver, urgency)) {
            self.poison(&error);
            // With no progress thread, the failed calls must be completed here, or their streams would wait
            // for ever.
            let _ = self.flush();
        }
    }

    pub(crate) fn service_thread(&self) -> &ServiceThread {
        &self.member.service_thread
    }

    pub(crate) fn one_sided(&self) -> &OneSided {
        &self.member.one_sided
    }

    pub(crate) fn spin(&self) -> Spin {
        Spin { time: self.settings().spin, is_crowded: self.member.crowded }
    }

    /// Held while a window is being registered.
    pub(crate) fn registering(&self) -> &Mutex<()> {
        &self.member.registering
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.member, &other.member)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.member) };
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank, self.size)
    }
}
