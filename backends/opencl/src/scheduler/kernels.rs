//! The kernels of `kernels/reduce.cl`, and how to call them.

use std::ffi::CStr;

use bytemuck::bytes_of;
use oxccl_backend::{DataType, ReduceOp};
use oxccl_gpu::inflated;

use super::{Argument, Arithmetic, Launch};

/// Kernels that are compiled together, in each form that a driver may want.
#[derive(Clone, Copy, Debug)]
pub struct Module {
    /// OpenCL C 1.2.
    pub source: fn() -> Vec<u8>,
    /// The compiler's options for `source`.
    pub options: &'static str,
    /// SPIR-V 1.2 or older.
    pub spirv: fn() -> Vec<u32>,
    /// The names of the kernels.
    pub kernels: &'static [&'static CStr],
}

fn source() -> Vec<u8> {
    inflated!("reduce.cl")
}

static MODULES: [Module; 2] = [
    Module {
        source,
        options: "",
        spirv: || inflated!("reduce.spv"),
        kernels: &[
            c"reduce_8",
            c"reduce_16",
            c"reduce_32",
            c"reduce_64",
            c"average_integers",
            c"reduce_halves",
            c"reduce_float8s",
            c"reduce_f32",
        ],
    },
    Module { source, options: "-DF64", spirv: || inflated!("reduce_f64.spv"), kernels: &[c"reduce_f64"] },
];

// Indices into the kernels above. The first four are the logarithms of their sizes.
const AVERAGE_INTEGERS: usize = 4;
const REDUCE_HALVES: usize = 5;
const REDUCE_FLOAT8S: usize = 6;
const REDUCE_F32: usize = 7;
const REDUCE_F64: usize = 8;

/// What a work-item takes of each source, in all kernels but the average of integers, and that of 8-bit floats.
pub const VECTOR_BYTES: usize = 16;

impl Module {
    /// The modules that a device with `arithmetic` can load.
    pub fn all(arithmetic: Arithmetic) -> &'static [Self] {
        &MODULES[..1 + usize::from(arithmetic.f64)]
    }
}

/// Whether the kernels give the CPU's bits on a device with `arithmetic`.
pub fn are_exact(arithmetic: Arithmetic, data_type: DataType, op: ReduceOp) -> bool {
    match (data_type, op) {
        (_, ReduceOp::Min | ReduceOp::Max) => true,
        (DataType::F64, _) => arithmetic.f64,
        _ if !data_type.is_float() => true,
        (_, ReduceOp::Average) => arithmetic.f32 && arithmetic.f32_division,
        _ => arithmetic.f32,
    }
}

/// One launch: a whole reduction, or one link in a chain of launches.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub data_type: DataType,
    pub op: ReduceOp,
    pub sources: [*const u8; Self::MAX_SOURCES],
    pub scales: [u64; Self::MAX_SOURCES],
    pub source_count: usize,
    pub destination: *mut u8,
    pub count: usize,
    pub divisor: usize,
    /// The first source holds partials.
    pub reads_partials: bool,
    /// The destination gets partials.
    pub writes_partials: bool,
}

impl Pass {
    pub const MAX_SOURCES: usize = 8;

    /// The most bytes in a buffer of elements, since kernels count in 32 bits.
    pub const MAX_BYTES: usize = 1 << 30;

    /// Hands `submit` the launch that does this pass.
    pub fn launch<T>(&self, group_size: usize, submit: impl FnOnce(Launch<'_>) -> T) -> T {
        let size = self.data_type.size();
        let bytes = self.count * size;
        let kernel = match (self.data_type, self.op) {
            (_, ReduceOp::Min | ReduceOp::Max) => size.ilog2() as usize,
            (DataType::F16 | DataType::Bf16, _) => REDUCE_HALVES,
            (DataType::F8E4M3 | DataType::F8E5M2, _) => REDUCE_FLOAT8S,
            (DataType::F32, _) => REDUCE_F32,
            (DataType::F64, _) => REDUCE_F64,
            (_, op) if op.is_average() => AVERAGE_INTEGERS,
            _ => size.ilog2() as usize,
        };
        let items = match kernel {
            AVERAGE_INTEGERS => self.count,
            REDUCE_FLOAT8S => self.count.div_ceil(4),
            _ => bytes.div_ceil(VECTOR_BYTES),
        };
        let scalars = [
            bytes as u32,
            self.source_count as u32,
            self.data_type as u32,
            self.op as u32,
            self.divisor as u32,
            self.reads_partials.into(),
            self.writes_partials.into(),
        ];

        // The unused sources are the destination too, since a driver may check every pointer.
        let mut arguments = [Argument::Pointer(self.destination); Self::MAX_SOURCES + 9];
        for (argument, &source) in arguments.iter_mut().zip(&self.sources[..self.source_count]) {
            *argument = Argument::Pointer(source);
        }
        arguments[Self::MAX_SOURCES + 1] = Argument::Value(bytes_of(&self.scales));
        for (argument, scalar) in arguments[Self::MAX_SOURCES + 2..].iter_mut().zip(&scalars) {
            *argument = Argument::Value(bytes_of(scalar));
        }
        submit(Launch { kernel, arguments: &arguments, groups: items.div_ceil(group_size), group_size })
    }
}
