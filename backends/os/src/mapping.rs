//! Anonymous files and their mappings.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;

use oxccl_backend::{Error, Result, error};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// An empty file in memory, which goes with its last descriptor or mapping.
pub fn create_file(name: &CStr) -> Result<OwnedFd> {
    memfd_create(name, MemfdFlags::CLOEXEC).map_err(|cause| Error::system("create shared memory", cause))
}

/// Pages take memory only once they are touched.
pub fn grow_file(file: impl AsFd, bytes: u64) -> Result<()> {
    // Past this limit the kernel would end the process with SIGXFSZ.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| bytes > limit) {
        return Err(error!(
            System,
            "shared memory of {bytes} bytes is over the `ulimit -f` of {limit} bytes"
        ));
    }
    ftruncate(file, bytes).map_err(|cause| Error::system("size shared memory", cause))
}

/// A shared, writable view of part of a file. It does not keep a descriptor open.
pub struct Mapping {
    pages: *mut u8,
    /// From the start of the first page to the first byte that was asked for.
    skip: usize,
    bytes: usize,
}

// SAFETY: a mapping belongs to the process, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: its fields never change, and whoever follows those pointers synchronises.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `bytes`, at least one, from any `offset`.
    pub fn new(file: impl AsFd, offset: u64, bytes: usize) -> Result<Self> {
        let refused = |cause| Error::system(&format!("map {bytes} bytes of shared memory"), cause);
        // Past the end of the file, a read would be a SIGBUS.
        if offset.saturating_add(bytes as u64) > fstat(&file).map_err(refused)?.st_size as u64 {
            return Err(refused(rustix::io::Errno::RANGE));
        }
        let skip = (offset % rustix::param::page_size() as u64) as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free address, so no existing memory is affected.
        let pages = unsafe {
            mm::mmap(ptr::null_mut(), skip + bytes, access, MapFlags::SHARED, file, offset - skip as u64)
        };
        Ok(Self { pages: pages.map_err(refused)?.cast(), skip, bytes })
    }

    /// Maps other pages of the same file, whose descriptor may be closed by now. This mapping starts the file, and
    /// the file has those pages.
    pub fn map_again(&self, offset: usize, bytes: usize) -> Result<Self> {
        // SAFETY: with an old size of 0, the kernel makes a new mapping of the same file at a free address.
        let whole = unsafe { mm::mremap(self.pages.cast(), 0, offset + bytes, mm::MremapFlags::MAYMOVE) };
        let whole =
            whole.map_err(|cause| Error::system(&format!("map {bytes} bytes of shared memory"), cause))?;
        drop(Self { pages: whole.cast(), skip: 0, bytes: offset });
        Ok(Self { pages: whole.cast::<u8>().wrapping_add(offset), skip: 0, bytes })
    }

    /// The first byte.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.pages.wrapping_add(self.skip)
    }

    /// The length.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A core dump would touch, and so allocate, every page of a sparse file.
    pub fn exclude_from_core_dumps(&self) {
        // SAFETY: this advice changes no contents.
        let _ = unsafe { mm::madvise(self.pages.cast(), self.skip + self.bytes, Advice::LinuxDontDump) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and nothing borrows from it any more.
        let _ = unsafe { mm::munmap(self.pages.cast(), self.skip + self.bytes) };
    }
}
