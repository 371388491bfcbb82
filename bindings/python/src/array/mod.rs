//! Another library's memory, borrowed with no copy.

mod buffer;
mod dlpack;

use std::ptr;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::cuda::Stream;
use crate::element::Element;
use crate::error::invalid;
pub use dlpack::ExchangeApi;

/// Contiguous elements, which stay in place until this is dropped.
pub struct Array {
    pub memory: *mut [u8],
    pub element: Element,
    /// The ordinal of the CUDA device that holds it.
    pub device: Option<usize>,
    is_writable: bool,
    owner: Owner,
}

#[allow(dead_code, reason = "they are held to be dropped")]
enum Owner {
    Buffer(buffer::View),
    /// A capsule, or the array itself.
    Object(Py<PyAny>),
}

// SAFETY: only the engine follows the pointer, and each owner attaches to Python to let go.
unsafe impl Send for Array {}
// SAFETY: as above.
unsafe impl Sync for Array {}

impl Array {
    /// Borrows `object`, which errors call `role`. On a CUDA device, it is ready for later work in `stream`.
    pub fn borrow(object: &Bound<'_, PyAny>, role: &str, stream: Stream) -> PyResult<Self> {
        if buffer::is_offered_by(object) {
            // JAX has a buffer for only some of its types, and CuPy for none on a device.
            return buffer::borrow(object, role).or_else(|refusal| {
                match dlpack::borrow(object, role, stream) {
                    Err(cause) if dlpack::is_on_cuda(object) => Err(cause),
                    borrowed => borrowed.ok().flatten().ok_or(refusal),
                }
            });
        }
        dlpack::borrow(object, role, stream)?.ok_or_else(|| match object.get_type().name() {
            Ok(name) => PyTypeError::new_err(format!(
                "{role} is of type {name}, which has neither the buffer protocol nor DLPack"
            )),
            Err(error) => error,
        })
    }

    fn new(address: *mut u8, bytes: usize, element: Element, is_writable: bool, owner: Owner) -> Self {
        let memory = ptr::slice_from_raw_parts_mut(address, bytes);
        Self { memory, element, device: None, is_writable, owner }
    }

    /// What keeps the memory in place, unless that is a buffer.
    pub fn object(&self) -> Option<&Py<PyAny>> {
        if let Owner::Object(object) = &self.owner { Some(object) } else { None }
    }

    pub fn check_writable(&self, role: &str) -> PyResult<()> {
        if self.is_writable { Ok(()) } else { Err(invalid(format!("{role} is read-only"))) }
    }
}

fn strided(role: &str) -> PyErr {
    invalid(format!("{role} is not contiguous in C order: pass a contiguous copy"))
}
