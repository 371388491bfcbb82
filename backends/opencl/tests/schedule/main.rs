//! The scheduling of work, on a simulated driver. `tests/opencl` runs the real kernels.

mod simulated;

use std::sync::Arc;
use std::{slice, thread};

use oxccl_backend::{DataType, DeviceMemory, MemoryKind, Queue, ReduceOp, Reduction, Region, Result, Reuse};
use oxccl_opencl::scheduler::{Engine, Gpu};
use oxccl_testkit::device as contract;

use simulated::Simulated;

const PIECE: usize = 256;

fn gpu(seed: u64) -> (Simulated, Gpu) {
    let driver = Simulated::new(seed);
    (driver.clone(), Gpu::new(Arc::new(driver)))
}

/// Uploads, sums and downloads one piece of the two regions.
fn stage(gpu: &Gpu, host: &Region, device: &Region, piece: usize) -> Result<()> {
    let [host, device] = [host, device].map(|region| region.address().wrapping_add(piece * PIECE));
    let (data_type, op, reuse) = (DataType::U8, ReduceOp::Sum, Reuse::Soon);
    let sources = &[device.cast_const(); 2];
    // SAFETY: the regions hold that piece, and each test waits before it drops them.
    unsafe {
        gpu.copy(host, device, PIECE, reuse)?;
        gpu.reduce(&Reduction {
            data_type,
            op,
            sources,
            scales: &[],
            destination: device,
            count: PIECE,
            reuse,
        })?;
        gpu.copy(device, host, PIECE, reuse)
    }
}

fn regions(gpu: &Gpu, pieces: usize) -> [Region; 2] {
    [MemoryKind::Host, MemoryKind::Device].map(|kind| gpu.allocate(kind, pieces * PIECE).unwrap())
}

#[test]
fn work_seems_to_run_in_order() {
    for seed in 0..12 {
        let (driver, gpu) = gpu(seed);
        contract::work_seems_to_run_in_order(&gpu, seed);
        drop(gpu);
        assert_eq!(driver.state().live_events, []);
        assert_eq!(driver.state().allocated_bytes, 0);
    }
}

#[test]
fn threads_share_a_device() {
    let gpu = &gpu(0).1;
    thread::scope(|scope| {
        for seed in 0..3 {
            scope.spawn(move || contract::work_seems_to_run_in_order(gpu, seed));
        }
    });
}

#[test]
fn a_piece_waits_only_for_its_own_steps() {
    let (driver, gpu) = gpu(0);
    let [host, device] = regions(&gpu, 4);
    driver.state().is_stalled = true;
    (0..4).try_for_each(|piece| stage(&gpu, &host, &device, piece)).unwrap();
    let waits = |engine: Engine| -> Vec<_> {
        let state = driver.state();
        state.queues[engine as usize]
            .iter()
            .map(|work| work.after.iter().map(|event| event.0).max())
            .collect()
    };
    assert_eq!(waits(Engine::Upload), [None; 4]);
    assert_eq!(waits(Engine::Compute), [0, 3, 6, 9].map(Some));
    assert_eq!(waits(Engine::Download), [1, 4, 7, 10].map(Some));
    drop(gpu);
}

#[test]
fn a_stalled_device_takes_any_amount_of_work_in_bounded_memory() {
    let (driver, gpu) = gpu(0);
    let [host, device] = regions(&gpu, 500);
    // SAFETY: the region is the host's, and that long.
    unsafe { host.address().write_bytes(21, 500 * PIECE) };
    gpu.prepare().unwrap();
    let prepared = driver.state().allocated_bytes;
    driver.state().is_stalled = true;
    (0..500).try_for_each(|piece| stage(&gpu, &host, &device, piece)).unwrap();
    assert!(!gpu.has_reached(gpu.mark().unwrap().unwrap()).unwrap());
    assert_eq!(driver.state().allocated_bytes, prepared);

    driver.state().is_stalled = false;
    contract::wait(&gpu);
    assert_eq!(gpu.mark(), Ok(None));
    // SAFETY: as above, and the work has finished.
    let result = unsafe { slice::from_raw_parts(host.address(), 500 * PIECE) };
    assert!(result.iter().all(|&byte| byte == 42));
}

#[test]
fn a_failure_is_told_once_the_device_is_idle_and_ever_after() {
    let (driver, gpu) = gpu(0);
    let [host, device] = regions(&gpu, 1);
    driver.state().is_stalled = true;
    stage(&gpu, &host, &device, 0).unwrap();
    let mark = gpu.mark().unwrap().unwrap();

    driver.state().has_failed = true;
    let failure = gpu.has_reached(mark).unwrap_err();
    assert_eq!(failure.message(), "the device was lost");
    assert!(driver.state().queues.iter().all(|queue| queue.is_empty()));

    driver.state().has_failed = false;
    assert_eq!(gpu.has_reached(mark), Err(failure.clone()));
    assert_eq!(stage(&gpu, &host, &device, 0), Err(failure));
}
