//! The core's errors, as the exceptions of `oxccl._errors`.

use oxccl::{Error, ErrorKind};
use pyo3::prelude::*;
use pyo3::types::PyType;

/// The exception for `error`.
#[cold]
pub fn raise(error: Error) -> PyErr {
    let name = match error.kind() {
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::InvalidUsage => "InvalidUsageError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::RankLost => "RankLostError",
        ErrorKind::Timeout => "TimeoutError",
        ErrorKind::Aborted => "AbortedError",
        ErrorKind::NoQuorum => "NoQuorumError",
        ErrorKind::Excluded => "ExcludedError",
        _ => "Error",
    };
    Python::attach(|py| {
        let class = py.import("oxccl._errors")?.getattr(name)?.cast_into::<PyType>()?;
        Ok(PyErr::from_type(class, error.message().to_owned()))
    })
    .unwrap_or_else(|failure: PyErr| failure)
}

/// An `InvalidArgumentError`.
#[cold]
pub fn invalid(message: impl Into<String>) -> PyErr {
    raise(Error::new(ErrorKind::InvalidArgument, message))
}
