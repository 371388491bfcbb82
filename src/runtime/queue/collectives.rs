//! The host's protocol for collectives: each call's negotiation, if it needs one, and then its program.

use oxccl_backend::Result;

use crate::config::backends::CAN_TRACE;
use crate::config::backends::shm::{Journal, Stamp};
use crate::config::if_built::IfNetwork;
use crate::exec::host::{Executor, Transfers};
use crate::plan::Task;
use crate::plan::call::{Call, Purpose, Signature};
use crate::runtime::negotiation::Negotiation;
use crate::runtime::program::Program;
use crate::runtime::{Context, Progress, health};

/// A rank that only ever sends sees no peer's header, so it compares their journals this often.
const CALLS_BETWEEN_COMPARISONS: u64 = Journal::DEPTH / 2;

pub(in crate::runtime) struct Collectives {
    pub executor: Executor,
    program: Program,
    negotiation: Negotiation,
    unchecked_calls: u64,
}

impl Collectives {
    pub fn new(context: &Context) -> Self {
        Self {
            executor: Executor::new(&context.segment),
            program: Program::new(context),
            negotiation: Negotiation::default(),
            unchecked_calls: 0,
        }
    }

    /// Writes call `number` to the journal, and sets the stamp of its messages. `call` is `None` if its arguments
    /// were invalid.
    #[inline(always)]
    pub fn open(&mut self, call: Option<&Call>, number: u64, signature: Signature, context: &Context) {
        // The digest of all the collectives so far.
        let history = signature.after(self.executor.stamp.digest);
        context.segment.journal(context.segment.rank()).start(number, signature.entry(history));
        self.executor.stamp =
            Stamp { digest: history, zero_copy: 0, note: call.map_or(0, |call| call.scale) };
        if call.is_some_and(|call| call.purpose == Purpose::OpenWindow) {
            self.program.expect_windows(context);
        }
    }

    /// Whether `call`, which is on host memory, needs no negotiation and nothing to be set up.
    #[inline(always)]
    pub fn can_run_inline(&self, call: &Call, context: &Context) -> bool {
        (context.exec.router.is_none() || self.executor.transfers.is_some())
            && !self.needs_negotiation(call, context)
    }

    /// Starts the call that has been opened, and runs it until it has to wait. Returns whether it has finished.
    #[inline(always)]
    pub fn run_inline(&mut self, call: &Call, signature: Signature, context: &mut Context) -> Result<bool> {
        self.program.load(call, signature, &mut self.executor, context);
        let program = &mut self.program;
        program.next_step =
            self.executor.run(&program.steps.all, &program.steps.operands, call, &mut context.exec)?;
        self.count_unchecked(call, context)?;
        Ok(self.program.is_over())
    }

    /// Plans the call that has been opened.
    #[inline(always)]
    pub fn start(&mut self, call: &Call, signature: Signature, context: &mut Context) -> Result<()> {
        if let (Some(router), None) = (&mut context.exec.router, &self.executor.transfers) {
            self.executor.transfers = Some(IfNetwork::new(|| {
                Box::new(Transfers::new(context.size, router, &context.exec.segment))
            }));
        }
        if self.needs_negotiation(call, context) {
            self.negotiation.begin(call, &mut self.program, &mut self.executor, context);
            return Ok(());
        }
        self.program.load(call, signature, &mut self.executor, context);
        self.count_unchecked(call, context)
    }

    /// Whether the steps under way are those of a negotiation, which touches none of the call's buffers.
    #[inline(always)]
    pub fn is_negotiating(&self) -> bool {
        self.negotiation.call.is_some()
    }

    /// Advances `own_call`, which has `number` in a trace, until it has to wait or by a round.
    #[inline(always)]
    pub fn poll(&mut self, own_call: &Call, number: u64, context: &mut Context) -> Result<Progress> {
        let (call, program) = (self.negotiation.call.as_ref().unwrap_or(own_call), &mut self.program);
        let mut moved = false;
        if let Some(device) = call.device() {
            moved |= self.executor.catch_up(device, &mut context.exec)?;
        }
        if program.has_run_out() && !program.is_written() {
            program.write_on(call);
            moved = true;
        }
        let (steps, operands) = (&program.steps.all[program.next_step..], &program.steps.operands);
        let done = match context.exec.recorder {
            Some(_) if CAN_TRACE => {
                self.executor.run_traced(steps, operands, (call, number), &mut context.exec)?
            }
            _ => self.executor.run(steps, operands, call, &mut context.exec)?,
        };
        program.next_step += done;
        moved |= done > 0;

        if self.executor.has_deferred() || !program.is_over() {
            return Ok(match self.executor.awaits_device() {
                _ if moved => Progress::Moved,
                true => Progress::NeedsPolling,
                false => Progress::Blocked,
            });
        }
        if self.negotiation.call.is_some() {
            self.negotiation.end(own_call, program, &mut self.executor, context)?;
            return Ok(Progress::Moved);
        }
        if let (Some(_), Some(transfers)) = (own_call.device, &mut self.executor.transfers) {
            transfers.give_back_bounces(&mut context.exec.staging);
        }
        Ok(Progress::Finished)
    }

    /// Pins the host memory through which the call's data will pass. That can wait for the device, so it is done
    /// before the call holds up its stream.
    pub fn pin_memory(&mut self, call: &Call, context: &mut Context) {
        if let Some(device) = call.device() {
            context.exec.staging.pin_segment(device, &context.segment);
            self.executor.transfers.iter_mut().for_each(|transfers| transfers.pin_scratch(device));
        }
    }

    #[inline(always)]
    fn count_unchecked(&mut self, call: &Call, context: &Context) -> Result<()> {
        self.unchecked_calls = if call.kind.has_root() { self.unchecked_calls + 1 } else { 0 };
        if self.unchecked_calls == CALLS_BETWEEN_COMPARISONS {
            self.unchecked_calls = 0;
            health::compare_journals(context)?;
        }
        Ok(())
    }

    /// It reads only what all ranks share. Ranks negotiate zero-copy wherever all of them might offer it.
    #[inline(always)]
    fn needs_negotiation(&self, call: &Call, context: &Context) -> bool {
        // The count of an uneven call is this rank's alone.
        let block = if call.uneven { 0 } else { call.count * call.data_type.size() };
        let may_be_zero_copy = Task::may_gain(call.kind, context.size, block)
            && (context.exec.zero_copy.reach_anywhere() || self.program.task.has_windows);
        call.has_private_counts() || may_be_zero_copy && context.exec.router.is_none()
    }
}
