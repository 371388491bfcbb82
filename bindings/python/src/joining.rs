//! The handle inside `oxccl.Joining`, and what a start-up needs.

use std::sync::Arc;

use oxccl::{Communicator, Settings, UniqueId};
use pyo3::prelude::*;

use crate::error::raise;
use crate::rank::Rank;
use crate::request::in_seconds;
use crate::signals::interruptibly;

/// Variables' names, with their values.
pub type Changes = Vec<(String, String)>;

pub fn changed(mut settings: Settings, changes: &Changes) -> PyResult<Settings> {
    changes.iter().try_for_each(|(name, value)| settings.set(name, value)).map_err(raise)?;
    Ok(settings)
}

/// The environment's, with `changes`.
pub fn settings(changes: &Changes) -> PyResult<Settings> {
    changed(Settings::from_env().map_err(raise)?, changes)
}

#[pyfunction]
pub fn unique_id(changes: Changes) -> PyResult<String> {
    UniqueId::new_with(&settings(&changes)?).map(|id| id.to_string()).map_err(raise)
}

/// In seconds, the timeout that a communicator with these changes would have.
#[pyfunction]
pub fn timeout_with(changes: Changes) -> PyResult<Option<f64>> {
    Ok(in_seconds(settings(&changes)?.timeout()))
}

#[pyfunction]
pub fn local_id() -> PyResult<String> {
    UniqueId::local().map(|id| id.to_string()).map_err(raise)
}

/// Equal for ranks that can meet under a local id. Empty if that is unknown.
#[pyfunction]
pub fn host_label() -> String {
    oxccl::internal::host_label().map(|label| format!("{label:032x}")).unwrap_or_default()
}

#[pyclass(frozen, module = "oxccl._native")]
pub struct StartUp(Arc<oxccl::Joining>);

#[pymethods]
impl StartUp {
    #[staticmethod]
    fn from_env(changes: Changes) -> PyResult<Self> {
        Ok(Self(Communicator::start_from_env(&settings(&changes)?).map_err(raise)?.into()))
    }

    #[staticmethod]
    fn join(id: &str, rank: isize, size: isize, changes: Changes) -> PyResult<Self> {
        let (id, settings) = (id.parse().map_err(raise)?, settings(&changes)?);
        Ok(Self(
            Communicator::start_join(&id, rank as usize, size as usize, &settings).map_err(raise)?.into(),
        ))
    }

    fn done(&self) -> bool {
        self.0.is_done()
    }

    fn wait(&self, py: Python<'_>) -> PyResult<Rank> {
        let theirs = Arc::clone(&self.0);
        interruptibly(py, move || theirs.wait(), || self.abort()).map(Rank::new)
    }

    fn abort(&self) {
        self.0.abort();
    }
}
