//! Agreeing on one outcome over an application's MPI communicator.

use std::ffi::c_int;

use mpi::topology::Communicator;
use mpi::{Rank, ffi};
use oxccl_backend::{Error, ErrorKind, Result, error};

use crate::library::{check, check_running};

/// An error's kind, and then text that is padded with NULs or cut short.
type Outcome = [u8; 1024];

/// A collective that returns the text that `propose` gave on rank 0, or else the error of the lowest rank on
/// which it failed. `propose` is told whether all ranks gave the same `host`, and is called only if MPI is
/// running. It works at any level of thread support.
pub fn agree(
    comm: &(impl Communicator + ?Sized),
    host: Option<u128>,
    propose: impl FnOnce(bool) -> Result<String>,
) -> Result<String> {
    check_running()?;
    if comm.test_inter() {
        return Err(error!(InvalidArgument, "this is an MPI inter-communicator: merge it first"));
    }
    // A word is the same on all ranks if its least value is also its greatest.
    let words: [i32; 4] = std::array::from_fn(|index| (host.unwrap_or(0) >> (32 * index)) as i32);
    let [lowest, highest] = [
        all_reduce_min(comm.as_raw(), words)?,
        all_reduce_min(comm.as_raw(), words.map(|word| !word))?.map(|word| !word),
    ];
    let own = propose(host.is_some() && lowest == highest);
    let [first] = all_reduce_min(comm.as_raw(), [if own.is_err() { comm.rank() } else { Rank::MAX }])?;
    let failure = (first != Rank::MAX).then_some(first);

    let mut outcome: Outcome = [0; _];
    outcome[0] = own.as_ref().err().map_or(0, |error| error.kind() as u8);
    let text = own.as_deref().unwrap_or_else(|error| error.message());
    outcome[1..].iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte);
    let (bytes, root) = (outcome.len() as c_int, failure.unwrap_or(0));
    // SAFETY: `outcome` has that many bytes.
    check("broadcast", unsafe {
        ffi::MPI_Bcast(outcome.as_mut_ptr().cast(), bytes, ffi::RSMPI_UINT8_T, root, comm.as_raw())
    })?;

    let text = String::from_utf8_lossy(&outcome[1..]).trim_end_matches('\0').to_owned();
    match failure {
        Some(rank) => {
            Err(Error::new(ErrorKind::from_code(outcome[0]), format!("rank {rank} could not join: {text}")))
        }
        None => Ok(text),
    }
}

/// The minimum of each element, over all ranks.
fn all_reduce_min<const N: usize>(comm: ffi::MPI_Comm, own: [i32; N]) -> Result<[i32; N]> {
    let mut minimum = own;
    // SAFETY: each buffer is that many 32-bit integers.
    check("reduce", unsafe {
        ffi::MPI_Allreduce(
            own.as_ptr().cast(),
            minimum.as_mut_ptr().cast(),
            N as c_int,
            ffi::RSMPI_INT32_T,
            ffi::RSMPI_MIN,
            comm,
        )
    })?;
    Ok(minimum)
}
