//! A device that runs oxccl's own kernels, in the application's queues.
//!
//! The kernels are in `oxccl-gpu`. This module may change with them.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use crate::{Device, DmaBuf, Region, Result};

/// The part of a [`Device`] that lets calls run as kernels.
///
/// Except where it says so, no method waits for a kernel: that kernel may be waiting for the caller.
///
/// # Safety
/// Kernels can use the memory from [`allocate_scratch`](Self::allocate_scratch),
/// [`allocate_dma_buf`](Self::allocate_dma_buf), [`pin`](Self::pin),
/// [`import`](crate::DeviceMemory::import) and [`allocate`](crate::DeviceMemory::allocate), and whatever
/// [`reaches`](Self::reaches) accepts. Only pinned memory has to be among a launch's pointers for that.
pub unsafe trait Gpu: Send + Sync {
    /// Loads the kernels, unless that has been done. The first call may wait for the device.
    fn prepare(&self) -> Result<Limits>;

    /// Device memory, with any contents, that can be [exported](crate::DeviceMemory::export). A peer's
    /// mapping of it stays valid after it has been dropped here.
    fn allocate_scratch(&self, bytes: usize) -> Result<Region>;

    /// Device memory, with any contents, for a NIC. `bytes` is a multiple of 2 MiB.
    ///
    /// The memory is returned even if it cannot be exported, since to free it may wait for the whole device.
    fn allocate_dma_buf(&self, bytes: usize) -> Result<(Region, Result<DmaBuf>)>;

    /// Lets kernels use host memory that other processes map too, at the address of the result.
    ///
    /// # Safety
    /// The range is whole pages, stays mapped until the result is dropped, and overlaps no other that is pinned.
    unsafe fn pin(&self, address: *mut u8, bytes: usize) -> Result<Region>;

    /// Whether kernels can read and write the application's memory at `address`.
    fn reaches(&self, address: *const u8) -> bool;

    /// Like [`reaches`](Self::reaches), for many buffers of one allocation: addresses around `address`, of which the
    /// same holds while it is allocated.
    fn reached_around(&self, address: *const u8) -> Option<Range<usize>> {
        self.reaches(address).then(|| address.addr()..address.addr() + 1)
    }

    /// A new queue of the library's own, for calls that are given none.
    fn open_queue(&self) -> Result<Arc<dyn KernelQueue>>;

    /// Waits for every kernel that has been launched on the device, those of replayed graphs included.
    fn synchronize(&self) -> Result<()>;

    /// Fails once the device is known to have failed. It is polled during long waits, and never blocks.
    fn check(&self) -> Result<()>;
}

/// What a [`Gpu`] can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The threads in each block (the work-items in each work-group): a multiple of 64.
    pub threads: usize,
    /// About how many blocks fill the device.
    pub blocks: usize,
    /// Whether up to that many blocks of a kernel are sure to run at once. If not, a kernel that waits has one.
    pub blocks_run_together: bool,
    /// Whether `f32` has subnormals. If not, kernels use integer arithmetic.
    pub has_exact_f32: bool,
    /// Whether processes that share the device take turns on it, and its queues can
    /// [wait without a kernel](KernelQueue::wait_for_zero).
    pub is_time_sliced: bool,
    /// Whether to free or unpin memory waits for the kernels that have it among their pointers.
    pub free_waits: bool,
    /// Whether a launch's arguments may take 4 KiB, and leave out the end of their structure.
    pub has_long_arguments: bool,
    /// Whether a kernel that waits, with more work behind it, holds up the device's [copies](crate::Queue::copy).
    pub has_one_queue: bool,
    /// Whether a [`ReplayOrder`] orders replays too, and not only the launches within a graph. If not, calls that run
    /// out of order or at once must be detected.
    pub orders_replays: bool,
}

/// A queue in which each command starts when all earlier ones, the application's included, have finished.
///
/// # Safety
/// That order holds, also for the application's later work, and a kernel's writes are visible to that work.
pub unsafe trait KernelQueue: Send + Sync {
    /// The device, which is a [`Gpu`].
    fn device(&self) -> &Arc<dyn Device>;

    /// Another handle to the same queue.
    fn retain(&self) -> Arc<dyn KernelQueue>;

    /// What is true of the queue now.
    fn state(&self) -> Result<QueueState>;

    /// Enqueues a kernel, or records it in a graph. It starts with no further call.
    ///
    /// # Safety
    /// The launch has what its kernel takes, and all the memory that it names outlives each run of it.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()>;

    /// Makes later work wait, with no kernel, until a word of pinned memory is 0. It is used only if the
    /// device [is time-sliced](Limits::is_time_sliced).
    ///
    /// # Safety
    /// The word outlives each run of the wait.
    unsafe fn wait_for_zero(&self, word: *const u32) -> Result<()>;

    /// For a channel whose first call is about to be recorded. `None` if the queue can order nothing.
    fn new_replay_order(&self) -> Result<Option<Box<dyn ReplayOrder>>> {
        Ok(None)
    }

    /// Makes the next launches wait for the end of `order`. Returns whether they start a graph's part in it, where
    /// [replays are ordered](Limits::orders_replays).
    fn follow(&self, _order: &mut dyn ReplayOrder) -> Result<bool> {
        Ok(false)
    }

    /// Makes the launches since [`follow`](Self::follow) the end of `order`: at once, or whenever their graph is
    /// replayed.
    fn append_to(&self, _order: &mut dyn ReplayOrder) -> Result<()> {
        Ok(())
    }

    /// Waits for everything in the queue.
    fn finish(&self) -> Result<()>;
}

/// A sequence of launches in any queues and graphs, each of which starts when the one before it has ended.
///
/// A replay takes its place when the application launches it, which the library does not see.
pub trait ReplayOrder: Any + Send {
    /// Whether a graph that has a part in it may still run.
    fn has_graphs(&self) -> bool {
        true
    }

    /// Whether it is known to have a launch or a replay that has yet to end. It never waits for one.
    fn is_pending(&self) -> Result<bool> {
        Ok(false)
    }
}

/// See [`KernelQueue::state`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueState {
    /// Launches under the same id run in order. 0 if the queue has no such number.
    pub id: u64,
    /// Launches go into a graph, which may be replayed any number of times.
    pub is_recording: bool,
    /// A kernel that waits in it may hold up the queues that other threads use on this device.
    pub is_shared: bool,
}

/// The entry points of the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Runs one short collective.
    Short,
    /// Runs any programs.
    General,
    /// Copies for the proxy thread.
    Serve,
}

/// A kernel over one dimension.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// Which.
    pub kernel: Kernel,
    /// How many blocks, each of [`Limits::threads`].
    pub blocks: usize,
    /// Its first arguments, one for each. They may be null, and may point into an allocation.
    pub pointers: &'a [*mut u8],
    /// Its last argument: one structure, by value.
    pub structure: &'a [u64],
}
