//! What oxccl asks of a backend, and the types that the core and the backends share.

#[doc(hidden)]
pub mod abi;
mod compression;
mod data;
mod device;
mod digest;
mod dma_buf;
mod error;
mod float8;
pub mod gpu;
mod memory;
mod partial;
mod queue;
#[doc(hidden)]
pub mod ring;
mod stream;
#[doc(hidden)]
pub mod table;
pub mod transport;

pub use compression::Compression;
pub use data::{DataType, ReduceOp};
pub use device::Device;
#[doc(hidden)]
pub use digest::mix;
pub use dma_buf::{DmaBuf, Exporter, PciAddress};
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use float8::Float8Format;
pub use float8::{F8E4M3, F8E5M2};
pub use memory::{Allocation, DeviceMemory, Export, Identity, MemoryKind, Region, chip_of};
pub use partial::{Conversion, Direction, Partial};
pub use queue::{Mark, Queue, Reduction, Reuse};
pub use stream::{Hold, Marker, Stream};
