//! A communicator with the ranks of one of MPI's.

use oxccl_backend::Result;

use crate::bootstrap::rendezvous::Rendezvous;
use crate::bootstrap::startup::host_label;
use crate::config::backends::mpi::{agree, mpi};
use crate::{Communicator, Settings, UniqueId};

impl Communicator {
    /// Makes a communicator with the ranks of an MPI one, in the same order. This is a collective on
    /// `comm`, and it needs the `mpi` feature.
    ///
    /// MPI only introduces the ranks, which it can do at any level of thread support. Their data goes by
    /// the usual transports, unless `OXCCL_TRANSPORT` is `mpi`.
    ///
    /// ```no_run
    /// # use oxccl_mpi::mpi;
    /// use oxccl::{Communicator, Op};
    ///
    /// let universe = mpi::initialize().expect("MPI starts once");
    /// let comm = Communicator::from_mpi(&universe.world())?;
    /// let mut ranks = [1u32];
    /// comm.all_reduce(&mut ranks, Op::Sum)?;
    /// assert_eq!(ranks[0] as usize, comm.size());
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn from_mpi(comm: &(impl mpi::traits::Communicator + ?Sized)) -> Result<Self> {
        join(comm, Settings::from_env())
    }

    /// Like [`from_mpi`](Self::from_mpi), with these settings and not the environment's.
    pub fn from_mpi_with(
        comm: &(impl mpi::traits::Communicator + ?Sized),
        settings: &Settings,
    ) -> Result<Self> {
        join(comm, Ok(settings.clone()))
    }
}

fn join(
    comm: &(impl mpi::traits::Communicator + ?Sized),
    settings: Result<Settings>,
) -> Result<Communicator> {
    // Whatever could keep a rank from reaching the rendezvous is checked first, or the others would wait for
    // it there.
    let id = agree(comm, host_label(), |is_one_host| {
        let settings = settings.as_ref().map_err(Clone::clone)?;
        if let Some(filter) = &settings.iface {
            filter.select(&oxccl_os::net::interfaces()?)?;
        }
        Ok(match comm.rank() {
            0 if is_one_host => UniqueId::local()?.to_string(),
            0 => Rendezvous::announce(UniqueId::local()?, settings)?.to_string(),
            _ => String::new(),
        })
    })?;
    Communicator::join_with(&id.parse()?, comm.rank() as usize, comm.size() as usize, &settings?)
}
