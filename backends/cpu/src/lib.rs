//! Copies and reductions on the CPU.
