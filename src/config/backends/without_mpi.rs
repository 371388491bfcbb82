//! The `mpi` network in a build that lacks the feature.

use oxccl_backend::{Result, error};

use super::{Opened, Site};

pub(super) const ABOUT: &str = "not in this build";

pub(super) fn open(_: &Site<'_>) -> Result<Opened> {
    Err(error!(InvalidUsage, "oxccl was built without MPI: build the crate with `--features mpi`"))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use crate::{Communicator, Settings, UniqueId};

    #[test]
    fn asking_for_mpi_says_how_to_get_it() {
        let (id, mut settings) = (UniqueId::local().unwrap(), Settings::default());
        settings.set("OXCCL_TRANSPORT", "mpi").unwrap();
        let join = |rank| {
            let error = Communicator::join_with(&id, rank, 2, &settings).unwrap_err();
            assert!(error.message().contains("--features mpi"), "{error}");
        };
        thread::scope(|scope| {
            scope.spawn(|| join(1));
            join(0);
        });
    }
}
