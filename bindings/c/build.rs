//! Gives the shared object oneCCL's name, and keeps it loaded: its threads outlive a `dlclose`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libccl.so.2");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
