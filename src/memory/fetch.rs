//! Descriptors for the memory of the other ranks of a host.

use std::os::fd::OwnedFd;
use std::time::Duration;

use crate::config::backends::shm::{Segment, Ticket};
use oxccl_backend::{Result, error};

use crate::config::deadline::Deadline;

/// Gets the descriptor that `rank`, which has `index` in the segment, has offered.
pub(crate) fn fetch_from(
    ticket: Ticket,
    (rank, index): (usize, usize),
    segment: &Segment,
    timeout: Duration,
) -> Result<OwnedFd> {
    let deadline = Deadline::after(timeout);
    crate::config::backends::shm::fetch(ticket, rank, &mut || {
        segment.check()?;
        // A forked child keeps a dead rank's socket open, so the silence proves nothing.
        match segment.absence(index) {
            Some(absence) => Err(error!(RankLost, "rank {rank} {absence} while its memory was being mapped")),
            None => deadline.check(rank),
        }
    })
}
