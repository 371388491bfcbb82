//! Transfers, and the steps of a reduction in stages.

use oxccl_backend::{Conversion, Direction, Partial, Queue, Reduction, Result, Reuse};

use super::transfers::Order;
use super::{Awaited, Deferred, Executor, Resources};
use crate::plan::call::Call;
use crate::plan::{Operand, Step};

impl Executor {
    pub(super) fn run_network(
        &mut self,
        step: &Step,
        operands: &[Operand],
        call: &Call,
        resources: &mut Resources,
    ) -> Result<bool> {
        let queue = call.device().map_or(&resources.cpu as &dyn Queue, |device| device);
        let Call { data_type, op, .. } = *call;
        match *step {
            Step::Send { peer, from: operand, bytes, group }
            | Step::Recv { peer, to: operand, bytes, group } => {
                let (sends, address) = (matches!(step, Step::Send { .. }), self.address(&operand, call));
                let mut order = Order { sends, peer, address, bytes, group };
                let Some(device) = call.device() else { return self.post(order, resources) };
                if bytes > 0 && !matches!(operand, Operand::Scratch(_)) {
                    let transfers = self.transfers.as_mut().expect("the call has started");
                    // SAFETY: the range is in the call's buffers, and the job is not finished until the device is.
                    order.address = unsafe { transfers.bounce(order, device, resources)? };
                }
                self.defer(Deferred::Transfer(order), device, resources)?;
            }
            Step::Await(group) => {
                let transfers = self.transfers.as_mut().expect("the call has started");
                self.awaited = Some(Awaited::Group(group));
                let is_of_group = |(_, next): &(_, Deferred)| matches!(next, Deferred::Transfer(order) if order.group == group);
                if transfers.is_pending(group) || self.deferred.iter().any(is_of_group) {
                    return Ok(false);
                }
                // SAFETY: the job that posted them is still open.
                unsafe { transfers.conclude(group, call.device())? };
            }
            Step::Convert { ref from, ref to, bytes, widens } => {
                let direction = if widens {
                    Direction::Widen { scale: call.scale }
                } else {
                    Direction::Narrow { ranks: resources.size }
                };
                let (source, destination, count) =
                    (self.address(from, call), self.address(to, call), bytes / data_type.size());
                // SAFETY: the algorithms keep within the buffers and the scratch memory, and the job is not
                // finished until the queue is.
                unsafe {
                    queue.convert(&Conversion { data_type, op, direction, source, destination, count })?
                };
            }
            Step::Reduce { ref sources, ref to, bytes, wide } => {
                self.sources.clear();
                for operand in &operands[sources.clone()] {
                    self.sources.push(self.address(operand, call));
                }
                let partial = Partial::of(data_type, op);
                let (data_type, op) = if wide { (partial.data_type, partial.op) } else { (data_type, op) };
                let reduction = Reduction {
                    data_type,
                    op,
                    sources: &self.sources,
                    scales: &[],
                    destination: self.address(to, call),
                    count: bytes / data_type.size(),
                    // A result is mostly sent on at once.
                    reuse: Reuse::Soon,
                };
                // SAFETY: as for a conversion. Offers are in messages that have been awaited, or in mapped windows.
                unsafe { queue.reduce(&reduction)? };
            }
            _ => unreachable!("the caller runs the other steps"),
        }
        Ok(true)
    }

    /// Returns false if the transport has no room yet.
    pub(super) fn post(&mut self, order: Order, resources: &mut Resources) -> Result<bool> {
        let (Some(transfers), Some(router)) = (&mut self.transfers, &mut resources.router) else {
            unreachable!("only a communicator that spans hosts has transfers");
        };
        self.awaited = Some(Awaited::Rank(order.peer));
        // SAFETY: the algorithms leave a transfer's memory alone until they have awaited it, and a job that
        // fails first has its transfers abandoned.
        unsafe { transfers.post(order, self.stamp.digest, router) }
    }
}
