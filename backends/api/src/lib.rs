//! What oxccl asks of a backend, and the types that the core and the backends share.

mod data;
mod device;
mod error;
pub mod gpu;
mod memory;
mod partial;
mod queue;
mod stream;
pub mod transport;

pub use data::{DataType, Fold};
pub use device::Device;
pub use error::{Error, ErrorKind, Result};
pub use memory::{Allocation, DeviceMemory, Export, Identity, MemoryKind, Region, chip_of};
pub use partial::{Conversion, Direction, Partial};
pub use queue::{Mark, Queue, Reduction, Reuse};
pub use stream::{Hold, Marker, Stream};
