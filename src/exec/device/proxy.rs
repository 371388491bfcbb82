//! Calls in a GPU's queue that a host thread makes: those between hosts, and those that kernels cannot make alone.
//!
//! The queue gets a [serving kernel](Server) for the copies. So the proxy thread never enters the driver, where the
//! application may be waiting for that very queue, and a graph can replay the call.

use std::collections::VecDeque;
use std::sync::Arc;

use oxccl_backend::abi::Mailbox;
use oxccl_backend::gpu::{Kernel, KernelQueue, Launch, Limits};
use oxccl_backend::{Device, Result};

use super::server::{BOUNCE_BYTES, Server};
use crate::memory::{PinnedBlock, PinnedPool};

/// Enough to fill PCIe.
const BLOCKS: usize = 8;

/// A communicator's serving kernels, for one device.
pub(crate) struct Proxy {
    device: Arc<dyn Device>,
    /// Only the engine copies, and it waits for each copy, so they all share this.
    bounce: PinnedBlock,
    /// Those that are not in a graph, the oldest first.
    launched: VecDeque<Arc<Server>>,
    pool: PinnedPool,
}

impl Proxy {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let mut pool = PinnedPool::default();
        let bounce = pool.take(&**device, BOUNCE_BYTES)?;
        Ok(Self { device: Arc::clone(device), bounce, launched: VecDeque::new(), pool })
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Whether every kernel that was launched directly has ended.
    pub fn is_idle(&self) -> bool {
        self.launched.iter().all(Server::has_ended)
    }

    /// Puts a serving kernel in `queue`.
    pub fn launch(
        &mut self,
        queue: &dyn KernelQueue,
        limits: Limits,
        is_recording: bool,
    ) -> Result<Arc<Server>> {
        while let Some(server) = self.launched.pop_front_if(|server| Server::has_ended(server)) {
            Arc::into_inner(server).into_iter().for_each(|server| self.pool.give_back(server.block));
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
        let server = Arc::new(Server { device, block, blocks, bounce });
        self.launched.extend((!is_recording).then(|| Arc::clone(&server)));
        Ok(server)
    }
}
