//! The functions that move data, and their ops.

use std::ffi::{c_int, c_void};
use std::ptr;

use oxccl::Operation::*;
use oxccl::backend::error;
use oxccl::{DataType, Op, RawBuffers, Result};
use oxccl_c_shared::abi::{DATA_TYPES, Out};
use oxccl_c_shared::call::{self, Arguments, MakeOperation};
use oxccl_c_shared::table::Handle;
use oxccl_c_shared::{group, op};

use crate::config::Config;
use crate::hazards;
use crate::rank::RANKS;

pub fn data_type(code: c_int) -> Result<DataType> {
    match code {
        0..=9 => Ok(DATA_TYPES[code as usize]),
        10 => Ok(DataType::F8E4M3),
        11 => Ok(DataType::F8E5M2),
        _ => Err(error!(InvalidArgument, "{code} is not a data type")),
    }
}

/// A call, as C made it.
struct Call {
    input: *const u8,
    output: *mut u8,
    count: usize,
    data_type: c_int,
    op: Option<c_int>,
    /// The root, or the peer.
    rank: c_int,
    make_operation: MakeOperation,
}

impl Call {
    fn new(
        input: *const u8,
        output: *mut u8,
        count: usize,
        data_type: c_int,
        make_operation: MakeOperation,
    ) -> Self {
        Self { input, output, count, data_type, op: None, rank: 0, make_operation }
    }

    fn op(self, op: c_int) -> Self {
        Self { op: Some(op), ..self }
    }

    fn rank(self, rank: c_int) -> Self {
        Self { rank, ..self }
    }

    /// # Safety
    /// The buffers are as [`RawBuffers::new`] needs, and the stream is null or alive.
    #[inline(never)]
    unsafe fn make(self, comm: Handle, stream: *mut c_void, config: Config) -> Result<()> {
        let Self { input, output, count, make_operation, .. } = self;
        let own = RANKS.get(comm)?;
        let (comm, rank) = (own.comm()?, self.rank as usize);
        let decoded = config.check_for_call().and_then(|()| {
            let data_type = data_type(self.data_type)?;
            let op = match self.op.map_or(Ok(Op::Sum), |code| op::decode(code, &comm))? {
                Op::Average if !data_type.is_float() => Op::WrappingAverage,
                op => op,
            };
            if group::is_open() {
                let (buffers, block) =
                    ([input.addr(), output.addr()], count.saturating_mul(data_type.size()));
                hazards::check_and_record(
                    &comm,
                    call::without_arguments(make_operation, rank),
                    buffers,
                    block,
                )?;
            }
            // SAFETY: guaranteed by the caller.
            let buffers = unsafe { RawBuffers::new(input, output, count, data_type) };
            Ok((Arguments { op, rank, counts: [&[]; 2] }, buffers))
        });
        // NCCL drops an empty collective, so its programs need not make one on every rank.
        if let (0, Ok((arguments, buffers))) = (count, &decoded)
            && !matches!(make_operation(*arguments), Send { .. } | Recv { .. })
        {
            return comm.core.check(make_operation(*arguments), buffers.clone());
        }
        let scalar = match decoded {
            Ok((Arguments { op: Op::PreMulSum(scalar), .. }, _)) => scalar.address(),
            _ => None,
        };
        // An empty message's address does not show whether the program uses host or device memory.
        let used = if count == 0 { [ptr::null(); 3] } else { [input, output, scalar.unwrap_or_default()] };
        // SAFETY: guaranteed by the caller.
        call::submit(comm, make_operation, rank, decoded, || unsafe { own.gpu.stream(stream, used) })
    }
}

/// Exports each function, with `comm` and `stream` after the listed parameters. A second name is from
/// later releases of NCCL, and takes a config too.
macro_rules! calls {
    ($(fn $name:ident $(or $with_config:ident)? ($($parameter:ident: $type:ty),*) $call:block)+) => {$(
        calls!(@plain $name ($($parameter: $type),*) $call);
        calls!(@with_config $($with_config)? ($($parameter: $type),*) $call);
    )+};
    (@plain $name:ident ($($parameter:ident: $type:ty),*) $call:block) => {
        export! {
            fn $name($($parameter: $type,)* comm: Handle, stream: *mut c_void) {
                // SAFETY: the header asks this of the caller.
                unsafe { Call::make($call, comm, stream, Config::NONE) }
            }
        }
    };
    (@with_config $name:ident ($($parameter:ident: $type:ty),*) $call:block) => {
        export! {
            fn $name($($parameter: $type,)* comm: Handle, stream: *mut c_void, config: Config) {
                // SAFETY: NCCL asks this of the caller.
                unsafe { Call::make($call, comm, stream, config) }
            }
        }
    };
    (@with_config $parameters:tt $call:block) => {};
}

type In = *const u8;
type To = *mut u8;

calls! {
    fn ncclAllReduce or ncclAllReduceConfig(input: In, output: To, count: usize, dtype: c_int, op: c_int) {
        Call::new(input, output, count, dtype, |args| AllReduce { op: args.op }).op(op)
    }
    fn ncclReduce or ncclReduceConfig(input: In, output: To, count: usize, dtype: c_int, op: c_int, root: c_int) {
        Call::new(input, output, count, dtype, |args| Reduce { op: args.op, root: args.rank }).op(op).rank(root)
    }
    fn ncclReduceScatter or ncclReduceScatterConfig(input: In, output: To, count: usize, dtype: c_int, op: c_int) {
        Call::new(input, output, count, dtype, |args| ReduceScatter { op: args.op }).op(op)
    }
    fn ncclAllGather or ncclAllGatherConfig(input: In, output: To, count: usize, dtype: c_int) {
        Call::new(input, output, count, dtype, |_| AllGather)
    }
    fn ncclBroadcast or ncclBroadcastConfig(input: In, output: To, count: usize, dtype: c_int, root: c_int) {
        Call::new(input, output, count, dtype, |args| Broadcast { root: args.rank }).rank(root)
    }
    fn ncclBcast(buffer: To, count: usize, dtype: c_int, root: c_int) {
        Call::new(buffer, buffer, count, dtype, |args| Broadcast { root: args.rank }).rank(root)
    }
    fn ncclGather or ncclGatherConfig(input: In, output: To, count: usize, dtype: c_int, root: c_int) {
        Call::new(input, output, count, dtype, |args| Gather { root: args.rank }).rank(root)
    }
    fn ncclScatter or ncclScatterConfig(input: In, output: To, count: usize, dtype: c_int, root: c_int) {
        Call::new(input, output, count, dtype, |args| Scatter { root: args.rank }).rank(root)
    }
    fn ncclAlltoAll or ncclAlltoAllConfig(input: In, output: To, count: usize, dtype: c_int) {
        Call::new(input, output, count, dtype, |_| AllToAll)
    }
    fn ncclSend(input: In, count: usize, dtype: c_int, peer: c_int) {
        Call::new(input, ptr::null_mut(), count, dtype, |args| Send { to: args.rank }).rank(peer)
    }
    fn ncclRecv(output: To, count: usize, dtype: c_int, peer: c_int) {
        Call::new(ptr::null(), output, count, dtype, |args| Recv { from: args.rank }).rank(peer)
    }
}

export! {
    fn ncclRedOpCreatePreMulSum(made: Out<c_int>, scalar: In, dtype: c_int, residence: c_int, comm: Handle) {
        let (comm, out, data_type) = (RANKS.get(comm)?.comm()?, made.named("op")?, data_type(dtype)?);
        // SAFETY: the header asks for what this needs.
        unsafe { op::create(&comm, scalar, data_type, residence) }.map(|code| out.set(code))
    }

    fn ncclRedOpDestroy(code: c_int, comm: Handle) {
        op::destroy(code, &RANKS.get(comm)?.comm()?)
    }
}
