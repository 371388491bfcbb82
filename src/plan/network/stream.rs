//! Send and receive over a transport: a sealed envelope, which also holds a short message, then pieces.
//!
//! The envelope has the call's number, count and type, so the receiver can show both sides if they differ.

use crate::plan::{Algorithm, Kind, Operand, Plan, Step, Steps, Task, Topology, piece_of};

pub(crate) struct Stream;

/// The bytes that [`Step::Seal`] writes.
const SEAL: usize = 16;

impl Stream {
    /// The scratch memory of one peer's sends, or of its receives.
    pub const SCRATCH: usize = 2048;
    /// The longest message that travels in its envelope.
    pub const MAX_ENCLOSED: usize = Self::SCRATCH - SEAL;
}

impl Algorithm for Stream {
    fn name(&self) -> &'static str {
        "stream"
    }

    fn cost(&self, task: &Task) -> Option<usize> {
        (task.topology.is_some() && !task.kind.is_collective()).then_some(task.longest)
    }

    fn plan(&self, task: &Task) -> Plan {
        let piece = task.topology.as_ref().map_or(0, |topology| topology.workspace.min(512 << 10));
        let pieces = if task.longest <= Self::MAX_ENCLOSED { 0 } else { task.longest.div_ceil(piece) };
        Plan { rounds: 1 + pieces, piece, ..Plan::default() }
    }

    fn round(&self, task: &Task, plan: &Plan, round: usize, steps: &mut Steps) {
        let (peer, group, envelope) = (task.peer, round % Topology::DEPTH, Operand::Scratch(0));
        let enclosed = if plan.rounds == 1 { task.longest } else { 0 };
        match (task.kind, round.checked_sub(1).map(|index| piece_of(task.longest, plan.piece, index))) {
            (Kind::Send, None) => {
                steps.push(Step::Seal(envelope));
                steps.copy(Operand::Input(0), envelope + SEAL, enclosed);
                steps.push(Step::Send { peer, from: envelope, bytes: SEAL + enclosed, group });
            }
            (_, None) => {
                // Room for any envelope, since the sender may disagree.
                steps.push(Step::Recv { peer, to: envelope, bytes: Self::SCRATCH, group });
                steps.push(Step::Await(group));
                steps.push(Step::Verify(envelope));
                steps.copy(envelope + SEAL, Operand::Output(0), enclosed);
            }
            (kind, Some((origin, bytes))) => {
                steps.push(Step::Await(group));
                steps.push(match kind {
                    Kind::Send => Step::Send { peer, from: Operand::Input(origin), bytes, group },
                    _ => Step::Recv { peer, to: Operand::Output(origin), bytes, group },
                });
            }
        }
        if round + 1 == plan.rounds {
            (0..Topology::DEPTH.min(plan.rounds)).for_each(|group| steps.push(Step::Await(group)));
        }
    }
}
