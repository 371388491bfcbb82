//! The reduction ops of both APIs: the fixed ones, and pre-multiplied sums.

use std::ffi::c_int;
use std::slice;

use oxccl::backend::error;
use oxccl::{DataType, Op, Result, Scalar};

use crate::comm::{Comm, Owned};
use crate::table::{Handle, Object, Ref, Table};

pub const SUM: c_int = 0;

const RESIDES_ON_DEVICE: c_int = 0;
const RESIDES_ON_HOST: c_int = 1;

/// The scalar of a pre-multiplied sum.
pub(crate) struct Factor(Scalar);

impl Object for Factor {
    const NAME: &str = "reduction op";
    /// This keeps handles within a positive `int`, and far from the built-in ops.
    const TAG: u64 = 1 << 30;
}

pub(crate) static SCALARS: Table<Owned<Factor>> = Table::new();

#[inline]
pub fn decode(code: c_int, comm: &Ref<Comm>) -> Result<Op> {
    Ok(match code {
        SUM => Op::Sum,
        1 => Op::Product,
        2 => Op::Max,
        3 => Op::Min,
        4 => Op::Average,
        _ => Op::PreMulSum(created(code, comm)?.value.0),
    })
}

fn created(code: c_int, comm: &Ref<Comm>) -> Result<Ref<Owned<Factor>>> {
    if code < Factor::TAG as c_int {
        return Err(error!(InvalidArgument, "{code} is not a reduction op that can be used here"));
    }
    SCALARS.get_for(comm, Handle(code as u64))
}

/// Makes a pre-multiplied sum, and returns its code.
///
/// # Safety
/// `scalar` is null or points to an element. One on a device stays valid while the op is in use.
pub unsafe fn create(
    comm: &Ref<Comm>,
    scalar: *const u8,
    data_type: DataType,
    residence: c_int,
) -> Result<c_int> {
    let factor = match residence {
        _ if scalar.is_null() => return Err(error!(InvalidArgument, "scalar is a null pointer")),
        // SAFETY: guaranteed by the caller.
        RESIDES_ON_DEVICE => unsafe { Scalar::at(data_type, scalar) },
        RESIDES_ON_HOST => {
            // SAFETY: as above.
            let bytes = unsafe { slice::from_raw_parts(scalar, data_type.size()) };
            Scalar::from_bytes(data_type, bytes).expect("the bytes are one element")
        }
        _ => return Err(error!(InvalidArgument, "{residence} is not a scalar residence")),
    };
    SCALARS.insert_for(comm, Factor(factor)).map(|handle| handle.0 as c_int)
}

pub fn destroy(code: c_int, comm: &Ref<Comm>) -> Result<()> {
    SCALARS.close_for(comm, created(code, comm)?.handle())
}
