//! Whether NCCL may give the plugin device memory, and that memory as a dma-buf.
//!
//! NCCL fails if a registration does, so each NIC must first read a block of the GPU's. If it cannot, NCCL is offered
//! host memory only, and stages its data there.

use std::ffi::{CStr, c_int, c_void};
use std::mem;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{self, null_mut};

use oxccl_backend::{DmaBuf, Exporter, Result, error};
use oxccl_ofi::PairEndpoint;
use oxccl_os::Library;

use crate::connection::Span;
use crate::settings;

/// CUDA gives an allocation of this length pages of its own.
const PROBE_BYTES: usize = 2 << 20;

const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_int = 1;

/// Calls a function of the driver that NCCL has loaded.
macro_rules! cuda {
    ($name:literal($($argument:expr => $type:ty),*)) => {
        function($name).and_then(|function| {
            let function = mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> c_int>(function);
            check($name, function($($argument),*))
        })
    };
}

fn function(name: &CStr) -> Result<*mut c_void> {
    // SAFETY: any address is a pointer to `c_void`.
    let function = Library::loaded(c"libcuda.so.1").and_then(|driver| unsafe { driver.symbol(name) }.ok());
    function.ok_or_else(|| error!(System, "CUDA's driver has no {}", name.to_string_lossy()))
}

fn check(name: &CStr, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(error!(System, "{} failed with CUDA's error {status}", name.to_string_lossy())),
    }
}

/// Fails unless that NIC can use the memory of this thread's GPU. NCCL has yet to launch a kernel.
pub fn prove(endpoint: &PairEndpoint) -> Result<()> {
    // No provider promises the order in which a write's bytes arrive.
    if !settings::has_only_simple_protocol() {
        return Err(error!(InvalidUsage, "the GPU may poll a receive's memory, unless NCCL_PROTO=Simple"));
    }
    let (mut address, proof) = (null_mut(), oxccl_os::random::<[u8; 16]>()?);
    // SAFETY: the types are those of CUDA's header, and the memory is freed after its last use.
    unsafe {
        cuda!(c"cuMemAlloc_v2"(&mut address => *mut *mut u8, PROBE_BYTES => usize))?;
        let outcome =
            cuda!(c"cuMemcpyHtoD_v2"(address => *mut u8, proof.as_ptr() => *const u8, proof.len() => usize))
                // That copy returns once the data has been staged.
                .and_then(|()| cuda!(c"cuStreamSynchronize"(null_mut() => *mut c_void)))
                .and_then(|()| endpoint.prove_device(&export(Span { address, bytes: PROBE_BYTES })?, &proof));
        outcome.and(cuda!(c"cuMemFree_v2"(address => *mut u8)))
    }
}

/// For device memory that NCCL has not exported itself. The thread has a context.
pub fn export(span: Span) -> Result<DmaBuf> {
    // SAFETY: the types are those of CUDA's header, and the call stores a new descriptor.
    unsafe {
        let (page, mut fd) = (libc::sysconf(libc::_SC_PAGESIZE) as usize, -1);
        let offset = span.address.addr() % page;
        cuda!(c"cuMemGetHandleForAddressRange"(
            &mut fd => *mut c_int,
            span.address.wrapping_sub(offset) => *mut u8,
            (offset + span.bytes).next_multiple_of(page) => usize,
            CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD => c_int,
            0 => u64
        ))?;
        describe(span, OwnedFd::from_raw_fd(fd), offset)
    }
}

/// `span` lies at `offset` in `file`.
pub fn describe(Span { address, bytes }: Span, file: OwnedFd, offset: usize) -> Result<DmaBuf> {
    let mut ordinal = 0;
    // SAFETY: the types are those of CUDA's header, and that attribute is an `int`.
    unsafe {
        cuda!(c"cuPointerGetAttribute"(
            ptr::from_mut(&mut ordinal) => *mut c_int,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => c_int,
            address => *mut u8
        ))?;
    }
    Ok(DmaBuf { file: file.into(), offset, address, bytes, exporter: Exporter::Cuda(ordinal) })
}
