//! Deflates the compiled kernels for `src/scheduler/kernels.rs`.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let folder = env::var_os("OUT_DIR").expect("Cargo sets it");
    for name in ["reduce.spv", "reduce_f64.spv"] {
        println!("cargo::rerun-if-changed=kernels/{name}");
        let image = fs::read(Path::new("kernels").join(name))?;
        fs::write(Path::new(&folder).join(name), miniz_oxide::deflate::compress_to_vec(&image, 10))?;
    }
    Ok(())
}
