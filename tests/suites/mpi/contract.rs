//! The contract suite of the transports, with a process for each rank in place of a thread.

use std::fs::File;
use std::path::Path;
use std::ptr;
use std::sync::atomic::AtomicUsize;

use oxccl::backend::transport::Endpoint;
use oxccl_mpi::MpiEndpoint;
use oxccl_mpi::mpi::topology::SimpleCommunicator;
use oxccl_mpi::mpi::traits::{Communicator, CommunicatorCollectives};
use oxccl_testkit::transport::rank::{KEY, Open, Rank};
use oxccl_tests::Job;
use rustix::mm::{self, MapFlags, ProtFlags};

oxccl_testkit::transport_suite!(promises, || Box::new(MpiEndpoint::open().unwrap()), |open, size, body| run(
    open, size, body
));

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
