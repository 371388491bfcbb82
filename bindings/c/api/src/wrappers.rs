//! Functions for wrappers in other languages, such as the C++ headers.

use std::ffi::{CStr, c_char, c_int};

use oxccl::backend::error;
use oxccl::{Operation, Settings};
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::comm::COMMS;
use oxccl_c_shared::group;
use oxccl_c_shared::table::Handle;

use crate::status::Status;

#[unsafe(no_mangle)]
extern "C" fn oxcclGetTimeout(milliseconds: Out<u64>) -> Status {
    boundary("oxcclGetTimeout", || {
        let timeout = Settings::from_env()?.timeout().as_millis();
        milliseconds.named("milliseconds").map(|out| out.set(timeout.try_into().unwrap_or(u64::MAX)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclGroupIsOpen(open: Out<c_int>) -> Status {
    boundary("oxcclGroupIsOpen", || open.named("open").map(|out| out.set(group::is_open().into())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn oxcclRefuseCollective(comm: Handle, reason: *const c_char) -> Status {
    boundary("oxcclRefuseCollective", || {
        // SAFETY: it is null or a C string.
        let reason = if reason.is_null() { c"no reason given" } else { unsafe { CStr::from_ptr(reason) } };
        let error = error!(InvalidArgument, "{}", String::from_utf8_lossy(reason.to_bytes()));
        Err(group::refuse(COMMS.get(comm)?, Operation::Barrier, error))
    })
}
