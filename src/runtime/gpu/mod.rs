//! What a communicator needs to put calls on a GPU: its scratch memory, the order of its calls, and a watchdog.

mod buffers;
mod failure;
mod host_functions;
mod host_stages;
mod launch;
mod monitor;
mod network_memory;
mod no_stream;
mod process;
mod proxy;
mod replays;
mod setup;
mod user_kernels;
mod watchdog;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::config::backends::shm::{Absence, Segment, ServiceThread};
use crate::config::if_built::{IfDevices, IfNetwork};
use oxccl_backend::abi::{CHANNELS, Report};
use oxccl_backend::gpu::{KernelQueue, Limits};
use oxccl_backend::{Device, Error, Result};
use oxccl_os::process::{ExitHook, lock};

use crate::Settings;
use crate::control::Control;
use crate::memory::{Controls, DeviceWindows, Scratch, Targets};
use crate::plan::Hosts;
use crate::plan::call::{Call, Channel};
use crate::plan::device::{InboxLayout, Plan, Planner};
use failure::StreamFailure;
use host_functions::HostFunctions;
use launch::Submitter;
use proxy::Proxies;
use replays::Replays;
use user_kernels::UserKernels;
use watchdog::Watchdog;

use crate::memory::Peers;
pub(crate) use buffers::BufferCheck;
pub(crate) use launch::Queueing;
pub(crate) use process::{KeepMemory, retire_views};

/// The GPU on which a rank's programs run: the first that one of its calls has used.
struct Attachment {
    device: Arc<dyn Device>,
    limits: Limits,
    /// False if its kernels cannot use the host's shared memory. All its calls then go through the proxy.
    runs_programs: bool,
}

pub(crate) struct GpuRuntime {
    pub rank: usize,
    pub size: usize,
    /// The same on every rank, and different for each communicator.
    pub name: u64,
    /// This rank's index among those of its host, and their ranks.
    pub index: usize,
    pub neighbours: Vec<usize>,
    /// If those can run programs.
    pub peers: Option<Peers>,
    pub failure: StreamFailure,
    pub windows: Mutex<DeviceWindows>,
    pub targets: Mutex<Targets>,
    /// Why no more signals can come from other hosts.
    pub no_remote_signals: OnceLock<Error>,
    /// Sends whose data the proxy has taken from the device, and not yet delivered.
    pub buffered_sends: AtomicUsize,
    /// What the proxy has copied to and from mirrors.
    pub mirrored_bytes: AtomicUsize,
    segment: Arc<Segment>,
    service_thread: Arc<ServiceThread>,
    /// If there are several hosts.
    control: Option<IfNetwork<Arc<Control>>>,
    settings: Settings,
    timeout: Mutex<Duration>,
    layout: InboxLayout,
    controls: OnceLock<Controls>,
    attachment: OnceLock<IfDevices<Attachment>>,
    /// For the collectives that are given no stream.
    own_queue: OnceLock<Arc<dyn KernelQueue>>,
    /// By channel: the last ticket that has been launched, and the calls that have been refused.
    issued: [AtomicU64; CHANNELS],
    refusals: [AtomicU64; CHANNELS],
    /// Kernels may run that no ticket accounts for, as those of a graph do.
    has_untracked_kernels: AtomicBool,
    /// When a first collective began to wait for a rank of this process.
    first_waited: OnceLock<Instant>,
    watchdog: Watchdog,
    user_kernels: Mutex<Vec<UserKernels>>,
    host_functions: HostFunctions,
    exit_hook: OnceLock<ExitHook>,
    // These are locked in this order, with the engine after the second.
    submitter: Mutex<Submitter>,
    replays: Replays,
    proxies: Mutex<Proxies>,
    scratch: Option<Mutex<Scratch>>,
}

impl GpuRuntime {
    /// It takes nothing until a call meets a GPU.
    pub fn new(
        (rank, size, name): (usize, usize, u64),
        segment: &Arc<Segment>,
        service_thread: &Arc<ServiceThread>,
        network: Option<(&Hosts, Arc<Control>)>,
        settings: &Settings,
    ) -> Self {
        let (hosts, control) = network.unzip();
        let neighbours =
            hosts.map_or_else(|| (0..size).collect(), |hosts| hosts.members(hosts.place(rank).0).to_vec());
        // A larger host has ranks with no slice of their own, so its stages never run as programs.
        let peers =
            Peers::new(segment).filter(|_| hosts.is_none_or(|hosts| hosts.smallest == neighbours.len()));
        let layout = InboxLayout::new(neighbours.len(), settings.chunk);
        Self {
            rank,
            size,
            name,
            index: segment.rank(),
            neighbours,
            scratch: peers.clone().map(|peers| Mutex::new(Scratch::new(Arc::clone(segment), peers, layout))),
            peers,
            failure: StreamFailure::new(settings.stops_streams),
            windows: Mutex::default(),
            targets: Mutex::default(),
            no_remote_signals: OnceLock::new(),
            buffered_sends: AtomicUsize::new(0),
            mirrored_bytes: AtomicUsize::new(0),
            segment: Arc::clone(segment),
            service_thread: Arc::clone(service_thread),
            control: control.map(|control| IfNetwork::new(|| control)),
            settings: settings.clone(),
            timeout: Mutex::new(settings.timeout),
            layout,
            controls: OnceLock::new(),
            attachment: OnceLock::new(),
            own_queue: OnceLock::new(),
            issued: [const { AtomicU64::new(0) }; _],
            refusals: [const { AtomicU64::new(0) }; _],
            has_untracked_kernels: AtomicBool::new(false),
            first_waited: OnceLock::new(),
            watchdog: Watchdog::default(),
            user_kernels: Mutex::default(),
            host_functions: HostFunctions::default(),
            exit_hook: OnceLock::new(),
            submitter: Mutex::default(),
            replays: Replays::default(),
            proxies: Mutex::default(),
        }
    }

    pub fn set_timeout(&self, timeout: Duration) {
        *lock(&self.timeout) = timeout;
    }

    /// `OXCCL_WARN_AFTER`, and the timeout.
    pub fn patience(&self) -> (Duration, Duration) {
        (self.settings.warn_after, *lock(&self.timeout))
    }

    /// The error that has ended the communicator.
    pub fn check(&self) -> Result<()> {
        self.segment.check()
    }

    /// How `peer` has gone, if it is on this host.
    pub fn absence(&self, peer: usize) -> Option<Absence> {
        self.segment.absence(self.neighbours.binary_search(&peer).ok()?)
    }

    /// Whether whole calls can be programs, which takes one host.
    pub fn has_programs(&self) -> bool {
        self.peers.is_some() && self.control.is_none()
    }

    /// Only if the ranks can run programs, as for the methods that follow.
    pub fn scratch(&self) -> &Mutex<Scratch> {
        self.scratch.as_ref().expect("the ranks can run programs")
    }

    pub fn peers(&self) -> &Peers {
        self.peers.as_ref().expect("the ranks can run programs")
    }

    /// Maps them at first need. From then on, the watchdog looks after the waits that they report.
    pub fn controls(self: &Arc<Self>) -> Result<&Controls> {
        if self.controls.get().is_none() {
            let controls = Controls::map(&self.segment)?;
            self.watch()?;
            self.controls.get_or_init(|| controls);
        }
        Ok(self.controls.get().expect("they have been mapped"))
    }

    /// By channel. There are none until this rank has run a program.
    fn reports(&self) -> &[Report] {
        self.controls.get().map_or(&[], |controls| &controls.of(self.index).reports)
    }

    pub fn report(&self, channel: Channel) -> Option<&Report> {
        self.reports().get(channel.index())
    }

    /// Whether a program on the host must lock its channel, as kernels then do.
    pub fn locks_channels(&self) -> bool {
        self.attachment.get().is_none_or(|attachment| !attachment.limits.orders_replays)
    }

    /// The GPU that has this rank's counters.
    pub fn device(&self) -> Option<&Arc<dyn Device>> {
        self.attachment
            .get()
            .filter(|attachment| attachment.runs_programs)
            .map(|attachment| &attachment.device)
    }

    /// For a call at or after its channel's cutover.
    pub fn plan(&self, call: &Call, refusals: u64) -> Plan {
        self.planner().plan(call, refusals)
    }

    fn planner(&self) -> Planner {
        let (links, has_windows) =
            (self.peers().links().unwrap_or_default(), lock(&self.windows).has_had_any());
        Planner { rank: self.index, size: self.neighbours.len(), layout: self.layout, links, has_windows }
    }

    /// Notes how many calls with invalid arguments the channel has had.
    pub fn count_refusal(&self, channel: Channel, total: u64) {
        if self.has_programs() {
            self.refusals[channel.index()].store(total, Ordering::Relaxed);
        }
    }

    /// Whether the kernels of `ticket`, and all earlier ones on the channel, have ended.
    pub fn has_finished(&self, channel: Channel, ticket: u64) -> bool {
        ticket == 0
            || self.report(channel).is_some_and(|report| report.finished.load(Ordering::Acquire) >= ticket)
    }

    /// Whether every kernel that runs a program, and was not recorded, has ended.
    pub fn is_idle(&self) -> bool {
        let has_ended = |index: usize| {
            self.has_finished(Channel::from_index(index), self.issued[index].load(Ordering::Acquire))
        };
        self.controls.get().is_none() || !self.has_programs() || (0..=2 * self.size).all(has_ended)
    }

    /// Ends the communicator on every rank.
    pub fn poison(&self, error: &Error) {
        self.segment.poison(error);
        self.control.iter().for_each(|control| control.spread());
        self.watchdog.wake();
    }
}
