//! The functions that move data.

use std::ffi::{c_int, c_void};
use std::ptr;

use oxccl::Operation::*;
use oxccl_c_shared::call::MakeOperation;
use oxccl_c_shared::table::Handle;

use crate::call::Call;
use crate::call::Counts::{AtRoot, Everywhere, Unused};
use crate::status::Status;

/// Exports each function, with `comm` and `stream` after the listed parameters.
macro_rules! calls {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) { $call:expr, $make_operation:expr })+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type,)* comm: Handle, stream: *mut c_void) -> Status {
            let call: Call = $call;
            // SAFETY: the header asks this of the caller.
            unsafe { call.make(stringify!($name), comm, stream, || -> MakeOperation { $make_operation }) }
        }
    )+};
}

type Input = *const u8;
type Output = *mut u8;
type Array = *const usize;

calls! {
    fn onecclAllReduce(input: Input, output: Output, count: usize, data_type: c_int, op: c_int) {
        Call::new(input, output, count, data_type).op(op),
        |args| AllReduce { op: args.op }
    }
    fn onecclReduce(input: Input, output: Output, count: usize, data_type: c_int, op: c_int, root: c_int) {
        Call::new(input, output, count, data_type).op(op).rank(root),
        |args| Reduce { op: args.op, root: args.rank }
    }
    fn onecclReduceScatter(input: Input, output: Output, count: usize, data_type: c_int, op: c_int) {
        Call::new(input, output, count, data_type).op(op),
        |args| ReduceScatter { op: args.op }
    }
    fn onecclAllGather(input: Input, output: Output, count: usize, data_type: c_int) {
        Call::new(input, output, count, data_type),
        |_| AllGather
    }
    fn onecclBroadcast(input: Input, output: Output, count: usize, data_type: c_int, root: c_int) {
        Call::new(input, output, count, data_type).rank(root),
        |args| Broadcast { root: args.rank }
    }
    fn onecclScatter(input: Input, output: Output, count: usize, data_type: c_int, root: c_int) {
        Call::new(input, output, count, data_type).rank(root),
        |args| Scatter { root: args.rank }
    }
    fn onecclAllToAll(input: Input, output: Output, count: usize, data_type: c_int) {
        Call::new(input, output, count, data_type),
        |_| AllToAll
    }
    fn onecclAllToAllV(input: Input, sent: Array, output: Output, received: Array, data_type: c_int) {
        Call::new(input, output, 0, data_type).counts(Everywhere(sent), Everywhere(received)),
        |args| AllToAllV { send_counts: args.counts[0], recv_counts: args.counts[1] }
    }
    fn onecclSend(input: Input, count: usize, data_type: c_int, peer: c_int) {
        Call::new(input, ptr::null_mut(), count, data_type).rank(peer),
        |args| Send { to: args.rank }
    }
    fn onecclRecv(output: Output, count: usize, data_type: c_int, peer: c_int) {
        Call::new(ptr::null(), output, count, data_type).rank(peer),
        |args| Recv { from: args.rank }
    }

    fn oxcclBarrier() {
        Call::without_data(),
        |_| Barrier
    }
    fn oxcclGather(input: Input, output: Output, count: usize, data_type: c_int, root: c_int) {
        Call::new(input, output, count, data_type).rank(root),
        |args| Gather { root: args.rank }
    }
    fn oxcclGatherV(input: Input, count: usize, output: Output, counts: Array, data_type: c_int, root: c_int) {
        Call::new(input, output, count, data_type).rank(root).counts(AtRoot(counts), Unused),
        |args| GatherV { root: args.rank, counts: args.counts[0] }
    }
    fn oxcclScatterV(input: Input, counts: Array, output: Output, count: usize, data_type: c_int, root: c_int) {
        Call::new(input, output, count, data_type).rank(root).counts(AtRoot(counts), Unused),
        |args| ScatterV { root: args.rank, counts: args.counts[0] }
    }
    fn oxcclAllGatherV(input: Input, output: Output, counts: Array, data_type: c_int) {
        Call::new(input, output, 0, data_type).counts(Everywhere(counts), Unused),
        |args| AllGatherV { counts: args.counts[0] }
    }
    fn oxcclReduceScatterV(input: Input, output: Output, counts: Array, data_type: c_int, op: c_int) {
        Call::new(input, output, 0, data_type).op(op).counts(Everywhere(counts), Unused),
        |args| ReduceScatterV { op: args.op, counts: args.counts[0] }
    }
}
