//! The ways to get a communicator.

use std::mem::ManuallyDrop;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::Key;
use oxccl_backend::{Result, error};
use oxccl_shm::process::Generation;

use super::Member;
use crate::backends::{Host, last_level_cache_bytes};
use crate::call::Purpose;
use crate::driver::{Background, Driver};
use crate::engine::{Context, Engine, Loans};
use crate::log::{Level, log};
use crate::startup::{self, Deadline, Exchange, Group, Rendezvous};
use crate::{Communicator, MAX_RANKS, Operation, Settings, UniqueId, settings};

impl Communicator {
    /// Joins the job that `oxccl run` has started. With no launcher, it is rank 0 of 1.
    pub fn from_env() -> Result<Self> {
        match settings::launch()? {
            Some((id, rank, size)) => Self::join(&id, rank, size),
            None => Self::join(&UniqueId::new()?, 0, 1),
        }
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
        check_size(size)?;
        if rank >= size {
            return Err(error!(InvalidArgument, "rank {} is not among the {size} ranks", rank as isize));
        }
        let deadline = Deadline::after(settings.timeout);
        let mut rendezvous = Rendezvous::meet(id, rank, size, settings, deadline)?;
        let group = startup::form(&mut rendezvous, rank, size, settings, deadline)?;
        Ok(Self::new(group, settings))
    }

    /// All `size` ranks of a new communicator, for this process to hand to threads or to drive in a
    /// [`Batch`](crate::Batch).
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Self::local_with(size, &Settings::from_env()?)
    }

    /// Like [`local`](Self::local), with these settings and not the environment's.
    pub fn local_with(size: usize, settings: &Settings) -> Result<Vec<Self>> {
        check_size(size)?;
        Ok(startup::form_local(size, settings)?.into_iter().map(|group| Self::new(group, settings)).collect())
    }

    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by
    /// their rank here. This is a collective. A rank with no colour gets none.
    ///
    /// ```
    /// # let comm = oxccl::Communicator::from_env()?;
    /// let half = comm.split(Some(comm.rank() as u32 % 2), 0)?.expect("this rank gave a colour");
    /// assert_eq!(half.rank(), comm.rank() / 2);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        struct Choice {
            color: i64,
            key: i64,
            secret: Key,
        }
        let own =
            Choice { color: color.map_or(-1, i64::from), key: key.into(), secret: oxccl_shm::random()? };
        let choices = self.all_gather_values(Purpose::Split, own)?;
        let mut members: Vec<_> = (0..self.size).filter(|&rank| choices[rank].color == own.color).collect();
        members.sort_unstable_by_key(|&rank| (choices[rank].key, rank));
        let rank = members.iter().position(|&member| member == self.rank).expect("a rank has its own colour");

        let (size, settings) = (members.len(), self.settings());
        let mut exchange = ThroughParent { parent: self, key: choices[members[0]].secret, members };
        if color.is_none() {
            return startup::stand_by(&mut exchange).map(|()| None);
        }
        let mut group =
            startup::form(&mut exchange, rank, size, settings, Deadline::after(settings.timeout))?;
        // The parent's other ranks still compete for the same cores.
        group.crowded |= self.member.crowded;
        Ok(Some(Self::new(group, settings)))
    }

    fn new(group: Group, settings: &Settings) -> Self {
        let Group { segment, attendance, keeper, crowded } = group;
        let (rank, size, host) = (segment.rank(), segment.ranks(), Host::new(settings.isa));
        log!(
            if rank == 0 { Level::Info } else { Level::Debug },
            "rank {rank} of {size} has joined: shared memory, {}, {}; {settings:?}",
            host.isa().name(),
            if crowded { "more ranks than cores" } else { "a core for each rank" },
        );
        let context = Context {
            segment,
            host,
            forced: settings.algorithm,
            // The inputs need as much room as the outputs.
            cache_share: last_level_cache_bytes().unwrap_or(32 << 20) / (2 * size),
            loans: Loans::default(),
            drowsy: false,
        };
        let engine = Engine::new(context, settings.timeout);
        let driver = Arc::new(Driver::new(engine, if crowded { Duration::ZERO } else { settings.spin }));
        let (background, settings) = (Background::default(), settings.clone());
        let member = Member { background, _attendance: attendance, keeper, driver, settings, crowded };
        Self { member: ManuallyDrop::new(Arc::new(member)), generation: Generation::current(), rank, size }
    }
}

fn check_size(size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS => Ok(()),
        _ => Err(error!(InvalidArgument, "a communicator has 1 to {MAX_RANKS} ranks, not {}", size as isize)),
    }
}

/// An exchange among some ranks, in which all the ranks of the parent take part.
struct ThroughParent<'a> {
    parent: &'a Communicator,
    members: Vec<usize>,
    key: Key,
}

impl Exchange for ThroughParent<'_> {
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let mut all = own.repeat(self.parent.size);
        self.parent.run_for(Purpose::Split, Operation::AllGather, &mut all)?;
        Ok(self.members.iter().flat_map(|member| &all[member * own.len()..][..own.len()]).copied().collect())
    }

    fn key(&self) -> Key {
        self.key
    }

    fn own_ip(&self) -> IpAddr {
        Ipv4Addr::LOCALHOST.into()
    }
}
