//! The steps of several hosts: transfers, and folds in stages.

use oxccl_backend::{Conversion, Direction, Partial, Queue, Reduction, Result, Reuse};

use super::transfers::Order;
use super::{Awaited, Deferred, Executor, Resources};
use crate::plan::call::{Call, Channel};
use crate::plan::{Operand, Step};

impl Executor {
    pub fn run_network(
        &mut self,
        step: &Step,
        operands: &[Operand],
        call: &Call,
        resources: &mut Resources,
    ) -> Result<bool> {
        let queue = call.device().map_or(&resources.cpu as &dyn Queue, |device| device);
        let (data_type, fold) = (call.data_type, call.fold);
        let convert = |direction, from, to, bytes: usize| {
            let (source, destination) = (self.address(&from, call), self.address(&to, call));
            let conversion = Conversion {
                data_type,
                fold,
                direction,
                source,
                destination,
                count: bytes / data_type.size(),
            };
            // SAFETY: the algorithms keep within the buffers and the scratch memory, and the job is not
            // finished until the queue is.
            unsafe { queue.convert(&conversion) }
        };
        match *step {
            Step::Send { peer, from, bytes, group } => {
                return self.transfer(true, peer, from, bytes, group, call, resources);
            }
            Step::Recv { peer, to, bytes, group } => {
                return self.transfer(false, peer, to, bytes, group, call, resources);
            }
            Step::Await(group) => {
                let transfers = self.transfers.as_mut().expect("the track has started");
                self.awaited = Some(Awaited::Group(group));
                let is_of_group = |(_, next): &(_, Deferred)| matches!(next, Deferred::Transfer(order) if order.group == group);
                if transfers.is_pending(group) || self.deferred.iter().any(is_of_group) {
                    return Ok(false);
                }
                // SAFETY: the job that posted them is still open.
                unsafe { transfers.conclude(group, call.device())? };
            }
            Step::Widen { from, to, bytes } => {
                convert(Direction::Widen { scale: call.scale }, from, to, bytes)?
            }
            Step::Narrow { from, to, bytes } => {
                convert(Direction::Narrow { ranks: resources.size }, from, to, bytes)?
            }
            Step::Fold { operands: ref list, to, bytes, wide } => {
                self.sources.clear();
                for &operand in &operands[list.clone()] {
                    self.sources.push(self.address(&operand, call));
                }
                let (data_type, fold, bytes) = match Partial::of(data_type, fold) {
                    partial if wide => (partial.data_type, partial.fold, bytes * partial.growth),
                    _ => (data_type, fold, bytes),
                };
                let (destination, count) = (self.address(&to, call), bytes / data_type.size());
                // A result is mostly sent on at once.
                let reuse = Reuse::Soon;
                let reduction = Reduction {
                    data_type,
                    fold,
                    sources: &self.sources,
                    scales: &[],
                    destination,
                    count,
                    reuse,
                };
                // SAFETY: as for a conversion.
                unsafe { queue.reduce(&reduction)? };
            }
            _ => unreachable!("the other steps are the same on one host"),
        }
        Ok(true)
    }

    #[allow(clippy::too_many_arguments, reason = "they are the fields of two steps")]
    fn transfer(
        &mut self,
        sends: bool,
        peer: usize,
        place: Operand,
        bytes: usize,
        group: usize,
        call: &Call,
        resources: &mut Resources,
    ) -> Result<bool> {
        // The seal checks a send against its receive, so their tags must pair up even if they disagree.
        let digest = if self.channel == Channel::Collective { self.stamp.digest } else { 0 };
        let mut order = Order { sends, peer, address: self.address(&place, call), bytes, group, digest };
        let Some(device) = call.device() else { return self.post(order, resources) };
        if bytes > 0 && !matches!(place, Operand::Scratch(_)) {
            let transfers = self.transfers.as_mut().expect("the track has started");
            // SAFETY: the place is in the call's buffers, and the job is not finished until the device is.
            order.address = unsafe { transfers.bounce(order, device, &mut resources.staging)? };
        }
        self.defer(Deferred::Transfer(order), device, resources).map(|()| true)
    }

    /// Returns false if the transport has no room yet.
    pub fn post(&mut self, order: Order, resources: &mut Resources) -> Result<bool> {
        let (Some(transfers), Some(router)) = (&mut self.transfers, &mut resources.router) else {
            unreachable!("only a communicator that spans hosts has transfers");
        };
        self.awaited = Some(Awaited::Rank(order.peer));
        // SAFETY: the algorithms leave a transfer's memory alone until they have awaited it, and a job that
        // fails first has its transfers abandoned.
        unsafe { transfers.post(order, router) }
    }
}
