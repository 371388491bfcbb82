//! The small all-to-all in which ranks tell each other what they need to know before they can plan: their
//! own counts, and where their buffers lie.

use oxccl_backend::{Result, error};

use super::devices::Sharing;
use crate::algorithms::{Kind, Route, Task};
use crate::buffer::Span;
use crate::call::Call;

/// What a rank tells one other. Lengths are in bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Answer {
    /// Where the block for that rank starts in this one's input.
    origin: usize,
    block: usize,
    /// The longest block that this rank knows of.
    longest: usize,
    facts: usize,
    /// If it is on a device, and would leave its work to a rank on the same.
    chip: u64,
}

/// The input is in host memory that the others can read.
const CAN_LEND: usize = 1;
const IS_ON_DEVICE: usize = 2;
/// And it is willing to map and be mapped.
const CAN_SHARE: usize = 4;
const IS_IN_PLACE: usize = 8;

#[derive(Default)]
pub(super) struct Survey {
    told: Vec<Answer>,
    heard: Vec<Answer>,
    /// What this rank has said that it can lend. That holds even if the window is dropped meanwhile.
    pub loan: u64,
}

impl Survey {
    /// Makes the all-to-all for `call`, which `task` describes. It borrows the answers.
    pub fn ask(&mut self, call: &Call, task: &Task, loan: u64, sharing: &Sharing) -> Call {
        self.loan = loan;
        let fact = |fact, is_so| if is_so { fact } else { 0 };
        let is_on_device = call.device().is_some();
        let facts = fact(CAN_LEND, loan != 0)
            | fact(IS_ON_DEVICE, is_on_device)
            | fact(CAN_SHARE, is_on_device && sharing.is_allowed())
            | fact(IS_IN_PLACE, call.in_place);
        let chip = call.device().filter(|_| sharing.delegates()).map_or(0, |device| device.chip());
        self.told.clear();
        self.told.extend((0..task.size).map(|receiver| {
            let (origin, block) = task.sent.of(receiver);
            Answer { origin, block, longest: task.longest, facts, chip }
        }));
        self.heard.resize(task.size, Answer::default());
        let (told, heard) = (Span::of(&self.told[..]), Span::of(&raw mut self.heard[..]));
        call.preliminary(Kind::AllToAll, size_of::<Answer>(), told, heard)
    }

    /// Completes `task`, which describes `call`, with what was heard. Its route is a mapped one if
    /// that is worth trying.
    pub fn conclude(&self, call: &Call, task: &mut Task) -> Result<()> {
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
        let all = self.heard.iter().fold(!0, |all, answer| all & answer.facts);
        let any = self.heard.iter().fold(0, |any, answer| any | answer.facts);
        task.any_in_place = any & IS_IN_PLACE != 0;
        let on_one_chip =
            self.heard.iter().all(|answer| answer.chip != 0 && answer.chip == self.heard[0].chip);
        task.route = match () {
            _ if task.topology.is_some() => Route::Staged,
            _ if all & CAN_SHARE != 0 && on_one_chip && task.can_be_delegated() => Route::Delegated,
            _ if all & CAN_SHARE != 0 && task.can_be_mapped() => Route::Mapped,
            _ if any & IS_ON_DEVICE != 0 => Route::Bulk,
            _ if all & CAN_LEND != 0 && task.gains_if_all_lend() => Route::Lent,
            _ => Route::Staged,
        };
        Ok(())
    }
}
