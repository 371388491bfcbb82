//! What every backend and transport must do.

#[path = "../support/mod.rs"]
mod support;

mod harness;
