//! One rank, the agent, does the whole call in everybody's buffers.
//!
//! It is for ranks that share a chip. Processes take turns there, and each change of turn costs more than
//! a long reduction. Message 0 says that a rank's buffers are ready. The agent's message 1 says that it
//! may be writing them, and its message 2 that it has finished.

use std::ops::Range;

use super::{Algorithm, Kind, Plan, Route, Step, Steps, Task};

pub(super) struct Delegate;

/// The rank that works for all.
pub(crate) const AGENT: usize = 0;

/// The agent's message after which a failed call must wait for it.
pub(crate) const SEIZURE: usize = 1;

impl Algorithm for Delegate {
    fn name(&self) -> &'static str {
        "delegate"
    }

    fn cost(&self, task: &Task) -> Option<usize> {
        (task.route == Route::Delegated).then_some(0)
    }

    fn plan(&self, task: &Task) -> Plan {
        Plan { rounds: 3, piece: task.longest, lends: task.rank != AGENT, ..Plan::default() }
    }

    fn round(&self, task: &Task, _: &Plan, message: usize, steps: &mut Steps) {
        match (message, task.rank) {
            (0, _) => {
                steps.push(Step::Claim(message));
                steps.push(Step::Signal(message));
                steps.wait(0..task.size, message);
            }
            (SEIZURE, AGENT) => {
                steps.push(Step::Claim(message));
                steps.push(Step::Seize(message));
                deliver_all(task, steps);
                steps.push(Step::Confirm);
            }
            (SEIZURE, _) => {}
            (_, AGENT) => {
                steps.push(Step::Claim(message));
                steps.push(Step::Signal(message));
                steps.push(Step::Release(message));
            }
            _ => {
                steps.wait(AGENT..AGENT + 1, message);
                steps.push(Step::Release(message));
            }
        }
    }
}

/// A block that several ranks get is read once, and so are the blocks of a fold.
fn deliver_all(task: &Task, steps: &mut Steps) {
    // The agent need not be a sender or a receiver, but it knows every count that the call has.
    let groups = |ranks: Range<usize>, is_apart: bool| {
        let width = if is_apart { 1 } else { ranks.len() };
        ranks.step_by(width).map(move |first| first..first + width)
    };
    for receivers in groups(task.receivers(), task.kind.deals()) {
        for senders in groups(task.senders(), !task.kind.folds()) {
            let ((origin, dealt), (offset, collected)) =
                (task.sent.of(receivers.start), task.received.of(senders.start));
            let bytes = if task.kind == Kind::AllGather { collected } else { dealt };
            if bytes > 0 {
                steps.push(Step::Deliver { senders, origin, receivers: receivers.clone(), offset, bytes });
            }
        }
    }
}
