//! Proves the production algorithms right and free of deadlock, with no I/O.
//!
//! A [`case`] is a call on every rank. The real validation, selector and algorithms turn it into a
//! [`script`] for each, and the [`scheduler`] runs those on a [`machine`], whose [`memory`] holds
//! symbolic [`content`]. At the end each output must be what the [`definition`] says.
//!
//! One run stands for every interleaving. Each wait learns only what the earliest flag that could end
//! it would tell ([`flags`]), and accesses that this leaves unordered ([`order`]) are a fault. Without
//! such a race, every schedule reads the same values and passes the same waits.
//!
//! The algorithms for several hosts have a machine of their own, in [`routed`].

pub mod case;
pub mod catalogue;
pub mod content;
pub mod definition;
mod etiquette;
pub mod fault;
pub mod flags;
pub mod machine;
pub mod memory;
mod mutants;
pub mod order;
mod proofs;
mod routed;
mod scheduler;
mod script;
