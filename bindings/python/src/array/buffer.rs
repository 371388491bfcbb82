//! The buffer protocol. PyO3's wrapper is no use here: it refuses scalars and the arrays of `ctypes`.

use std::ffi::{CStr, c_char};

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::{Array, Owner, strided};
use crate::element::Element;

/// Boxed, since an exporter may point into it.
pub struct View(Box<ffi::Py_buffer>);

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view is released once, while attached. One that was never filled has no exporter.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

pub fn is_offered_by(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: it is a live object.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

pub fn borrow(object: &Bound<'_, PyAny>, role: &str) -> PyResult<Array> {
    let mut view = View(Box::new(ffi::Py_buffer::new()));
    // SAFETY: the object is live, and the view is ours to fill.
    if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view.0, ffi::PyBUF_FULL_RO) } != 0 {
        let cause = PyErr::fetch(object.py());
        return Err(PyTypeError::new_err(format!(
            "{role} has no usable buffer: {}",
            cause.value(object.py())
        )));
    }
    let raw = &*view.0;
    // SAFETY: a filled view has no format, which means bytes, or a C string.
    let format = if raw.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(raw.format) } };
    let element = Element::of_format(format.to_bytes(), raw.itemsize as usize).ok_or_else(|| {
        PyTypeError::new_err(format!(
            "{role} has elements of format {format:?}, but must hold numbers or bools in native byte order"
        ))
    })?;
    // SAFETY: the view is filled.
    if unsafe { ffi::PyBuffer_IsContiguous(raw, b'C' as c_char) } == 0 {
        return Err(strided(role));
    }
    let (address, bytes, is_writable) = (raw.buf.cast(), raw.len as usize, raw.readonly == 0);
    Ok(Array::new(address, bytes, element, is_writable, Owner::Buffer(view)))
}
