//! The forms in which safe code gives its buffers.

use std::sync::Arc;

use oxccl::half::{bf16, f16};
use oxccl::{Communicator, DataType, Input, Op, Result, Scalar, SharedBuffer, Untyped};

use crate::on_ranks;

/// Each of three ranks makes `call` on its row of `before`, and must be left with its row of `after`.
fn in_place(
    before: [&[u32]; 3],
    after: [&[u32]; 3],
    call: impl Fn(&Communicator, &mut [u32]) -> Result<()> + Sync,
) {
    on_ranks::<3>(|comm| {
        let mut data = before[comm.rank()].to_vec();
        call(comm, &mut data)?;
        assert_eq!(data, after[comm.rank()], "rank {}", comm.rank());
        Ok(())
    });
}

const ROWS: [&[u32]; 3] = [&[1, 2, 3], &[10, 20, 30], &[100, 200, 300]];

#[test]
fn reductions_in_place() {
    let sums = &[111, 222, 333];
    in_place(ROWS, [sums; 3], |comm, data| comm.all_reduce(data, Op::Sum));
    in_place(ROWS, [ROWS[0], sums, ROWS[2]], |comm, data| comm.reduce(data, Op::Sum, 1));
}

#[test]
fn reduce_scatter_in_place_replaces_only_the_ranks_own_block() {
    in_place(ROWS, [&[111, 2, 3], &[10, 222, 30], &[100, 200, 333]], |comm, data| {
        comm.reduce_scatter(data, Op::Sum)
    });
    in_place(ROWS, [&[111, 222, 3], ROWS[1], &[100, 200, 333]], |comm, data| {
        comm.reduce_scatter_v(data, Op::Sum, &[2, 0, 1])
    });
}

#[test]
fn all_gather_in_place_starts_from_the_ranks_own_block() {
    in_place(ROWS, [&[1, 20, 300]; 3], |comm, data| comm.all_gather(data));
    in_place(ROWS, [&[10, 200, 300]; 3], |comm, data| comm.all_gather_v(data, &[0, 1, 2]));
}

/// The blocks lie on both sides of every length at which ranks change their route.
#[test]
fn all_gather_of_one_long_block_and_short_ones() {
    let counts = [1 << 20, 0, 1];
    on_ranks::<3>(|comm| {
        let mut data = vec![comm.rank() as u32 + 1; counts.iter().sum()];
        comm.all_gather_v(&mut data, &counts)?;
        assert!(data[..counts[0]].iter().all(|&element| element == 1) && data[counts[0]] == 3);
        Ok(())
    });
}

#[test]
fn broadcast_in_place() {
    in_place(ROWS, [ROWS[2]; 3], |comm, data| comm.broadcast(data, 2));
}

#[test]
fn gather_in_place_needs_room_for_all_only_at_the_root() {
    in_place([&[1], &[0, 2, 0], &[3]], [&[1], &[1, 2, 3], &[3]], |comm, data| comm.gather(data, 1));
    in_place([&[1, 2], &[0, 0, 3], &[]], [&[1, 2], &[1, 2, 3], &[]], |comm, data| {
        comm.gather_v(data, 1, if comm.rank() == 1 { &[2, 1, 0] } else { &[] })
    });
}

#[test]
fn scatter_in_place_leaves_the_root_as_it_was() {
    in_place([&[0], &[1, 2, 3], &[0]], [&[1], &[1, 2, 3], &[3]], |comm, data| comm.scatter(data, 1));
    in_place([&[], &[1, 2, 3], &[0, 0]], [&[], &[1, 2, 3], &[2, 3]], |comm, data| {
        comm.scatter_v(data, 1, if comm.rank() == 1 { &[0, 1, 2] } else { &[] })
    });
}

#[test]
fn all_to_all_in_place_swaps_blocks() {
    in_place(ROWS, [&[1, 10, 100], &[2, 20, 200], &[3, 30, 300]], |comm, data| comm.all_to_all(data));
    let counts = [[1, 2, 0], [2, 0, 1], [0, 1, 2]];
    in_place(ROWS, [&[1, 10, 20], &[2, 3, 100], &[30, 200, 300]], |comm, data| {
        comm.all_to_all_v(data, &counts[comm.rank()], &counts[comm.rank()])
    });
}

#[test]
fn a_rank_that_only_sends_needs_no_output() {
    on_ranks::<2>(|comm| {
        if comm.rank() == 0 {
            comm.broadcast(Input(&[7u8]), 0)?;
            comm.reduce(Input(&[8u8]), Op::Sum, 1)?;
            return comm.gather(Input(&[9u8]), 1);
        }
        let (mut copy, mut sum, mut both) = ([0u8], [0u8], [0u8; 2]);
        comm.broadcast(&mut copy, 0)?;
        comm.reduce((&[1], &mut sum), Op::Sum, 1)?;
        comm.gather((&[1], &mut both), 1)?;
        assert_eq!((copy, sum, both), ([7], [9], [9, 1]));
        Ok(())
    });
}

#[test]
fn every_container_is_a_buffer() {
    on_ranks::<2>(|comm| {
        let first: Arc<[i64]> = Arc::from([1, 2]);
        let mut second: Box<[i64]> = Box::new([0; 2]);
        let mut third = SharedBuffer::new(2)?;
        let mut fourth = vec![0; 2];
        comm.all_reduce((first, &mut second), Op::Sum)?;
        comm.all_reduce((second, &mut third), Op::Sum)?;
        comm.all_reduce((third, &mut fourth), Op::Sum)?;
        comm.all_reduce(&mut fourth[1..], Op::Sum)?;
        assert_eq!(fourth, [8, 32]);
        Ok(())
    });
}

#[test]
fn untyped_bytes_at_an_odd_address_pair_with_typed_ones() {
    on_ranks::<2>(|comm| {
        let scale = Scalar::from_bytes(DataType::F64, &2f64.to_ne_bytes()).unwrap();
        let mut words = [1.25f64, 0.0];
        let result = if comm.rank() == 0 {
            comm.all_reduce(&mut words[..1], Op::PreMulSum(scale))?;
            words[0]
        } else {
            let odd = &mut bytemuck::cast_slice_mut::<f64, u8>(&mut words)[1..9];
            odd.copy_from_slice(&0.5f64.to_ne_bytes());
            comm.all_reduce(Untyped(&mut *odd, DataType::F64), Op::PreMulSum(scale))?;
            bytemuck::pod_read_unaligned(odd)
        };
        assert_eq!(result, 3.5);
        Ok(())
    });
    assert_eq!(Scalar::from_bytes(DataType::F64, &[0; 7]), None);
}

#[test]
fn raw_buffers_with_lengths_are_checked() {
    on_ranks::<2>(|comm| {
        let (own, mut all) = ([comm.rank() as u8 + 1], [0u8; 3]);
        // SAFETY: the arrays outlive each call, and nothing else touches them meanwhile.
        unsafe {
            let outcome = comm.all_gather(oxccl::RawBuffers::sized(&own[..], &mut all[..], DataType::U8));
            crate::assert_refused(outcome, "all_gather: the output has 3 elements, but needs 2");
            comm.all_gather(oxccl::RawBuffers::sized(&own[..], &mut all[1..], DataType::U8))?;
            comm.all_reduce(oxccl::RawBuffers::in_place(&mut all[..2], DataType::U8), Op::Sum)?;
        }
        assert_eq!(all, [0, 2, 2]);
        Ok(())
    });
}

#[test]
fn half_types_are_elements() {
    on_ranks::<3>(|comm| {
        // Their sum is more than an `f16` holds.
        let mut largest = [f16::MAX];
        comm.all_reduce(&mut largest, Op::Average)?;
        let mut ranks = [bf16::from_f32(comm.rank() as f32)];
        comm.all_reduce(&mut ranks, Op::PreMulSum(bf16::from_f32(0.5).into()))?;
        assert_eq!((largest, ranks), ([f16::MAX], [bf16::from_f32(1.5)]));
        Ok(())
    });
}
