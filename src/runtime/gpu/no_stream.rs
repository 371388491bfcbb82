//! Calls on a GPU's memory that are given no stream.

use std::sync::Arc;

use oxccl_backend::gpu::KernelQueue;
use oxccl_backend::{Device, Result};
use oxccl_os::process::lock;

use super::GpuRuntime;
use crate::plan::call::{Call, Channel};
use crate::runtime::progress::Driver;

impl GpuRuntime {
    /// For a call with no stream, on `device`'s memory: the queue in which a collective is to run as kernels. A
    /// transfer runs on the host, so that it never holds up another, but it uses the inboxes on the devices.
    pub fn prepare_without_stream(
        self: &Arc<Self>,
        driver: &Driver,
        call: &Call,
        device: &dyn Device,
    ) -> Result<Option<&dyn KernelQueue>> {
        let Some(gpu) = device.gpu().filter(|_| self.has_programs()) else { return Ok(None) };
        if self.own_queue.get().is_none() {
            let queue = gpu.open_queue()?;
            self.attach(driver, self.own_queue.get_or_init(|| queue).device())?;
        }
        let queue = self.own_queue.get().expect("it has been opened");
        if queue.device().identity() != device.identity() || !self.runs_programs_on(device) {
            return Ok(None);
        }
        if !call.kind.is_collective() {
            self.prepare_host_transfer(driver, call, device);
            return Ok(None);
        }
        // Such a thread may free memory before it makes its call, which would wait for this rank's kernel. And in one
        // queue, the kernel would hold up the copies of the transfers beside it.
        Ok((!self.may_share_with_a_thread(device) && !self.has_one_queue()).then_some(&**queue))
    }

    /// Has a transfer that the host makes on `device`'s memory use the inboxes, where a send need not wait for its
    /// receiver.
    pub fn prepare_host_transfer(&self, driver: &Driver, call: &Call, device: &dyn Device) {
        if !call.kind.is_collective() && self.has_programs() && self.runs_programs_on(device) {
            self.is_past_cutover(&mut lock(&self.submitter), driver, Channel::of(call));
        }
    }
}
