//! The contract suite of the transports, with a process for each rank in place of a thread.

#![allow(clippy::duplicate_mod, reason = "the cases are compiled again, to use this `rank`")]

#[path = "../../backends/api/tests/contract/cases.rs"]
#[allow(dead_code, reason = "one case is replaced")]
mod with_processes;
#[path = "../../backends/api/tests/contract/mod.rs"]
#[allow(dead_code, reason = "its ranks are threads")]
mod with_threads;

pub(crate) use with_threads::suite;

pub mod cases {
    pub use super::with_processes::*;

    /// The only case that opens an endpoint outside a rank.
    pub fn an_endpoint_describes_itself(open: super::rank::Open) {
        crate::support::Job::with_mpi(1)
            .run(|_| super::with_threads::cases::an_endpoint_describes_itself(open));
    }
}

pub mod rank {
    use std::fs::File;
    use std::path::Path;
    use std::ptr;
    use std::sync::atomic::AtomicUsize;

    use oxccl::backend::transport::Endpoint;
    use oxccl_mpi::mpi::topology::SimpleCommunicator;
    use oxccl_mpi::mpi::traits::{Communicator, CommunicatorCollectives};
    use rustix::mm::{self, MapFlags, ProtFlags};

    pub use super::with_threads::rank::*;
    use crate::support::Job;

    pub fn run(open: Open, size: usize, body: impl Fn(&mut Rank)) {
        Job::with_mpi(size).run(|rank| connect(open()).play(shared_counter(rank.folder()), body));
    }

    /// With the other processes of `MPI_COMM_WORLD`.
    pub fn connect(endpoint: Box<dyn Endpoint>) -> Rank {
        let (world, own) = (SimpleCommunicator::world(), endpoint.address());
        let mut all = own.repeat(world.size() as usize);
        world.all_gather_into(&own, &mut all);
        Rank::connect(endpoint, world.rank() as usize, &all.chunks(own.len()).collect::<Vec<_>>(), KEY)
    }

    /// A barrier of MPI's would let MPI make progress.
    fn shared_counter(folder: &Path) -> &'static AtomicUsize {
        let file = File::options().read(true).append(true).create(true).open(folder.join("counter")).unwrap();
        let (bytes, access) = (size_of::<AtomicUsize>(), ProtFlags::READ | ProtFlags::WRITE);
        file.set_len(bytes as u64).unwrap();
        // SAFETY: the mapping is new, starts as zeros, and is never removed.
        unsafe { &*mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0).unwrap().cast() }
    }
}
