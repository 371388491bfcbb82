//! Calls in a GPU's queue that a host thread makes: those between hosts, and those that kernels cannot make alone.
//!
//! The queue gets one kernel, which says that it has started and then copies between the device's memory and pinned
//! memory as it is told. So the proxy thread never enters the driver, where the application may be waiting for that
//! very queue, and a graph can replay the call.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::{ptr, thread};

use oxccl_backend::abi::Mailbox;
use oxccl_backend::gpu::{Kernel, KernelQueue, Launch, Limits};
use oxccl_backend::{
    Conversion, Device, DeviceMemory, Hold, Identity, Mark, MemoryKind, Queue, Reduction, Region, Result,
    Reuse,
};

use crate::config::backends::{convert_on_host, reduce_on_host};
use crate::memory::{PinnedBlock, PinnedPool};
use crate::plan::call::Call;
use crate::runtime::{HoldKind, Job, StreamHold};

/// The pinned memory through which data passes. While the kernel fills or empties one half, the CPU does the other.
const BOUNCE_BYTES: usize = 512 << 10;

/// Enough to fill PCIe.
const BLOCKS: usize = 8;

/// A communicator's serving kernels, for one device.
pub(crate) struct Proxy {
    device: Arc<dyn Device>,
    /// Only the engine copies, and it waits for each copy, so they all share this.
    bounce: PinnedBlock,
    /// Launched directly, the oldest first.
    launched: std::collections::VecDeque<Arc<Server>>,
    recorded: Vec<Recording>,
    pool: PinnedPool,
}

/// A kernel in a graph, and the calls to make in each replay.
struct Recording {
    server: Arc<Server>,
    runs: u64,
    jobs: Vec<Job>,
}

impl Proxy {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let mut pool = PinnedPool::default();
        let bounce = pool.take(&**device, BOUNCE_BYTES)?;
        Ok(Self {
            device: Arc::clone(device),
            bounce,
            launched: Default::default(),
            recorded: Vec::new(),
            pool,
        })
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Puts a serving kernel in `queue`, and returns the place in which the calls are to be made.
    pub fn launch(&mut self, queue: &dyn KernelQueue, limits: Limits) -> Result<Arc<StreamHold>> {
        let server = self.new_server(queue, limits)?;
        self.launched.push_back(Arc::clone(&server));
        Ok(server.place(1))
    }

    /// Records a serving kernel. The buffers of the calls are valid whenever the graph is replayed.
    pub fn record(&mut self, queue: &dyn KernelQueue, limits: Limits, calls: &[Call]) -> Result<()> {
        let server = self.new_server(queue, limits)?;
        // SAFETY: these jobs are never run, only copied.
        let jobs =
            calls.iter().map(|call| unsafe { Job::unattended(Call { device: None, ..*call }, ()) }).collect();
        self.recorded.push(Recording { server, runs: 0, jobs });
        Ok(())
    }

    pub fn has_recordings(&self) -> bool {
        !self.recorded.is_empty()
    }

    /// The jobs of the recorded kernels that have started again.
    pub fn replays(&mut self) -> Vec<Job> {
        let mut jobs = Vec::new();
        for Recording { server, runs, jobs: recorded } in &mut self.recorded {
            if server.mailbox().runs.load(Ordering::Acquire) != *runs {
                *runs += 1;
                let place = server.place(*runs);
                let replay = |job: &Job| {
                    // SAFETY: whoever replays a graph keeps its buffers until the replay has ended.
                    Some(unsafe { Job::unattended(*job.call()?, ()) }.in_place(&place).replayed())
                };
                jobs.extend(recorded.iter().filter_map(replay));
            }
        }
        jobs
    }

    /// Whether every kernel that was launched directly has ended.
    pub fn is_idle(&self) -> bool {
        self.launched.iter().all(Server::has_ended)
    }

    /// Makes any later replay end at once.
    pub fn close(&self) {
        self.recorded
            .iter()
            .for_each(|recording| recording.server.mailbox().is_closed.store(1, Ordering::Release));
    }

    fn new_server(&mut self, queue: &dyn KernelQueue, limits: Limits) -> Result<Arc<Server>> {
        while let Some(server) = self.launched.pop_front_if(|server| Server::has_ended(server)) {
            Arc::into_inner(server).into_iter().for_each(|server| self.pool.give_back(server.block));
        }
        let (block, blocks) = (
            self.pool.take(&*self.device, size_of::<Mailbox>())?,
            if limits.blocks_run_together { BLOCKS } else { 1 },
        );
        // SAFETY: the block has room for a mailbox, which is the kernel's argument. The pool outlives its runs.
        unsafe {
            block.address.write_bytes(0, size_of::<Mailbox>());
            queue.launch(&Launch {
                kernel: Kernel::Serve,
                blocks,
                pointers: &[block.address],
                structure: &[0],
            })?;
        }
        let (device, bounce) = (Arc::clone(&self.device), self.bounce.address.expose_provenance());
        Ok(Arc::new(Server { device, block, blocks, bounce }))
    }
}

/// The device again, with a serving kernel for its copies.
struct Server {
    device: Arc<dyn Device>,
    block: PinnedBlock,
    blocks: usize,
    bounce: usize,
}

impl Server {
    fn mailbox(&self) -> &Mailbox {
        // SAFETY: the block is aligned and has been zeroed. Its pool is dropped only after the engine's jobs.
        unsafe { &*self.block.address.cast() }
    }

    fn place(self: &Arc<Self>, run: u64) -> Arc<StreamHold> {
        Arc::new(StreamHold::new(
            Box::new(Run { server: Arc::clone(self), run }),
            self.clone(),
            HoldKind::Proxy,
        ))
    }

    /// Whether its one run has been told to end, and has.
    fn has_ended(self: &Arc<Self>) -> bool {
        let is_told = Arc::strong_count(self) == 1;
        // The count is read with no ordering, and the last command came before its release.
        fence(Ordering::Acquire);
        is_told && self.is_done()
    }

    fn is_done(&self) -> bool {
        let Mailbox { posted, finished, .. } = self.mailbox();
        finished[..self.blocks]
            .iter()
            .all(|finished| finished.load(Ordering::Acquire) == posted.load(Ordering::Relaxed))
    }

    /// The last command is done.
    fn post(&self, source: *const u8, destination: *mut u8, bytes: usize) {
        let Mailbox { posted, command, .. } = self.mailbox();
        for (word, value) in
            command.iter().zip([source.expose_provenance(), destination.expose_provenance(), bytes])
        {
            word.store(value as u64, Ordering::Relaxed);
        }
        // A full fence, since the bounce may have been written with streaming stores.
        posted.fetch_add(1, Ordering::SeqCst);
    }

    fn wait(&self) -> Result<()> {
        for polls in 1u64.. {
            if self.is_done() {
                break;
            }
            if polls.is_multiple_of(64) {
                self.device.gpu().map_or(Ok(()), |gpu| gpu.check())?;
                thread::yield_now();
            }
        }
        Ok(())
    }
}

// SAFETY: each copy has finished, or its device has failed, when it returns.
unsafe impl Queue for Server {
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, _: Reuse) -> Result<()> {
        const HALF: usize = BOUNCE_BYTES / 2;
        let half = |at: usize| ptr::with_exposed_provenance_mut::<u8>(self.bounce + at % BOUNCE_BYTES);
        let pieces = (0..bytes).step_by(HALF).map(|at| (at, HALF.min(bytes - at)));
        // SAFETY: the caller vouches for the ranges, and the kernel is never in the half that the CPU uses.
        unsafe {
            match (self.is_host_memory(source), self.is_host_memory(destination)) {
                _ if bytes == 0 => {}
                (true, true) => ptr::copy_nonoverlapping(source, destination, bytes),
                (false, false) => self.post(source, destination, bytes),
                (true, false) => {
                    for (at, length) in pieces {
                        ptr::copy_nonoverlapping(source.add(at), half(at), length);
                        self.wait()?;
                        self.post(half(at), destination.wrapping_add(at), length);
                    }
                }
                (false, true) => {
                    self.post(source, half(0), HALF.min(bytes));
                    for (at, length) in pieces {
                        self.wait()?;
                        if at + HALF < bytes {
                            self.post(
                                source.wrapping_add(at + HALF),
                                half(at + HALF),
                                HALF.min(bytes - at - HALF),
                            );
                        }
                        ptr::copy_nonoverlapping(half(at), destination.add(at), length);
                    }
                }
            }
        }
        self.wait()
    }

    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { reduce_on_host(self, reduction) }
    }

    unsafe fn convert(&self, conversion: &Conversion) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { convert_on_host(self, conversion) }
    }

    fn mark(&self) -> Result<Option<Mark>> {
        Ok(None)
    }

    fn has_reached(&self, _: Mark) -> Result<bool> {
        Ok(true)
    }
}

// SAFETY: it is the device's memory.
unsafe impl DeviceMemory for Server {
    fn name(&self) -> &str {
        self.device.name()
    }

    fn identity(&self) -> Identity {
        self.device.identity()
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        self.device.allocate(kind, bytes)
    }
}

// SAFETY: as above.
unsafe impl Device for Server {
    fn is_host_memory(&self, address: *const u8) -> bool {
        self.device.is_host_memory(address)
    }
}

/// One run of a serving kernel. It ends when this is dropped.
struct Run {
    server: Arc<Server>,
    run: u64,
}

// SAFETY: the kernel counts its run when it starts, which is after the earlier work in its queue.
unsafe impl Hold for Run {
    fn is_reached(&self) -> Result<bool> {
        Ok(self.server.mailbox().runs.load(Ordering::Acquire) >= self.run)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.server.post(ptr::null(), ptr::null_mut(), 0);
    }
}
