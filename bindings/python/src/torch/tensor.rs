//! Tensors: borrowing those whose memory is their elements in order, and staging the others.

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyInt, PyList, PyString, PyTuple, PyType};

use crate::array::{Array, ExchangeApi};
use crate::element::Element;
use crate::error::invalid;

struct Torch {
    tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    exchange: &'static ExchangeApi,
}

impl Torch {
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let tensor = py.import("torch")?.getattr("Tensor")?;
            let exchange = ExchangeApi::of(&tensor)
                .ok_or_else(|| PyRuntimeError::new_err("oxccl needs PyTorch 2.11 or later"))?;
            let parameter = py.import("torch.nn")?.getattr("Parameter")?.unbind();
            Ok(Self { tensor: tensor.unbind(), parameter, exchange })
        })
    }

    /// Whether `object` is a tensor with no subclass's behaviour.
    fn is_ordinary(&self, object: &Bound<'_, PyAny>) -> bool {
        let class = object.get_type();
        class.is(&self.tensor) || class.is(&self.parameter)
    }
}

/// `None` unless the tensor is plain.
fn borrow(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Array>> {
    let (py, torch) = (tensor.py(), Torch::get(tensor.py())?);
    if !torch.is_ordinary(tensor) {
        return Ok(None);
    }
    // SAFETY: it is of the class that has this API.
    let Some(array) = (unsafe { torch.exchange.borrow(tensor) }) else { return Ok(None) };
    let is_lazy = tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
        || matches!(array.element, Element::Complex(_))
            && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?;
    Ok((!is_lazy).then_some(array))
}

/// For a tensor that is contiguous and dense.
pub fn borrow_plain(tensor: &Bound<'_, PyAny>) -> PyResult<Array> {
    match borrow(tensor)? {
        Some(array) => Ok(array),
        None => Err(invalid(format!("oxccl takes no tensors of {}", tensor.getattr("dtype")?))),
    }
}

/// Whether the tensor's memory is its elements, in order.
#[pyfunction]
pub fn is_plain(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(borrow(tensor)?.is_some())
}

/// Whether each tensor in these nested lists is of no subclass, and has one of the `attributes` true.
#[pyfunction]
pub fn are_ordinary(operands: &Bound<'_, PyAny>, attributes: &Bound<'_, PyList>) -> PyResult<bool> {
    let torch = Torch::get(operands.py())?;
    if torch.is_ordinary(operands) {
        for attribute in attributes {
            if operands.getattr(attribute.cast::<PyString>()?)?.is_truthy()? {
                return Ok(true);
            }
        }
        return Ok(false);
    }
    if !operands.is_instance_of::<PyList>() && !operands.is_instance_of::<PyTuple>() {
        return Ok(operands.is_instance_of::<PyInt>());
    }
    for operand in operands.try_iter()? {
        if !are_ordinary(&operand?, attributes)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// What a call does with a tensor. Each is a method of Python's `Staging`.
#[derive(Clone, Copy)]
pub enum Access {
    Read,
    Write,
    Update,
}

/// Python's `Staging`, which is made on first need. Only PyTorch can copy a tensor of any layout.
#[derive(Default)]
pub struct Staging<'py>(Option<Bound<'py, PyAny>>);

impl<'py> Staging<'py> {
    /// The tensor's own memory, or else a copy.
    pub fn borrow(&mut self, tensor: &Bound<'py, PyAny>, access: Access) -> PyResult<Array> {
        borrow(tensor)?.map_or_else(|| self.copy(std::slice::from_ref(tensor), access), Ok)
    }

    /// One array that has the elements of all the `tensors`, of which there is at least one.
    pub fn copy(&mut self, tensors: &[Bound<'py, PyAny>], access: Access) -> PyResult<Array> {
        static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = tensors[0].py();
        let staging = match &mut self.0 {
            Some(staging) => staging,
            none => none.insert(CLASS.import(py, "oxccl.torch._staging", "Staging")?.call0()?),
        };
        let method = match access {
            Access::Read => intern!(py, "read"),
            Access::Write => intern!(py, "write"),
            Access::Update => intern!(py, "update"),
        };
        borrow_plain(&staging.call_method1(method, (tensors,))?)
    }

    /// Copies the results back.
    pub fn finish(self) -> PyResult<()> {
        self.0.map_or(Ok(()), |staging| staging.call_method0(intern!(staging.py(), "finish")).map(drop))
    }

    pub fn into_object(self) -> Option<Py<PyAny>> {
        self.0.map(Bound::unbind)
    }
}
