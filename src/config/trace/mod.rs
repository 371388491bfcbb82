//! Traces: the files that `OXCCL_TRACE` makes ranks write, and reading them.

mod format;
mod reader;
mod recorder;

pub use format::{EXTENSION, MAX_BYTES};
pub use reader::{Call, Lane, Outcome, Recording, Step};

pub(crate) use format::{Event, MIN_BYTES, TAGGED_QUEUE};
pub(crate) use recorder::Recorder;
