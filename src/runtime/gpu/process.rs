//! The communicators of this process that use a GPU.
//!
//! To free or unpin memory waits for the whole device, and keeps other threads out of the driver meanwhile. If a kernel
//! were waiting for one of those threads, that would never end. So a communicator's memory is freed only at a moment
//! when none has a kernel pending, which is mostly when it is dropped.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use oxccl_os::process::{PerProcess, lock};

use super::GpuRuntime;
use crate::memory::DeviceViews;

#[derive(Default)]
struct Runtimes {
    live: Vec<Weak<GpuRuntime>>,
    dropped: Vec<Arc<GpuRuntime>>,
    /// The mappings of windows that have been closed.
    views: Vec<DeviceViews>,
    /// Each [`KeepMemory`] has a clone.
    keepers: Arc<()>,
}

/// While one lasts, the process frees nothing that is retired. A device communicator has one: the host cannot know
/// when the application's kernels run, and they use windows and the inboxes of this process's other ranks.
pub(crate) struct KeepMemory {
    _clone: Arc<()>,
}

impl KeepMemory {
    pub fn new() -> Self {
        Self { _clone: Arc::clone(&lock(RUNTIMES.get()).keepers) }
    }
}

static RUNTIMES: PerProcess<Mutex<Runtimes>> = PerProcess::new();

impl Runtimes {
    fn live(&self) -> Vec<Arc<GpuRuntime>> {
        self.live.iter().filter_map(Weak::upgrade).collect()
    }
}

pub(super) fn enlist(runtime: &Arc<GpuRuntime>) {
    lock(RUNTIMES.get()).live.push(Arc::downgrade(runtime));
}

/// The ranks of the same communicator in this process, `runtime` among them.
pub(super) fn siblings(runtime: &GpuRuntime) -> Vec<Arc<GpuRuntime>> {
    let live = lock(RUNTIMES.get()).live();
    live.into_iter().filter(|other| other.name == runtime.name).collect()
}

pub(super) fn has_sibling_on(runtime: &GpuRuntime, chip: u64) -> bool {
    let is_there = |other: &GpuRuntime| other.attachment.get().is_some_and(|it| it.device.chip() == chip);
    siblings(runtime).iter().any(|other| other.rank != runtime.rank && is_there(other))
}

/// Takes over a communicator that has been dropped.
pub(super) fn retire(runtime: &Arc<GpuRuntime>) {
    let mut runtimes = lock(RUNTIMES.get());
    runtimes.live.retain(|known| known.as_ptr() != Arc::as_ptr(runtime));
    runtimes.dropped.push(Arc::clone(runtime));
    drop(runtimes);
    free_unused();
}

/// Unmaps a closed window's memory as soon as no kernel can be using it.
pub(crate) fn retire_views(views: DeviceViews) {
    lock(RUNTIMES.get()).views.push(views);
    free_unused();
}

/// Frees all that has been retired, unless a kernel is pending, or may be.
pub(super) fn free_unused() {
    let mut runtimes = lock(RUNTIMES.get());
    // Under the same lock, or one that is retired meanwhile would be freed while this holds its submitter.
    let live = runtimes.live();
    if runtimes.dropped.is_empty() && runtimes.views.is_empty() || Arc::strong_count(&runtimes.keepers) > 1 {
        return;
    }
    let Some(_no_launches) = live.iter().map(|it| it.submitter.try_lock().ok()).collect::<Option<Vec<_>>>()
    else {
        return;
    };
    if live.iter().chain(&runtimes.dropped).any(|runtime| runtime.has_pending_kernels()) {
        return;
    }
    let (dropped, views) = (std::mem::take(&mut runtimes.dropped), std::mem::take(&mut runtimes.views));
    drop(runtimes);
    for runtime in dropped {
        // A kernel hands its ticket in a moment before it ends.
        let free_waits = runtime.attachment.get().is_some_and(|it| it.limits.free_waits);
        if !free_waits || runtime.has_untracked_kernels.load(Ordering::Acquire) {
            runtime.synchronize();
        }
        runtime.free();
    }
    drop(views);
}
