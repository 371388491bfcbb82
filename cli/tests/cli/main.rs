//! Tests of the real `oxccl` binary.

mod bench;
mod bench_format;
mod completions;
mod doctor;
mod info;
mod run;
mod signals;
mod support;
mod trace;
