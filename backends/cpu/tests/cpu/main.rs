//! The CPU backend, through its public interface, on every instruction set that the machine has.

mod case;
mod guarded;
mod properties;
mod reference;
mod values;
