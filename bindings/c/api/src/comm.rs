//! Creating, querying and destroying communicators.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use oxccl::{Communicator, Result, Settings, UniqueId};
use oxccl_c_shared::abi::{NonNullOut, Out};
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::comm::{COMMS, Comm, color_of, destroy};
use oxccl_c_shared::group;
use oxccl_c_shared::table::Handle;

use crate::abi::Id;
use crate::settings::Overrides;
use crate::status::Status;
use crate::stream;

thread_local! {
    /// What this thread last gave `onecclSetDevice`.
    pub static DEVICE: Cell<Option<c_int>> = const { Cell::new(None) };
}

pub fn publish(core: Communicator, device: c_int, out: &NonNullOut<Handle>) -> Result<()> {
    COMMS.insert(Comm::new(core, device)).map(|handle| out.set(handle))
}

pub fn init(
    comm: Out<Handle>,
    settings: Result<Settings>,
    join: impl FnOnce(&Settings) -> Result<Communicator> + Send + 'static,
) -> Result<()> {
    let (out, device) = (comm.cleared("comm", Handle::NULL)?, DEVICE.get().unwrap_or(0));
    stream::prepare(DEVICE.get())?;
    let settings = settings.map(with_chosen_device);
    group::set_up(None, move || publish(join(&settings?)?, device, &out))
}

/// Names the device of `onecclSetDevice`, near which NICs are chosen. Any index is accepted, also one with no device.
pub fn with_chosen_device(mut settings: Settings) -> Settings {
    if let Some(device) = DEVICE.get().and_then(|index| stream::chosen_device(index).ok()?) {
        settings.set_device(&*device);
    }
    settings
}

fn init_rank(comm: Out<Handle>, size: usize, id: &Id, rank: c_int) -> Result<()> {
    let id = id.parse();
    init(comm, Settings::from_env(), move |settings| {
        Communicator::join_with(&id?, rank as usize, size, settings)
    })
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

/// No field of a config has any effect, so it is never read and may be uninitialised.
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
    boundary("oxcclCommInitFromEnv", || init(comm, Settings::from_env(), Communicator::from_env_with))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclCommInitAll(comms: Out<Handle>, size: c_int, devices: *const c_int) -> Status {
    boundary("onecclCommInitAll", || {
        let comms = comms.named("comm")?;
        // SAFETY: a list has a device for each rank.
        let device = |rank| if devices.is_null() { rank as c_int } else { unsafe { *devices.add(rank) } };
        stream::prepare(DEVICE.get())?;
        let cores = Communicator::local(size as usize)?.into_iter().enumerate();
        let handles = COMMS.insert_all(cores.map(|(rank, core)| Comm::new(core, device(rank))))?;
        for (rank, handle) in handles.into_iter().enumerate() {
            // SAFETY: the array has an element for each rank.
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
    boundary("onecclCommSplit", || split(comm, color, key, child, &Overrides::NONE))
}

pub fn split(
    comm: Handle,
    color: c_int,
    key: c_int,
    child: Out<Handle>,
    overrides: &Overrides,
) -> Result<()> {
    let out = child.cleared("newcomm", Handle::NULL);
    let settings = overrides.applied_to(COMMS.get(comm)?.core.settings().clone());
    let arguments = out.and_then(|out| Ok((out, settings?)));
    group::set_up_collective(comm, arguments, move |parent, (out, settings)| {
        let child = parent.core.split_with(color_of(color), key, &settings)?;
        child.map_or(Ok(()), |child| publish(child, parent.device, &out))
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
    boundary("onecclCommAbort", || destroy(comm, |comm| comm.core.abort()))
}

#[unsafe(no_mangle)]
extern "C" fn oxcclCommInterrupt(comm: Handle) -> Status {
    boundary("oxcclCommInterrupt", || COMMS.get(comm).map(|comm| comm.core.abort()))
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommGetAsyncError(comm: Handle) -> Status {
    boundary("onecclCommGetAsyncError", || COMMS.get(comm)?.core.status())
}

fn query(comm: Handle, out: Result<NonNullOut<c_int>>, answer: fn(&Comm) -> c_int) -> Result<()> {
    let comm = COMMS.get(comm)?;
    out.map(|out| out.set(answer(&comm)))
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
    boundary("onecclSetDevice", || stream::prepare(DEVICE.get()))
}
