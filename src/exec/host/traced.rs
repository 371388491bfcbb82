//! Running steps one at a time, to record each.

use oxccl_backend::Result;

use super::{Executor, Resources};
use crate::config::trace::Event;
use crate::plan::call::{Call, Channel};
use crate::plan::{Operand, Step};

impl Executor {
    /// Like [`run`](Self::run), for call `number`.
    #[inline(never)]
    pub fn run_traced(
        &mut self,
        steps: &[Step],
        operands: &[Operand],
        (call, number): (&Call, u64),
        resources: &mut Resources,
    ) -> Result<usize> {
        let mut done = 0;
        while done < steps.len() {
            let (length, summary) = next_stretch(&steps[done..], self.was_blocked, resources.size);
            let ran = self.run(&steps[done..done + length], operands, call, resources)?;
            done += ran;
            let was_blocked = std::mem::replace(&mut self.was_blocked, ran < length);
            if self.was_blocked {
                break;
            }
            let for_room = was_blocked.then_some((Event::AwaitReaders, 0, 0));
            if let Some((event, bytes, peer)) = summary.or(for_room) {
                resources.record(event, Channel::Collective, number, [bytes as u64, peer as u64]);
            }
        }
        Ok(done)
    }
}

/// The event, the bytes, and the peer plus one.
type Summary = (Event, usize, usize);

/// How many steps share the next record, since reading the clock costs more than a short step. Those that
/// take no time go with the next that does, and copies in a row go together.
fn next_stretch(steps: &[Step], was_blocked: bool, ranks: usize) -> (usize, Option<Summary>) {
    let Some(last) = steps.iter().position(|step| was_blocked || describe(step, ranks).is_some()) else {
        return (steps.len(), None);
    };
    let (mut length, mut summary) = (last + 1, describe(&steps[last], ranks));
    while let (Some((Event::Copy, total, _)), Some(Step::Copy { bytes, .. })) =
        (&mut summary, steps.get(length))
    {
        (*total, length) = (*total + bytes, length + 1);
    }
    (length, summary)
}

fn describe(step: &Step, ranks: usize) -> Option<Summary> {
    Some(match *step {
        Step::Wait { .. } => (Event::Wait, 0, 0),
        Step::Drain(_) => (Event::AwaitReaders, 0, 0),
        Step::Await(_) => (Event::AwaitTransfers, 0, 0),
        Step::Copy { bytes, .. } => (Event::Copy, bytes, 0),
        Step::CopyAll { bytes, .. } => (Event::Copy, bytes * (ranks - 1), 0),
        Step::Reduce { bytes, .. } | Step::ReduceAll { bytes, .. } | Step::ReduceCompressed { bytes, .. } => {
            (Event::Reduce, bytes, 0)
        }
        Step::Convert { bytes, .. } | Step::Compress { bytes, .. } | Step::Decompress { bytes, .. } => {
            (Event::Convert, bytes, 0)
        }
        Step::Send { peer, bytes, .. } => (Event::Send, bytes, peer + 1),
        Step::Recv { peer, bytes, .. } => (Event::Receive, bytes, peer + 1),
        Step::Begin(_) | Step::Claim(_) | Step::Signal(_) | Step::Release(_) | Step::End | Step::Flush => {
            return None;
        }
    })
}
