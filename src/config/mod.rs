//! Settings, logging and tracing, and the one list of backends.

pub(crate) mod backends;
pub(crate) mod deadline;
pub(crate) mod environment;
pub(crate) mod format;
pub(crate) mod if_built;
pub(crate) mod log;
pub(crate) mod quantity;
pub mod settings;
pub mod trace;
pub(crate) mod unwind;
