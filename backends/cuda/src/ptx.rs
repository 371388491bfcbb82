//! The kernels, which are stored deflated since their text is larger than the rest of the backend.

use std::sync::LazyLock;

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF as WHOLE_OUTPUT;
use miniz_oxide::inflate::core::{DecompressorOxide, decompress};

static DEFLATED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/worker.deflated"));
const TEXT_BYTES: usize = include_bytes!("../kernels/worker.ptx").len();

/// The PTX, and a zero after it. It is kept, as the modules that are loaded from it are.
pub static PTX: LazyLock<Vec<u8>> = LazyLock::new(inflate);

fn inflate() -> Vec<u8> {
    let (mut text, mut state) = (vec![0; TEXT_BYTES + 1], Box::<DecompressorOxide>::default());
    let (status, _, bytes) = decompress(&mut state, DEFLATED, &mut text, 0, WHOLE_OUTPUT);
    assert!(status == TINFLStatus::Done && bytes == TEXT_BYTES, "the PTX is damaged");
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_text_is_the_file_and_a_zero() {
        assert!(*super::PTX == concat!(include_str!("../kernels/worker.ptx"), "\0").as_bytes());
        assert!(super::DEFLATED.len() < super::TEXT_BYTES / 4);
    }
}
