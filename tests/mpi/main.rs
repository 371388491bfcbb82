//! oxccl in MPI programs, under a real `mpirun`. The conformance suite has a set-up for MPI as well.

#[path = "../support/mod.rs"]
mod support;

mod communicators;
mod contract;
mod transport;

contract::suite!(promises, || Box::new(oxccl_mpi::MpiEndpoint::open().unwrap()));
