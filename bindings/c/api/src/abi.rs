//! oneCCL's C types and constants, as Rust types.

use std::ffi::c_int;

use oxccl::backend::error;
use oxccl::{DataType, Result};
use oxccl_c_shared::abi::{self, DATA_TYPES};

/// `onecclUniqueId`.
pub type Id = abi::Id<4096>;

// In C++, `onecclDataType_t` can hold only 0 to 15. Our extensions take the values furthest from oneCCL's
// own.
const INT16: c_int = 14;
const UINT16: c_int = 15;

#[inline]
pub fn data_type(code: c_int) -> Result<DataType> {
    match code {
        0..=9 => Ok(DATA_TYPES[code as usize]),
        INT16 => Ok(DataType::I16),
        UINT16 => Ok(DataType::U16),
        _ => Err(error!(InvalidArgument, "{code} is not a data type")),
    }
}
