//! Runs programs as kernels: chooses the kernel and its blocks, and cuts a program into launches.

use std::mem::offset_of;
use std::ptr;

use bytemuck::Zeroable;
use oxccl_backend::Result;
use oxccl_backend::abi::{
    CHANNELS, Context, GeneralArguments, INLINE_WORDS, ITEM_BYTES, MAX_RANKS, MAX_STEPS, PROGRAM_WORDS,
    Program, Ranks, SPIRV_INLINE_WORDS, ShortArguments, TABLE_WORDS, mode,
};
use oxccl_backend::gpu::{Kernel, KernelQueue, Launch, Limits};

use crate::memory::{Controls, Pointers};
use crate::plan::device::{Plan, ranks_in};

/// So many blocks fill the links of a GPU, and leave the rest of it to the application.
const LINK_BLOCKS: usize = 64;

/// A block gets at least so many items for each of its threads.
const ITEMS_A_THREAD: usize = 2;

/// One block moves so much in one pass, which takes less time than for several to count each other.
const ONE_BLOCK_BYTES: usize = 32 << 10;

/// Where only a kernel of one block may wait, a step of this many bytes is worth a launch for its wait and a wide
/// one for its data.
const WIDE_STEP_BYTES: usize = 128 << 10;

/// Enqueues the kernels of one call, or of one group.
pub(crate) struct Launcher<'a> {
    pub queue: &'a dyn KernelQueue,
    pub limits: Limits,
    pub context: Context,
    pub pointers: Pointers,
    pub controls: &'a Controls,
    /// How many ranks run their kernels on this GPU at once.
    pub sharers: usize,
    /// How many of this rank's other channels have kernels pending in other queues.
    pub concurrent: u32,
    /// The peers for which it is better to wait with no kernel.
    pub gated: Ranks,
    /// See [`GeneralArguments::condition`].
    pub condition: u64,
}

// Each method is unsafe alike: the programs have been routed through `pointers`, and their buffers, like any list
// that `store` returns, outlive every run of the kernels.
impl Launcher<'_> {
    /// The most blocks of a kernel that waits. They must all be resident, beside those of the other ranks on the GPU
    /// and of calls in other streams, so the ranks take only half of it, and each concurrent call halves that again.
    fn waiting_blocks(&self) -> usize {
        let share = (self.limits.blocks / 2 / self.sharers).unbounded_shr(self.concurrent).max(1);
        match () {
            _ if !self.limits.blocks_run_together => 1,
            _ if self.sharers > 1 || self.context.size == 1 => share,
            _ => share.min(LINK_BLOCKS),
        }
    }

    /// The same for one program. If all ranks are on this GPU, one that moves half of the data gets half of their blocks.
    fn waiting_blocks_for(&self, plan: &Plan) -> usize {
        let (share, size) = (self.waiting_blocks(), usize::from(self.context.size));
        let applies =
            self.limits.blocks_run_together && self.sharers == size && size > 1 && plan.program.offer[0] == 0;
        match plan.busiest.filter(|_| applies) {
            Some(root) if root == usize::from(self.context.rank) => share * size / 2,
            Some(_) => (share * size / 2 / (size - 1)).max(1),
            None => share,
        }
    }

    fn blocks_for(&self, bytes: usize, most: usize) -> usize {
        bytes.div_ceil(self.limits.threads * ITEM_BYTES * ITEMS_A_THREAD).clamp(1, most.max(1))
    }

    fn blocks_for_steps(&self, bytes: usize, most: usize) -> usize {
        if bytes <= ONE_BLOCK_BYTES { 1 } else { self.blocks_for(bytes, most) }
    }

    /// The bytes of a program's widest step. A direct step is the widest if it runs.
    fn width(&self, plan: &Plan) -> usize {
        let Program { prologue, looped, steps, offer, .. } = plan.program;
        let at = |index: usize| crate::plan::device::Position {
            step: steps[index],
            round: (index >= prologue.into()).then_some(0),
        };
        let counted =
            if offer[0] == 0 { usize::from(prologue) + usize::from(looped) } else { prologue.into() };
        (0..counted).map(|index| plan.width(at(index), self.context.rank.into())).max().unwrap_or(0)
    }

    /// Launches one program. If `is_guarded`, it touches no buffer once an earlier kernel has seen a failure.
    pub unsafe fn launch(&self, plan: &Plan, is_guarded: bool) -> Result<()> {
        let (program, width) = (&plan.program, self.width(plan));
        // SAFETY: the condition is the same.
        unsafe {
            if plan.is_short() {
                // A thread takes one item.
                let blocks =
                    self.blocks_for(ITEMS_A_THREAD * self.short_width(plan), self.waiting_blocks_for(plan));
                return if is_guarded {
                    self.general(plan, mode::RUN, [0, u32::MAX], blocks)
                } else {
                    self.short(plan, blocks)
                };
            }
            let is_gated = ranks_in(self.gated).any(|peer| program.woken >> peer & 1 == 1);
            if is_gated || !self.limits.blocks_run_together && width >= WIDE_STEP_BYTES {
                return self.step_by_step(plan);
            }
            // A transfer may wait for long, and beside others.
            let most = self.waiting_blocks_for(plan) / if program.channel == 0 { 1 } else { 2 };
            self.general(plan, mode::RUN, [0, u32::MAX], self.blocks_for_steps(width, most))
        }
    }

    /// What the short protocol's threads share out: a block for each rank, unless all get the same and it is reduced.
    fn short_width(&self, plan: &Plan) -> usize {
        let program = &plan.program;
        let is_reduced = program.steps[1].action == oxccl_backend::abi::action::COMBINE;
        program.bytes as usize
            * if is_reduced && program.sent_stride == 0 { 1 } else { self.context.size.into() }
    }

    unsafe fn short(&self, plan: &Plan, blocks: usize) -> Result<()> {
        let mut pointers = [ptr::null_mut(); MAX_RANKS + 2];
        let inboxes = if plan.program.to_pinned == 0 { 0 } else { MAX_RANKS };
        pointers[..MAX_RANKS].copy_from_slice(&self.pointers[inboxes..][..MAX_RANKS]);
        pointers[MAX_RANKS..].copy_from_slice(&self.pointers[2 * MAX_RANKS..]);
        let arguments = [ShortArguments { context: self.context, program: plan.program }];
        let structure = bytemuck::cast_slice(&arguments);
        // SAFETY: these are the kernel's arguments, and the rest is the caller's condition.
        unsafe {
            self.queue.launch(&Launch { kernel: Kernel::Short, blocks, pointers: &pointers, structure })
        }
    }

    /// Each step gets a wait that occupies at most one block, and then a kernel with as many as it can use.
    unsafe fn step_by_step(&self, plan: &Plan) -> Result<()> {
        let (rank, channel) = (usize::from(self.context.rank), plan.program.channel);
        let peers =
            Ranks::MAX >> (MAX_RANKS - usize::from(self.context.size)) & !(Ranks::from(channel == 0) << rank);
        let gates = &self.controls.of(rank).gates[usize::from(channel != 0)];
        for index in 0..plan.program.length {
            let Some(position) = plan.position(index) else { continue };
            let awaited = [false, true].map(|sends| plan.peers(position.step, sends) & peers);
            let steps = [index, index + 1];
            // SAFETY: the condition is the same, and the gates are pinned with the controls.
            unsafe {
                // Only a launch of one block can lock the channel.
                if awaited != [0; 2] || index == 0 && !self.limits.orders_replays {
                    self.general(plan, if self.gated == 0 { mode::WAIT } else { mode::ARM }, steps, 1)?;
                }
                for (gates, awaited) in gates.iter().zip(awaited) {
                    for peer in ranks_in(awaited & self.gated) {
                        let offset =
                            gates[peer].closed.as_ptr().addr() - ptr::from_ref(self.controls.of(0)).addr();
                        self.queue
                            .wait_for_zero(self.pointers[2 * MAX_RANKS + 1].wrapping_add(offset).cast())?;
                    }
                }
                self.general(
                    plan,
                    mode::RUN,
                    steps,
                    self.blocks_for(plan.width(position, rank), self.limits.blocks),
                )?;
            }
        }
        Ok(())
    }

    /// Launches some steps of one program.
    pub unsafe fn general(&self, plan: &Plan, mode: u8, steps: [u32; 2], blocks: usize) -> Result<()> {
        let is_whole = mode == mode::RUN && steps == [0, u32::MAX];
        let are_short_transfers = (is_whole && is_short_transfer(&plan.program)).into();
        let context = Context { mode, channels: 1, teams: 1, are_short_transfers, ..self.context };
        let mut arguments =
            GeneralArguments { context, steps, condition: self.condition, ..Zeroable::zeroed() };
        arguments.inline[0] = 1;
        let used = 1 + write_plan(plan, &mut arguments.inline[1..]);
        // SAFETY: the condition is the same.
        unsafe { self.launch_general(&arguments, used, blocks) }
    }

    /// Launches the programs of several channels as one kernel, so that none waits for another. `store` puts a list
    /// that is too long for the arguments where kernels can read it.
    pub unsafe fn side_by_side(
        &self,
        plans: &[Plan],
        store: &mut dyn FnMut(&[u64]) -> Result<u64>,
    ) -> Result<()> {
        let channels = plans.iter().fold(0u64, |set, plan| set | 1 << plan.program.channel);
        let count = channels.count_ones() as usize;
        let mut words = vec![0; count];
        // By channel: the word that must point to its next program.
        let mut last = [None; CHANNELS];
        for plan in plans {
            let (start, channel) = (words.len(), usize::from(plan.program.channel));
            match last[channel].replace(start) {
                None => words[(channels & ((1 << channel) - 1)).count_ones() as usize] = start as u64,
                Some(previous) => {
                    bytemuck::cast_slice_mut(&mut words[previous..])[offset_of!(Program, next) / 4] =
                        start as u32;
                }
            }
            words.resize(start + PROGRAM_WORDS + TABLE_WORDS, 0);
            let length = write_plan(plan, &mut words[start..]);
            words.truncate(start + length);
        }

        // If the channels' blocks cannot all be resident, one block serves the channels in turn.
        let has_room = self.limits.blocks_run_together && count <= self.limits.blocks / self.sharers;
        let (teams, most) = if has_room { (count, self.waiting_blocks() / count) } else { (1, 1) };
        let room = if self.limits.has_long_arguments { INLINE_WORDS } else { SPIRV_INLINE_WORDS };
        let are_short = plans.iter().all(|plan| is_short_transfer(&plan.program));
        let are_short_transfers = (are_short && teams == plans.len() && words.len() <= room).into();
        let (channels, mode) = (count as u8, mode::RUN);
        let context = Context { mode, channels, teams: teams as u8, are_short_transfers, ..self.context };
        let mut arguments = GeneralArguments { context, steps: [0, u32::MAX], ..Zeroable::zeroed() };
        let used = if words.len() <= room {
            arguments.inline[..words.len()].copy_from_slice(&words);
            words.len()
        } else {
            // The kernel reads all the steps of every program, and a table.
            words.resize(words.len() + MAX_STEPS + TABLE_WORDS, 0);
            arguments.words = store(&words)?;
            0
        };
        let width = plans.iter().map(|plan| self.width(plan)).max().unwrap_or(0);
        // SAFETY: the condition is the same.
        unsafe { self.launch_general(&arguments, used, teams * self.blocks_for_steps(width, most)) }
    }

    unsafe fn launch_general(&self, arguments: &GeneralArguments, used: usize, blocks: usize) -> Result<()> {
        let structure =
            arguments.prefix(if self.limits.has_long_arguments { used } else { SPIRV_INLINE_WORDS });
        // SAFETY: these are the kernel's arguments, and the rest is the caller's condition.
        unsafe {
            self.queue.launch(&Launch {
                kernel: Kernel::General,
                blocks,
                pointers: &self.pointers,
                structure,
            })
        }
    }
}

/// See [`Context::are_short_transfers`]. It then gets one block.
fn is_short_transfer(program: &Program) -> bool {
    program.channel != 0
        && program.bytes <= program.slot.min(ONE_BLOCK_BYTES as u64)
        && program.to_pinned | program.woken == 0
}

/// Returns how many words a kernel needs of it. Those of unused steps would only make the launch slower.
fn write_plan(plan: &Plan, words: &mut [u64]) -> usize {
    let program = &plan.program;
    words[..PROGRAM_WORDS].copy_from_slice(bytemuck::cast_slice(std::slice::from_ref(program)));
    if !plan.has_table() {
        return PROGRAM_WORDS - (MAX_STEPS - usize::from(program.prologue) - usize::from(program.looped));
    }
    words[PROGRAM_WORDS..][..TABLE_WORDS].copy_from_slice(&plan.table);
    PROGRAM_WORDS + TABLE_WORDS
}
