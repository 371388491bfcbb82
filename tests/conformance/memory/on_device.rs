//! The memory of a real backend.

use std::cell::RefCell;
use std::sync::Arc;

use oxccl::DeviceBuffer;
use oxccl::backend::{Device, MemoryKind, Stream};

use super::Memory;

/// Opens a stream on a device.
pub type OpenStream = fn(&Arc<dyn Device>) -> Box<dyn Stream>;

/// With its first two arguments given, an [`Allocator`](super::Allocator).
#[allow(dead_code, reason = "a build may have no backend for devices")]
pub fn on_device(
    device: &Arc<dyn Device>,
    open: OpenStream,
    kind: MemoryKind,
    bytes: usize,
) -> Box<dyn Memory> {
    Box::new(OnDevice { buffer: RefCell::new(DeviceBuffer::new(device, kind, bytes).unwrap()), open })
}

struct OnDevice {
    buffer: RefCell<DeviceBuffer<u8>>,
    open: OpenStream,
}

impl Memory for OnDevice {
    fn address(&self) -> *mut u8 {
        self.buffer.borrow().as_raw()
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.buffer.borrow_mut().write(offset, bytes).unwrap();
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.buffer.borrow().read(offset, &mut bytes).unwrap();
        bytes
    }

    fn guard(&self, _: usize) {}

    fn device(&self) -> Option<Arc<dyn Device>> {
        Some(Arc::clone(self.buffer.borrow().device()))
    }

    fn stream(&self) -> Option<Box<dyn Stream>> {
        Some((self.open)(self.buffer.borrow().device()))
    }
}
