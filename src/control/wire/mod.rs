//! What start-up and the control links share: frames on a stream, and proofs of a secret.

pub(crate) mod frame;
mod proof;

pub(crate) use proof::{Proof, Purpose};
