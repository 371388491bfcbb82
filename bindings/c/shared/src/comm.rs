//! Communicators, and what is released with them.

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard};

use oxccl::backend::error;
use oxccl::internal::lock;
use oxccl::{Communicator, Result};

use crate::index::Index;
use crate::table::{Handle, Object, Ref, Table};
use crate::{memory, op};

/// Aligned so that ranks that are threads count their references on cache lines of their own.
#[repr(align(128))]
pub struct Comm {
    pub core: Communicator,
    pub device: c_int,
    order: Mutex<()>,
}

impl Comm {
    pub fn new(core: Communicator, device: c_int) -> Self {
        Self { core, device, order: Mutex::new(()) }
    }

    /// Locked from taking a [`Turn`](oxccl::Turn) in a stream until its calls are queued. Otherwise two
    /// threads could be in one order in the stream and in the other on the communicator, and deadlock.
    pub fn lock_order(&self) -> MutexGuard<'_, ()> {
        lock(&self.order)
    }
}

impl Object for Comm {
    const NAME: &str = "communicator";
    const TAG: u64 = 0xc1 << 48;
}

pub static COMMS: Table<Comm, 8192> = Table::new();

/// The colour of a split. Both APIs have -1 for none.
pub fn color_of(code: c_int) -> Option<u32> {
    (code != -1).then_some(code as u32)
}

/// Something that belongs to one communicator, and is released with it.
pub struct Owned<T> {
    owner: Handle,
    pub value: T,
}

impl<T: Object> Object for Owned<T> {
    const NAME: &str = T::NAME;
    const TAG: u64 = T::TAG;
}

/// The handles of all [`Owned`] objects, indexed by their communicator's handle.
static OWNED: Index = Index::new();

impl<T: Object, const N: usize> Table<Owned<T>, N> {
    pub fn insert_for(&'static self, comm: &Ref<Comm>, value: T) -> Result<Handle> {
        let handle = self.insert(Owned { owner: comm.handle(), value })?;
        OWNED.add(comm.handle().0 as usize, handle);
        // It may have been destroyed meanwhile, by another thread or inside a group.
        COMMS.get(comm.handle()).map(|_| handle).inspect_err(|_| release_owned(comm))
    }

    pub fn get_for(&'static self, comm: &Ref<Comm>, handle: Handle) -> Result<Ref<Owned<T>>> {
        match self.get(handle)? {
            object if object.owner == comm.handle() => Ok(object),
            _ => Err(error!(InvalidArgument, "the {} belongs to another communicator", T::NAME)),
        }
    }

    pub fn close_for(&'static self, comm: &Ref<Comm>, handle: Handle) -> Result<()> {
        let object = self.get_for(comm, handle)?;
        OWNED.remove(comm.handle().0 as usize, handle);
        object.close()
    }
}

fn release_owned(comm: &Ref<Comm>) {
    while let Some(handle) = OWNED.pop(comm.handle().0 as usize) {
        // A handle's tag matches only one of the tables.
        let _ = memory::DEVICE_COMMS.try_get(handle).map(|device_comm| device_comm.close());
        let _ = memory::WINDOWS.try_get(handle).inspect(memory::forget_address).map(|window| window.close());
        let _ = memory::REGISTRATIONS.try_get(handle).map(|registration| registration.close());
        let _ = op::SCALARS.try_get(handle).map(|scalar| scalar.close());
    }
}

pub fn destroy(comm: Handle, before_release: fn(&Ref<Comm>)) -> Result<()> {
    let comm = COMMS.get(comm)?;
    // Closed first, so that a call that `before_release` wakes always finds the handle gone.
    comm.close()?;
    before_release(&comm);
    // Destroying it releases its streams, which would then use the outputs of failed calls. So report any
    // such failure.
    let outcome = if comm.is_last() { oxccl::internal::unreported_failure(&comm.core) } else { Ok(()) };
    release_owned(&comm);
    outcome
}
