//! A rank's first use of a GPU, and the one agreement about its collectives.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use oxccl_backend::abi::Ranks;
use oxccl_backend::{Device, Result, error};
use oxccl_os::process::lock;

use super::{Attachment, GpuRuntime, process};
use crate::config::deadline::{names, warning_time};
use crate::config::format::pretty_duration;
use crate::config::if_built::IfDevices;
use crate::config::log::{Level, log};
use crate::memory::Peers;
use crate::memory::peers::GpuInfo;
use crate::plan::call::Channel;
use crate::plan::device::ranks_in;
use crate::runtime::progress::Driver;

const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// A longer gap means that this rank was itself suspended, which is not its peers' fault.
const LONGEST_POLL: Duration = Duration::from_secs(1);

/// How long the first collective waits for a rank of this process to name its GPU.
const SAME_THREAD_AFTER: Duration = Duration::from_secs(1);

impl GpuRuntime {
    /// Loads the kernels, and gives the rank its scratch memory on `device` if it has no GPU yet. It waits for no peer.
    pub fn attach(self: &Arc<Self>, driver: &Driver, device: &Arc<dyn Device>) -> Result<()> {
        if self.attachment.get().is_some() {
            return Ok(());
        }
        let _one_at_a_time = lock(&self.submitter);
        if self.attachment.get().is_some() {
            return Ok(());
        }
        let limits = device.gpu().expect("a queue of kernels is a GPU's").prepare()?;
        process::enlist(self);
        self.watch()?;
        let mut attachment = Attachment { device: Arc::clone(device), limits, runs_programs: false };
        let Some(peers) = &self.peers else {
            self.attachment.get_or_init(|| IfDevices::new(|| attachment));
            return Ok(());
        };
        let (controls, sharing) = (self.controls()?, self.settings.device_sharing);
        // Under the engine's lock, since a program on the host must find its counters where this leaves them.
        driver.with_engine(|_| {
            // Held until the rank has published its GPU, since another thread may map peers on its behalf.
            let mut scratch = lock(self.scratch());
            let inbox = scratch.attach(device, controls, &self.service_thread, self.settings.device_mapping);
            attachment.runs_programs = inbox.is_ok();
            self.attachment.get_or_init(|| IfDevices::new(|| attachment));
            match inbox {
                Ok(inbox) => peers.own().publish(GpuInfo {
                    inbox,
                    chip: device.chip(),
                    has_wide_kernels: limits.blocks_run_together.into(),
                    is_time_sliced: (limits.is_time_sliced && sharing != Some(false)).into(),
                    is_shared: (sharing == Some(true)).into(),
                }),
                Err(cause) => log!(
                    Level::Warn,
                    "rank {}: a host thread will make its calls on {}: {cause}",
                    self.rank,
                    device.name()
                ),
            }
        });
        Ok(())
    }

    /// Whether the rank runs its programs on `device`.
    pub fn runs_programs_on(&self, device: &dyn Device) -> bool {
        self.device().is_some_and(|own| own.identity() == device.identity())
    }

    /// Whether another rank of this process is on the same GPU, or has yet to say where it is.
    pub fn may_share_with_a_thread(&self, device: &dyn Device) -> bool {
        let mut threads = (0..self.segment.ranks())
            .filter(|&index| index != self.segment.rank() && self.segment.shares_process_with(index));
        match self.peers.as_ref().filter(|_| self.has_programs()) {
            Some(peers) => {
                threads.any(|rank| peers.of(rank).gpu().is_none_or(|gpu| gpu.chip == device.chip()))
            }
            None => threads.next().is_some() || process::has_sibling_on(self, device.chip()),
        }
    }

    /// Whether another rank of this process is known to be on this rank's GPU.
    pub fn shares_with_a_thread(&self) -> bool {
        self.attachment.get().is_some_and(|own| process::has_sibling_on(self, own.device.chip()))
    }

    /// Maps the inboxes of `ranks`, if they have published them.
    pub(super) fn map_peers(&self, ranks: Ranks) {
        let untried =
            |peers: &Peers| ranks & peers.all() & !(peers.own().tried.load(Ordering::Acquire) as Ranks);
        if let Some(ranks @ 1..) = self.peers.as_ref().map(untried) {
            lock(self.scratch()).map_peers(ranks);
        }
    }

    /// Waits until each rank of the host has mapped the others' GPUs, or has come to collective `number` on the CPU.
    /// Returns false if a rank of this process stays away, since the calling thread may have yet to make that rank's call.
    pub(super) fn agree(&self, number: u64) -> Result<bool> {
        let (peers, rank) = (self.peers(), self.rank);
        let (mut waited, mut last_poll) = (Duration::ZERO, Instant::now());
        while peers.links().is_none() {
            // One thread may be making the calls of several ranks.
            process::siblings(self).iter().for_each(|sibling| sibling.map_peers(peers.all()));
            let with_gpus = || {
                ranks_in(peers.all()).fold(0, |set, rank| set | u64::from(peers.of(rank).has_gpu()) << rank)
            };
            let on_gpus = with_gpus();
            let is_ready = |rank: usize| {
                let peer = peers.of(rank);
                peer.claimed(Channel::Collective).max(self.segment.journal(rank).started()) >= number
                    || peer.tried.load(Ordering::Acquire) & on_gpus == on_gpus
            };
            let missing: Vec<_> = ranks_in(peers.all()).filter(|&rank| !is_ready(rank)).collect();
            if missing.is_empty() {
                // A rank that has got its GPU meanwhile has yet to be mapped by the others.
                if with_gpus() == on_gpus {
                    peers.agree();
                }
                continue;
            }
            self.segment.check()?;
            let call = format_args!("collective {number}, its first on a GPU");
            let absent = missing.iter().filter_map(|&peer| Some((self.segment.absence(peer)?, peer))).min();
            if let Some((how, peer)) = absent.filter(|&(_, peer)| !is_ready(peer) && peers.links().is_none())
            {
                let peer = self.neighbours[peer];
                return Err(error!(
                    RankLost,
                    "rank {peer} {how}, but is needed for {call} (noticed by rank {rank})"
                ));
            }
            // A rank that is only busy mapping is not the one to name.
            let late: Vec<_> = missing.iter().copied().filter(|&peer| !peers.of(peer).has_gpu()).collect();
            if late.iter().any(|&peer| self.segment.shares_process_with(peer))
                && self.first_waited.get_or_init(Instant::now).elapsed() >= SAME_THREAD_AFTER
            {
                return Ok(false);
            }
            let late = || {
                let late = if late.is_empty() { &missing } else { &late };
                names(&late.iter().map(|&index| self.neighbours[index]).collect::<Vec<_>>())
            };
            let (timeout, before) = (*lock(&self.timeout), waited);
            waited += std::mem::replace(&mut last_poll, Instant::now()).elapsed().min(LONGEST_POLL);
            if waited >= timeout {
                let (timeout, late) = (pretty_duration(timeout), late());
                return Err(error!(
                    Timeout,
                    "rank {rank} timed out after {timeout} (OXCCL_TIMEOUT) in {call}, waiting for {late}"
                ));
            }
            let warn_after = warning_time(self.settings.warn_after, timeout);
            if before < warn_after && warn_after <= waited {
                log!(
                    Level::Warn,
                    "rank {rank} has waited {} in {call}, for {}",
                    pretty_duration(warn_after),
                    late()
                );
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(true)
    }
}
