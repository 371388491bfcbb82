//! Why a program is not moving: ranks that disagree, have gone, or are late. It reads what waiting programs report.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use oxccl_backend::abi::{Gate, Ranks, Report};
use oxccl_backend::{DataType, Result, error};
use oxccl_os::process::lock;

use super::GpuRuntime;
use crate::config::deadline::warning_time;
use crate::config::format::{list, pretty_duration};
use crate::config::log::{Level, log};
use crate::memory::Controls;
use crate::plan::call::{Channel, Signature};
use crate::plan::device::ranks_in;

/// A program may have been off its processor since it closed a gate. So a gate is opened when an obstacle is found,
/// and the obstacle counts only if the program closes it again, twice: it has then looked in vain since.
const CONFIRMATIONS: u32 = 3;

/// A process that runs has a thread that answers sooner than this, even on a crowded host.
const ANSWER_TIME: Duration = Duration::from_secs(1);

/// What the watchdog remembers of a channel.
#[derive(Clone, Default)]
pub(super) struct Monitor {
    /// The last finished ticket, and the call and the step of the last wait.
    progress: [u64; 3],
    stalled: Duration,
    obstacle: Option<(oxccl_backend::Error, u32)>,
}

/// One look at one channel of a rank.
#[derive(Clone, Copy)]
struct View<'a> {
    runtime: &'a GpuRuntime,
    controls: &'a Controls,
    rank: usize,
    channel: Channel,
}

impl Monitor {
    /// Fails if the channel's program can never finish, or has waited too long. Returns for how long it has waited.
    pub fn examine(
        &mut self,
        runtime: &GpuRuntime,
        controls: &Controls,
        channel: Channel,
        tick: Duration,
    ) -> Result<Duration> {
        let view = View { runtime, controls, rank: runtime.rank, channel };
        let (awaited, report) = (view.awaited(), view.report());
        let progress = [&report.finished, &report.call, &report.step].map(|word| word.load(Acquire));
        if progress != self.progress {
            *self = Self { progress, ..Self::default() };
            return Ok(Duration::ZERO);
        }
        // A call that is behind another that waits is not the one to blame.
        let is_pending = progress[0] < runtime.issued[channel.index()].load(Acquire);
        if awaited == 0 && !(is_pending && view.awaited_on_any_channel() == 0) {
            return Ok(Duration::ZERO);
        }
        if let Err(obstacle) = view.find_obstacle(awaited) {
            let confirmations = self
                .obstacle
                .take()
                .filter(|(known, _)| *known == obstacle)
                .map_or(1, |(_, count)| count + 1);
            if confirmations == CONFIRMATIONS {
                return Err(obstacle);
            }
            self.obstacle = Some((obstacle, confirmations));
            view.gates().for_each(|(_, gate)| gate.closed.store(0, Release));
        }

        let (before, timeout, rank) = (self.stalled, *lock(&runtime.timeout), runtime.rank);
        let warn_after = warning_time(runtime.settings.warn_after, timeout);
        self.stalled += tick;
        let call = || if awaited == 0 { "a call on its GPU".into() } else { view.call() };
        if self.stalled >= timeout {
            let (timeout, call, culprits) = (pretty_duration(timeout), call(), view.culprits(awaited));
            return Err(error!(
                Timeout,
                "rank {rank} timed out after {timeout} (OXCCL_TIMEOUT) in {call}, waiting for {culprits}"
            ));
        }
        if before < warn_after && warn_after <= self.stalled {
            log!(
                Level::Warn,
                "rank {rank} has waited {} in {}, for {}",
                pretty_duration(warn_after),
                call(),
                view.culprits(awaited)
            );
        }
        Ok(self.stalled)
    }
}

impl<'a> View<'a> {
    fn report(self) -> &'a Report {
        &self.controls.of(self.rank).reports[self.channel.index()]
    }

    /// Each with its peer.
    fn gates(self) -> impl Iterator<Item = (usize, &'a Gate)> {
        let [of_collectives, [of_messages, of_credit]] = &self.controls.of(self.rank).gates;
        let (sets, peers) = match self.channel {
            Channel::Collective => (&of_collectives[..], 0..self.runtime.size),
            Channel::To(peer) => (std::slice::from_ref(of_credit), peer..peer + 1),
            Channel::From(peer) => (std::slice::from_ref(of_messages), peer..peer + 1),
        };
        sets.iter().flat_map(move |gates| peers.clone().map(|peer| (peer, &gates[peer])))
    }

    fn awaited(self) -> Ranks {
        self.gates().fold(0, |set, (peer, gate)| set | Ranks::from(gate.closed.load(Acquire) != 0) << peer)
    }

    fn awaited_on_any_channel(self) -> Ranks {
        (0..=2 * self.runtime.size)
            .fold(0, |set, index| set | Self { channel: Channel::from_index(index), ..self }.awaited())
    }

    /// Counted with the calls that came before the cutover.
    fn number(self) -> u64 {
        self.report().call.load(Relaxed).wrapping_add(self.runtime.peers().cut_over(self.channel) - 1)
    }

    fn signature(self) -> Signature {
        let [shape, count] = self.report().description.each_ref().map(|word| word.load(Relaxed));
        Signature::from_entry([0, shape, count]).1
    }

    fn call(self) -> String {
        let name = match self.channel {
            Channel::Collective => "collective",
            Channel::To(_) => "send",
            Channel::From(_) => "recv",
        };
        format!("{name} {}, {}", self.number(), self.signature())
    }

    fn find_obstacle(self, awaited: Ranks) -> Result<()> {
        for peer in ranks_in(awaited) {
            self.compare_with(peer)?;
        }
        // A death comes first: those who left may have left because of it.
        match ranks_in(awaited).filter_map(|peer| Some((self.runtime.segment.absence(peer)?, peer))).min() {
            Some((how, peer)) => Err(error!(
                RankLost,
                "rank {peer} {how}, but is needed for {} (noticed by rank {})",
                self.call(),
                self.rank
            )),
            None => Ok(()),
        }
    }

    fn compare_with(self, peer: usize) -> Result<()> {
        let (rank, peers) = (self.rank, self.runtime.peers());
        let theirs = Self { rank: peer, channel: self.channel.counterpart(rank), ..self };
        let [(own_call, own_signature), (their_call, their_signature)] = [self, theirs]
            .map(|view| (view.report().call.load(Acquire), view.report().signature.load(Relaxed)));
        let (low, high) = if rank < peer { (self, theirs) } else { (theirs, self) };
        if self.channel == Channel::Collective && own_call == their_call && own_signature != their_signature {
            let (number, first, second, low, high) =
                (self.number(), low.signature(), high.signature(), low.rank, high.rank);
            return Err(match first != second {
                true => error!(
                    Mismatch,
                    "ranks disagree about collective {number}: rank {low} made {first}, but rank {high} made {second}"
                ),
                false => error!(
                    Mismatch,
                    "rank {low} and rank {high} disagreed about a collective before number {number}"
                ),
            });
        }

        let is_differing = |(other, gate): &(usize, &Gate)| {
            *other == peer && gate.closed.load(Acquire) & gate.differs.load(Relaxed) != 0
        };
        if let Some((_, gate)) = self.gates().find(is_differing) {
            let [(expected, _), (sent, data_type)] = gate.notes.each_ref().map(|note| {
                let note = note.load(Relaxed);
                let data_type = DataType::ALL.get(note as u8 as usize).copied().unwrap_or_default();
                ((note >> 8) / data_type.size() as u64, data_type)
            });
            let call = self.call();
            if self.channel != Channel::Collective {
                let is_same = gate.notes[0].load(Relaxed) == gate.notes[1].load(Relaxed);
                let hint = if is_same {
                    "; a call with an invalid argument has a number too, and so has a recorded one"
                } else {
                    ""
                };
                let send =
                    format_args!("send {}, send(count={sent}, type={data_type}, to={rank})", self.number());
                return Err(error!(
                    Mismatch,
                    "ranks disagree: rank {peer} made {send}, but rank {rank} made {call}{hint}"
                ));
            }
            // A peer that has made another collective is waiting too, and its report will say more.
            if let Some(name) = self.signature().name_if_counts_are_private()
                && sent != expected
            {
                return Err(error!(
                    Mismatch,
                    "ranks disagree about {name}_v: rank {peer} sends {sent} elements to rank {rank}, which expects {expected}"
                ));
            }
        }

        // A rank that replays a graph may be behind its own host thread.
        let has_graphs = [rank, peer].iter().any(|&rank| peers.of(rank).has_graphs.load(Relaxed) != 0);
        let refused = peers.of(peer).refusals[theirs.channel.index()].load(Acquire);
        if !has_graphs && refused > self.runtime.refusals[self.channel.index()].load(Relaxed) {
            return Err(error!(
                Mismatch,
                "rank {rank} is in {}, but rank {peer} made a call with an invalid argument",
                self.call()
            ));
        }
        Ok(())
    }

    /// What follows "waiting for". It blocks for a second if a rank is stopped.
    fn culprits(self, awaited: Ranks) -> String {
        if awaited == 0 {
            return "the work before it in its stream".into();
        }
        let ranks: Vec<_> = ranks_in(awaited).collect();
        let stopped = self.runtime.segment.stopped_among(&ranks, ANSWER_TIME);
        list(&ranks, &|peer| {
            let is_pending = |view: Self| ranks_in(view.awaited_on_any_channel()).next();
            match is_pending(Self { rank: peer, ..self }) {
                _ if stopped.contains(&peer) => format!("rank {peer} (stopped, not dead)"),
                Some(next) => format!("rank {peer}, which is waiting for rank {next}"),
                None => format!("rank {peer}"),
            }
        })
    }
}
