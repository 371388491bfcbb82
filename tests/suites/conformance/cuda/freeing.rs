//! What the application frees is really freed. These count the GPU's free memory, so nothing may run beside them.

use oxccl::backend::MemoryKind;
use oxccl::{DataType, Operation, RawBuffers};
use oxccl_tests::Rank;

use super::{application, gpu, on_gpu, plain};
use crate::caller::{Caller, SUM};

/// What the driver may take for itself in the meantime, in two processes.
const SLACK: usize = 16 << 20;

/// With both ranks at rest.
fn free_bytes(rank: &Rank) -> usize {
    rank.meet();
    let bytes = application::free_bytes();
    rank.meet();
    bytes
}

#[test]
#[ignore = "needs an NVIDIA GPU to itself"]
fn no_peer_keeps_a_buffer_that_has_been_freed() {
    const BYTES: usize = 512 << 20;
    let setup = on_gpu(|_, _| plain);
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(&setup, rank, 8);
        let comm = caller.join_and_warm_up(rank);
        let transfer = [Operation::Send { to: 1 }, Operation::Recv { from: 0 }][rank.index];
        let before = free_bytes(rank);
        for is_registered in [false, true, false] {
            let (device, region) =
                (gpu().shared(), gpu().shared().allocate(MemoryKind::Device, BYTES).unwrap());
            let window =
                is_registered.then(|| comm.register_on(Some(&*device), region.address(), BYTES).unwrap());
            for operation in [SUM, transfer] {
                // SAFETY: the region is that long, and the stream is waited for.
                let buffers =
                    unsafe { RawBuffers::new(region.address(), region.address(), BYTES / 4, DataType::U32) };
                comm.enqueue_in(caller.stream.stream(), operation, buffers).unwrap();
            }
            caller.stream.finish(&comm).unwrap();
            assert!(free_bytes(rank) + 2 * BYTES <= before + SLACK, "the count shows no allocation");
            drop(window);
            rank.meet();
            drop(region);
            let kept = before.saturating_sub(free_bytes(rank));
            assert!(kept <= SLACK, "{kept} bytes are kept, with a window: {is_registered}");
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU to itself"]
fn a_communicator_takes_at_most_64_mib_a_rank_and_gives_them_back() {
    let setup = on_gpu(|_, _| plain);
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(&setup, rank, 8);
        // It loads the kernels, which stay.
        drop(caller.join_and_warm_up(rank));
        let before = free_bytes(rank);
        for is_aborted in [false, true, false, true] {
            let comm = caller.join_and_warm_up(rank);
            let taken = before.saturating_sub(free_bytes(rank));
            assert!(taken <= 2 * (64 << 20) + SLACK, "{taken} bytes are taken");
            if is_aborted {
                comm.abort();
            }
            drop(comm);
            let kept = before.saturating_sub(free_bytes(rank));
            assert!(kept <= SLACK, "{kept} bytes are kept, after an abort: {is_aborted}");
        }
    });
}
