//! The variables of Open MPI's `mpirun`, for when its PMIx cannot be used.

use oxccl_backend::{Result, error};

use super::address::{Place, derive_port};
use super::{Launch, is_set, number, pmix, text};
use crate::settings::ADDR;

pub(super) const RANK: &str = "OMPI_COMM_WORLD_RANK";

pub(super) fn launch() -> Result<Launch> {
    let (rank, size) = (number(RANK)?, number("OMPI_COMM_WORLD_SIZE")?);
    // No variable names rank 0's host.
    if number("OMPI_COMM_WORLD_LOCAL_SIZE") != Ok(size) && !is_set(ADDR) {
        return Err(error!(
            InvalidUsage,
            "this Open MPI shares its launcher only while it runs: \
             call from_env between MPI_Init and MPI_Finalize, or set {ADDR}"
        ));
    }
    let job = text(pmix::NAMESPACE)?;
    let place = Place { host: "localhost", port: derive_port(0), job: job.as_bytes(), is_one_host: true };
    Ok(Launch { id: place.id()?, rank, size })
}
