//! Deflates the PTX for `src/ptx.rs`.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    const SOURCE: &str = "kernels/worker.ptx";
    let (text, folder) = (fs::read(SOURCE)?, env::var_os("OUT_DIR").expect("Cargo sets it"));
    println!("cargo::rerun-if-changed={SOURCE}");
    fs::write(Path::new(&folder).join("worker.deflated"), miniz_oxide::deflate::compress_to_vec(&text, 10))
}
