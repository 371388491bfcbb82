//! Proves the production algorithms right and free of deadlock, with no I/O.
//!
//! A [`case`] is a call on every rank. The real validation and planner turn it into a [`script`] for each, whose steps
//! must keep their [`bounds`]. The [`scheduler`] runs them on a [`machine`], whose [`memory`] holds symbolic
//! [`content`]. The [`outputs`] must then be what the [`definition`] says, with the promised [`arithmetic`].
//!
//! One run stands for every interleaving. Each wait learns only what the earliest flag that could end it would tell
//! ([`flags`]), and accesses that this leaves unordered ([`order`]) are a fault, as is any use of a pending
//! transfer's memory. Without such a race, every schedule reads the same values and passes the same waits.

mod arithmetic;
mod bounds;
pub mod case;
pub mod catalogue;
pub mod content;
pub mod definition;
pub mod fault;
pub mod flags;
mod layouts;
pub mod machine;
pub mod memory;
mod mutants;
pub mod order;
mod outputs;
mod proofs;
mod scheduler;
mod script;
