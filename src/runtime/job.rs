//! A call that has been queued.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxccl_backend::{Hold, Result};

use super::{Channel, Completion, HoldKind, Received, StreamHold};
use crate::config::if_built::IfDevices;
use crate::config::unwind;
use crate::plan::call::Call;

pub(crate) struct Job {
    pub(super) channel: Channel,
    /// `None` for a call with invalid arguments. It still takes a sequence number, so that the caller's next call
    /// cannot pair with the peers' last.
    pub(super) work: Option<(Call, NonNull<Completion>)>,
    /// The channel's last ticket, and its number of calls with invalid arguments, when the job was queued.
    pub(super) after: u64,
    pub(super) refusals: u64,
    extras: Option<Box<Extras>>,
}

/// What only some jobs have.
#[derive(Default)]
struct Extras {
    place: Option<IfDevices<Arc<StreamHold>>>,
    /// If nobody waits for the job: all that it borrows.
    owned: Option<Box<dyn Send>>,
    /// If kernels make the call, and the job only waits for them.
    ticket: Option<u64>,
    is_replay: bool,
}

// SAFETY: a call is `Send`, and a completion is an atomic.
unsafe impl Send for Job {}

impl Job {
    /// # Safety
    /// `completion`, and all that `call` borrows, stay in place until the completion is done.
    #[inline(always)]
    pub unsafe fn new(call: Call, completion: &Completion) -> Self {
        Self {
            channel: Channel::of(&call),
            work: Some((call, completion.into())),
            after: 0,
            refusals: 0,
            extras: None,
        }
    }

    /// A job that nobody waits for. It copies the call's counts, and drops `owner` when it has finished.
    ///
    /// # Safety
    /// The call's buffers and its device are valid until then.
    pub unsafe fn unattended(call: Call, owner: impl Send + 'static) -> Self {
        let (sent, received) = call.counts();
        let owned = Arc::new((Completion::default(), sent.to_vec(), received.to_vec()));
        let call = Call { sent_counts: &owned.1[..], received_counts: &owned.2[..], ..call };
        // SAFETY: the job keeps the completion and the counts, and the rest is this function's own condition.
        let mut job = unsafe { Self::new(call, &owned.0) };
        job.extras().owned = Some(Box::new((owned, owner)));
        job
    }

    pub fn refused(channel: Channel) -> Self {
        Self { channel, work: None, after: 0, refusals: 0, extras: None }
    }

    fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// Makes it wait until the stream has reached `place`, and keeps the place until it has finished.
    pub fn in_place(mut self, place: &Arc<StreamHold>) -> Self {
        // Only the serving kernel may touch the device's memory while the stream waits.
        if let Some(call) =
            self.call_mut().filter(|call| call.device.is_none() || place.kind == HoldKind::Proxy)
        {
            let is_on_device = call.spans().any(|span| !place.device.is_host_memory(span.address));
            call.device = is_on_device.then(|| NonNull::from(&*place.device));
        }
        self.extras().place = Some(IfDevices::new(|| Arc::clone(place)));
        self
    }

    /// Makes it only wait for the kernels of `ticket`.
    pub fn observing(mut self, ticket: u64) -> Self {
        self.extras().ticket = Some(ticket);
        self
    }

    /// Makes it go before the jobs that wait for their streams, which are behind it there.
    pub fn replayed(mut self) -> Self {
        self.extras().is_replay = true;
        self
    }

    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        self.extras.is_none()
    }

    /// Whether no caller will hear how it went.
    pub fn is_unattended(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.owned.is_some())
    }

    pub(super) fn is_replay(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.is_replay)
    }

    #[inline(always)]
    pub(super) fn ticket(&self) -> Option<u64> {
        self.extras.as_ref()?.ticket
    }

    #[inline(always)]
    pub(super) fn place(&self) -> Option<&Arc<StreamHold>> {
        self.extras.as_ref()?.place.as_deref()
    }

    #[inline(always)]
    pub(super) fn hold(&self) -> Option<&dyn Hold> {
        self.place().map(|place| &*place.hold)
    }

    /// Lets the stream go on. The job then sends `data`, a copy of its input, which `owner` keeps.
    pub(super) fn leave_stream(&mut self, data: *mut u8, owner: impl Send + 'static) {
        if let Some(call) = self.call_mut() {
            (call.input.address, call.device) = (data, None);
        }
        let extras = self.extras();
        let owned = extras.owned.take();
        extras.owned = Some(Box::new((owned, owner)));
        extras.place = None;
    }

    #[inline(always)]
    pub fn call(&self) -> Option<&Call> {
        self.work.as_ref().map(|(call, _)| call)
    }

    pub(super) fn call_mut(&mut self) -> Option<&mut Call> {
        self.work.as_mut().map(|(call, _)| call)
    }

    /// Notes where the matcher keeps this receive, so that it can be cancelled.
    pub(super) fn note_posted(&self, id: u32) {
        if let Some((_, completion)) = self.work {
            // SAFETY: it stays in place until the job is completed.
            unsafe { completion.as_ref() }.posted_as().store(id, Ordering::Relaxed);
        }
    }

    pub(super) fn has_completion(&self, completion: &Completion) -> bool {
        self.work.is_some_and(|(_, own)| ptr::eq(own.as_ptr(), completion))
    }

    /// Completes a tagged call. An error fails only this one.
    pub(super) fn complete_with(self, outcome: Result<Option<Received>>) {
        let succeeded = outcome.is_ok();
        if let (Some((_, completion)), Some(detail)) = (self.work, outcome.transpose()) {
            // SAFETY: it stays in place until the job is completed, which only this can do.
            unsafe { completion.as_ref().set_detail(detail) };
        }
        self.complete(succeeded);
    }

    #[inline(always)]
    pub fn complete(self, succeeded: bool) {
        // The stream is let go first: whoever sees the completion may destroy it.
        // Its destructor and the owner's may be the application's, and a panic must not lose the completion.
        let owned = self.extras.and_then(|extras| {
            let Extras { place, owned, .. } = *extras;
            unwind::catch(|| drop(place));
            owned
        });
        if let Some((_, completion)) = self.work {
            // SAFETY: it stays in place until this very store, after which it is not touched.
            unsafe { Completion::set(completion.as_ptr(), succeeded) };
        }
        if owned.is_some() {
            unwind::catch(|| drop(owned));
        }
    }
}
