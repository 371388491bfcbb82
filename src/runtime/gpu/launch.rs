//! Puts programs in a queue of kernels.
//!
//! The calls of a channel run in order, also in different queues and on the host. Each launch gets a *ticket*, which its
//! kernels hand in when they end. A launch waits for the previous ticket only if that is in another queue, and a call
//! on the host waits for the tickets that were issued before it. A graph's launches have none: see
//! [`replays`](super::replays).

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxccl_backend::Result;
use oxccl_backend::abi::{CHANNELS, Context, Ranks, mode};
use oxccl_backend::gpu::{KernelQueue, QueueState};
use oxccl_os::process::lock;

use super::{Attachment, GpuRuntime};
use crate::exec::Launcher;
use crate::memory::{PinnedBlock, PinnedPool};
use crate::plan::call::{Call, Channel, Signature};
use crate::plan::device::{Plan, ranks_in};
use crate::runtime::Predecessors;
use crate::runtime::progress::Driver;

/// Whose queue it is, and who waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Queueing {
    /// The application's, and nothing else waits for the calls.
    Unattended,
    /// The application's, and a request gives the buffers back.
    Attended,
    /// The library's own. A failure stops nothing, since the caller gets the error.
    Own,
}

pub(super) struct Submitter {
    /// By channel: the id of the queue that has its last ticket.
    queues: [u64; CHANNELS],
    /// The channels whose calls are programs from now on.
    past_cutover: u64,
    /// The ranks that had a GPU when the next two were found.
    known: Ranks,
    /// Those that run kernels beside this rank's, on its GPU, and those that take turns with it.
    sharers: usize,
    time_sliced: Ranks,
    /// The lists of programs that kernels may still read, each with the tickets up to its launch.
    lists: VecDeque<(PinnedBlock, [u64; CHANNELS])>,
    pool: PinnedPool,
    /// It keeps its memory from call to call.
    plans: Vec<Plan>,
    /// What [`GpuRuntime::slice_for_kernels`] has found.
    pub slices: Vec<(Signature, Option<usize>)>,
    pub network_memory: super::network_memory::NetworkMemory,
}

impl Default for Submitter {
    fn default() -> Self {
        let (past_cutover, known, sharers, time_sliced, lists, pool, plans, slices, network_memory) =
            Default::default();
        Self {
            queues: [0; _],
            past_cutover,
            known,
            sharers,
            time_sliced,
            lists,
            pool,
            plans,
            slices,
            network_memory,
        }
    }
}

impl GpuRuntime {
    /// Launches the programs of `calls`, unless they have to go through the proxy. If it has, it returns each
    /// channel's ticket. After an error the communicator must be ended.
    ///
    /// # Safety
    /// The buffers of the calls are valid until their kernels have ended, in each replay too. If `are_reached`,
    /// the queue's kernels can use them all.
    pub unsafe fn launch(
        self: &Arc<Self>,
        driver: &Driver,
        (queue, state): (&dyn KernelQueue, QueueState),
        (calls, are_reached): (&[Call], bool),
        queueing: Queueing,
    ) -> Result<Option<[u64; CHANNELS]>> {
        self.attach(driver, queue.device())?;
        if self.has_one_queue() && !state.is_recording {
            // A kernel would wait for those calls, and their copies for the kernel.
            calls.iter().for_each(|call| driver.finish_calls_without_stream(Channel::of(call)));
        }
        if !self.runs_programs_on(&**queue.device()) || self.segment.check().is_err() {
            return Ok(None);
        }
        if self.peers().links().is_none() && calls.iter().any(|call| call.kind.is_collective()) {
            // With no lock, since a peer may first need a transfer of another thread.
            if !self.agree(driver.with_all_jobs(|engine| engine.next_number(Channel::Collective)))? {
                return Ok(None);
            }
        }
        if !self.has_programs() {
            return Ok(None);
        }
        let mut submitter = lock(&self.submitter);
        let mut are_programs = true;
        for call in calls {
            are_programs &= self.is_past_cutover(&mut submitter, driver, Channel::of(call));
        }
        if !are_programs || !are_reached {
            return Ok(None);
        }
        if state.is_recording {
            self.peers().own().has_graphs.store(1, Ordering::Relaxed);
        }
        let (before, limits) = (self.tickets(), self.attachment.get().expect("the rank has a GPU").limits);
        // SAFETY: by this function's own condition.
        let outcome = self.among_replays(driver, (queue, state, limits), calls, &mut |calls, first| unsafe {
            self.launch_programs(&mut submitter, driver, (queue, state), (calls, first), queueing)
        });
        if outcome.is_err() {
            // Some kernels may be in the queue, but not the one that would hand the ticket in.
            self.has_untracked_kernels.store(true, Ordering::Release);
            self.issued
                .iter()
                .zip(before)
                .for_each(|(ticket, before)| ticket.store(before, Ordering::Release));
        }
        outcome.map(|()| Some(self.tickets()))
    }

    fn tickets(&self) -> [u64; CHANNELS] {
        self.issued.each_ref().map(|ticket| ticket.load(Ordering::Relaxed))
    }

    /// The last that has been issued.
    fn ticket(&self, channel: Channel) -> u64 {
        self.issued[channel.index()].load(Ordering::Acquire)
    }

    /// Whether this rank's next call on `channel` is a program. It asks for the cutover, so for collectives the ranks
    /// must have agreed.
    pub(super) fn is_past_cutover(
        &self,
        submitter: &mut Submitter,
        driver: &Driver,
        channel: Channel,
    ) -> bool {
        if let Channel::To(peer) | Channel::From(peer) = channel {
            self.map_peers(1 << peer);
        }
        if submitter.past_cutover >> channel.index() & 1 == 0 {
            let number = driver.with_all_jobs(|engine| engine.next_number(channel));
            submitter.past_cutover |= u64::from(number >= self.peers().cut_over(channel)) << channel.index();
        }
        submitter.past_cutover >> channel.index() & 1 == 1
    }

    /// # Safety
    /// As for [`launch`](Self::launch).
    unsafe fn launch_programs(
        self: &Arc<Self>,
        submitter: &mut Submitter,
        driver: &Driver,
        (queue, state): (&dyn KernelQueue, QueueState),
        (calls, first_in_graph): (&[Call], &[Channel]),
        queueing: Queueing,
    ) -> Result<()> {
        let Attachment { device, limits, .. } = &**self.attachment.get().expect("the rank has a GPU");
        let launcher = self.launcher(submitter, queue)?;
        let Submitter { queues, plans, lists, pool, .. } = submitter;
        let channels = calls.iter().fold(0u64, |set, call| set | 1 << Channel::of(call).index());
        let indices = || (0..CHANNELS).filter(move |index| channels >> index & 1 == 1);

        let mut predecessors = [Predecessors::default(); CHANNELS];
        driver.with_all_jobs(|engine| {
            for index in indices() {
                let ticket =
                    (!state.is_recording).then(|| self.issued[index].fetch_add(1, Ordering::AcqRel) + 1);
                predecessors[index] = engine.note_launch(Channel::from_index(index), ticket);
            }
        });

        let (mut pointers, links) = ([ptr::null_mut(); _], self.peers().links().unwrap_or_default());
        let mut gated = 0;
        plans.clear();
        for call in calls {
            let channel = Channel::of(call);
            let mut plan = self.plan(call, predecessors[channel.index()].refusals);
            plan.program.ticket = if state.is_recording { 0 } else { self.ticket(channel) };
            plan.program.host_calls = predecessors[channel.index()].host_calls;
            if plan.can_offer(call) {
                match links.shares_addresses {
                    true => plan.program.offer = [u64::MAX, plan.program.input, plan.program.output],
                    false => lock(&self.windows).offer(call, &mut plan),
                }
            }
            // A peer that is not known yet may turn out to take turns with this rank.
            (plan.program.woken, gated) = match channel {
                Channel::Collective if links.is_time_sliced => (self.peers().all(), self.peers().all()),
                Channel::Collective => (0, 0),
                // A wait in a shared queue would hold up the transfers in other streams.
                Channel::To(peer) | Channel::From(peer) => (
                    (submitter.time_sliced | !submitter.known) & 1 << peer,
                    submitter.time_sliced & Ranks::from(!state.is_shared) << peer,
                ),
            };
            lock(self.scratch()).route(&mut plan.program, true, &mut pointers)?;
            plans.push(plan);
        }

        let runs_beside = |&index: &usize| {
            let channel = Channel::from_index(index);
            channels >> index & 1 == 0
                && (queues[index] != state.id || state.id == 0)
                && !self.has_finished(channel, self.ticket(channel))
        };
        let concurrent = (0..=2 * self.size).filter(runs_beside).count() as u32;
        let gated = if limits.is_time_sliced { gated } else { 0 };
        let mut launcher = Launcher { pointers, concurrent, gated, ..launcher };
        launcher.context.holds_queue = (queueing != Queueing::Own).into();
        let is_guarded = queueing != Queueing::Unattended && !state.is_recording;

        // SAFETY: the programs have been routed, a list is kept until its tickets are in, and the caller vouches for the
        // buffers.
        unsafe {
            for index in indices() {
                let channel = Channel::from_index(index);
                let must_enter = if state.is_recording {
                    first_in_graph.contains(&channel)
                } else {
                    let is_elsewhere =
                        std::mem::replace(&mut queues[index], state.id) != state.id || state.id == 0;
                    is_guarded
                        || predecessors[index].is_host_busy
                        || is_elsewhere && !self.has_finished(channel, self.ticket(channel) - 1)
                };
                if must_enter {
                    let first = plans.iter().find(|plan| usize::from(plan.program.channel) == index);
                    launcher.general(first.expect("the channel has a call"), mode::ENTER, [0; 2], 1)?;
                }
            }
            if channels.is_power_of_two() {
                let last = plans.len() - 1;
                plans[..last].iter_mut().for_each(|plan| plan.program.ticket = 0);
                return plans.iter().try_for_each(|plan| launcher.launch(plan, is_guarded));
            }
            launcher.side_by_side(plans, &mut |words| {
                let is_read = |(_, tickets): &mut (_, [u64; CHANNELS])| {
                    (0..CHANNELS).all(|index| self.has_finished(Channel::from_index(index), tickets[index]))
                };
                while let Some((block, _)) = lists.pop_front_if(is_read) {
                    pool.give_back(block);
                }
                let block = pool.take(&**device, size_of_val(words))?;
                let address = block.address;
                address.cast::<u64>().copy_from_nonoverlapping(words.as_ptr(), words.len());
                // A graph's list stays until the communicator is dropped.
                if !state.is_recording {
                    lists.push_back((block, self.tickets()));
                }
                Ok(address.expose_provenance() as u64)
            })
        }
    }

    /// For programs that have yet to be routed.
    pub(super) fn launcher<'a>(
        self: &'a Arc<Self>,
        submitter: &mut Submitter,
        queue: &'a dyn KernelQueue,
    ) -> Result<Launcher<'a>> {
        self.classify_peers(submitter);
        let limits = self.attachment.get().expect("the rank has a GPU").limits;
        let context = Context {
            rank: self.index as u8,
            size: self.neighbours.len() as u8,
            emulates_f32: (!limits.has_exact_f32).into(),
            ..Context::default()
        };
        let (pointers, controls, sharers) = ([ptr::null_mut(); _], self.controls()?, submitter.sharers);
        Ok(Launcher {
            queue,
            limits,
            context,
            pointers,
            controls,
            sharers,
            concurrent: 0,
            gated: 0,
            condition: 0,
        })
    }

    pub(super) fn has_one_queue(&self) -> bool {
        self.attachment.get().is_some_and(|attachment| attachment.limits.has_one_queue)
    }

    /// Finds out who else is on this rank's GPU.
    fn classify_peers(&self, submitter: &mut Submitter) {
        let peers = self.peers();
        if ranks_in(peers.all() & !submitter.known).all(|rank| !peers.of(rank).has_gpu()) {
            return;
        }
        let own = peers.own().gpu().expect("the rank has a GPU");
        (submitter.known, submitter.sharers, submitter.time_sliced) = (0, 0, 0);
        for (rank, gpu) in ranks_in(peers.all()).filter_map(|rank| Some((rank, peers.of(rank).gpu()?))) {
            let takes_turns = rank != self.index && own.takes_turns_with(&gpu);
            submitter.known |= 1 << rank;
            submitter.time_sliced |= Ranks::from(takes_turns) << rank;
            submitter.sharers += usize::from(gpu.chip == own.chip && !takes_turns);
        }
    }
}
