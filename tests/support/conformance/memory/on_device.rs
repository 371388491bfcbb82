//! The memory of a real backend.

use std::cell::RefCell;
use std::sync::Arc;

use oxccl::DeviceBuffer;
use oxccl::backend::{Device, MemoryKind};

use super::Memory;
use crate::conformance::user_stream::UserStream;

/// Opens a stream on a device.
pub type OpenStream = fn(&Arc<dyn Device>) -> Box<dyn UserStream>;

pub struct OnDevice {
    buffer: RefCell<DeviceBuffer<u8>>,
    open: OpenStream,
    is_window: bool,
}

impl OnDevice {
    pub fn new(device: &Arc<dyn Device>, open: OpenStream, kind: MemoryKind, bytes: usize) -> Self {
        Self { buffer: RefCell::new(DeviceBuffer::new(device, kind, bytes).unwrap()), open, is_window: false }
    }

    pub fn registered(self) -> Self {
        Self { is_window: true, ..self }
    }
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

    fn stream(&self) -> Option<Box<dyn UserStream>> {
        Some((self.open)(self.buffer.borrow().device()))
    }

    fn is_window(&self) -> bool {
        self.is_window
    }
}
