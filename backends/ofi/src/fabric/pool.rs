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

/// Pages that a forked child does not get, so that the NIC's are always this process's.
pub struct Pages(pub Range<*mut u8>);

impl Pages {
    pub fn new(bytes: usize) -> Result<Self> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel picks a free address.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, access, flags, -1, 0) };
        let failure = || Error::system("map buffers for libfabric", io::Error::last_os_error());
        if start == libc::MAP_FAILED {
            return Err(failure());
        }
        let pages = Self(start.cast()..start.wrapping_byte_add(bytes).cast());
        // SAFETY: the mapping is this one's own, and a child neither uses nor drops its parent's nodes.
        if unsafe { libc::madvise(start, bytes, libc::MADV_DONTFORK) } == 0 {
            Ok(pages)
        } else {
            Err(failure())
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and the provider has finished with it.
        unsafe { libc::munmap(self.0.start.cast(), self.0.end.addr() - self.0.start.addr()) };
    }
}

/// Fields are dropped in this order.
struct Slab {
    region: Option<Region>,
    memory: Pages,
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
        let mut slab = Slab { region: None, memory: Pages::new(SLAB_BUFFERS * self.stride)? };
        if domain.registers() {
            let access = sys::FI_SEND | sys::FI_RECV | sys::FI_WRITE;
            // SAFETY: the slab closes its region first, and the caller vouches for the rest.
            slab.region = Some(unsafe { domain.register(slab.memory.0.clone(), None, access, endpoint)? });
        }
        self.slabs.push(slab);
        Ok(self.len() - SLAB_BUFFERS..self.len())
    }

    pub fn len(&self) -> usize {
        self.slabs.len() * SLAB_BUFFERS
    }

    pub fn buffer(&self, index: usize) -> Buffer {
        let slab = &self.slabs[index / SLAB_BUFFERS];
        let context = slab.memory.0.start.wrapping_add(index % SLAB_BUFFERS * self.stride);
        let descriptor = slab.region.as_ref().map_or(ptr::null_mut(), Region::descriptor);
        Buffer { context: context.cast(), start: context.wrapping_add(CONTEXT_BYTES), descriptor }
    }

    /// The buffer whose context is at that address.
    pub fn index_of(&self, context: usize) -> Option<usize> {
        let holds = |slab: &Slab| (slab.memory.0.start.addr()..slab.memory.0.end.addr()).contains(&context);
        let slab = self.slabs.iter().position(holds)?;
        Some(slab * SLAB_BUFFERS + (context - self.slabs[slab].memory.0.start.addr()) / self.stride)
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
