//! Reduction ops: the fixed ones, and pre-multiplied sums.

use std::ffi::c_int;
use std::slice;

use oxccl::backend::error;
use oxccl::{Op, Result, Scalar};

use crate::abi::{self, Out};
use crate::comm::{COMMS, Comm, Owned};
use crate::status::{Status, boundary};
use crate::table::{Handle, Object, Ref, Table};

pub const SUM: c_int = 0;
const AND: c_int = 0x100;
const OR: c_int = 0x101;
const XOR: c_int = 0x102;

const RESIDES_ON_DEVICE: c_int = 0;
const RESIDES_ON_HOST: c_int = 1;

/// The scalar of a pre-multiplied sum.
pub struct Factor(Scalar);

impl Object for Factor {
    const NAME: &str = "reduction op";
    /// It keeps handles within a positive `int`, and far from the fixed ops.
    const TAG: u64 = 1 << 30;
}

pub static SCALARS: Table<Owned<Factor>> = Table::new();

#[inline]
pub fn decode(code: c_int, comm: &Ref<Comm>) -> Result<Op> {
    Ok(match code {
        SUM => Op::Sum,
        1 => Op::Product,
        2 => Op::Max,
        3 => Op::Min,
        4 => Op::Average,
        AND => Op::And,
        OR => Op::Or,
        XOR => Op::Xor,
        _ => Op::PreMulSum(created(code, comm)?.value.0),
    })
}

fn created(code: c_int, comm: &Ref<Comm>) -> Result<Ref<Owned<Factor>>> {
    if code < Factor::TAG as c_int {
        return Err(error!(InvalidArgument, "{code} is not a reduction op that can be used here"));
    }
    SCALARS.get_for(comm, Handle(code as u64))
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
        let (comm, place) = (COMMS.get(comm)?, op.named("redop")?);
        let data_type = abi::data_type(data_type)?;
        let factor = match residence {
            _ if scalar.is_null() => return Err(error!(InvalidArgument, "scalar is a null pointer")),
            // SAFETY: the header asks that it stay valid while the op is in use.
            RESIDES_ON_DEVICE => unsafe { Scalar::at(data_type, scalar) },
            RESIDES_ON_HOST => {
                // SAFETY: the header asks for an element there.
                let bytes = unsafe { slice::from_raw_parts(scalar, data_type.size()) };
                Scalar::from_bytes(data_type, bytes).expect("the bytes are one element")
            }
            _ => return Err(error!(InvalidArgument, "{residence} is not a scalar residence")),
        };
        SCALARS.insert_for(&comm, Factor(factor)).map(|handle| place.set(handle.0 as c_int))
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclRedOpDestroy(op: c_int, comm: Handle) -> Status {
    boundary("onecclRedOpDestroy", || created(op, &COMMS.get(comm)?)?.close())
}
