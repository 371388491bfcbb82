//! Ids, communicators and splits with settings of their own.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use oxccl::backend::error;
use oxccl::{Communicator, Result, Settings, UniqueId};
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::table::Handle;

use crate::abi::Id;
use crate::comm;
use crate::status::Status;

/// Null, or a null-terminated array of `NAME=VALUE` strings. Only C callers create these.
#[repr(transparent)]
pub struct Overrides(*const *const c_char);

impl Overrides {
    pub const NONE: Self = Self(ptr::null());

    /// A longer list is taken to lack its terminator.
    const MAX: usize = 256;

    pub fn applied_to(&self, mut settings: Settings) -> Result<Settings> {
        for index in 0..=Self::MAX {
            // SAFETY: the list goes on at least to its null entry, at which this loop ends.
            let entry = if self.0.is_null() { ptr::null() } else { unsafe { *self.0.add(index) } };
            if entry.is_null() {
                return Ok(settings);
            }
            // SAFETY: C has vouched for each string.
            let entry = String::from_utf8_lossy(unsafe { CStr::from_ptr(entry) }.to_bytes());
            let (name, value) = entry.split_once('=').unwrap_or((&entry, ""));
            settings.set(name, value)?;
        }
        Err(error!(InvalidArgument, "the settings must end with NULL, after at most {}", Self::MAX))
    }
}

#[unsafe(no_mangle)]
extern "C" fn oxcclGetUniqueIdWith(id: Out<Id>, overrides: Overrides) -> Status {
    boundary("oxcclGetUniqueIdWith", || {
        let out = id.named("uniqueId")?;
        out.set(Id::new(&UniqueId::new_with(&overrides.applied_to(Settings::from_env()?)?)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclCommInitWith(
    made: Out<Handle>,
    size: usize,
    id: Option<&Id>,
    rank: c_int,
    overrides: Overrides,
) -> Status {
    boundary("oxcclCommInitWith", || {
        let (id, settings) =
            (id.map(Id::parse), Settings::from_env().and_then(|base| overrides.applied_to(base)));
        comm::init(made, settings, move |settings| match id {
            Some(id) => Communicator::join_with(&id?, rank as usize, size, settings),
            None => Communicator::from_env_with(settings),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclCommSplitWith(
    parent: Handle,
    color: c_int,
    key: c_int,
    child: Out<Handle>,
    overrides: Overrides,
) -> Status {
    boundary("oxcclCommSplitWith", || comm::split(parent, color, key, child, &overrides))
}
