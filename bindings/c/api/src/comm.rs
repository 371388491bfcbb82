//! Making, asking and ending communicators.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use oxccl::backend::error;
use oxccl::{Communicator, Result, UniqueId};

use crate::abi::{Id, Out, Place};
use crate::settings::Changes;
use crate::status::{Status, boundary, report};
use crate::table::{Handle, Object, Ref, Table};
use crate::{group, memory, op};

const NO_COLOR: c_int = -1;

/// Aligned so that ranks that are threads count their references on cache lines of their own.
#[repr(align(128))]
pub struct Comm {
    pub core: Communicator,
    pub device: c_int,
    order: Mutex<()>,
}

impl Comm {
    fn new(core: Communicator, device: c_int) -> Self {
        Self { core, device, order: Mutex::new(()) }
    }

    /// Held from taking a turn in a stream until its calls have been made. Were another thread's turn later
    /// and its call earlier, each would wait for the other.
    pub fn keep_order(&self) -> MutexGuard<'_, ()> {
        self.order.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for Comm {
    const NAME: &str = "communicator";
    const TAG: u64 = 0xc1 << 48;
}

pub static COMMS: Table<Comm, 8192> = Table::new();

thread_local! {
    /// What this thread last gave `onecclSetDevice`.
    pub static DEVICE: Cell<Option<c_int>> = const { Cell::new(None) };
}

pub fn publish(core: Communicator, device: c_int, place: &Place<Handle>) -> Result<()> {
    COMMS.insert(Comm::new(core, device)).map(|handle| place.set(handle))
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

impl<T: Object> Table<Owned<T>> {
    pub fn insert_for(&'static self, comm: &Ref<Comm>, value: T) -> Result<Handle> {
        let handle = self.insert(Owned { owner: comm.handle(), value })?;
        // It may have been destroyed meanwhile, by another thread or inside a group.
        COMMS.get(comm.handle()).map(|_| handle).inspect_err(|_| self.release(comm))
    }

    pub fn get_for(&'static self, comm: &Ref<Comm>, handle: Handle) -> Result<Ref<Owned<T>>> {
        match self.get(handle)? {
            object if object.owner == comm.handle() => Ok(object),
            _ => Err(error!(InvalidArgument, "the {} belongs to another communicator", T::NAME)),
        }
    }

    fn release(&'static self, comm: &Ref<Comm>) {
        self.iter().filter(|object| object.owner == comm.handle()).for_each(|object| _ = object.close());
    }
}

fn destroy(comm: Handle, last_act: fn(&Communicator)) -> Result<()> {
    let comm = COMMS.get(comm)?;
    // First, so that a call that `last_act` wakes finds the handle gone, whatever the timing.
    comm.close()?;
    last_act(&comm.core);
    memory::WINDOWS.release(&comm);
    memory::REGISTRATIONS.release(&comm);
    op::SCALARS.release(&comm);
    Ok(())
}

pub fn init(comm: Out<Handle>, join: impl FnOnce() -> Result<Communicator> + Send + 'static) -> Result<()> {
    let (place, device) = (comm.cleared("comm", Handle::NULL)?, DEVICE.get().unwrap_or(0));
    group::set_up(None, move || publish(join()?, device, &place))
}

fn init_rank(comm: Out<Handle>, size: usize, id: &Id, rank: c_int) -> Result<()> {
    let id = id.parse();
    init(comm, move || Communicator::join(&id?, rank as usize, size))
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetUniqueId(id: Out<Id>) -> Status {
    boundary("onecclGetUniqueId", || {
        id.named("uniqueId")?.set(Id::new(&UniqueId::new()?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommInitRank(comm: Out<Handle>, size: usize, id: Id, rank: c_int) -> Status {
    boundary("onecclCommInitRank", || init_rank(comm, size, &id, rank))
}

/// No field of a config applies to host memory, so it is never read and may be uninitialised.
#[unsafe(no_mangle)]
extern "C" fn onecclCommInitRankConfig(
    comm: Out<Handle>,
    size: usize,
    id: Id,
    rank: c_int,
    _config: *const c_void,
) -> Status {
    boundary("onecclCommInitRankConfig", || init_rank(comm, size, &id, rank))
}

#[unsafe(no_mangle)]
extern "C" fn oxcclCommInitFromEnv(comm: Out<Handle>) -> Status {
    boundary("oxcclCommInitFromEnv", || init(comm, Communicator::from_env))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclCommInitAll(comms: Out<Handle>, size: c_int, devices: *const c_int) -> Status {
    boundary("onecclCommInitAll", || {
        let (comms, mut handles) = (comms.named("comm")?, Vec::new());
        for (rank, core) in Communicator::local(size as usize)?.into_iter().enumerate() {
            // SAFETY: a list has a device for each rank.
            let device = if devices.is_null() { rank as c_int } else { unsafe { *devices.add(rank) } };
            let undo = |_: &_| handles.iter().flat_map(|&made| COMMS.get(made)).for_each(|c| _ = c.close());
            let handle = COMMS.insert(Comm::new(core, device)).inspect_err(undo)?;
            handles.push(handle);
        }
        for (rank, handle) in handles.into_iter().enumerate() {
            // SAFETY: the array has a place for each rank.
            unsafe { comms.at(rank) }.set(handle);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommSplit(
    comm: Handle,
    color: c_int,
    key: c_int,
    child: Out<Handle>,
    _config: *const c_void,
) -> Status {
    boundary("onecclCommSplit", || split(comm, color, key, child, &Changes::NONE))
}

pub fn split(comm: Handle, color: c_int, key: c_int, child: Out<Handle>, changes: &Changes) -> Result<()> {
    let place = child.cleared("newcomm", Handle::NULL);
    let settings = changes.applied_to(COMMS.get(comm)?.core.settings().clone());
    let arguments = place.and_then(|place| Ok((place, settings?)));
    group::set_up_together(comm, arguments, move |parent, (place, settings)| {
        let child = parent.core.split_with((color != NO_COLOR).then_some(color as u32), key, &settings)?;
        child.map_or(Ok(()), |child| publish(child, parent.device, &place))
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommFinalize(comm: Handle) -> Status {
    boundary("onecclCommFinalize", || COMMS.get(comm)?.core.flush())
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommDestroy(comm: Handle) -> Status {
    boundary("onecclCommDestroy", || destroy(comm, |_| ()))
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommAbort(comm: Handle) -> Status {
    boundary("onecclCommAbort", || destroy(comm, Communicator::abort))
}

#[unsafe(no_mangle)]
extern "C" fn oxcclCommInterrupt(comm: Handle) -> Status {
    boundary("oxcclCommInterrupt", || COMMS.get(comm).map(|comm| comm.core.abort()))
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommGetAsyncError(comm: Handle) -> Status {
    boundary("onecclCommGetAsyncError", || COMMS.get(comm)?.core.status())
}

fn query(comm: Handle, place: Result<Place<c_int>>, answer: fn(&Comm) -> c_int) -> Result<()> {
    let comm = COMMS.get(comm)?;
    place.map(|place| place.set(answer(&comm)))
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommCount(comm: Handle, size: Out<c_int>) -> Status {
    boundary("onecclCommCount", || query(comm, size.named("size"), |comm| comm.core.size() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommUserRank(comm: Handle, rank: Out<c_int>) -> Status {
    boundary("onecclCommUserRank", || query(comm, rank.named("rank"), |comm| comm.core.rank() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommDevice(comm: Handle, device: Out<c_int>) -> Status {
    boundary("onecclCommDevice", || query(comm, device.named("device"), |comm| comm.device))
}

/// Programs call this with their local rank and stop if it fails, so any index is accepted.
#[unsafe(no_mangle)]
extern "C" fn onecclSetDevice(index: u32) -> Status {
    DEVICE.set(Some(index as c_int));
    Status::Success
}

fn no_device_comms(function: &str) -> Status {
    report(function, "device communicators are not implemented");
    Status::NotImplemented
}

#[unsafe(no_mangle)]
extern "C" fn onecclDevCommCreate(_comm: Handle, _needs: *const c_void, _made: *mut c_void) -> Status {
    no_device_comms("onecclDevCommCreate")
}

#[unsafe(no_mangle)]
extern "C" fn onecclDevCommDestroy(_comm: Handle, _made: *const c_void) -> Status {
    no_device_comms("onecclDevCommDestroy")
}
