//! Gives the shared object oneCCL's name, and keeps it loaded: its threads outlive a `dlclose`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libccl.so.2");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Rust links this target with LLD, which can merge functions that are the same.
    if std::env::var("TARGET").is_ok_and(|target| target == "x86_64-unknown-linux-gnu") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,--icf=all");
    }
}
