//! Reduction ops: the bitwise ones, the compressed ones, and pre-multiplied sums.

use std::ffi::c_int;

use oxccl::{Compression, Op, Result};
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::comm::{COMMS, Comm};
use oxccl_c_shared::op;
use oxccl_c_shared::table::{Handle, Ref};

use crate::abi;
use crate::status::Status;

const AND: c_int = 0x100;
const OR: c_int = 0x101;
const XOR: c_int = 0x102;
/// The first of the sums, and of the averages, that name their compression. They are in the order of `Compression::ALL`.
const EXACT_SUM: c_int = 0x110;
const EXACT_AVERAGE: c_int = 0x120;

#[inline]
pub fn decode(code: c_int, comm: &Ref<Comm>) -> Result<Op> {
    match code {
        op::SUM => Ok(Op::Sum),
        AND => Ok(Op::And),
        OR => Ok(Op::Or),
        XOR => Ok(Op::Xor),
        EXACT_SUM..=0x112 => Ok(Op::CompressedSum(Compression::ALL[(code - EXACT_SUM) as usize])),
        EXACT_AVERAGE..=0x122 => Ok(Op::CompressedAverage(Compression::ALL[(code - EXACT_AVERAGE) as usize])),
        _ => op::decode(code, comm),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclRedOpCreatePreMulSum(
    op: Out<c_int>,
    scalar: *const u8,
    data_type: c_int,
    residence: c_int,
    comm: Handle,
) -> Status {
    boundary("onecclRedOpCreatePreMulSum", || {
        let (comm, out) = (COMMS.get(comm)?, op.named("redop")?);
        let data_type = abi::data_type(data_type)?;
        // SAFETY: the header asks for what this needs.
        unsafe { op::create(&comm, scalar, data_type, residence) }.map(|code| out.set(code))
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclRedOpDestroy(op: c_int, comm: Handle) -> Status {
    boundary("onecclRedOpDestroy", || op::destroy(op, &COMMS.get(comm)?))
}
