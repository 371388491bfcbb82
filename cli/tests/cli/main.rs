//! Tests of the real `oxccl` binary.

mod bench;
mod completions;
mod doctor;
mod info;
mod run;
mod signals;
mod support;
mod trace;
