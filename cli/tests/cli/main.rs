//! Tests of the real `oxccl` binary.

mod bench;
mod completions;
mod info;
mod run;
mod signals;
mod support;
