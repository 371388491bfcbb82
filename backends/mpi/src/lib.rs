//! oxccl's transport over the application's MPI.
//!
//! It calls MPI's C functions where the `mpi` crate's wrappers would hide an error code, or would tie a
//! request to a scope. Its tests are in the `oxccl` crate, whose harness starts `mpirun`.

mod agreement;
mod endpoint;
mod group;
mod library;
mod message;
mod queue;
mod transport;

pub use agreement::agree;
pub use endpoint::MpiEndpoint;
pub use mpi;
