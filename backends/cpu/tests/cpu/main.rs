//! The CPU backend, through its public interface, on every instruction set that the machine has.

mod case;
mod compression;
mod exhaustive;
mod float_mode;
mod guarded;
mod promises;
mod properties;
#[cfg(feature = "rayon")]
mod threads;
mod values;
