//! How ranks that can [`Exchange`] a few bytes become a communicator.
//!
//! They exchange [`PeerInfo`]s, which say who shares a host. If there are several hosts they also exchange
//! addresses. Last they exchange reports, so that all succeed or all fail: a rank that fails on the way
//! still takes part in every exchange, to say why.

mod abort;
mod cores;
mod interfaces;
mod network;
mod peer_info;
mod text;

use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crate::config::backends::shm::{Layout, Membership, Offer, Process, Segment, ServiceThread, Ticket};
use crate::config::if_built::IfNetwork;
use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::Key;
use oxccl_backend::{Error, ErrorKind, Result, error};

use crate::config::backends::{Allowance, Caches, HAS_NETWORK};
use crate::config::deadline::Deadline;
use crate::config::log::{Level, log};
use crate::plan::{Hosts, Machine};
use crate::{MAX_RANKS_PER_HOST, Settings};
use cores::Cores;
use peer_info::PeerInfo;
use text::Text;

pub(crate) use abort::Abort;
pub(crate) use network::Network;
pub use peer_info::host_label;

/// The most bytes that a rank gives to one exchange. Its addresses take more with each automatic network.
pub(crate) const MAX_RECORD: usize = size_of::<network::PeerAddresses>();

/// Whatever lets the ranks of a new communicator talk before they have one.
pub(crate) trait Exchange {
    /// Every rank's bytes, in rank order. All give the same number.
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>>;

    /// The same on all ranks, and fresh for each start-up.
    fn key(&self) -> Key;

    /// The address on which this rank should listen for its peers.
    fn own_ip(&self) -> IpAddr;

    /// Fails if it is known, with no exchange, that the next one would.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// One rank's place in a new communicator.
pub(crate) struct Group {
    /// A random number, which all the ranks share.
    pub name: u64,
    pub rank: usize,
    pub size: usize,
    pub memory: SharedMemory,
    /// If there are several hosts.
    pub network: Option<IfNetwork<Network>>,
    /// The ranks that run on this kernel are more than its cores.
    pub crowded: bool,
    pub allowance: Allowance,
    pub machine: Machine,
    /// By rank, if every rank can read the memory of all on its host. Else empty.
    pub processes: Vec<Process>,
}

/// One rank's place on its host.
pub(crate) struct SharedMemory {
    pub segment: Arc<Segment>,
    pub membership: Membership,
    pub service_thread: Arc<ServiceThread>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Report {
    outcome: u8,
    reads_peers: u8,
    has_team: u8,
    has_far_caches: u8,
    kind: u8,
    message: Text<251>,
}

const JOINED: u8 = 0;
const FAILED: u8 = 1;
/// The rank seemed to share a host, but cannot have its memory.
const CUT_OFF: u8 = 2;

/// Why a rank has not joined.
enum JoinError {
    Failed(Error),
    CutOff(Error),
}

impl From<Error> for JoinError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// One rank on its way in.
struct Joiner<'a> {
    rank: usize,
    settings: &'a Settings,
    deadline: Deadline,
    service_thread: Result<Arc<ServiceThread>>,
}

/// Makes this process `rank` of a new communicator.
pub(crate) fn form(
    exchange: &mut dyn Exchange,
    rank: usize,
    size: usize,
    settings: &Settings,
    deadline: Deadline,
) -> Result<Group> {
    let joiner = Joiner { rank, settings, deadline, service_thread: ServiceThread::get() };
    // Rank 0 makes the segment at once, so that one host needs no exchange of addresses.
    let layout = Layout::new(size.min(MAX_RANKS_PER_HOST), settings.chunk);
    let offer = (rank == 0).then(|| joiner.offer(layout));
    let mut peers = all_gather(exchange, PeerInfo::new(rank, settings, ticket_of(&offer)))?;
    peer_info::compare_settings(&peers)?;
    let (crowded, allowance) =
        (peer_info::is_crowded(&peers, rank), peer_info::allowance(&peers, rank, settings));
    loop {
        let hosts = Hosts::new(peers.iter().map(PeerInfo::host));
        if hosts.largest > MAX_RANKS_PER_HOST {
            return Err(error!(
                InvalidArgument,
                "a host can have {MAX_RANKS_PER_HOST} ranks, not {}", hosts.largest
            ));
        }
        if !HAS_NETWORK && hosts.count() > 1 {
            return Err(error!(
                InvalidUsage,
                "this build of oxccl is for one host (it has the feature one-host), but rank {} shares no memory with \
                 rank 0: it is on another host or in another container, or OXCCL_TRANSPORT or OXCCL_HOST_ID is set",
                hosts.members(1)[0]
            ));
        }
        let (own_host, index) = hosts.place(rank);
        let neighbours: Vec<_> = hosts.members(own_host).iter().map(|&rank| peers[rank].process).collect();
        let layout_here = Layout::multi_host(neighbours.len(), settings.chunk);
        let offer_here = (HAS_NETWORK && hosts.count() > 1 && index == 0).then(|| joiner.offer(layout_here));
        // It listens until the reports are in, so that a rank with no segment does not look unreachable.
        let mut plan = None;
        let outcome = if !HAS_NETWORK || hosts.count() == 1 {
            joiner.attach(exchange, &offer, peers[0].ticket, 0, layout, rank).map(|memory| (memory, None))
        } else {
            let (ticket, here) = (ticket_of(&offer_here), peer_info::localities(&peers, rank));
            let made = network::exchange_addresses(exchange, &joiner, hosts, ticket, here)?;
            let plan = plan.insert(IfNetwork::new(|| made));
            let (leader, ticket) = plan.leader();
            let memory = joiner.attach(exchange, &offer_here, ticket, leader, layout_here, index);
            plan.connect(exchange, &joiner, memory)
        };

        let mut processes: Vec<_> = peers.iter().map(|info| info.process).collect();
        let is_one_host = matches!(outcome, Ok((_, None)));
        let reads_peers = can_read(&neighbours, settings);
        // Across hosts, outboxes have no bulk slots for helper threads.
        let has_team = (is_one_host && cores::has_team(&allowance)).into();
        let has_far_caches = Caches::detect().are_far().into();
        let reports = all_gather(
            exchange,
            Report { reads_peers: reads_peers.into(), has_team, has_far_caches, ..Report::of(&outcome) },
        )?;
        let machine = Machine {
            has_helpers: reports.iter().all(|report| report.has_team != 0),
            has_far_caches: reports.iter().all(|report| report.has_far_caches != 0),
        };
        processes.retain(|_| reports.iter().all(|report| report.reads_peers != 0));
        if let Some(rank) = reports.iter().position(|report| report.outcome == FAILED) {
            let Report { kind, message, .. } = reports[rank];
            return Err(Error::new(
                ErrorKind::from_code(kind),
                format!("rank {rank} could not join: {}", message.read()),
            ));
        }
        match outcome {
            Ok((memory, network)) if reports.iter().all(|report| report.outcome == JOINED) => {
                network.iter().for_each(|network| network.open(settings));
                // The ticket's offer ends here, so its secret is worth nothing more.
                let [.., name]: [u64; 3] = bytemuck::cast(peers[0].ticket);
                return Ok(Group {
                    name,
                    rank,
                    size,
                    memory,
                    network,
                    crowded,
                    allowance,
                    machine,
                    processes,
                });
            }
            Err(JoinError::CutOff(cause)) => {
                log!(Level::Info, "rank {rank} will use the network on its own host: {cause}")
            }
            _ => {}
        }
        for rank in (0..size).filter(|&rank| reports[rank].outcome == CUT_OFF) {
            peers[rank].isolate(rank);
        }
    }
}

/// All the ranks of a communicator that lives in this process, which need no exchange.
pub(crate) fn form_local(size: usize, settings: &Settings) -> Result<Vec<Group>> {
    let layout = Layout::new(size, settings.chunk);
    let (service_thread, file) = (ServiceThread::get()?, layout.create_file()?);
    let cores = Cores::own();
    let crowded = size > cores::usable([&cores].into_iter());
    let allowance = cores.allowance(std::iter::repeat_n(&cores, size), settings);
    let processes = vec![Process::own(); if can_read(&[Process::own()], settings) { size } else { 0 }];
    let name = oxccl_os::random()?;
    let join = |rank| {
        let memory = open_segment(&service_thread, &file, layout, rank)?;
        let machine =
            Machine { has_helpers: cores::has_team(&allowance), has_far_caches: Caches::detect().are_far() };
        let processes = processes.clone();
        Ok(Group { name, rank, size, memory, network: None, crowded, allowance, machine, processes })
    };
    (0..size).map(join).collect()
}

fn can_read(processes: &[Process], settings: &Settings) -> bool {
    // Where cores lie close together, two copies through their caches are faster than the kernel's one.
    let is_wanted = settings.kernel_copy.unwrap_or_else(|| Caches::detect().are_far());
    is_wanted && processes.iter().all(Process::is_readable)
}

/// A host's segment, from its first rank.
type Offered = Option<Result<(Offer, Arc<OwnedFd>)>>;

fn ticket_of(offered: &Offered) -> Ticket {
    offered.iter().flatten().next().map(|(offer, _)| offer.ticket()).unwrap_or_default()
}

impl Joiner<'_> {
    fn offer(&self, layout: Layout) -> Result<(Offer, Arc<OwnedFd>)> {
        let file = Arc::new(layout.create_file()?);
        Ok((self.service_thread.as_ref().map_err(Error::clone)?.offer(Arc::clone(&file))?, file))
    }

    /// Fails if there is no point in waiting any longer for `peer`.
    fn keep_waiting(&self, exchange: &dyn Exchange, peer: usize) -> Result<()> {
        exchange.check().and(self.deadline.check(peer))
    }

    /// Takes seat `index` in the segment that this rank has offered, or else in that of `leader`.
    fn attach(
        &self,
        exchange: &dyn Exchange,
        own: &Offered,
        ticket: Ticket,
        leader: usize,
        layout: Layout,
        index: usize,
    ) -> Result<SharedMemory, JoinError> {
        let service_thread = self.service_thread.as_ref().map_err(Error::clone)?;
        let file = match own {
            Some(offered) => Arc::clone(&offered.as_ref().map_err(Error::clone)?.1),
            None => match crate::config::backends::shm::fetch(ticket, leader, &mut || {
                self.keep_waiting(exchange, leader)
            }) {
                Ok(file) => Arc::new(file),
                // If the leader has died, the next exchange says so.
                Err(error) if error.kind() == ErrorKind::RankLost => return Err(JoinError::CutOff(error)),
                Err(error) => return Err(error.into()),
            },
        };
        Ok(open_segment(service_thread, file, layout, index)?)
    }
}

impl Report {
    fn of<T>(outcome: &Result<T, JoinError>) -> Self {
        let (outcome, error) = match outcome {
            Ok(_) => return Self { outcome: JOINED, ..Self::zeroed() },
            Err(JoinError::Failed(error)) => (FAILED, error),
            Err(JoinError::CutOff(error)) => (CUT_OFF, error),
        };
        Self { outcome, kind: error.kind() as u8, message: Text::new(error.message()), ..Self::zeroed() }
    }
}

fn open_segment(
    service_thread: &Arc<ServiceThread>,
    file: impl AsFd,
    layout: Layout,
    index: usize,
) -> Result<SharedMemory> {
    let segment = Arc::new(Segment::open(file, layout, index)?);
    let membership = service_thread.attend(&segment)?;
    if !service_thread.reports_death() {
        log!(
            Level::Warn,
            "this system has no robust mutexes: if this rank dies, only OXCCL_TIMEOUT may end the wait"
        );
    }
    Ok(SharedMemory { segment, membership, service_thread: Arc::clone(service_thread) })
}

fn all_gather<T: Pod>(exchange: &mut dyn Exchange, own: T) -> Result<Vec<T>> {
    const { assert!(size_of::<T>() <= MAX_RECORD) };
    Ok(bytemuck::pod_collect_to_vec(&exchange.all_gather(bytemuck::bytes_of(&own))?))
}
