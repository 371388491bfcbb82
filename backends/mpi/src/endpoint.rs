//! Exchanging addresses, and creating the transport from them.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI64, Ordering};

use mpi::topology::{Communicator, SimpleCommunicator};
use mpi::{Rank, environment};
use oxccl_backend::transport::{Endpoint, Key, Transport};
use oxccl_backend::{Result, error};

use crate::group::Group;
use crate::library::Library;
use crate::transport::{Address, MpiTransport, TAGS_PER_RANK};

/// One rank of a communicator, in a process that has initialised MPI.
pub struct MpiEndpoint {
    library: Library,
    /// This rank's address, with its process numbered as in `MPI_COMM_WORLD`.
    own: Address,
    world_size: Rank,
}

impl MpiEndpoint {
    /// MPI must be running, at `MPI_THREAD_MULTIPLE`.
    pub fn open() -> Result<Self> {
        let (library, world) = (Library::get()?, SimpleCommunicator::world());
        let own = Address { process: world.rank(), first_tag: fresh_tags(library.tag_bound()?)? };
        Ok(Self { library, own, world_size: world.size() })
    }

    fn decode(&self, rank: usize, address: &[u8]) -> Result<Address> {
        match address.as_chunks() {
            (&[size, process, first_tag], []) if Rank::from_le_bytes(size) == self.world_size => {
                Ok(Address {
                    process: Rank::from_le_bytes(process),
                    first_tag: c_int::from_le_bytes(first_tag),
                })
            }
            _ => Err(error!(
                Mismatch,
                "rank {rank} belongs to another MPI job: start all ranks with one mpirun"
            )),
        }
    }
}

/// Tags are never used again, so that what one communicator leaves unread cannot reach another.
fn fresh_tags(bound: c_int) -> Result<c_int> {
    static NEXT: AtomicI64 = AtomicI64::new(0);

    let first = NEXT.fetch_add(TAGS_PER_RANK, Ordering::Relaxed);
    if first + TAGS_PER_RANK - 1 > bound.into() {
        let made = (i64::from(bound) + 1) / TAGS_PER_RANK;
        return Err(error!(System, "this process has made {made} communicators, and MPI has no more tags"));
    }
    Ok(first as c_int)
}

impl Endpoint for MpiEndpoint {
    fn describe(&self) -> String {
        let version = environment::library_version().unwrap_or_default();
        let name: Vec<_> =
            version.split([',', '\n', '\0']).next().unwrap_or_default().split_whitespace().collect();
        format!("{}, as process {} of {}", name.join(" "), self.own.process, self.world_size)
    }

    fn address(&self) -> Vec<u8> {
        [self.world_size, self.own.process, self.own.first_tag].map(i32::to_le_bytes).concat()
    }

    fn connect(self: Box<Self>, _rank: usize, addresses: &[&[u8]], _key: Key) -> Result<Box<dyn Transport>> {
        let decode = |(rank, address): (usize, &&[u8])| self.decode(rank, address);
        let mut peers = addresses.iter().enumerate().map(decode).collect::<Result<Vec<_>>>()?;
        let mut by_process: Vec<_> = peers.iter().map(|peer| peer.process).zip(0usize..).collect();
        by_process.sort_unstable();
        if let Some([(process, one), (_, other)]) = by_process.array_windows().find(|[a, b]| a.0 == b.0) {
            return Err(error!(
                InvalidUsage,
                "ranks {one} and {other} are both process {process} of MPI_COMM_WORLD: the mpi transport needs \
                 a process for each rank, all from one mpirun"
            ));
        }

        let members: Vec<_> = by_process.iter().map(|&(process, _)| process).collect();
        let group = Group::of(self.library, &members)?;
        for (group_rank, (_, rank)) in (0..).zip(by_process) {
            peers[rank].process = group_rank;
        }
        Ok(Box::new(MpiTransport::new(group, self.own.first_tag, peers)))
    }
}
