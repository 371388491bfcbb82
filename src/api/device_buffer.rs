//! Memory on a device, owned by Rust.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, mem};

use oxccl_backend::{DataType, Device, MemoryKind, Region, Result, error};
use oxccl_os::process::Generation;

use crate::memory::copy_and_wait;
use crate::plan::call::Span;
use crate::{Buffer, BufferMut, Element};

/// Elements in a device's memory. Calls take it as they take a slice, and it can be paired with one.
///
/// ```no_run
/// use oxccl::{Communicator, DeviceBuffer, Op};
///
/// let comm = Communicator::from_env()?;
/// let gpu = oxccl::devices("level-zero")?.remove(0);
/// let mut gradient = DeviceBuffer::from_slice(&gpu, &[1.0f32; 1024])?;
/// comm.all_reduce(&mut gradient, Op::Sum)?;
/// assert_eq!(gradient.to_vec()?[0], comm.size() as f32);
/// # Ok::<(), oxccl::Error>(())
/// ```
pub struct DeviceBuffer<T> {
    region: Region,
    device: Arc<dyn Device>,
    len: usize,
    generation: Generation,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// `len` elements, with whatever values the memory had.
    pub fn new(device: &Arc<dyn Device>, kind: MemoryKind, len: usize) -> Result<Self> {
        let bytes = len.checked_mul(size_of::<T>());
        let bytes =
            bytes.ok_or_else(|| error!(OutOfMemory, "cannot allocate {len} elements of {}", T::DATA_TYPE))?;
        let region = device.allocate(kind, bytes.max(1))?;
        Ok(Self {
            region,
            device: Arc::clone(device),
            len,
            generation: Generation::current(),
            element: PhantomData,
        })
    }

    /// A copy of `values` in the device's own memory.
    pub fn from_slice(device: &Arc<dyn Device>, values: &[T]) -> Result<Self> {
        let mut buffer = Self::new(device, MemoryKind::Device, values.len())?;
        buffer.write(0, values).map(|()| buffer)
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first element, for the application's own kernels.
    pub fn as_raw(&self) -> *mut T {
        self.region.address().cast()
    }

    /// The device that holds it.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Copies `values` to the elements from `start` on, and waits for that.
    pub fn write(&mut self, start: usize, values: &[T]) -> Result<()> {
        // SAFETY: the range has been checked, and both sides are borrowed until the copy has finished.
        unsafe { self.copy(values.as_ptr(), self.at(start, values.len())?, values.len()) }
    }

    /// Copies the elements from `start` on to `values`, and waits for that.
    pub fn read(&self, start: usize, values: &mut [T]) -> Result<()> {
        // SAFETY: as for a write.
        unsafe { self.copy(self.at(start, values.len())?, values.as_mut_ptr(), values.len()) }
    }

    /// A copy on the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len);
        self.read(0, &mut values).map(|()| values)
    }

    fn at(&self, start: usize, count: usize) -> Result<*mut T> {
        match start.checked_add(count) {
            Some(end) if end <= self.len => Ok(self.as_raw().wrapping_add(start)),
            _ => Err(error!(InvalidArgument, "{count} elements from {start} on are not among {}", self.len)),
        }
    }

    /// # Safety
    /// Both ranges are valid until this returns.
    unsafe fn copy(&self, source: *const T, destination: *mut T, count: usize) -> Result<()> {
        // SAFETY: the caller guarantees it.
        unsafe { copy_and_wait(&*self.device, source.cast(), destination.cast(), count * size_of::<T>()) }
    }
}

impl<T: Element> Buffer for DeviceBuffer<T> {
    type Element = T;

    fn span(&self) -> (Span, DataType) {
        (Span { address: self.region.address(), bytes: self.len * size_of::<T>() }, T::DATA_TYPE)
    }

    fn buffer_device(&self) -> Option<&Arc<dyn Device>> {
        Some(&self.device)
    }
}

impl<T: Element> BufferMut for DeviceBuffer<T> {
    fn span_mut(&mut self) -> (Span, DataType) {
        self.span()
    }
}

impl<T> Drop for DeviceBuffer<T> {
    /// A forked child must not close its parent's device.
    fn drop(&mut self) {
        if !self.generation.is_current() {
            mem::forget(Arc::clone(&self.device));
        }
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} elements on {})", self.len, self.device.name())
    }
}
