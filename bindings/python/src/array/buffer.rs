//! The buffer protocol. PyO3's wrapper is no use here: it refuses scalars and the arrays of `ctypes`.

use std::ffi::{CStr, c_char, c_int};

use oxccl::DataType;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use super::{Array, Owner, strided};
use crate::element::Element;

/// Boxed, since an exporter may point into it.
pub struct View(Box<ffi::Py_buffer>);

impl View {
    fn of(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut view = Self(Box::new(ffi::Py_buffer::new()));
        // SAFETY: the object is live, and the view is ours to fill.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view.0, flags) } {
            0 => Ok(view),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    fn element(&self, role: &str) -> PyResult<Element> {
        let raw = &*self.0;
        // SAFETY: a filled view has no format, which means bytes, or a C string.
        let format = if raw.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(raw.format) } };
        Element::of_format(format.to_bytes(), raw.itemsize as usize).ok_or_else(|| {
            PyTypeError::new_err(format!(
                "{role} has elements of format {format:?}, but must hold numbers or bools in native byte order"
            ))
        })
    }
}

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
    let (view, element) = match View::of(object, ffi::PyBUF_FULL_RO) {
        Ok(view) => view.element(role).map(|element| (view, element))?,
        Err(cause) => match ml_dtype_of(object) {
            // The protocol has no format for it, so NumPy gives the buffer only to those who ask for none.
            Some(data_type) => (View::of(object, ffi::PyBUF_STRIDES)?, Element::Number(data_type)),
            None => {
                let cause = cause.value(object.py());
                return Err(PyTypeError::new_err(format!("{role} has no usable buffer: {cause}")));
            }
        },
    };
    let raw = &*view.0;
    // SAFETY: the view is filled.
    if unsafe { ffi::PyBuffer_IsContiguous(raw, b'C' as c_char) } == 0 {
        return Err(strided(role));
    }
    let (address, bytes, is_writable) = (raw.buf.cast(), raw.len as usize, raw.readonly == 0);
    Ok(Array::new(address, bytes, element, is_writable, Owner::Buffer(view)))
}

/// The type of a NumPy array of `ml_dtypes`, if it is one of the core's, in this machine's byte order.
fn ml_dtype_of(object: &Bound<'_, PyAny>) -> Option<DataType> {
    let py = object.py();
    let dtype = object.getattr(intern!(py, "dtype")).ok()?;
    let name = dtype.getattr(intern!(py, "type")).ok()?.getattr(intern!(py, "__name__")).ok()?;
    let data_type = match name.extract().ok()? {
        "bfloat16" => DataType::Bf16,
        "float8_e4m3fn" => DataType::F8E4M3,
        "float8_e5m2" => DataType::F8E5M2,
        _ => return None,
    };
    dtype.getattr(intern!(py, "isnative")).ok()?.is_truthy().ok()?.then_some(data_type)
}
