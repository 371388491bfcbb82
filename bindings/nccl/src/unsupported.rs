//! The rest of what NCCL exports, up to release 2.32. Each says that it is not supported, so that programs
//! link, and no call reaches NVIDIA's library with a handle of ours. None reads its arguments.

use std::ffi::c_int;

use oxccl::Result;
use oxccl::backend::error;

use crate::status::{Status, enter};

const DEVICE_API: &str = "NCCL's device API";
const PARAMETERS: &str = "NCCL's parameters";

/// `ncclTeam_t`.
#[repr(C)]
struct Team([c_int; 3]);

fn unsupported(what: &str) -> Result<()> {
    Err(error!(InvalidUsage, "oxccl does not support {what}"))
}

#[inline(never)]
fn refuse(function: &str, what: &str) -> Status {
    enter(function, || unsupported(what))
}

macro_rules! refuse {
    ($what:expr => $($name:ident)+) => {
        export_as_is! {$(fn $name() -> Status { refuse(stringify!($name), $what) })+}
    };
    ($what:expr, giving $type:ty = $value:expr => $($name:ident)+) => {
        export_as_is! {$(fn $name() -> $type { refuse(stringify!($name), $what); $value })+}
    };
}

refuse!(DEVICE_API =>
    ncclDevCommCreate ncclDevCommDestroy ncclCommQueryProperties
    ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
    ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
    ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
);
refuse!(DEVICE_API, giving Team = Team([0; 3]) =>
    ncclTeamWorld ncclTeamLsa ncclTeamRail ncclTeamCft ncclTeamCftMultimem
);
refuse!(DEVICE_API, giving c_int = -1 => ncclTeamRankToWorld ncclTeamRankToLsa ncclLLA2ACalcSlots);
refuse!("multicast memory" => ncclGetMultimemDevicePointer ncclGetLsaMultimemDevicePointer);
refuse!("growing a communicator" => ncclCommGetUniqueId ncclCommGrow);
refuse!("suspending a communicator" => ncclCommSuspend ncclCommResume);
refuse!("statistics of memory" => ncclCommMemStats);
refuse!("encryption" => ncclSetEncryption);
refuse!(PARAMETERS =>
    ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamGetAllParameterKeys
    ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
    ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64
);
refuse!(PARAMETERS, giving () = {} => ncclParamDumpAll);

export! {
    // The group still ends, and its calls are not made.
    fn ncclGroupSimulateEnd() {
        crate::one_sided::discard_group().and(unsupported("estimating the time of a group"))
    }
}
