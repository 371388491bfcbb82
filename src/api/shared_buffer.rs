//! Host memory that peers can read with no copy.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use crate::config::backends::shm::Allocation;
use oxccl_backend::{Result, error};

use crate::Element;

/// A zeroed, page-aligned slice that can be [registered](crate::Communicator::register) as a window.
///
/// A forked child shares it with its parent, and gets no copy.
pub struct SharedBuffer<T> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> SharedBuffer<T> {
    /// `len` elements, all zero.
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.checked_mul(size_of::<T>());
        let bytes =
            bytes.ok_or_else(|| error!(OutOfMemory, "cannot allocate {len} elements of {}", T::DATA_TYPE))?;
        Ok(Self { allocation: Allocation::new(bytes)?, len, element: PhantomData })
    }

    /// The first element, with no borrow of the contents.
    pub fn as_raw(&self) -> *mut T {
        self.allocation.address().cast()
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the allocation is large enough and page-aligned, and any bytes are a valid element.
        unsafe { slice::from_raw_parts(self.as_raw(), self.len) }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and no other value refers to this allocation's contents. Peers read them
        // only during a call, which borrows the buffer.
        unsafe { slice::from_raw_parts_mut(self.as_raw(), self.len) }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
