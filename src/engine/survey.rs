//! The small all-to-all in which ranks tell each other what they need to know before they can plan: their
//! own counts, and whether they can lend their input.

use oxccl_backend::{DataType, Result, error};

use crate::algorithms::{Kind, Task};
use crate::buffer::Span;
use crate::call::Call;

/// What a rank tells one other, in bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Answer {
    /// Where the block for that rank starts in this one's input.
    origin: usize,
    block: usize,
    /// The longest block that this rank knows of.
    longest: usize,
    can_lend: usize,
}

#[derive(Default)]
pub(super) struct Survey {
    told: Vec<Answer>,
    heard: Vec<Answer>,
    /// While it is under way. It borrows the answers.
    pub call: Option<Call>,
    /// What this rank has said that it can lend. That holds even if the window is dropped meanwhile.
    pub loan: u64,
}

impl Survey {
    /// Makes the all-to-all for `call`, which `task` describes.
    pub fn ask(&mut self, call: &Call, task: &Task, loan: u64) -> &Call {
        self.loan = loan;
        self.told.clear();
        self.told.extend((0..task.size).map(|receiver| {
            let (origin, block) = task.sent.of(receiver);
            Answer { origin, block, longest: task.longest, can_lend: (loan != 0).into() }
        }));
        self.heard.resize(task.size, Answer::default());
        self.call.insert(Call {
            kind: Kind::AllToAll,
            data_type: DataType::U8,
            count: size_of::<Answer>(),
            uneven: false,
            sent_counts: &[],
            received_counts: &[],
            input: Span::of(&self.told[..]),
            output: Span::of(&raw mut self.heard[..]),
            in_place: false,
            queue: None,
            ..*call
        })
    }

    /// Completes `task`, which describes `call`, with what was heard.
    pub fn conclude(&mut self, call: &Call, task: &mut Task) -> Result<()> {
        self.call = None;
        for sender in task.senders().filter(|_| task.receives()) {
            let width = call.data_type.size();
            let (sent, expected) = (self.heard[sender].block / width, task.received.of(sender).1 / width);
            if sent != expected {
                let (name, rank) = (call.kind.name(), task.rank);
                return Err(error!(
                    Mismatch,
                    "ranks disagree about {name}_v: rank {sender} sends {sent} elements to rank {rank}, \
                     which expects {expected}"
                ));
            }
        }
        task.origins.extend(self.heard.iter().map(|answer| answer.origin));
        task.longest = self.heard.iter().map(|answer| answer.longest).max().unwrap_or(0);
        task.all_lend = self.heard.iter().all(|answer| answer.can_lend != 0) && task.gains_if_all_lend();
        Ok(())
    }
}
