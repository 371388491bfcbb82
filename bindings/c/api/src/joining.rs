//! Non-blocking creation of communicators.

use std::ffi::c_int;

use oxccl::{Communicator, Joining, Settings};
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::table::{Handle, Object, Table};

use crate::abi::Id;
use crate::comm::{DEVICE, publish};
use crate::settings::Overrides;
use crate::status::Status;

struct Init {
    joining: Joining,
    device: c_int,
}

impl Object for Init {
    const NAME: &str = "start-up";
    const TAG: u64 = 0xd1 << 48;
}

static INITS: Table<Init, 8192> = Table::new();

#[unsafe(no_mangle)]
extern "C" fn oxcclInitStart(
    init: Out<Handle>,
    size: usize,
    id: Option<&Id>,
    rank: c_int,
    overrides: Overrides,
) -> Status {
    boundary("oxcclInitStart", || {
        let out = init.cleared("init", Handle::NULL)?;
        let settings = overrides.applied_to(Settings::from_env()?)?;
        crate::stream::prepare(DEVICE.get())?;
        let settings = crate::comm::with_chosen_device(settings);
        let joining = match id {
            Some(id) => Communicator::start_join(&id.parse()?, rank as usize, size, &settings),
            None => Communicator::start_from_env(&settings),
        }?;
        INITS.insert(Init { joining, device: DEVICE.get().unwrap_or(0) }).map(|handle| out.set(handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclInitTest(init: Handle, done: Out<c_int>) -> Status {
    boundary("oxcclInitTest", || {
        let init = INITS.get(init)?;
        done.named("done").map(|out| out.set(init.joining.is_done().into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclInitAbort(init: Handle) -> Status {
    boundary("oxcclInitAbort", || INITS.get(init).map(|init| init.joining.abort()))
}

#[unsafe(no_mangle)]
extern "C" fn oxcclInitWait(init: Handle, comm: Out<Handle>) -> Status {
    boundary("oxcclInitWait", || {
        let out = comm.cleared("comm", Handle::NULL)?;
        let init = INITS.get(init)?;
        let outcome = init.joining.wait();
        // The handle is closed only now, so that another thread can abort the wait.
        let _ = init.close();
        publish(outcome?, init.device, &out)
    })
}
