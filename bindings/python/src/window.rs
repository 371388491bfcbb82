//! Memory that peers read where it lies.

use std::ffi::c_int;

use oxccl::{Communicator, Result, SharedBuffer};
use pyo3::ffi;
use pyo3::prelude::*;

/// Zeroed bytes, with the buffer protocol. Peers on this host read them with no copy.
#[pyclass(frozen, module = "oxccl")]
pub struct Window {
    _registration: oxccl::Window,
    memory: SharedBuffer<u8>,
    bytes: usize,
}

impl Window {
    pub fn open(comm: &Communicator, bytes: usize) -> Result<Self> {
        let memory = SharedBuffer::new(bytes)?;
        Ok(Self { _registration: comm.register(&memory)?, memory, bytes })
    }
}

#[pymethods]
impl Window {
    fn __len__(&self) -> usize {
        self.bytes
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let (address, bytes) = (this.get().memory.as_raw().cast(), this.get().bytes as isize);
        // SAFETY: Python gives a view to fill, which then keeps this object and its memory alive.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), address, bytes, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
