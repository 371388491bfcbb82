//! DLPack. A capsule is held and never consumed, so its own destructor gives the tensor back.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use super::{Array, Owner, strided};
use crate::cuda::Stream;
use crate::element::Element;
use crate::error::invalid;

const MAJOR_VERSION: u32 = 1;
/// The CPU's own, and what CUDA and ROCm have pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
/// CUDA's device memory, and its managed memory.
const CUDA_DEVICES: [i32; 2] = [2, 13];
/// A result written to a copy would be lost, so the flag for one counts as read-only.
const READ_ONLY_OR_COPIED: u64 = 0b11;

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// `None` if `object` is no capsule, and cannot make one.
pub fn borrow(object: &Bound<'_, PyAny>, role: &str, stream: Stream) -> PyResult<Option<Array>> {
    let capsule = match object.cast::<PyCapsule>() {
        Ok(capsule) => capsule.clone(),
        Err(_) => match object.getattr_opt("__dlpack__")? {
            Some(export) => request(&export, is_on_cuda(object).then_some(stream))?.cast_into()?,
            None => return Ok(None),
        },
    };
    let (tensor, is_writable) = open(&capsule, role)?;
    let owner = Owner::Object(capsule.clone().into_any().unbind());
    tensor.as_array(role, is_writable, owner).map(Some)
}

/// The table of C functions by which a class describes its arrays, with no capsule and no allocation.
#[repr(C)]
pub struct ExchangeApi {
    major: u32,
    minor: u32,
    /// The table of an earlier version, and the functions that allocate.
    unused: [usize; 4],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int>,
}

impl ExchangeApi {
    pub fn of(class: &Bound<'_, PyAny>) -> Option<&'static Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
        // SAFETY: every version starts with its number, and DLPack has the table live as long as the process.
        let api: &Self =
            unsafe { (table.cast::<u32>().read() == MAJOR_VERSION).then(|| table.cast().as_ref())? };
        api.describe.and(Some(api))
    }

    /// `None` if the array is not contiguous, or is of a kind that no call takes. No stream is made to wait for it.
    ///
    /// # Safety
    /// `object` is of the class that has this table.
    pub unsafe fn borrow(&self, object: &Bound<'_, PyAny>) -> Option<Array> {
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: by this function's own condition.
        if unsafe { self.describe?(object.as_ptr(), tensor.as_mut_ptr()) } != 0 {
            PyErr::take(object.py());
            return None;
        }
        // SAFETY: the call has filled it. Its lists are valid until control returns to Python.
        let tensor = unsafe { tensor.assume_init_ref() };
        tensor.contiguous_elements()?;
        tensor.as_array("the array", true, Owner::Object(object.clone().unbind())).ok()
    }
}

pub fn is_on_cuda(object: &Bound<'_, PyAny>) -> bool {
    let device = object.call_method0(intern!(object.py(), "__dlpack_device__"));
    device.and_then(|device| device.extract()).is_ok_and(|(kind, _): (i32, i32)| CUDA_DEVICES.contains(&kind))
}

/// Asks for the versioned form, the only one that can say that it is read-only. The array's library makes
/// `stream` wait for the work that writes it.
fn request<'py>(export: &Bound<'py, PyAny>, stream: Option<Stream>) -> PyResult<Bound<'py, PyAny>> {
    let keywords = PyDict::new(export.py());
    if let Some(stream) = stream {
        keywords.set_item("stream", stream.for_dlpack())?;
    }
    keywords.set_item("max_version", (MAJOR_VERSION, 0))?;
    match export.call((), Some(&keywords)) {
        Err(error) if error.is_instance_of::<PyTypeError>(export.py()) => {
            keywords.del_item("max_version")?;
            export.call((), Some(&keywords))
        }
        answer => answer,
    }
}

/// The tensor, and whether it may be written.
fn open<'a>(capsule: &'a Bound<'_, PyCapsule>, role: &str) -> PyResult<(&'a Tensor, bool)> {
    let named = |name| capsule.is_valid_checked(Some(name)).then(|| capsule.pointer_checked(Some(name)));
    if let Some(pointer) = named(c"dltensor") {
        // SAFETY: a capsule of this name owns a `DLManagedTensor`, which starts with its tensor.
        return Ok((unsafe { pointer?.cast().as_ref() }, true));
    }
    let Some(pointer) = named(c"dltensor_versioned").transpose()? else {
        return Err(PyTypeError::new_err(format!("{role} is a capsule, but holds no unused DLPack tensor")));
    };
    // SAFETY: every version starts with its number.
    match unsafe { pointer.cast::<u32>().read() } {
        MAJOR_VERSION => {
            // SAFETY: this is the layout of that version.
            let managed: &Versioned = unsafe { pointer.cast().as_ref() };
            Ok((&managed.tensor, managed.flags & READ_ONLY_OR_COPIED == 0))
        }
        other => Err(PyTypeError::new_err(format!("{role} has DLPack version {other}, not {MAJOR_VERSION}"))),
    }
}

impl Tensor {
    fn as_array(&self, role: &str, is_writable: bool, owner: Owner) -> PyResult<Array> {
        let kind = self.device_type;
        let device = CUDA_DEVICES.contains(&kind).then_some(self.device_id as usize);
        if device.is_none() && !HOST_DEVICES.contains(&kind) {
            return Err(invalid(format!(
                "{role} is neither in host memory nor in CUDA's (DLPack device {kind})"
            )));
        }
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        let element = Element::of_dlpack(self.code, bits).ok_or_else(|| {
            PyTypeError::new_err(format!("{role} has elements of DLPack type {} and {bits} bits", self.code))
        })?;
        let bytes = self.contiguous_elements().ok_or_else(|| strided(role))? * (bits / 8);
        let address = self.data.wrapping_add(self.byte_offset as usize);
        Ok(Array { device, ..Array::new(address, bytes, element, is_writable, owner) })
    }

    /// `None` if it has gaps, or is not in C order.
    fn contiguous_elements(&self) -> Option<usize> {
        let list = |values: *const i64| match values.is_null() {
            true => &[],
            // SAFETY: each list that the tensor has holds a value for each dimension.
            false => unsafe { slice::from_raw_parts(values, self.dimensions as usize) },
        };
        let (shape, strides) = (list(self.shape), list(self.strides));
        if shape.contains(&0) {
            return Some(0);
        }
        let mut elements = 1;
        for (axis, &length) in shape.iter().enumerate().rev() {
            if length > 1 && strides.get(axis).is_some_and(|&stride| stride != elements) {
                return None;
            }
            elements = length.checked_mul(elements)?;
        }
        usize::try_from(elements).ok()
    }
}
