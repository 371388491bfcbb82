//! Launches the stages inside the host of an all-reduce between hosts, around the proxy's stage on the network.
//!
//! Serving kernels come before, between and after the two programs. So the engine, which has the call in its queue as
//! any other of the proxy's, decides when each program starts, and whether: see `queue/proxy.rs`.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxccl_backend::Result;
use oxccl_backend::gpu::KernelQueue;
use oxccl_os::process::lock;

use super::GpuRuntime;
use super::launch::Submitter;
use crate::exec::{HostStages, Server};
use crate::plan::Kind;
use crate::plan::call::{Call, Signature};
use crate::plan::device::Plan;
use crate::runtime::progress::Driver;

/// A shorter call takes less time on the CPU than four more kernels do.
const MIN_BYTES: usize = 256 << 10;

/// How many kinds of call have their slices cached.
const CACHED_SLICES: usize = 128;

impl GpuRuntime {
    /// The length of the slices, if kernels in `queue` could do the call's stages inside the host.
    pub(super) fn slice_for_kernels(
        &self,
        submitter: &mut Submitter,
        driver: &Driver,
        queue: &dyn KernelQueue,
        call: &Call,
    ) -> Option<usize> {
        let peers = self
            .peers
            .as_ref()
            .filter(|_| !self.has_programs() && self.runs_programs_on(&**queue.device()))?;
        let is_ready =
            peers.links().is_some() && (0..self.neighbours.len()).all(|index| peers.of(index).has_gpu());
        if !is_ready || call.kind != Kind::AllReduce || call.output.bytes < MIN_BYTES {
            return None;
        }
        // The engine may be busy with an earlier call, so the result is cached.
        let (signature, known) = (Signature::of(&Call { recorded: 0, ..*call }), &mut submitter.slices);
        if let Some(&(_, slice)) = known.iter().find(|(other, _)| *other == signature) {
            return slice;
        }
        let (plan, task) = driver.with_engine(|engine| engine.context.plan(call));
        known.truncate(CACHED_SLICES - 1);
        known.insert_mut(0, (signature, plan.slice_per_rank(&task))).1
    }

    /// Launches all that follows the serving kernel `first`. `serve` launches another.
    ///
    /// # Safety
    /// The queue's kernels can use the call's buffers, which are valid for as long as the engine has the call.
    pub(super) unsafe fn launch_host_stages(
        self: &Arc<Self>,
        submitter: &mut Submitter,
        queue: &dyn KernelQueue,
        (call, slice): (&Call, usize),
        (first, serve): (&Server, &dyn Fn() -> Result<Arc<Server>>),
    ) -> Result<HostStages> {
        let (mut launcher, planner) = (self.launcher(submitter, queue)?, self.planner());
        let sleepers = if planner.links.is_time_sliced { self.peers().all() } else { 0 };
        // Serving kernels must fit beside the programs.
        launcher.concurrent = 1;
        launcher.gated = if launcher.limits.is_time_sliced { sleepers } else { 0 };
        let mut launch = |mut plan: Plan, before: &Server| {
            (plan.program.woken, launcher.condition) = (sleepers, before.condition());
            lock(self.scratch()).route(&mut plan.program, true, &mut launcher.pointers)?;
            // SAFETY: it has been routed, and runs only if the engine lets it.
            unsafe { launcher.launch(&plan, true) }.and_then(|()| serve())
        };
        let [scatter, gather] = planner.host_stages(call, slice);
        let network = launch(scatter, first)?;
        let last = launch(gather, &network).inspect_err(|_| network.abandon())?;
        Ok(HostStages { slice, servers: [network, last] })
    }

    /// The first rank that the collectives' program has been waiting for.
    pub fn awaited_by_kernels(&self) -> Option<usize> {
        let gates = &self.controls.get()?.of(self.index).gates[0];
        let is_awaited =
            |&index: &usize| gates.iter().any(|gates| gates[index].closed.load(Ordering::Acquire) != 0);
        (0..self.neighbours.len()).find(is_awaited).map(|index| self.neighbours[index])
    }
}
