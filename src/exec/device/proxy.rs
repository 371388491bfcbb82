//! Calls in a GPU's queue that a host thread makes: those between hosts, and those that kernels cannot make alone.
//!
//! The queue gets a [serving kernel](Server) for the copies. So the proxy thread never enters the driver, where the
//! application may be waiting for that very queue, and a graph can replay the call.

use std::collections::VecDeque;
use std::sync::Arc;

use oxccl_backend::abi::Mailbox;
use oxccl_backend::gpu::{Kernel, KernelQueue, Launch, Limits};
use oxccl_backend::{Device, Hold, Result};

use super::server::{BOUNCE_BYTES, Server};
use super::{HoldKind, StreamHold};
use crate::config::log::{Level, log};
use crate::memory::{Mirror, Mirrors, PinnedBlock, PinnedPool};

/// Enough to fill PCIe.
const BLOCKS: usize = 8;

/// A communicator's serving kernels, for one device.
pub(crate) struct Proxy {
    device: Arc<dyn Device>,
    /// Only one thread copies, and it waits for each copy, so they all share this.
    bounce: PinnedBlock,
    /// Those that are not in a graph, the oldest first.
    launched: VecDeque<Arc<Server>>,
    pool: PinnedPool,
    mirrors: Mirrors,
}

impl Proxy {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let mut pool = PinnedPool::default();
        let bounce = pool.take(&**device, BOUNCE_BYTES)?;
        Ok(Self {
            device: Arc::clone(device),
            bounce,
            launched: VecDeque::new(),
            pool,
            mirrors: Mirrors::default(),
        })
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Whether every kernel that was launched directly has ended.
    pub fn is_idle(&self) -> bool {
        self.launched.iter().all(Server::has_ended)
    }

    /// The longest mirror, which has `bytes` if it can.
    pub fn mirror(&mut self, bytes: usize) -> Option<Mirror> {
        if let Err(cause) = self.mirrors.reserve(self.device.gpu()?, bytes) {
            log!(Level::Info, "the proxy of {} will copy calls piece by piece: {cause}", self.device.name());
        }
        self.mirrors.longest()
    }

    /// Puts a serving kernel in `queue`.
    pub fn launch(
        &mut self,
        queue: &dyn KernelQueue,
        limits: Limits,
        is_recording: bool,
    ) -> Result<Arc<Server>> {
        // A program may read a mailbox after its kernel has ended, but not after the next serving kernel has.
        let ended = self.launched.iter().take_while(|server| server.has_ended()).count();
        for server in self.launched.drain(..ended.saturating_sub(1)).filter_map(Arc::into_inner) {
            self.pool.give_back(server.block);
        }
        let block = self.pool.take(&*self.device, size_of::<Mailbox>())?;
        let blocks = if limits.blocks_run_together { BLOCKS } else { 1 };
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
        let server = Arc::new(Server { device, block, blocks, bounce, ended: 0.into() });
        self.launched.extend((!is_recording).then(|| Arc::clone(&server)));
        Ok(server)
    }
}

/// What a queue, or a graph, has been given for some calls of the proxy.
pub(crate) struct ProxyLaunch {
    pub first: Arc<Server>,
    pub stages: Option<HostStages>,
    pub mirror: Option<Mirror>,
}

/// What follows the first kernel, for one all-reduce: a reduce-scatter among the host's ranks, a serving kernel for
/// the network's stage, an all-gather, and a serving kernel that marks the end.
pub(crate) struct HostStages {
    pub slice: usize,
    pub servers: [Arc<Server>; 2],
}

impl ProxyLaunch {
    /// The place in which to make the calls, when the kernels run for the time numbered `run`.
    pub fn place(self: &Arc<Self>, run: u64) -> Arc<StreamHold> {
        let hold = Box::new(Run { launch: Arc::clone(self), run });
        let mut place = StreamHold::new(hold, self.first.clone(), HoldKind::Proxy);
        place.proxy = Some((Arc::clone(self), run));
        Arc::new(place)
    }

    /// Makes any later replay end at once.
    pub fn close(&self) {
        self.servers().for_each(|server| server.close());
    }

    fn servers(&self) -> impl Iterator<Item = &Arc<Server>> {
        [&self.first].into_iter().chain(self.stages.iter().flat_map(|stages| &stages.servers))
    }
}

/// One run of a launch. Its kernels end when this is dropped, and the programs that have not started do nothing.
struct Run {
    launch: Arc<ProxyLaunch>,
    run: u64,
}

// SAFETY: the kernel counts its run when it starts, which is after the earlier work in its queue.
unsafe impl Hold for Run {
    fn is_reached(&self) -> Result<bool> {
        Ok(self.launch.first.runs() >= self.run)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.launch.servers().for_each(|server| server.end(self.run, false));
    }
}
