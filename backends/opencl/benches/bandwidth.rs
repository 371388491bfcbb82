//! The kernels beside the driver's own copy, on the first OpenCL device.
//!
//! `cargo bench -p oxccl-opencl -- [MIB]` takes buffers of that many MiB. Every rate counts the bytes that
//! are read and those that are written, and is the median of several rounds.

use std::env;
use std::time::Instant;

use oxccl_backend::{DataType, Device, MemoryKind, ReduceOp, Reduction, Result, Reuse};

const ROUNDS: usize = 7;
const CALLS: usize = 10;
const MAX_SOURCES: usize = 8;

/// In GB/s, when each `call` moves `bytes`.
fn rate(device: &dyn Device, bytes: usize, call: impl Fn() -> Result<()>) -> Result<f64> {
    let mut rates = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        while device.mark()?.is_some() {}
        rates.push((CALLS * bytes) as f64 / start.elapsed().as_secs_f64() / 1e9);
    }
    rates.sort_by(f64::total_cmp);
    Ok(rates[ROUNDS / 2])
}

fn main() -> Result<()> {
    let mebibytes = env::args().skip(1).find(|argument| argument != "--bench");
    let bytes = mebibytes.map_or(256, |text| text.parse::<usize>().expect("a number of MiB")) << 20;
    let device = &*oxccl_opencl::devices()?[0];
    let regions = (0..=MAX_SOURCES).map(|_| device.allocate(MemoryKind::Device, bytes + 16));
    let regions = regions.collect::<Result<Vec<_>>>()?;
    let at = |index: usize, offset| regions[index].address().wrapping_add(offset);
    let reuse = Reuse::Late;

    // Ordinary numbers in every type of float, and too varied to compress.
    let mut contents = vec![0; bytes];
    fastrand::fill(&mut contents);
    contents.iter_mut().for_each(|byte| *byte = *byte & 0x8f | 0x30);
    // SAFETY: the regions are that long, and all the work is waited for before they go.
    let copy = |source, destination| unsafe { device.copy(source, destination, bytes, reuse) };
    (1..=MAX_SOURCES).try_for_each(|index| copy(contents.as_ptr(), at(index, 0)))?;
    let copy_rate = rate(device, 2 * bytes, || copy(at(1, 0), at(0, 0)))?;
    println!("{}, {} MiB: a copy moves {copy_rate:.0} GB/s", device.name(), bytes >> 20);

    use DataType::{Bf16, F16, F32, F64, I32, I64, U8};
    let sums = [F32, Bf16, F16, F64, U8, I32, I64].map(|data_type| (data_type, ReduceOp::Sum, 2, 0));
    let others = [
        (F32, ReduceOp::Sum, 8, 0),
        (Bf16, ReduceOp::Sum, 8, 0),
        (F32, ReduceOp::Average, 3, 0),
        (Bf16, ReduceOp::Average, 3, 0),
        (Bf16, ReduceOp::PreMulSum, 2, 0),
        (F32, ReduceOp::Max, 2, 0),
        (Bf16, ReduceOp::Max, 2, 0),
        (U8, ReduceOp::Max, 2, 0),
        (I32, ReduceOp::Average, 2, 0),
        (F32, ReduceOp::Sum, 2, 4),
        (Bf16, ReduceOp::Sum, 2, 2),
        (U8, ReduceOp::Sum, 2, 1),
    ];
    println!("type  op         sources  offset    GB/s  of a copy");
    for (data_type, op, sources, offset) in sums.into_iter().chain(others) {
        let reduction = Reduction {
            data_type,
            op,
            sources: &(1..=sources).map(|index| at(index, offset).cast_const()).collect::<Vec<_>>(),
            scales: &[0x3f00; MAX_SOURCES],
            destination: at(0, offset),
            count: bytes / data_type.size(),
            reuse,
        };
        // SAFETY: as above.
        let rate = rate(device, (sources + 1) * bytes, || unsafe { device.reduce(&reduction) })?;
        let share = 100.0 * rate / copy_rate;
        println!("{data_type:5} {op:10} {sources:7} {offset:7} {rate:7.0} {share:9.0}%");
    }
    Ok(())
}
