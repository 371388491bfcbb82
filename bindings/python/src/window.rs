//! Memory that peers read where it lies, and one-sided calls.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem;
use std::sync::Mutex;
use std::time::Instant;

use oxccl::{Communicator, OneSidedWindow, Result, SharedBuffer};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::array::Array;
use crate::cuda::Stream;
use crate::error::{invalid, raise};
use crate::launch::interrupt;
use crate::signals::{INTERVAL, lock};

/// Zeroed bytes, with the buffer protocol. Peers on this host read them with no copy.
#[pyclass(frozen, module = "oxccl")]
pub struct Window {
    memory: Memory,
    bytes: usize,
}

enum Memory {
    Plain { _registration: oxccl::Window, buffer: SharedBuffer<u8> },
    OneSided(OneSidedWindow<u8>),
}

impl Window {
    pub fn open(comm: &Communicator, bytes: usize, is_one_sided: bool) -> Result<Self> {
        let memory = if is_one_sided {
            Memory::OneSided(comm.allocate_window(bytes)?)
        } else {
            let buffer = SharedBuffer::new(bytes)?;
            Memory::Plain { _registration: comm.register(&buffer)?, buffer }
        };
        Ok(Self { memory, bytes })
    }

    fn address(&self) -> *mut u8 {
        match &self.memory {
            Memory::Plain { buffer, .. } => buffer.as_raw(),
            Memory::OneSided(window) => window.as_raw(),
        }
    }

    /// A put from `array`, or a get into it.
    pub fn transfer(
        &self,
        comm: &Communicator,
        is_put: bool,
        array: &Bound<'_, PyAny>,
        peer: usize,
        offset: usize,
    ) -> PyResult<()> {
        let Memory::OneSided(window) = &self.memory else {
            return Err(invalid("the window was not made with one_sided=True"));
        };
        let (py, array) = (array.py(), &Array::borrow(array, "the array", Stream::DEFAULT)?);
        if array.device.is_some() {
            return Err(invalid("the array of a put or a get must be in host memory"));
        }
        if !is_put {
            array.check_writable("the array")?;
        }
        // SAFETY: the array stays in place, and it is writable if that is needed.
        py.detach(move || unsafe { comm.transfer_raw(is_put, array.memory, peer, window, offset) })
            .map_err(raise)
    }
}

/// Waits with the GIL released. Ctrl-C fails the communicator.
pub fn wait_signal(
    py: Python<'_>,
    comm: &Communicator,
    peer: usize,
    index: usize,
    count: usize,
) -> PyResult<()> {
    let interruption = Mutex::new(Ok(()));
    let outcome = py.detach(|| {
        let last_look = Cell::new(Instant::now());
        comm.wait_signal_with(peer, index, count, &|| {
            if last_look.get().elapsed() >= INTERVAL {
                last_look.set(Instant::now());
                if let Err(error) = Python::attach(|py| py.check_signals()) {
                    *lock(&interruption) = Err(error);
                    interrupt(comm);
                }
            }
        })
    });
    mem::replace(&mut *lock(&interruption), Ok(())).and(outcome.map_err(raise))
}

#[pymethods]
impl Window {
    fn __len__(&self) -> usize {
        self.bytes
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let (address, bytes) = (this.get().address().cast(), this.get().bytes as isize);
        // SAFETY: Python gives a view to fill, which then keeps this object and its memory alive.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), address, bytes, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
