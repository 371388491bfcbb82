//! Tests of the real `oxccl` binary.

mod bench;
mod info;
mod run;
mod signals;
mod support;
