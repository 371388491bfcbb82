//! `torchrun`, and whatever else sets PyTorch's variables.
//!
//! Its store is not used: it outlives a restart, and agents count restarts differently, so no key could
//! tell the id of this attempt from that of the last one.

use oxccl_backend::Result;

use super::address::{Place, derive_port};
use super::{Launch, is_set, number, refused, require, text};
use crate::Settings;

const RANK: &str = "RANK";
const SIZE: &str = "WORLD_SIZE";
const HOST: &str = "MASTER_ADDR";
const PORT: &str = "MASTER_PORT";
pub(super) const VARIABLES: [&str; 4] = [RANK, SIZE, HOST, PORT];

/// The store has its own port, and the next few are those of other jobs' stores.
const PORT_OFFSET: u64 = 1000;

/// People keep the address and the port in their profiles, so those alone mean nothing.
pub(super) fn refuse_half_set() -> Result<()> {
    if is_set(RANK) || is_set(SIZE) { require(&VARIABLES) } else { Ok(()) }
}

pub(super) fn launch(settings: &Settings) -> Result<Launch> {
    let (rank, size) = (number(RANK)?, number(SIZE)?);
    let store = number::<u16>(PORT).map_err(|_| refused(PORT, "a port"))?;
    let local_size = if size == 1 { Some(1) } else { number("LOCAL_WORLD_SIZE").ok() };
    let is_one_host = local_size.map(|local: usize| local == size);
    // Only under a single agent do all ranks have the same count.
    let attempt = if is_one_host == Some(true) { text("TORCHELASTIC_RESTART_COUNT").ok() } else { None };
    let job = format!("torchrun {store} {}", attempt.unwrap_or_default());
    let port = derive_port(u64::from(store) + PORT_OFFSET);
    let place = Place { host: (HOST, &text(HOST)?), port, job: job.as_bytes(), secret: None, is_one_host };
    Ok(Launch { id: place.id(settings)?, rank, size })
}
