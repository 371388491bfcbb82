//! The calls of a batch, apart from whoever owns their buffers.

use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;

use oxccl_backend::{Error, Result};

use crate::api::buffer::Description;
use crate::api::host_call::HostCall;
use crate::plan::call::Call;
use crate::runtime::{Completion, GroupCall, Job, Received};
use crate::{Buffers, Communicator, Operation, RawBuffers};

/// A thread keeps so many lists for reuse, unless they have grown very long.
const MAX_SPARE_LISTS: usize = 64;
const MAX_SPARE_CALLS: usize = 4096;

thread_local! {
    /// Calls from `atexit` handlers may find it gone.
    #[expect(clippy::vec_box, reason = "a list moves as one pointer")]
    static SPARE: RefCell<Vec<Box<Contents>>> = const { RefCell::new(Vec::new()) };
}

/// Calls that start together: what is behind a [`Batch`](crate::Batch), and behind a group in C. Once they have
/// started, dropping it waits for them.
pub struct CallList(ManuallyDrop<Box<Contents>>);

#[derive(Default)]
struct Contents {
    calls: Vec<GroupCall>,
    /// Each run of calls on one communicator, with its first index.
    comms: Vec<(Communicator, usize)>,
    /// Copies of the counts of uneven calls. Those past `used_counts` are kept for their capacity.
    counts: Vec<Vec<usize>>,
    used_counts: usize,
    /// Some call has invalid arguments, or a device's memory.
    has_special_call: bool,
    has_started: bool,
    /// How many of the first calls are known to be done.
    done: usize,
    /// Keeps the devices of raw buffers alive.
    raw_buffers: Vec<RawBuffers>,
}

impl Default for CallList {
    #[inline]
    fn default() -> Self {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
        Self(ManuallyDrop::new(spare.ok().flatten().unwrap_or_default()))
    }
}

impl CallList {
    /// How many calls have been added.
    pub fn count(&self) -> usize {
        self.0.calls.len()
    }

    /// Validates a call and adds it, even if it is invalid: it then takes a sequence number, and fails the list.
    #[inline]
    pub fn add(
        &mut self,
        comm: &Communicator,
        operation: Operation<'_>,
        mut buffers: RawBuffers,
    ) -> Result<()> {
        let description = buffers.describe();
        if description.devices.iter().any(Option::is_some) {
            self.0.raw_buffers.push(buffers);
        }
        // SAFETY: whoever made the buffers guarantees their memory, and the list keeps their device.
        unsafe { self.add_described(comm, operation, description) }
    }

    /// Like [`add`](Self::add).
    ///
    /// # Safety
    /// The buffers stay valid until the list has been waited for or dropped.
    #[inline(never)]
    pub(super) unsafe fn add_described(
        &mut self,
        comm: &Communicator,
        operation: Operation<'_>,
        buffers: Description,
    ) -> Result<()> {
        match comm.driver().and_then(|_| Call::new(operation, buffers, comm.rank(), comm.size())) {
            Ok(call) => {
                self.0.has_special_call |= call.device.is_some();
                self.push_valid(comm, &call);
                Ok(())
            }
            Err(error) => {
                self.refuse(comm, operation, error.clone());
                Err(error)
            }
        }
    }

    /// Like [`add`](Self::add), for a call that has been validated.
    #[inline(always)]
    pub fn add_valid(&mut self, comm: &Communicator, call: HostCall<'_>) -> Result<()> {
        self.push_valid(comm, call.on(comm));
        // In a forked child the list fails too.
        comm.driver().map(drop)
    }

    #[inline(always)]
    fn push_valid(&mut self, comm: &Communicator, call: &Call) {
        self.calls_on(comm).push(GroupCall { call: Ok(*call), completion: Completion::default() });
        if call.uneven {
            self.keep_counts();
        }
    }

    /// Adds a call whose arguments a binding has rejected with `error`. See [`Communicator::refuse`].
    #[cold]
    pub fn refuse(&mut self, comm: &Communicator, operation: Operation<'_>, error: Error) {
        self.0.has_special_call = true;
        let (call, completion) = (Err(operation.channel(comm.size())), Completion::failed(error));
        self.calls_on(comm).push(GroupCall { call, completion });
    }

    /// The calls, to which one on `comm` is about to be added.
    #[inline(always)]
    fn calls_on(&mut self, comm: &Communicator) -> &mut Vec<GroupCall> {
        let Contents { calls, comms, has_started, .. } = &mut **self.0;
        assert!(!*has_started, "the engine points into the calls that have started");
        if !matches!(comms.last(), Some((last, _)) if last.is(comm)) {
            comms.push((comm.clone(), calls.len()));
        }
        calls
    }

    /// Makes the last call point to copies of its counts.
    #[cold]
    fn keep_counts(&mut self) {
        let Contents { calls, counts: copies, used_counts, .. } = &mut **self.0;
        let Some(GroupCall { call: Ok(call), .. }) = calls.last_mut() else { return };
        copies.resize_with(copies.len().max(*used_counts + 2), Vec::new);
        let [sent, received, ..] = &mut copies[*used_counts..] else { return };
        *used_counts += 2;
        call.counts().0.clone_into(sent);
        call.counts().1.clone_into(received);
        (call.sent_counts, call.received_counts) = (&sent[..], &received[..]);
    }

    /// Makes the calls and waits for them all. Returns the first error.
    pub fn run(&mut self) -> Result<()> {
        if !mem::replace(&mut self.0.has_started, true) {
            let driver = self.only_communicator().and_then(|comm| comm.driver().ok());
            // SAFETY: the buffers are valid until the list has been waited for, which `run_group` does.
            if driver.is_none_or(|driver| !unsafe { driver.run_group(&self.0.calls) }) {
                // This thread drives the first communicator, and the others use their progress threads.
                self.post(self.0.comms.first().map(|(first, _)| first));
            }
        }
        if self.0.calls.iter().all(|call| call.completion.succeeded()) {
            self.0.done = self.0.calls.len();
            return Ok(());
        }
        self.wait()
    }

    /// Starts the calls, which then make progress in the background.
    pub fn start(&mut self) {
        if mem::replace(&mut self.0.has_started, true) {
            return;
        }
        // SAFETY: the calls are on the heap, and neither they nor the buffers go before they are waited for.
        let start_inline = |comm: &Communicator| unsafe { comm.driver().ok()?.start_group(&self.0.calls) };
        match self.only_communicator().and_then(|comm| Some((comm, start_inline(comm)?))) {
            Some((comm, urgency)) => comm.notify_background(urgency),
            None => self.post(None),
        }
    }

    /// The communicator of all the calls, if they can be started inline.
    fn only_communicator(&self) -> Option<&Communicator> {
        match &self.0.comms[..] {
            [(comm, _)] if !self.0.has_special_call => Some(comm),
            _ => None,
        }
    }

    /// Queues the calls as jobs. The caller is about to wait for those of `driven`.
    #[cold]
    fn post(&self, driven: Option<&Communicator>) {
        for (comm, calls) in self.runs() {
            for GroupCall { call, completion } in calls {
                let job = match *call {
                    // SAFETY: the calls are on the heap, and neither they nor the buffers go before they are
                    // waited for.
                    Ok(call) => Some(unsafe { Job::new(call, completion) }),
                    Err(channel) => channel.map(Job::refused),
                };
                // It fails only in a forked child, whose waits then fail too.
                let _ = job.map(|job| comm.post(job));
            }
        }
        for (comm, calls) in self.runs() {
            if !driven.is_some_and(|driven| driven.is(comm)) || calls.iter().any(|each| each.call.is_err()) {
                comm.drive_in_background();
            }
        }
        for (comm, calls) in self.runs().filter(|(comm, _)| driven.is_some_and(|driven| driven.is(comm))) {
            await_all(comm, calls);
        }
    }

    fn runs(&self) -> impl Iterator<Item = (&Communicator, &[GroupCall])> {
        (0..self.0.comms.len()).map(|run| (&self.0.comms[run].0, &self.0.calls[self.range_of(run)]))
    }

    fn range_of(&self, run: usize) -> Range<usize> {
        let Contents { calls, comms, .. } = &**self.0;
        comms[run].1..comms.get(run + 1).map_or(calls.len(), |&(_, next)| next)
    }

    /// Starts the calls if they have not started, and waits for every one, also after one has failed. Returns the first error.
    #[inline(never)]
    pub fn wait(&mut self) -> Result<()> {
        self.start();
        let mut outcome = Ok(());
        for (comm, calls) in self.runs() {
            for call in calls.iter().filter(|call| !call.completion.succeeded()) {
                outcome = outcome.and(comm.driver().and_then(|driver| driver.wait(&call.completion)));
            }
        }
        self.0.done = self.0.calls.len();
        outcome
    }

    /// Like [`wait`](Self::wait), where the application will not get the error.
    #[inline]
    pub(super) fn finish(&mut self) {
        if self.0.has_started && self.0.done < self.0.calls.len() {
            self.runs().for_each(|(comm, calls)| await_all(comm, calls));
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&mut self) -> bool {
        self.start();
        loop {
            let Contents { calls, comms, done, .. } = &mut **self.0;
            *done += calls[*done..].iter().take_while(|call| call.completion.is_done()).count();
            let Some(call) = calls.get(*done) else { return true };
            let run = comms.partition_point(|&(_, first)| first <= *done) - 1;
            let Ok(driver) = comms[run].0.driver() else { return true };
            driver.nudge();
            if !call.completion.is_done() {
                return false;
            }
        }
    }

    /// Withdraws the tagged receives that no message has matched, and says how many.
    pub fn cancel(&self) -> usize {
        let cancel = |(comm, calls): (&Communicator, &[GroupCall])| {
            comm.driver()
                .map_or(0, |driver| calls.iter().filter(|call| driver.cancel(&call.completion)).count())
        };
        self.runs().map(cancel).sum()
    }

    /// What the call at `index` has received, if it is a tagged receive that has succeeded.
    pub fn received(&self, index: usize) -> Option<Received> {
        self.0.calls.get(index)?.completion.received()
    }
}

fn await_all(comm: &Communicator, calls: &[GroupCall]) {
    if let Ok(driver) = comm.driver() {
        calls.iter().for_each(|call| driver.await_completion(&call.completion));
    }
}

impl Drop for CallList {
    fn drop(&mut self) {
        self.finish();
        // SAFETY: it is not used again.
        let mut contents = unsafe { ManuallyDrop::take(&mut self.0) };
        let Contents { calls, comms, used_counts, has_special_call, has_started, done, raw_buffers, .. } =
            &mut *contents;
        calls.clear();
        raw_buffers.clear();
        comms.clear();
        (*used_counts, *has_special_call, *has_started, *done) = (0, false, false, 0);
        let _ = SPARE.try_with(|spare| {
            if spare.borrow().len() < MAX_SPARE_LISTS && contents.calls.capacity() <= MAX_SPARE_CALLS {
                spare.borrow_mut().push(contents);
            }
        });
    }
}
