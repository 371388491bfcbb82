//! Gives the shared object the name that NCCL looks for, and keeps it loaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl-net.so");
    // NCCL closes the plugin with its last communicator, but libfabric and the handlers of `fork` stay.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
