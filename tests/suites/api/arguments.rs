//! What each invalid argument is told. Every rank makes the same mistake, so none loses the communicator.

use std::ptr;

use oxccl::half::bf16;
use oxccl::{Communicator, DataType, Input, Op, Operation, RawBuffers, Result, Untyped};

use crate::{assert_refused, on_ranks};

/// The call is refused with `message` on both of two ranks, and their next one works.
fn refused(message: &str, call: impl Fn(&Communicator) -> Result<()> + Sync) {
    on_ranks::<2>(|comm| {
        assert_refused(call(comm), &message.replace("{rank}", &comm.rank().to_string()));
        let mut sum = [1 + comm.rank() as u32];
        comm.all_reduce(&mut sum, Op::Sum)?;
        assert_eq!(sum, [3]);
        Ok(())
    });
}

/// Makes a call on `u32` at these offsets in one array. No offset means a null pointer.
fn run_at(
    comm: &Communicator,
    operation: Operation<'_>,
    offsets: [Option<usize>; 2],
    count: usize,
) -> Result<()> {
    let mut memory = [0u32; 64];
    let start = memory.as_mut_ptr();
    let [input, output] = offsets.map(|at| at.map_or(ptr::null_mut(), |at| start.wrapping_add(at).cast()));
    // SAFETY: these tests pass only what is refused, or else lies in the array.
    comm.run(operation, unsafe { RawBuffers::new(input, output, count, DataType::U32) })
}

const SUM: Operation<'static> = Operation::AllReduce { op: Op::Sum };

#[test]
fn a_root_or_peer_that_is_no_rank() {
    refused("broadcast: root 2 is not among the 2 ranks", |comm| comm.broadcast(&mut [0u8], 2));
    refused("reduce: root -1 is not among the 2 ranks", |comm| comm.reduce(&mut [0u8], Op::Sum, usize::MAX));
    refused("gather_v: root 9 is not among the 2 ranks", |comm| comm.gather_v(&mut [0u8], 9, &[1, 1]));
    refused("send: peer 2 is not among the 2 ranks", |comm| comm.send([0u8], 2));
    refused("recv: peer 65536 is not among the 2 ranks", |comm| comm.recv(&mut [0u8], 1 << 16));
}

#[test]
fn types_that_do_not_fit() {
    refused("all_reduce: the input holds f32, but the output holds i32", |comm| {
        comm.all_reduce((Untyped([0; 4], DataType::F32), Untyped([0; 4], DataType::I32)), Op::Sum)
    });
    refused("all_reduce: the scalar is f64, but the buffers hold f32", |comm| {
        comm.all_reduce(&mut [0f32], Op::PreMulSum(0.5f64.into()))
    });
    refused("all_reduce: op xor is for integers, not bf16", |comm| {
        comm.all_reduce(&mut [bf16::ONE], Op::Xor)
    });
    refused("all_reduce: 7 bytes are not a whole number of f32", |comm| {
        comm.all_reduce(Untyped([0; 7], DataType::F32), Op::Sum)
    });
}

#[test]
fn lengths_that_do_not_fit() {
    refused("all_reduce: the output has 3 elements, but needs 4", |comm| {
        comm.all_reduce((&[0u16; 4], &mut [0; 3]), Op::Sum)
    });
    refused("all_reduce: the output has 0 elements, but needs 4", |comm| {
        comm.all_reduce(Input([0u16; 4]), Op::Sum)
    });
    refused("all_gather: the output has 5 elements, but needs 4", |comm| {
        comm.all_gather((&[0u8; 2], &mut [0; 5]))
    });
    refused("all_gather: the output has 9 bytes, but needs 8", |comm| {
        comm.all_gather((Untyped([0; 4], DataType::F32), Untyped([0; 9], DataType::F32)))
    });
    refused("reduce_scatter_v: the input has 4 elements, but needs 2", |comm| {
        comm.reduce_scatter_v((&[0u8; 4], &mut [0]), Op::Sum, &[1, 1])
    });
    refused("all_gather_v: the buffer has 4 elements, but needs 3", |comm| {
        comm.all_gather_v(&mut [0u8; 4], &[1, 2])
    });
    refused("all_to_all: 3 elements do not divide among 2 ranks", |comm| comm.all_to_all(&mut [0u8; 3]));
}

#[test]
fn counts_that_do_not_fit() {
    refused("all_gather_v: there are 3 counts for 2 ranks", |comm| comm.all_gather_v(&mut [0u8; 3], &[1; 3]));
    refused("reduce_scatter_v: there are 0 counts for 2 ranks", |comm| {
        comm.reduce_scatter_v(&mut [0u8], Op::Sum, &[])
    });
    refused("all_to_all_v: rank {rank} sends itself 1 elements, but expects 2", |comm| {
        comm.all_to_all_v((&[0u8; 2], &mut [0; 4]), &[1, 1], &[2, 2])
    });
}

#[test]
fn counts_that_would_overflow() {
    const LIMIT: &str = "the count is over the limit of 2^55 bytes in a buffer";
    for count in [(1 << 53) + 1, 1 << 62, usize::MAX] {
        refused(&format!("all_reduce: {LIMIT}"), |comm| run_at(comm, SUM, [Some(0); 2], count));
    }
    refused(&format!("all_gather_v: {LIMIT}"), |comm| comm.all_gather_v(&mut [0u8], &[usize::MAX, 2]));
}

#[test]
fn addresses_that_cannot_be_right() {
    refused("all_reduce: the input is a null pointer", |comm| run_at(comm, SUM, [None, Some(0)], 1));
    refused("all_reduce: the output is a null pointer", |comm| run_at(comm, SUM, [Some(0), None], 1));
    refused("all_reduce: the input runs past the end of the address space", |comm| {
        let top = ptr::without_provenance_mut(usize::MAX - 3);
        // SAFETY: it is refused.
        comm.run(SUM, unsafe { RawBuffers::new(top, top, 8, DataType::U8) })
    });
}

#[test]
fn buffers_that_overlap_but_are_not_in_place() {
    const OVERLAP: &str = "the input and the output overlap, but not as an in-place call's do";
    refused(&format!("all_reduce: {OVERLAP}"), |comm| run_at(comm, SUM, [Some(0), Some(3)], 4));
    refused(&format!("all_gather: {OVERLAP}"), |comm| {
        let other_ranks_block = 4 * (1 - comm.rank());
        run_at(comm, Operation::AllGather, [Some(other_ranks_block), Some(0)], 4)
    });
    refused(&format!("all_to_all_v: {OVERLAP}"), |comm| {
        let counts = |other| if comm.rank() == 0 { [1, other] } else { [other, 1] };
        comm.all_to_all_v(&mut [0u8; 4], &counts(3), &counts(2))
    });
}

#[test]
fn buffers_that_touch_and_null_pointers_to_nothing_are_accepted() {
    on_ranks::<2>(|comm| {
        run_at(comm, SUM, [Some(0), Some(4)], 4)?;
        run_at(comm, SUM, [None, None], 0)?;
        let output = (comm.rank() == 0).then_some(4);
        run_at(comm, Operation::Reduce { op: Op::Sum, root: 0 }, [Some(0), output], 4)
    });
}

#[test]
fn the_last_rank_of_the_largest_communicator_waits_for_its_peers() {
    let mut settings = oxccl::Settings::default();
    settings.set("OXCCL_TIMEOUT", "100ms").unwrap();
    let error =
        Communicator::join_with(&oxccl::UniqueId::local().unwrap(), 16_383, 16_384, &settings).unwrap_err();
    assert_eq!(error.kind(), oxccl::ErrorKind::Timeout, "{error}");
}

#[test]
fn a_size_or_rank_out_of_range() {
    let id = oxccl::UniqueId::new().unwrap();
    assert_refused(Communicator::local(0), "a host has 1 to 256 ranks, not 0");
    assert_refused(Communicator::join(&id, 0, 16385), "a communicator has 1 to 16384 ranks, not 16385");
    assert_refused(Communicator::join(&id, 2, 2), "rank 2 is not among the 2 ranks");
    assert_refused(Communicator::join(&id, usize::MAX, 2), "rank -1 is not among the 2 ranks");
}
