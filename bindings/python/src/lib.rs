//! `oxccl._native`: the core, for the Python code in `../oxccl`, which is what users see.
//!
//! It has a copy of the core to itself, and so shares nothing with a `libccl.so.2` in the same process.

mod arguments;
mod array;
#[cfg(all(target_env = "gnu", not(debug_assertions)))]
mod backtrace;
mod call;
mod cuda;
mod element;
mod error;
mod joining;
mod launch;
mod rank;
mod request;
mod signals;
mod torch;
mod window;

use pyo3::prelude::*;

// The list of dropped requests relies on the GIL to be unlocked at a fork.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", oxccl::VERSION)?;
    module.add_function(wrap_pyfunction!(cuda::new_stream, module)?)?;
    module.add_function(wrap_pyfunction!(joining::unique_id, module)?)?;
    module.add_function(wrap_pyfunction!(joining::timeout_with, module)?)?;
    module.add_function(wrap_pyfunction!(joining::local_id, module)?)?;
    module.add_function(wrap_pyfunction!(joining::host_label, module)?)?;
    module.add_class::<joining::StartUp>()?;
    module.add_class::<rank::Rank>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<request::Received>()?;
    module.add_class::<window::Window>()?;
    torch::register(module)
}
