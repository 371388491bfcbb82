//! C's types and constants, as Rust types.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;

use oxccl::backend::error;
use oxccl::{DataType, Result, UniqueId};

/// The types that both APIs have, by the numbers that both give them.
pub const DATA_TYPES: [DataType; 10] = {
    use DataType::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16]
};

/// A unique id: text, a NUL, and then anything.
#[repr(C)]
pub struct Id<const BYTES: usize>([MaybeUninit<u8>; BYTES]);

impl<const BYTES: usize> Id<BYTES> {
    pub fn new(id: &UniqueId) -> Self {
        let (mut bytes, text) = ([MaybeUninit::new(0); BYTES], id.to_string());
        bytes[..text.len()].write_copy_of_slice(text.as_bytes());
        Self(bytes)
    }

    pub fn parse(&self) -> Result<UniqueId> {
        let start = self.0.as_ptr();
        // SAFETY: C has filled it up to the first NUL.
        let text = unsafe { slice::from_raw_parts(start.cast(), libc::strnlen(start.cast(), BYTES)) };
        String::from_utf8_lossy(text).parse()
    }
}

/// An out-parameter. Only C callers create these, so it is null or writable.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Fails for a null pointer, with an error that has the parameter's `name`.
    pub fn named(self, name: &str) -> Result<NonNullOut<T>> {
        NonNull::new(self.0)
            .map(NonNullOut)
            .ok_or_else(|| error!(InvalidArgument, "{name} is a null pointer"))
    }

    /// Like `named`, and writes `blank` there in case the call fails.
    pub fn cleared(self, name: &str, blank: T) -> Result<NonNullOut<T>> {
        self.named(name).inspect(|out| out.set(blank))
    }
}

/// An [`Out`] that is not null.
pub struct NonNullOut<T>(NonNull<T>);

// SAFETY: the caller leaves it alone until the call, or its group, has ended.
unsafe impl<T: Send> Send for NonNullOut<T> {}

impl<T> NonNullOut<T> {
    pub fn set(&self, value: T) {
        // SAFETY: the C caller guarantees that it is writable.
        unsafe { self.0.write_unaligned(value) }
    }

    /// The element at `index` of the array that it points to.
    ///
    /// # Safety
    /// It starts an array that is longer than `index`.
    pub unsafe fn at(&self, index: usize) -> Self {
        // SAFETY: guaranteed by the caller.
        Self(unsafe { self.0.add(index) })
    }
}
