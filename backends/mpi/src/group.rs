//! Private MPI communicators: one for each set of processes, kept until MPI ends.
//!
//! None is ever freed. A rank cannot tell that no more messages are on their way to it, and MPI would
//! hand them to the next communicator with the same context, which may be the application's.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use mpi::{Rank, ffi};
use oxccl_backend::{Result, mix};

use crate::library::Library;

/// A communicator on which errors are returned.
#[derive(Clone, Copy)]
pub(crate) struct Group {
    pub library: Library,
    pub comm: ffi::MPI_Comm,
}

// SAFETY: with a `Library`, any thread may use a handle.
unsafe impl Send for Group {}
// SAFETY: with a `Library`, threads may also use one handle at the same time.
unsafe impl Sync for Group {}

impl Group {
    /// `members` are ascending ranks of `MPI_COMM_WORLD`. The first call for them waits for them all.
    pub fn of(library: Library, members: &[Rank]) -> Result<Self> {
        type Slot = Arc<OnceLock<Result<Group>>>;
        static GROUPS: Mutex<BTreeMap<Vec<Rank>, Slot>> = Mutex::new(BTreeMap::new());

        let slot = Arc::clone(
            GROUPS.lock().unwrap_or_else(PoisonError::into_inner).entry(members.into()).or_default(),
        );
        slot.get_or_init(|| Self::create(library, members)).clone()
    }

    fn create(library: Library, members: &[Rank]) -> Result<Self> {
        let (action, tag) = ("make a communicator", creation_tag(members, library.tag_bound()?));
        // SAFETY: the members are distinct and in the world, and each handle is used after it is set.
        unsafe {
            let (world, mut comm) = (ffi::RSMPI_COMM_WORLD, ffi::RSMPI_COMM_NULL);
            let (mut all, mut some) = (ffi::RSMPI_GROUP_NULL, ffi::RSMPI_GROUP_NULL);
            library.call(action, || ffi::MPI_Comm_group(world, &mut all))?;
            library.call(action, || {
                ffi::MPI_Group_incl(all, members.len() as c_int, members.as_ptr(), &mut some)
            })?;
            library.call(action, || ffi::MPI_Group_free(&mut all))?;
            let created = library.call(action, || ffi::MPI_Comm_create_group(world, some, tag, &mut comm));
            library.call(action, || ffi::MPI_Group_free(&mut some))?;
            created?;
            library.call(action, || ffi::MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN))?;
            Ok(Self { library, comm })
        }
    }
}

/// Tells apart the groups that threads make at the same time. It depends on the members alone, since
/// each of them may be making the group for another oxccl communicator.
fn creation_tag(members: &[Rank], bound: c_int) -> c_int {
    let digest = members.iter().fold(0, |digest, &member| mix(digest, member as u64));
    (digest % bound as u64) as c_int
}
