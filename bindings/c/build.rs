//! Gives the shared object oneCCL's name, keeps it loaded, and makes it as small as the linker can.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    link_with("-soname,libccl.so.2");
    // Its threads outlive a `dlclose`.
    link_with("-z,nodelete");

    let is_set_to = |name, value| env::var(name).is_ok_and(|set| set == value);
    let is_native = ["HOST", "TARGET"].iter().all(|name| is_set_to(name, "x86_64-unknown-linux-gnu"));
    // Then Rust links with its own LLD, for the glibc of this machine.
    if is_native && env::var_os("RUSTC_LINKER").is_none() {
        link_with("--icf=all");
        link_with("-O2");
        if glibc_version().is_some_and(|version| version >= (2, 36)) {
            link_with("-z,pack-relative-relocs");
        }
    }
}

fn link_with(option: &str) {
    println!("cargo::rustc-cdylib-link-arg=-Wl,{option}");
}

fn glibc_version() -> Option<(u32, u32)> {
    let answer =
        String::from_utf8(Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout).ok()?;
    let mut numbers = answer.trim().strip_prefix("glibc ")?.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
