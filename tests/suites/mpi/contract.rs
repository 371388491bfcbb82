//! The contract suite of the transports, with a process for each rank in place of a thread.

use oxccl::backend::transport::Endpoint;
use oxccl_mpi::MpiEndpoint;
use oxccl_mpi::mpi::topology::SimpleCommunicator;
use oxccl_mpi::mpi::traits::{Communicator, CommunicatorCollectives};
use oxccl_testkit::transport::rank::{KEY, Open, Rank};
use oxccl_tests::Job;

oxccl_testkit::transport_suite!(promises, || Box::new(MpiEndpoint::open().unwrap()), |open, size, body| run(
    open, size, body
));

pub fn run(open: Open, size: usize, body: impl Fn(&mut Rank)) {
    Job::with_mpi(size).run(|rank| connect(open()).play(rank.shared_counter(), body));
}

/// With the other processes of `MPI_COMM_WORLD`.
pub fn connect(endpoint: Box<dyn Endpoint>) -> Rank {
    let (world, own) = (SimpleCommunicator::world(), endpoint.address());
    let mut all = own.repeat(world.size() as usize);
    world.all_gather_into(&own, &mut all);
    Rank::connect(endpoint, world.rank() as usize, &all.chunks(own.len()).collect::<Vec<_>>(), KEY)
}
