//! The stages inside a host of an all-reduce between hosts. Each rank of the host owns one slice of the output.

use oxccl_backend::Partial;

use super::{Plan, Planner};
use crate::plan::Kind;
use crate::plan::call::{Call, Span};

/// The part of the output that the host's rank `index` owns.
pub(crate) fn own_slice(call: &Call, slice: usize, index: usize) -> Span {
    let start = (index * slice).min(call.output.bytes);
    Span { address: call.output.address.wrapping_add(start), bytes: slice.min(call.output.bytes - start) }
}

impl Planner {
    /// A reduce-scatter into the slices, and an all-gather from them.
    pub fn host_stages(&self, call: &Call, slice: usize) -> [Plan; 2] {
        let elements = |index| own_slice(call, slice, index).bytes / call.data_type.size();
        let counts: Vec<_> = (0..self.size).map(elements).collect();
        // The network's stage divides an average.
        let op = Partial::of(call.data_type, call.op).op;
        let (own, stage) =
            (own_slice(call, slice, self.rank), Call { count: counts[self.rank], uneven: true, op, ..*call });
        let scatter = Call { kind: Kind::ReduceScatter, sent_counts: &counts[..], output: own, ..stage };
        let gather =
            Call { kind: Kind::AllGather, received_counts: &counts[..], input: own, in_place: true, ..stage };
        [scatter, gather].map(|stage| self.plan(&stage, 0))
    }
}
