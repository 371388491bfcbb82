//! The variables of Open MPI's `mpirun`, for when its PMIx cannot be used.

use oxccl_backend::{Result, error};

use super::address::{Place, derive_port};
use super::{Launch, is_set, number, pmix, text};
use crate::Settings;
use crate::config::settings::ADDR;

pub(super) const RANK: &str = "OMPI_COMM_WORLD_RANK";

pub(super) fn launch(settings: &Settings) -> Result<Launch> {
    let (rank, size) = (number(RANK)?, number("OMPI_COMM_WORLD_SIZE")?);
    let is_one_host = number("OMPI_COMM_WORLD_LOCAL_SIZE").ok().map(|local: usize| local == size);
    // No variable names rank 0's host.
    if is_one_host != Some(true) && !is_set(ADDR) {
        return Err(error!(
            InvalidUsage,
            "this Open MPI shares its launcher only while it runs: \
             call from_env between MPI_Init and MPI_Finalize, or set {ADDR}"
        ));
    }
    let job = text(pmix::NAMESPACE)?;
    let place = Place {
        host: (ADDR, "localhost"),
        port: derive_port(0),
        job: job.as_bytes(),
        secret: None,
        is_one_host,
    };
    Ok(Launch { id: place.id(settings)?, rank, size })
}
