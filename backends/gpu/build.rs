//! Deflates the files of `kernels/` for `oxccl_gpu::inflated!`. It is the OpenCL backend's build script too.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let folder = env::var_os("OUT_DIR").expect("Cargo sets it");
    for file in fs::read_dir("kernels")? {
        let file = file?;
        if file.path().extension().is_some_and(|kind| kind == "cl" || kind == "ptx" || kind == "spv") {
            let deflated = miniz_oxide::deflate::compress_to_vec(&fs::read(file.path())?, 10);
            fs::write(Path::new(&folder).join(file.file_name()), deflated)?;
        }
    }
    Ok(())
}
