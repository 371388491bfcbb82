//! Times the production algorithms for several hosts on a [`cluster`] that exists only as numbers.
//!
//! The real planner and algorithms write each rank's steps, and a discrete-event [`machine`] charges for
//! them. No data moves. The [`table`] holds the results against a lower [`bound`].

mod bound;
mod cluster;
mod machine;
mod promises;
mod table;
