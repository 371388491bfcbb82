//! The host's one-sided calls once their arguments have been checked. They run at once, or in a stream.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use oxccl_backend::{Device, Result, Stream, error};

use super::remote::{Local, Place, Remote};
use super::{Flags, SIGNALS};
use crate::Communicator;
use crate::api::turn::must_block;
use crate::config::if_built::IfNetwork;
use crate::memory::{Views, copy_shared};
use crate::plan::call::Span;
use crate::runtime::gpu::{BufferCheck, GpuRuntime};
use crate::runtime::{SignalWait, Spin};

/// How this rank reaches a place in a peer's part of a window.
#[derive(Clone)]
pub(super) enum Route {
    /// The views keep host memory mapped.
    Mapped {
        address: *mut u8,
        _views: Views,
    },
    Remote(IfNetwork<Arc<Remote>>, Place),
}

/// A put, a get, a signal or a wait.
#[derive(Clone)]
pub struct Step(pub(super) Action);

// SAFETY: whoever runs a step vouches for its addresses, on any thread.
unsafe impl Send for Step {}
// SAFETY: as above.
unsafe impl Sync for Step {}

#[derive(Clone)]
pub(super) enum Action {
    /// A put or a get of no bytes.
    Nothing,
    Put(Span, Route),
    Get(Route, Span),
    /// The route is to a flag.
    Signal(Route),
    Wait {
        flags: Arc<Flags>,
        peer: usize,
        index: usize,
        count: u32,
    },
}

impl Step {
    /// A wait calls `meanwhile` after each poll that finds nothing.
    ///
    /// # Safety
    /// As for [`Communicator::run_step`].
    unsafe fn run(
        &self,
        (runtime, spin): (&GpuRuntime, Spin),
        device: Option<&dyn Device>,
        meanwhile: &dyn Fn(),
    ) -> Result<()> {
        // SAFETY: by this function's own condition. Flags stay mapped, and every access to one is atomic.
        unsafe {
            match self.0 {
                Action::Nothing => Ok(()),
                Action::Put(own, Route::Mapped { address, .. }) => {
                    copy_shared(device, own.address, address, own.bytes)
                }
                Action::Get(Route::Mapped { address, .. }, own) => {
                    copy_shared(device, address, own.address, own.bytes)
                }
                Action::Put(own, Route::Remote(ref remote, place)) => {
                    remote.put(Local::Memory(own.address, device), place, own.bytes)
                }
                Action::Get(Route::Remote(ref remote, place), own) => {
                    remote.get(place, Local::Memory(own.address, device), own.bytes)
                }
                Action::Signal(Route::Mapped { address, .. }) => {
                    AtomicU32::from_ptr(address.cast()).fetch_add(1, Ordering::Release);
                    Ok(())
                }
                Action::Signal(Route::Remote(ref remote, place)) => remote.signal(place),
                Action::Wait { ref flags, peer, index, count } => {
                    let slot = peer * SIGNALS + index;
                    let awaited = flags.awaited[slot].fetch_add(count, Ordering::Relaxed).wrapping_add(count);
                    let flag = AtomicU32::from_ptr(flags.window.address.cast::<u32>().add(slot));
                    let has_come = || {
                        let has_come = flag.load(Ordering::Acquire).wrapping_sub(awaited) as i32 >= 0;
                        if !has_come {
                            meanwhile();
                        }
                        has_come
                    };
                    SignalWait::new(peer, "a wait for a signal").run(runtime, spin, &has_come)
                }
            }
        }
    }
}

impl Communicator {
    /// Runs a step on this thread. If it fails, so does the communicator.
    ///
    /// # Safety
    /// `device`, or else the host, can use the step's buffer and the peer's part of its window. No reference to that
    /// part is in use.
    #[doc(hidden)]
    pub unsafe fn run_step(
        &self,
        step: &Step,
        device: Option<&dyn Device>,
        meanwhile: &dyn Fn(),
    ) -> Result<()> {
        let driver = self.driver()?;
        // SAFETY: by this function's own condition.
        unsafe { step.run((&driver.gpu, self.spin()), device, meanwhile) }.or_else(|error| {
            self.poison(&error);
            driver.report()
        })
    }

    /// Runs `steps` in order, and after those that were given a stream before. Without a stream it does that now, with
    /// `device` for the copies. With one, a step that fails stops the stream, as a collective does.
    ///
    /// # Safety
    /// The steps are this communicator's. Their buffers and windows are valid until the stream has passed them, and in
    /// each replay of a graph that records them. No reference to a peer's part of a window is in use.
    #[doc(hidden)]
    pub unsafe fn run_steps(
        &self,
        steps: &[Step],
        stream: Option<&dyn Stream>,
        device: Option<&dyn Device>,
    ) -> Result<()> {
        let runtime = &self.driver()?.gpu;
        let run_now = |device| {
            runtime.wait_for_host_functions()?;
            // SAFETY: by this function's own condition.
            steps.iter().try_for_each(|step| unsafe { self.run_step(step, device, &|| ()) })
        };
        let Some(stream) = stream else { return run_now(device) };
        let queue = stream.kernels().expect("the bindings give a GPU's stream");
        for Step(action) in steps {
            if let Action::Put(own, _) | Action::Get(_, own) = action {
                BufferCheck::default().add_buffer(&**queue.device(), own.address, "a one-sided call")?;
            }
        }
        // The copy of a put from another host would wait behind the kernel that waits for it.
        let gpu = queue.device().gpu().expect("a queue of kernels is a GPU's");
        let would_hold_up_puts = !self.is_on_one_host() && gpu.prepare()?.has_one_queue;
        if would_hold_up_puts && queue.state()?.is_recording {
            return Err(error!(
                InvalidUsage,
                "a graph cannot record one-sided calls across hosts on a GPU that has one hardware queue"
            ));
        }
        if would_hold_up_puts || must_block(queue, &[self])? {
            return queue.finish().and_then(|()| run_now(Some(&**queue.device())));
        }
        let (spin, steps) = (self.spin(), steps.to_vec());
        // The runtime drops the function when the communicator is dropped, which ends this cycle.
        let own = Arc::clone(runtime);
        let run = move |device: &dyn Device| {
            // SAFETY: by this function's own condition.
            steps.iter().try_for_each(|step| unsafe { step.run((&own, spin), Some(device), &|| ()) })
        };
        runtime.launch_host_function(queue, Arc::new(run)).inspect_err(|error| self.poison(error))
    }
}
