//! The small all-to-all in which ranks tell each other what they need to know before they can plan: their
//! own counts, and whether their inputs can be read in place.

use oxccl_backend::{Result, error};

use super::Context;
use super::program::Program;
use crate::exec::host::Executor;
use crate::plan::call::{Call, Signature, Span};
use crate::plan::{Kind, Route, Task};

/// What a rank tells one other. Lengths are in bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Answer {
    /// Where the block for that rank starts in this one's input.
    origin: usize,
    block: usize,
    /// The longest block that this rank knows of.
    longest: usize,
    /// 1 if its input is in host memory that the others can read.
    can_share: usize,
}

#[derive(Default)]
pub(super) struct Negotiation {
    /// While the all-to-all is under way: its call, which borrows the answers.
    pub call: Option<Call>,
    told: Vec<Answer>,
    heard: Vec<Answer>,
    /// Where this rank has said that peers can read its input. That holds even if the window is dropped meanwhile.
    locator: u64,
}

impl Negotiation {
    /// Loads the all-to-all that comes before `call`.
    #[cold]
    pub fn begin(&mut self, call: &Call, program: &mut Program, executor: &mut Executor, context: &Context) {
        call.describe(&mut program.task);
        let overwrites_input = call.in_place && call.kind == Kind::AllToAll;
        self.locator = if overwrites_input { 0 } else { context.exec.zero_copy.offer_anywhere(call) };
        let (task, can_share) = (&program.task, usize::from(self.locator != 0));
        self.told.clear();
        self.told.extend((0..task.size).map(|receiver| {
            let (origin, block) = task.sent.of(receiver);
            Answer { origin, block, longest: task.longest, can_share }
        }));
        self.heard.resize(task.size, Answer::default());
        let (told, heard) = (Span::of(&self.told[..]), Span::of(&raw mut self.heard[..]));
        let negotiation =
            self.call.insert(call.preliminary(Kind::AllToAll, size_of::<Answer>(), told, heard));
        program.load(negotiation, Signature::of(negotiation), executor, context);
    }

    /// After the all-to-all: loads the program of `call`.
    #[cold]
    pub fn end(
        &mut self,
        call: &Call,
        program: &mut Program,
        executor: &mut Executor,
        context: &Context,
    ) -> Result<()> {
        call.describe(&mut program.task);
        self.conclude(call, &mut program.task)?;
        let locator = if program.task.route == Route::ZeroCopy {
            self.locator
        } else {
            context.exec.zero_copy.offer(call)
        };
        self.call = None;
        program.load_negotiated(call, locator, executor, context);
        Ok(())
    }

    /// Completes `task`, which describes `call`, with what was heard.
    fn conclude(&self, call: &Call, task: &mut Task) -> Result<()> {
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
        let can_all_share = task.topology.is_none() && self.heard.iter().all(|answer| answer.can_share == 1);
        task.route = if can_all_share && task.gains_if_all_share() { Route::ZeroCopy } else { Route::Staged };
        Ok(())
    }
}
