//! The oneCCL version that this implements, and oxccl's own.

use std::ffi::{c_char, c_int};

use oxccl::backend::error;
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;

use crate::status::Status;

const ONECCL_VERSION_CODE: c_int = 2022 * 10_000 + 2 * 100;

#[unsafe(no_mangle)]
extern "C" fn onecclGetVersion(version: Out<c_int>) -> Status {
    boundary("onecclGetVersion", || version.named("version").map(|out| out.set(ONECCL_VERSION_CODE)))
}

#[unsafe(no_mangle)]
extern "C" fn onecclExtractVersionComponents(
    code: c_int,
    major: Out<c_int>,
    minor: Out<c_int>,
    patch: Out<c_int>,
) -> Status {
    boundary("onecclExtractVersionComponents", || {
        if code < 0 {
            return Err(error!(InvalidArgument, "{code} is not a version code"));
        }
        let (major, minor, patch) = (major.named("major")?, minor.named("minor")?, patch.named("patch")?);
        major.set(code / 10_000);
        minor.set(code / 100 % 100);
        patch.set(code % 100);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclGetVersionString() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
