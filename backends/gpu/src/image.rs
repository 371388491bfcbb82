//! The compiled kernels. They are stored deflated, since they are larger than the backends that load them.

use std::ffi::CStr;

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF as WHOLE_OUTPUT;
use miniz_oxide::inflate::core::{DecompressorOxide, decompress};

/// The entry points, in the order of [`Kernel`](oxccl_backend::gpu::Kernel).
pub const KERNELS: [&CStr; 3] = [c"oxccl_short", c"oxccl_general", c"oxccl_serve"];

/// A file of the calling crate's `kernels/`, which `build.rs` has deflated, as a `Vec` of any plain type.
#[macro_export]
macro_rules! inflated {
    ($name:literal) => {
        $crate::inflate(
            include_bytes!(concat!(env!("OUT_DIR"), "/", $name)),
            const { include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name)).len() },
        )
    };
}

/// PTX for any GPU from Volta on, and a zero after it. A kernel's arguments can be passed as one buffer: the
/// pointers, and then the structure.
pub fn ptx() -> Vec<u8> {
    let mut text = inflated!("kernels.ptx");
    text.push(0);
    text
}

/// SPIR-V 1.2, which needs no `f64`. Its kernels follow addresses that they find in memory.
pub fn spirv() -> Vec<u32> {
    inflated!("kernels.spv")
}

/// The body of [`inflated!`].
#[doc(hidden)]
pub fn inflate<T: bytemuck::Pod>(deflated: &[u8], bytes: usize) -> Vec<T> {
    let mut whole = vec![T::zeroed(); bytes / size_of::<T>()];
    inflate_into(deflated, bytemuck::cast_slice_mut(&mut whole));
    whole
}

fn inflate_into(deflated: &[u8], whole: &mut [u8]) {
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
