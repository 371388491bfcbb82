//! Events that the host signals, and whether any queue may be stopped at one.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use oxccl_backend::Result;

use crate::Device;
use crate::call::lock;
use crate::context::Context;
use crate::supplies::Event;

/// Counted for the whole process, since contexts share a device's rings.
static CLOSED: AtomicUsize = AtomicUsize::new(0);
/// Written to close a gate, and read while a command goes to a ring that no gate may stop.
static CLOSING: RwLock<()> = RwLock::new(());

/// Tells `submit` whether a gate is closed. If none is, none closes until it has returned, so what it gives
/// to a ring is ahead of every wait there.
pub fn with_gates<T>(submit: impl FnOnce(bool) -> T) -> T {
    let steady = CLOSING.read().unwrap_or_else(PoisonError::into_inner);
    let any_closed = CLOSED.load(Ordering::Relaxed) > 0;
    let _steady = (!any_closed).then_some(steady);
    submit(any_closed)
}

/// An event that the application's commands may wait for. It opens, at the latest, when it is dropped.
pub struct Gate {
    pub event: Event,
    is_open: AtomicBool,
    pub context: Arc<Context>,
}

impl Gate {
    pub fn close(context: &Arc<Context>) -> Result<Self> {
        let event = lock(&context.supplies).take_event()?;
        let _closing = CLOSING.write().unwrap_or_else(PoisonError::into_inner);
        CLOSED.fetch_add(1, Ordering::Relaxed);
        Ok(Self { event, is_open: AtomicBool::new(false), context: Arc::clone(context) })
    }

    pub fn open(&self) {
        if !self.is_open.swap(true, Ordering::Relaxed) {
            // SAFETY: the event exists, and any thread may signal it.
            unsafe { status!(zeEventHostSignal(self.event.raw())) };
            CLOSED.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
    }
}

/// An event that the host signals, for holding a queue that another runtime owns, such as SYCL's.
///
/// Signal it, and drop it only when the commands that wait for it have finished: it is then used again.
pub struct HostEvent(Gate);

impl HostEvent {
    /// An event of the device's context, not yet signalled.
    pub fn new(device: &Device) -> Result<Self> {
        device.gpu.prepare()?;
        Gate::close(&device.context).map(Self)
    }

    /// Its `ze_event_handle_t`, which the caller must not destroy.
    pub fn raw(&self) -> *mut c_void {
        self.0.event.raw().cast()
    }

    /// Releases whatever waits for it. It never blocks.
    pub fn signal(&self) {
        self.0.open();
    }
}

impl Drop for HostEvent {
    fn drop(&mut self) {
        self.signal();
        lock(&self.0.context.supplies).return_event(self.0.event);
    }
}
