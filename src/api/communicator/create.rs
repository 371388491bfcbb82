//! The ways to get a communicator.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use crate::config::backends::shm::ShmTransport;
use crate::config::if_built::IfNetwork;
use oxccl_backend::{Result, error};
use oxccl_os::process::Generation;

use super::Member;
use crate::bootstrap::launch::Launch;
use crate::bootstrap::rendezvous::Rendezvous;
use crate::bootstrap::startup::{self, Abort, Group, SharedMemory};
use crate::config::backends::{Caches, Host};
use crate::config::deadline::Deadline;
use crate::config::log::{Level, log};
use crate::config::trace::Recorder;
use crate::exec::host::{Resources, Router};
use crate::memory::{Staging, ZeroCopy};
use crate::runtime::gpu::GpuRuntime;
use crate::runtime::progress::{Background, Driver};
use crate::runtime::{Context, Engine, Spin};
use crate::{Communicator, MAX_RANKS, MAX_RANKS_PER_HOST, Settings, UniqueId};

impl Communicator {
    /// Joins the job that a [`Launcher`](crate::Launcher) has started: `oxccl run`, `mpirun`, `srun`,
    /// `torchrun` or plain variables. With no launcher, it is rank 0 of 1.
    ///
    /// Every rank must call it, as often as the others.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&Settings::from_env()?)
    }

    /// Like [`from_env`](Self::from_env), with these settings in place of the environment's.
    pub fn from_env_with(settings: &Settings) -> Result<Self> {
        Self::connect(&Launch::from_env(settings)?, settings, None)
    }

    /// Becomes `rank` of the `size` ranks that hold `id`, and waits for the others.
    ///
    /// ```
    /// use oxccl::{Communicator, UniqueId};
    ///
    /// let id = UniqueId::new()?;
    /// let theirs = id.clone();
    /// let peer = std::thread::spawn(move || Communicator::join(&theirs, 1, 2)?.send(&[7u8], 0));
    /// let mut byte = [0u8];
    /// Communicator::join(&id, 0, 2)?.recv(&mut byte, 1)?;
    /// assert_eq!(byte, [7]);
    /// # peer.join().unwrap()?;
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn join(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Self::join_with(id, rank, size, &Settings::from_env()?)
    }

    /// Like [`join`](Self::join), with these settings and not the environment's.
    pub fn join_with(id: &UniqueId, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        Self::connect(&Launch { id: id.clone(), rank, size }, settings, None)
    }

    pub(super) fn connect(launch: &Launch, settings: &Settings, abort: Option<&Arc<Abort>>) -> Result<Self> {
        Ok(Self::new(launch.form(settings, settings.timeout, abort)?, settings))
    }

    /// All `size` ranks of a new communicator, for this process to hand to threads or to drive in a
    /// [`Batch`](crate::Batch). They share memory, whatever transport is set.
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Self::local_with(size, &Settings::from_env()?)
    }

    /// Like [`local`](Self::local), with these settings and not the environment's.
    pub fn local_with(size: usize, settings: &Settings) -> Result<Vec<Self>> {
        check_size(size, MAX_RANKS_PER_HOST, "a host")?;
        Ok(startup::form_local(size, settings)?.into_iter().map(|group| Self::new(group, settings)).collect())
    }

    pub(super) fn new(group: Group, settings: &Settings) -> Self {
        let Group {
            name,
            rank,
            size,
            memory: SharedMemory { segment, membership, service_thread },
            network,
            crowded,
            allowance,
            machine,
            processes,
        } = group;
        let host = Host::new(settings.isa).with_threads(allowance);
        log!(
            if rank == 0 { Level::Info } else { Level::Debug },
            "rank {rank} of {size} has joined: {} in shared memory, {}, {}; {settings:?}",
            segment.ranks(),
            host.isa().name(),
            if crowded { "more ranks than cores" } else { "a core for each rank" },
        );
        let (mut router, mut control, mut own_ip, mut transport) = (None, None, None, None);
        if let Some(network) = network.map(IfNetwork::into_inner) {
            let (local, handle) =
                (ShmTransport::new(Arc::clone(&segment)), Arc::clone(&network.control.control));
            router = Some(IfNetwork::new(|| {
                Router::new(rank, network.topology, handle, local, network.transport, settings.slow_link)
            }));
            transport = Some(network.description);
            (control, own_ip) = (Some(IfNetwork::new(|| Arc::new(network.control))), Some(network.own_ip));
        }
        let cache_share = Caches::detect().share(segment.ranks());
        let spin = Spin { time: settings.spin, is_crowded: crowded };
        let (forced, zero_copy) = (settings.algorithm, ZeroCopy::new(processes));
        let hosts = router.as_ref().map(|router| (&router.topology.hosts, Arc::clone(&router.control)));
        let gpu = Arc::new(GpuRuntime::new((rank, size, name), &segment, &service_thread, hosts, settings));
        let trace = settings.trace.as_deref();
        let exec = Resources {
            rank,
            size,
            segment: Arc::clone(&segment),
            router,
            cpu: host,
            zero_copy,
            staging: Staging::default(),
            blocks: segment.block_pool(segment.rank()),
            spins: spin.is_busy(),
            is_about_to_sleep: false,
            batch_bytes: 0,
            recorder: trace.and_then(|folder| Recorder::open(folder, settings.trace_size, name, rank, size)),
        };
        let context = Context {
            rank,
            size,
            segment,
            exec,
            forced,
            cache_share,
            machine,
            peers: gpu.peers.clone().filter(|_| gpu.has_programs()),
            gpu,
            has_windows: false.into(),
            waiting_callers: Arc::default(),
            warn_after: settings.warn_after,
        };
        let engine = Engine::new(context, settings.timeout);
        let driver = Arc::new(Driver::new(engine, spin));
        let (background, settings) = (Arc::<Background>::default(), settings.clone());
        // A shrink chooses its NICs on another thread.
        let settings = if own_ip.is_some() { settings.for_another_thread() } else { settings };
        driver.gpu.set_engine(&driver, &background);
        let member = Member {
            one_sided: Default::default(),
            background,
            control,
            _membership: membership,
            service_thread,
            driver,
            settings,
            crowded,
            own_ip,
            transport,
            shrink_state: Default::default(),
            registering: Default::default(),
        };
        Self { member: ManuallyDrop::new(Arc::new(member)), generation: Generation::current(), rank, size }
    }
}

impl Launch {
    pub(super) fn form(
        &self,
        settings: &Settings,
        timeout: Duration,
        abort: Option<&Arc<Abort>>,
    ) -> Result<Group> {
        let (&Self { ref id, rank, size }, deadline) = (self, Deadline::after(timeout));
        check_rank(rank, size)?;
        let mut rendezvous = Rendezvous::meet(id, rank, size, settings, deadline, abort)?;
        startup::form(&mut rendezvous, rank, size, settings, deadline)
    }
}

pub(super) fn check_rank(rank: usize, size: usize) -> Result<()> {
    check_size(size, MAX_RANKS, "a communicator")?;
    if rank >= size {
        return Err(error!(InvalidArgument, "rank {} is not among the {size} ranks", rank as isize));
    }
    Ok(())
}

fn check_size(size: usize, limit: usize, whole: &str) -> Result<()> {
    if (1..=limit).contains(&size) {
        return Ok(());
    }
    Err(error!(InvalidArgument, "{whole} has 1 to {limit} ranks, not {}", size as isize))
}
