//! The compiled kernels. They are stored deflated, since they are larger than the backends that load them.

use std::ffi::CStr;

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF as WHOLE_OUTPUT;
use miniz_oxide::inflate::core::{DecompressorOxide, decompress};

/// The entry points, in the order of [`Kernel`](oxccl_backend::gpu::Kernel).
pub const KERNELS: [&CStr; 3] = [c"oxccl_short", c"oxccl_general", c"oxccl_serve"];

const PTX_BYTES: usize = include_bytes!("../kernels/kernels.ptx").len();
const SPIRV_BYTES: usize = include_bytes!("../kernels/kernels.spv").len();

/// PTX for any GPU from Volta on, and a zero after it. A kernel's arguments can be passed as one buffer: the
/// pointers, and then the structure.
pub fn ptx() -> Vec<u8> {
    let mut text = vec![0; PTX_BYTES + 1];
    inflate(include_bytes!(concat!(env!("OUT_DIR"), "/kernels.ptx")), &mut text[..PTX_BYTES]);
    text
}

/// SPIR-V 1.2, which needs no `f64`. Its kernels follow addresses that they find in memory.
pub fn spirv() -> Vec<u32> {
    inflate_spirv(include_bytes!(concat!(env!("OUT_DIR"), "/kernels.spv")), SPIRV_BYTES)
}

/// A module of so many `bytes`.
pub fn inflate_spirv(deflated: &[u8], bytes: usize) -> Vec<u32> {
    let mut words = vec![0; bytes / size_of::<u32>()];
    inflate(deflated, bytemuck::cast_slice_mut(&mut words));
    words
}

fn inflate(deflated: &[u8], whole: &mut [u8]) {
    let mut state = Box::<DecompressorOxide>::default();
    let (status, _, bytes) = decompress(&mut state, deflated, whole, 0, WHOLE_OUTPUT);
    assert!(status == TINFLStatus::Done && bytes == whole.len(), "the kernels are damaged");
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_images_are_their_files() {
        assert!(super::ptx() == concat!(include_str!("../kernels/kernels.ptx"), "\0").as_bytes());
        assert!(bytemuck::cast_slice::<_, u8>(&super::spirv()) == include_bytes!("../kernels/kernels.spv"));
    }
}
