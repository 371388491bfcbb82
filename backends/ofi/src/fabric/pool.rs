//! Registered buffers for the provider's operations, each with the context that names its operation.

use std::ffi::c_void;
use std::ops::Range;
use std::{io, mem, ptr};

use oxccl_backend::{Error, Result};

use super::domain::{Domain, Region};
use super::object::Object;
use super::sys::{self, fi_context2};

/// A pool grows by so many buffers at a time, and only so often.
pub const SLAB_BUFFERS: usize = 16;
pub const MAX_SLABS: usize = 64;

const CONTEXT_BYTES: usize = size_of::<fi_context2>();

/// Pages that a fork does not copy, so that the NIC's are always this process's.
struct Slab {
    region: Option<Region>,
    memory: Range<*mut u8>,
}

impl Drop for Slab {
    fn drop(&mut self) {
        self.region = None;
        // SAFETY: this is the mapping that `grow` made, and the provider has finished with it.
        unsafe { libc::munmap(self.memory.start.cast(), self.memory.end.addr() - self.memory.start.addr()) };
    }
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub context: *mut fi_context2,
    pub start: *mut u8,
    pub descriptor: *mut c_void,
}

pub struct Pool {
    /// From one buffer's context to the next's.
    stride: usize,
    slabs: Vec<Slab>,
}

impl Pool {
    /// It has no buffers yet.
    pub fn new(buffer_bytes: usize) -> Self {
        Self { stride: (CONTEXT_BYTES + buffer_bytes).next_multiple_of(CONTEXT_BYTES), slabs: Vec::new() }
    }

    /// Adds buffers, and returns their indices.
    ///
    /// # Safety
    /// The domain outlives the pool, and the pool outlives every operation that uses a buffer.
    pub unsafe fn grow(
        &mut self,
        domain: &mut Domain,
        endpoint: Option<&Object<sys::fid_ep>>,
    ) -> Result<Range<usize>> {
        let (bytes, access) = (SLAB_BUFFERS * self.stride, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel picks a free address.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1, 0)
        };
        if start == libc::MAP_FAILED {
            return Err(Error::system("map buffers for libfabric", io::Error::last_os_error()));
        }
        let mut slab = Slab { region: None, memory: start.cast()..start.wrapping_byte_add(bytes).cast() };
        if domain.registers() {
            let access = sys::FI_SEND | sys::FI_RECV | sys::FI_WRITE;
            // SAFETY: the slab closes its region first, and the caller vouches for the rest.
            slab.region = Some(unsafe { domain.register(slab.memory.clone(), access, endpoint)? });
        }
        self.slabs.push(slab);
        Ok(self.len() - SLAB_BUFFERS..self.len())
    }

    pub fn len(&self) -> usize {
        self.slabs.len() * SLAB_BUFFERS
    }

    pub fn buffer(&self, index: usize) -> Buffer {
        let slab = &self.slabs[index / SLAB_BUFFERS];
        let context = slab.memory.start.wrapping_add(index % SLAB_BUFFERS * self.stride);
        let descriptor = slab.region.as_ref().map_or(ptr::null_mut(), Region::descriptor);
        Buffer { context: context.cast(), start: context.wrapping_add(CONTEXT_BYTES), descriptor }
    }

    /// The buffer whose context is at that address.
    pub fn index_of(&self, context: usize) -> Option<usize> {
        let holds = |slab: &Slab| (slab.memory.start.addr()..slab.memory.end.addr()).contains(&context);
        let slab = self.slabs.iter().position(holds)?;
        Some(slab * SLAB_BUFFERS + (context - self.slabs[slab].memory.start.addr()) / self.stride)
    }

    pub fn deregister(&mut self) {
        self.slabs.iter_mut().for_each(|slab| slab.region = None);
    }

    /// Keeps the memory for ever, for a peer that may still read it.
    pub fn leak(&mut self) {
        self.deregister();
        self.slabs.drain(..).for_each(mem::forget);
    }
}
