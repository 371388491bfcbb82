//! The kinds of memory that buffers lie in. A backend brings one [`Allocator`].

mod arena;
mod late;
mod late_queue;
mod on_device;
mod pages;

use std::sync::Arc;
use std::{ptr, slice};

use oxccl::SharedBuffer;
use oxccl::backend::Device;

use crate::conformance::user_stream::UserStream;

pub use arena::{Arena, Buffer};
pub use late::{LateDevice, LateStream, Sharing, late, late_window};
use late_queue::LateQueue;
pub use on_device::OnDevice;
pub use pages::Pages;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Input,
    Output,
}

/// Gives at least so many bytes. They start on a page if the memory can be guarded.
pub type Allocator = fn(usize) -> Box<dyn Memory>;

/// One allocation. The tests keep within it.
pub trait Memory {
    /// As the library is given it.
    fn address(&self) -> *mut u8;

    /// Where the host finds the bytes, for the three methods that follow.
    fn contents(&self) -> *mut u8 {
        self.address()
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is within the allocation, and no call is using it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.contents().add(offset), bytes.len()) }
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: as for a write.
        unsafe { slice::from_raw_parts(self.contents().add(offset), len) }.to_vec()
    }

    /// Makes any access to a page fault, if the memory can. Canaries do the rest.
    fn guard(&self, offset: usize) {
        // SAFETY: the page is within the allocation, and nothing borrows it.
        unsafe { pages::forbid(self.contents().add(offset), pages::size()) }
    }

    /// The only way to the memory, if the host has none.
    fn device(&self) -> Option<Arc<dyn Device>> {
        None
    }

    /// A new stream on that device.
    fn stream(&self) -> Option<Box<dyn UserStream>> {
        None
    }

    /// What an application might do to wait for the whole device, while calls are pending.
    fn synchronise(&self) {}

    /// Whether to register it as a window.
    fn is_window(&self) -> bool {
        false
    }
}

/// Ordinary memory.
pub fn host(bytes: usize) -> Box<dyn Memory> {
    Box::new(Host::Private(Pages::new(bytes)))
}

/// Memory that peers read where it lies.
pub fn window(bytes: usize) -> Box<dyn Memory> {
    Box::new(Host::Shared(SharedBuffer::new(bytes).unwrap()))
}

enum Host {
    Private(Pages),
    Shared(SharedBuffer<u8>),
}

impl Memory for Host {
    fn address(&self) -> *mut u8 {
        match self {
            Self::Private(pages) => pages.address(),
            Self::Shared(buffer) => buffer.as_raw(),
        }
    }

    fn is_window(&self) -> bool {
        matches!(self, Self::Shared(_))
    }
}
