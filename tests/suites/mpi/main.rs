//! oxccl in MPI programs, under a real `mpirun`. The conformance suite has a set-up for MPI as well.

mod communicators;
mod contract;
mod transport;
