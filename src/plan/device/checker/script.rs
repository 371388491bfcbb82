//! Turns a case into each rank's program, as the runtime does.

use std::ops::Range;

use crate::plan::Kind;
use crate::plan::call::Span;
use crate::plan::checker::case::Case;
use crate::plan::checker::content::Run;
use crate::plan::checker::definition;
use crate::plan::device::{InboxLayout, Links, Plan, Planner};

/// One actor's part in one call.
pub struct Script {
    /// The call's number, which tells its data from that of earlier ones.
    pub call: usize,
    pub rank: usize,
    pub plan: Plan,
    /// Whether it offers its buffers to a direct step.
    pub offers: bool,
    pub input: Range<usize>,
    pub output: Range<usize>,
    pub expected: Vec<Run>,
}

impl Script {
    /// A case's `slot` is `OXCCL_CHUNK`, and its `in_window` are the ranks whose buffers their peers can address.
    pub fn new(case: &Case, links: Links, (rank, kind): (usize, Kind), call: usize, refusals: u64) -> Self {
        let addresses = |span: Span| span.address.addr()..span.address.addr() + span.bytes;
        let expected = definition::output(case, (rank, kind), call);
        case.with_call((rank, kind), |checked| {
            let plan = planner(case, links, rank).plan(checked, refusals);
            let (input, output) = (addresses(checked.input), addresses(checked.output));
            Self {
                call,
                rank,
                offers: case.in_window[rank] && plan.can_offer(checked),
                plan,
                input,
                output,
                expected,
            }
        })
    }

    pub fn all(case: &Case, links: Links, call: usize) -> Vec<Self> {
        case.actors().into_iter().map(|actor| Self::new(case, links, actor, call, 0)).collect()
    }
}

pub fn planner(case: &Case, links: Links, rank: usize) -> Planner {
    let (size, has_windows) = (case.size, case.has_windows);
    Planner { rank, size, layout: InboxLayout::new(size, case.slot), links, has_windows }
}
