//! What oxccl asks of a backend, and the types that the core and the backends share.

mod data;
mod error;
mod partial;
mod queue;
pub mod transport;

pub use data::{DataType, Fold};
pub use error::{Error, ErrorKind, Result};
pub use partial::{Conversion, Direction, Partial};
pub use queue::{Mark, Queue, Reduction, Reuse};
