//! Launchers. Each gives an id, a rank and a size, and the rendezvous does the rest.

mod address;
mod exchange;
mod mpi;
mod open_mpi;
mod pmi;
mod pmix;
mod slurm;
mod torchrun;

use std::fmt;
use std::str::FromStr;

use oxccl_backend::{Error, Result, error};

use crate::config::environment::{refuse, tidy, variable};
use crate::config::log::{Level, log};
use crate::config::settings::{ADDR, ID, RANK, SIZE};
use crate::{Settings, UniqueId};

/// What has started this process as a rank of a job.
///
/// ```
/// match oxccl::Launcher::detect()? {
///     Some(launcher) => println!("started by {launcher}"),
///     None => println!("started alone"),
/// }
/// # Ok::<(), oxccl::Error>(())
/// ```
///
/// # MPI in the same process
///
/// `from_env` may come before or after `MPI_Init`, but not while another thread is in a call that uses the launcher,
/// such as `MPI_Init`, `MPI_Finalize` or `MPI_Comm_spawn`. After an exchange through the launcher has failed, later
/// ones fail too. oxccl finalises PMI or PMIx in an exit handler.
///
/// - Open MPI 5 shares PMIx only between `MPI_Init` and `MPI_Finalize`. At other times oxccl uses the variables of
///   `srun` or `mpirun`, and under `mpirun` a job on several hosts then needs `OXCCL_ADDR` and `OXCCL_SECRET`. Load
///   Open MPI 5 before `from_env`, or its `MPI_Init` fails.
/// - Under PMI-1, `MPI_Finalize` closes the link to `mpirun`. After it, `from_env` fails, unless the job is on one
///   host and has called it before.
/// - `srun --mpi=pmi2` answers one client in each task. If an MPI library is loaded, oxccl leaves the link to it and
///   uses Slurm's variables. So load MPI on all ranks or on none, and before `from_env`, or its `MPI_Init` fails.
/// - oxccl finds MPI by its exported symbols. It does not see one that is linked statically and hides them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Launcher {
    /// `oxccl run`, or anything else that sets `OXCCL_ID`, `OXCCL_RANK` and `OXCCL_SIZE`.
    Oxccl,
    /// Anything that sets `OXCCL_RANK`, `OXCCL_SIZE` and `OXCCL_ADDR`.
    Variables,
    /// `torchrun`, or anything else that sets `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`.
    Torchrun,
    /// The `mpirun` of MPICH or Intel MPI, or `srun --mpi=pmi2`.
    Pmi,
    /// The `mpirun` of Open MPI, or `srun --mpi=pmix`.
    Pmix,
    /// The `mpirun` of Open MPI, when PMIx must be left to the application's MPI.
    OpenMpi,
    /// `srun`, with no exchange that oxccl can use.
    Slurm,
}

/// A process's place in a job.
#[derive(Clone)]
pub(crate) struct Launch {
    pub id: UniqueId,
    pub rank: usize,
    pub size: usize,
}

impl Launcher {
    /// The launcher that [`Communicator::from_env`](crate::Communicator::from_env) would use, if any.
    /// It contacts nobody, and fails if a launcher's variables are only half set.
    pub fn detect() -> Result<Option<Self>> {
        // Each inherits the variables of those around it, so the usual inner ones come first.
        if is_set(ID) {
            return require(&[ID, RANK, SIZE]).map(|()| Some(Self::Oxccl));
        }
        if is_set(RANK) || is_set(SIZE) {
            return require(&[RANK, SIZE, ADDR]).map(|()| Some(Self::Variables));
        }
        if torchrun::VARIABLES.into_iter().all(is_set) {
            return Ok(Some(Self::Torchrun));
        }
        let launcher = Self::of_cluster();
        if launcher.is_none() {
            require(&[ADDR, RANK])?;
            // A batch script exports some of these for the steps that it is about to start.
            if !is_set(slurm::JOB) {
                torchrun::refuse_half_set()?;
                require(&[pmi::RANK, pmi::FD])?;
            }
        }
        Ok(launcher)
    }

    fn of_cluster() -> Option<Self> {
        let slurm = slurm::is_launch().then_some(Self::Slurm);
        if is_set(pmix::NAMESPACE) && is_set(open_mpi::RANK) {
            Some(if pmix::is_reserved() { Self::OpenMpi } else { Self::Pmix })
        } else if slurm::serves_pmi() {
            // It answers only one client a task, and MPI has no other way to start.
            slurm.map(|slurm| if mpi::state().is_some() { slurm } else { Self::Pmi })
        } else if is_set(pmi::FD) || is_set(pmi::PORT) {
            Some(Self::Pmi)
        } else if slurm::serves_pmix() {
            // Containers often lack the library.
            slurm.map(|slurm| if !pmix::is_reserved() && pmix::is_installed() { Self::Pmix } else { slurm })
        } else {
            is_set(pmix::NAMESPACE).then_some(Self::Pmix).or(slurm)
        }
    }

    fn launch(self, settings: &Settings) -> Result<Launch> {
        let with_own_variables = |id| Ok(Launch { id, rank: number(RANK)?, size: number(SIZE)? });
        match self {
            Self::Oxccl => with_own_variables(
                text(ID)?.parse().map_err(|cause| error!(InvalidArgument, "{ID}: {cause}"))?,
            ),
            Self::Variables => with_own_variables(address::given(&[])?),
            Self::Torchrun => torchrun::launch(settings),
            Self::Pmi => exchange::run(pmi::exchange, settings),
            Self::Pmix => exchange::run(pmix::exchange, settings),
            Self::OpenMpi => open_mpi::launch(settings),
            Self::Slurm => slurm::launch(None, settings),
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Oxccl => "oxccl run",
            Self::Variables => "plain variables",
            Self::Torchrun => "torchrun",
            Self::Pmi => "mpirun or srun, with PMI-1",
            Self::Pmix => "mpirun or srun, with PMIx",
            Self::OpenMpi => "mpirun, with its variables",
            Self::Slurm => "srun, with its variables",
        })
    }
}

impl Launch {
    /// With no launcher, it is a job of one rank.
    pub fn from_env(settings: &Settings) -> Result<Self> {
        let Some(launcher) = Launcher::detect()? else {
            return Ok(Self { id: UniqueId::local()?, rank: 0, size: 1 });
        };
        let launch @ Self { rank, size, .. } = launcher.launch(settings)?;
        let admitted = match launch.id.has_secret() {
            true => "",
            false if settings.open => {
                "; anyone may join, because OXCCL_OPEN is on and OXCCL_SECRET is not set"
            }
            false => "; only this user on this host may join, because OXCCL_SECRET is not set",
        };
        log!(
            if rank == 0 { Level::Info } else { Level::Debug },
            "rank {rank} of {size} was started by {launcher}{admitted}"
        );
        Ok(launch)
    }
}

fn is_set(name: &str) -> bool {
    variable(name).is_some()
}

/// Fails if only some of `names` are set.
fn require(names: &[&str]) -> Result<()> {
    let first = |wanted| names.iter().find(|name| is_set(name) == wanted);
    match first(true).zip(first(false)) {
        Some((set, unset)) => Err(error!(InvalidArgument, "{set} is set, but {unset} is not")),
        None => Ok(()),
    }
}

fn text(name: &str) -> Result<String> {
    let value = variable(name).ok_or_else(|| error!(InvalidArgument, "the launcher has not set {name}"))?;
    Ok(tidy(&value).into())
}

fn number<T: FromStr>(name: &str) -> Result<T> {
    text(name)?.parse().map_err(|_| refused(name, "a whole number"))
}

fn refused(name: &str, accepts: &str) -> Error {
    refuse(name, &variable(name).unwrap_or_default(), accepts)
}
