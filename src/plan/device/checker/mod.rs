//! Proves the planner's programs right and free of deadlock, with no I/O.
//!
//! The real validation and planner turn a case into a [`script`] for each rank, and a [`machine`] with inboxes, rings
//! and credit runs those. The cases, the definitions and the symbolic memory are those of the
//! [host's checker](crate::plan::checker).
//!
//! One run stands for every schedule. Each wait learns only what the earliest flag that could end it would tell, and
//! accesses that this leaves unordered are a fault. Without such a race, every schedule passes the same waits.

mod machine;
mod mutants;
mod proofs;
mod script;
