//! PyTorch's option classes, such as `AllreduceOptions`.

use std::time::Duration;

use oxccl::Op;
use pyo3::intern;
use pyo3::prelude::*;

use crate::element::Element;
use crate::error::invalid;

/// In the order of `c10d::ReduceOp::RedOpType`, which `PREMUL_SUM` ends.
const OPS: [Op; 8] = [Op::Sum, Op::Average, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];

/// Each attribute costs a call into PyTorch, so those that only some classes have are read on demand.
pub struct Options<'py> {
    object: Bound<'py, PyAny>,
    pub is_async: bool,
    pub timeout: Option<Duration>,
}

impl<'py> Options<'py> {
    pub fn read(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let timeout = object.getattr(intern!(py, "timeout"))?;
        let seconds: f64 = timeout.call_method0(intern!(py, "total_seconds"))?.extract()?;
        Ok(Self {
            object: object.clone(),
            is_async: object.getattr(intern!(py, "asyncOp"))?.is_truthy()?,
            // PyTorch says "none" with zero or less.
            timeout: (seconds > 0.0).then(|| Duration::from_secs_f64(seconds)),
        })
    }

    /// A negative rank wraps, and the core's error shows it as it was.
    pub fn root(&self) -> PyResult<usize> {
        Ok(self.object.getattr(intern!(self.object.py(), "rootRank"))?.extract::<isize>()? as usize)
    }

    pub fn op(&self, element: Element) -> PyResult<Op> {
        let op = self.object.getattr(intern!(self.object.py(), "reduceOp"))?;
        // A `ReduceOp` hashes to its kind, in a third of the time that it takes to ask for that.
        let op = match op.hash()? as usize {
            kind if kind < OPS.len() => OPS[kind],
            kind if kind == OPS.len() => element.scaled_sum(&factor_of(&op)?)?,
            kind => return Err(invalid(format!("there is no reduction {kind}"))),
        };
        element.defined(op)
    }
}

/// PyTorch makes a float or a tensor of any factor, and tensors of integers need an integer.
fn factor_of<'py>(op: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let mut factor = op.call_method0("__getstate__")?.get_item(1)?;
    if factor.hasattr("item")? {
        factor = factor.call_method0("item")?;
    }
    let value: f64 = factor.extract()?;
    let is_integer = value.fract() == 0.0 && (value != 0.0 || value.is_sign_positive());
    if is_integer { factor.call_method0("__int__") } else { Ok(factor) }
}
