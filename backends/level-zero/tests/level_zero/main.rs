//! The backend as an application uses it. All but one need a driver: see tests/stages/level_zero.sh.

mod application;
mod devices;
mod server;
mod sharing;
mod streams;

use std::process::Command;
use std::{env, ptr};

use oxccl_backend::ErrorKind;
use oxccl_level_zero::Device;

#[test]
fn without_a_driver_the_error_says_what_to_install() {
    const ONLY_DRIVER: (&str, &str) = ("ZE_ENABLE_ALT_DRIVERS", "/no/such/driver.so");
    if env::var(ONLY_DRIVER.0).as_deref() != Ok(ONLY_DRIVER.1) {
        let mut again = Command::new(env::current_exe().unwrap());
        let output = again.arg("without_a_driver").envs([ONLY_DRIVER]).output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        return assert!(said.contains("ok. 1 passed"), "{said}");
    }
    let error = Device::all().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::System);
    assert!(error.message().contains("install") && error.message().contains("libze"), "{error}");
    // SAFETY: null is refused.
    let error = unsafe { Device::adopt(ptr::null_mut(), ptr::null_mut()) }.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
}
