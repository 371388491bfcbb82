//! What a NIC needs to know of a GPU: its place on the PCI bus, and its memory as a dma-buf.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// A device's place on the PCI bus. It is shown as Linux names it, such as `0000:3b:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
#[allow(missing_docs, reason = "they are PCI's own terms")]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
    pub function: u32,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

/// Device memory that a NIC may read and write with no copy in host memory.
#[derive(Clone, Debug)]
pub struct DmaBuf {
    /// The descriptor that the GPU's driver has exported.
    pub file: Arc<OwnedFd>,
    /// Where the memory starts in that file.
    pub offset: usize,
    /// Where it starts for the GPU. The host cannot use it.
    pub address: *mut u8,
    /// Its length.
    pub bytes: usize,
    /// Whose memory it is.
    pub exporter: Exporter,
}

// SAFETY: the address is never followed.
unsafe impl Send for DmaBuf {}

/// The driver of a [`DmaBuf`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exporter {
    /// With the device's ordinal.
    Cuda(i32),
    /// Intel's.
    LevelZero,
}
