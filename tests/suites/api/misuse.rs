//! Calls that break their contract. `tests/run.sh sanitizer` sees to it that each is caught.

use oxccl::{DataType, Op, RawBuffers};

use crate::ranks;

/// With a scalar, even one rank runs a kernel.
fn scale(input: *const f32, count: usize) {
    let ([comm], mut output) = (ranks(), vec![0f32; count]);
    // SAFETY: it is not sound, on purpose.
    let buffers = unsafe { RawBuffers::new(input.cast(), output.as_mut_ptr().cast(), count, DataType::F32) };
    comm.all_reduce(buffers, Op::PreMulSum(2f32.into())).unwrap();
}

#[test]
#[ignore = "it ends the process"]
fn heap_buffer_overflow() {
    let input = vec![1.0; 1000];
    scale(input.as_ptr(), 1100);
}

#[test]
#[ignore = "it ends the process"]
fn heap_use_after_free() {
    let input = vec![1.0; 1000];
    let address = input.as_ptr();
    drop(input);
    scale(address, 1000);
}
