//! Send and receive, in pieces, through the lane that the two ranks have to themselves.

use super::{Algorithm, Kind, Operand, Plan, Step, Steps, Task, piece_of};

pub(super) struct SendRecv;

impl Algorithm for SendRecv {
    fn name(&self) -> &'static str {
        "lane"
    }

    fn cost(&self, task: &Task) -> Option<usize> {
        (!task.kind.is_collective()).then_some(task.longest)
    }

    fn plan(&self, task: &Task) -> Plan {
        let piece = task.longest.min(task.capacity.slot);
        let rounds = task.longest.div_ceil(task.capacity.slot).max(1);
        // A lender must wait for its receiver, so lend only what would not fit in the lane anyway.
        let shares_input =
            task.can_share_input && task.kind == Kind::Send && task.outlasts_ring(task.longest);
        Plan { rounds, piece, tier: task.capacity.tier(piece), shares_input, ..Plan::default() }
    }

    fn round(&self, task: &Task, plan: &Plan, message: usize, steps: &mut Steps) {
        let (origin, bytes) = piece_of(task.longest, plan.piece, message);
        if task.kind == Kind::Send {
            steps.push(Step::Claim(message));
            if !plan.shares_input {
                steps.copy(
                    Operand::Input(origin),
                    Operand::Message { rank: task.rank, message, offset: 0 },
                    bytes,
                );
            }
            steps.push(Step::Signal(message));
            if plan.shares_input && message + 1 == plan.rounds {
                steps.push(Step::Drain(message));
            }
        } else {
            steps.wait(task.peer..task.peer + 1, message);
            steps.copy(
                Operand::Offer { rank: task.peer, message, offset: 0, origin },
                Operand::Output(origin),
                bytes,
            );
            steps.push(Step::Confirm);
            steps.push(Step::Release(message));
        }
    }
}
