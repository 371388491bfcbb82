//! How oxccl's shared objects are linked, for their build scripts.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// The loader reads packed relocations from glibc 2.36, which also brought this function.
const NEEDS_GLIBC_2_36: &str = r#"unsafe extern "C" { fn arc4random() -> u32; }
                                  fn main() { unsafe { arc4random() }; }"#;

/// Names the shared object, keeps it loaded, and makes it as small as the linker can.
pub fn shared_object(soname: &str) {
    println!("cargo::rerun-if-changed=build.rs");
    link_with(&format!("-soname,{soname}"));
    // Its threads outlive a `dlclose`.
    link_with("-z,nodelete");

    if variable("PROFILE") == "release" {
        for (option, program) in
            [("--icf=all,-O2", "fn main() {}"), ("-z,pack-relative-relocs", NEEDS_GLIBC_2_36)]
        {
            if links(program, option) {
                link_with(option);
            }
        }
    }
}

fn link_with(option: &str) {
    println!("cargo::rustc-cdylib-link-arg=-Wl,{option}");
}

/// Tries it, since the linker and the glibc depend on the toolchain, the target and the user's flags.
fn links(program: &str, option: &str) -> bool {
    let folder = PathBuf::from(variable("OUT_DIR"));
    fs::write(folder.join("probe.rs"), program).expect("cannot write to OUT_DIR");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.arg(folder.join("probe.rs")).arg("--out-dir").arg(&folder);
    rustc.args(["--edition=2024", "-Cstrip=symbols", "--target", &variable("TARGET")]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(variable("CARGO_ENCODED_RUSTFLAGS").split('\x1f').filter(|flag| !flag.is_empty()));
    rustc.arg(format!("-Clink-arg=-Wl,--fatal-warnings,{option}"));
    rustc.output().is_ok_and(|output| output.status.success())
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|cause| panic!("{name}: {cause}"))
}
