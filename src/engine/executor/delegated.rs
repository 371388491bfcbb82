//! The steps of a rank that works in the buffers of all.

use std::ops::Range;

use oxccl_backend::{DataType, Fold, Reduction, Result, Reuse};

use super::Executor;
use crate::call::Call;
use crate::engine::Context;

impl Executor {
    /// [`Step::Deliver`](crate::algorithms::Step::Deliver).
    #[cold]
    pub(super) fn deliver(
        &mut self,
        (senders, origin): (&Range<usize>, usize),
        (receivers, offset): (&Range<usize>, usize),
        bytes: usize,
        call: &Call,
        context: &Context,
    ) -> Result<()> {
        let device = call.device().expect("only calls on devices are delegated");
        let buffers_of = |rank| match rank == context.rank {
            true => [call.input, call.output].map(|span| span.start()),
            false => self.mailboxes.mapping_of(rank),
        };
        for rank in senders.clone() {
            self.sources[rank] = buffers_of(rank)[0].wrapping_add(origin);
        }
        let sources = &self.sources[senders.clone()];
        // A sum of one source of bytes is a copy.
        let (data_type, fold) =
            if call.kind.folds() { (call.data_type, call.fold) } else { (DataType::U8, Fold::Sum) };

        let outputs = receivers.clone().map(|rank| buffers_of(rank)[1]).filter(|output| !output.is_null());
        let destinations = outputs.map(|output| output.wrapping_add(offset));
        self.destinations.clear();
        self.destinations.extend(destinations.filter(|&to| call.kind.folds() || sources[0] != to));
        let Some((&destination, mirrors)) = self.destinations.split_first() else { return Ok(()) };

        let (scales, count, reuse) = (&self.mailboxes.notes, bytes / data_type.size(), Reuse::Late);
        let reduction = Reduction { data_type, fold, sources, scales, destination, count, reuse };
        // SAFETY: the algorithm keeps within buffers that the prelude has mapped, and their owners wait
        // until the device has finished, even after an error.
        unsafe { device.reduce_to_many(&reduction, mirrors) }
    }
}
